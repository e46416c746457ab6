//! Packed pools. The Python tests hold the CPU's bytes to the specification, and these hold every
//! layout and route to the CPU's bytes.

use std::collections::HashSet;

use fastrand::Rng;
use half::{bf16, f16};
use kvferry::{
    Axis, Codec, Device, Element, Error, Graph, Ids, Layout, Memory, Options, Pool, Route, Shape,
    Transfer, order, permute, transfer, transfer_tokens,
};

use crate::support::{Arena, Place, assert_refused, seeds, upload, via};

const BLOCKS: usize = 5;
const SMALL: Shape =
    Shape { blocks: BLOCKS, layers: 2, kv: 2, tokens: 16, heads: 2, dim: 64, element_bytes: 2 };
const PACKINGS: [(Codec, Element); 5] = [
    (Codec::Lossless, Element::Bf16),
    (Codec::Int8, Element::Bf16),
    (Codec::Int8, Element::F16),
    (Codec::Int4, Element::Bf16),
    (Codec::Int4, Element::F16),
];
const ORDERS: [&str; 8] = [
    order::OPERATIONAL,
    order::VLLM_LBNHC,
    order::VLLM_HND,
    order::SGLANG_PER_LAYER,
    order::SGLANG_PAGE_HEAD,
    order::NHD_STACK,
    "head block | layer kv dim token",
    "block head=1 layer kv token head dim",
];

/// Memory for a pool, and what makes the pool.
struct Cache {
    device: Device,
    arena: Arena,
    layout: Layout,
    packing: Option<(Codec, Element)>,
}

impl Cache {
    fn plain(device: &Device, place: Place, shape: Shape, order: &str) -> Self {
        let layout = Layout::new(shape, order).unwrap();
        let arena = Arena::new(device, place, layout.parts() * (layout.part_bytes() + 16));
        Self { device: device.clone(), arena, layout, packing: None }
    }

    fn on_host(device: &Device, shape: Shape) -> Self {
        Self::plain(device, Place::Pageable, shape, order::OPERATIONAL)
    }

    /// Mostly like KV, but with stretches of zeros and of any bits.
    fn random(device: &Device, shape: Shape, element: Element, random: &mut Rng) -> Self {
        let (cache, mut values) = (Self::on_host(device, shape), Vec::new());
        while values.len() < cache.layout.part_bytes() / 2 {
            let kind = random.u8(..12);
            values.extend((0..random.usize(1..1500)).map(|_| {
                let value = (random.f32() - random.f32()) * 4.0;
                match (kind, element) {
                    (0, _) => 0,
                    (1, _) => random.u16(..),
                    _ if random.u8(..100) == 0 => random.u16(..),
                    (_, Element::F16) => f16::from_f32(value).to_bits(),
                    _ => bf16::from_f32(value).to_bits(),
                }
            }));
        }
        values.truncate(cache.layout.part_bytes() / 2);
        device.write(cache.arena.memory(), bytemuck::cast_slice(&values)).unwrap();
        cache
    }

    fn packed(&self, place: Place, packing @ (codec, element): (Codec, Element)) -> Self {
        let bytes = BLOCKS * self.pool().packed_block_bytes(codec, element).unwrap();
        let (device, layout) =
            (self.device.clone(), Layout::new(self.layout.shape(), order::OPERATIONAL).unwrap());
        let packed = Self {
            arena: Arena::new(&device, place, bytes),
            device,
            layout,
            packing: Some(packing),
        };
        let on_host = Self {
            arena: Arena::new(&self.device, Place::Pageable, bytes),
            device: self.device.clone(),
            layout: packed.layout.clone(),
            ..packed
        };
        run(permute(&self.pool(), &on_host.pool()));
        run(permute(&on_host.pool(), &packed.pool()));
        packed
    }

    fn copied(&self, place: Place, order: &str) -> Self {
        let copy = Self::plain(&self.device, place, self.layout.shape(), order);
        run(permute(&self.pool(), &copy.pool()));
        copy
    }

    fn pool(&self) -> Pool<'_> {
        let (layout, bytes) = (self.layout.clone(), self.layout.part_bytes());
        let Some((codec, element)) = self.packing else {
            // Out of order, so that the parts need a table.
            let place = |part: usize| if part < 2 && layout.parts() > 2 { 1 - part } else { part };
            let parts = Vec::from_iter(
                (0..layout.parts()).map(|part| self.arena.at(place(part) * (bytes + 16), bytes)),
            );
            return Pool::new(&self.device, layout, parts).unwrap();
        };
        let empty = Layout::new(Shape { blocks: 0, ..layout.shape() }, order::OPERATIONAL).unwrap();
        let model = Pool::new(&self.device, empty, [Memory::new::<u8>(&[])]).unwrap();
        Pool::packed(&model, codec, element, BLOCKS, self.arena.memory()).unwrap()
    }

    /// The bytes in use of each block, in the stored order.
    fn blocks(&self) -> Vec<Vec<u8>> {
        let copy = self.packing.is_none().then(|| self.copied(Place::Pageable, order::OPERATIONAL));
        let (cache, bytes) = (copy.as_ref().unwrap_or(self), self.pool().block_bytes());
        let used = |block| cache.arena.at(block * bytes, cache.pool().used_bytes(block).unwrap());
        (0..BLOCKS).map(|block| self.device.read(used(block)).unwrap()).collect()
    }
}

fn run(transfer: Transfer) {
    transfer.plan(&Options::new()).unwrap().run().unwrap();
}

fn random_shape(random: &mut Rng) -> Shape {
    Shape {
        layers: random.usize(1..4),
        kv: random.usize(1..3),
        tokens: *random.choice(&[16, 16, 32, 1, 21]).unwrap(),
        heads: random.usize(1..4),
        dim: *random.choice(&[64, 128, 72, 13]).unwrap(),
        ..SMALL
    }
}

pub fn every_route_gives_the_cpu_s_bytes(device: &Device) {
    let places: &[[Place; 2]] = match device.info() {
        None => &[[Place::Pageable; 2]],
        Some(_) => &[
            [Place::Device, Place::Pinned],
            [Place::Device, Place::Registered],
            [Place::Device, Place::Pageable],
            [Place::Device, Place::Device],
            [Place::Pinned, Place::Device],
            [Place::Pinned, Place::Pinned],
        ],
    };
    let mut taken = HashSet::new();
    for (seed, mut random) in seeds(60) {
        let packing @ (_, element) = PACKINGS[seed as usize % PACKINGS.len()];
        let [plain_place, packed_place] = places[seed as usize % places.len()];
        let shape = random_shape(&mut random);
        let other = Shape { layers: random.usize(1..4), heads: random.usize(1..4), ..shape };
        let shapes = [shape, if random.bool() { shape } else { other }];
        let [plain, stored] =
            shapes.map(|shape| Cache::random(device, shape, element, &mut random));
        let [layers, heads] = [Axis::Layer, Axis::Head].map(|axis| {
            let extents = shapes.map(|shape| shape.extent(axis));
            let count = random.usize(1..=2 * extents[0]).min(extents[0]).min(extents[1]);
            extents.map(|extent| random.usize(..=extent - count)).map(|first| first..first + count)
        });
        let (pairs, by_layer) = (random.usize(1..=BLOCKS), random.u8(..3) == 0);
        let ids = [(); 2].map(|()| {
            let mut ids = Vec::from_iter(0..BLOCKS);
            random.shuffle(&mut ids);
            ids[..pairs].to_vec()
        });
        let describe = |caches: [&Cache; 2], from: usize, options: &Options| {
            let ([src, dst], to) = ([caches[from].pool(), caches[1 - from].pool()], 1 - from);
            let moved = transfer(&src, &dst, &ids[from], &ids[to])
                .src_layers(layers[from].clone())
                .dst_layers(layers[to].clone())
                .src_heads(heads[from].clone())
                .dst_heads(heads[to].clone());
            if by_layer { moved.by_layer() } else { moved }.plan(options)?.run()
        };

        let order = *random.choice(&ORDERS).unwrap();
        for route in [Route::Auto, Route::Staged, Route::Kernel] {
            let block_bytes = stored.pool().packed_block_bytes(packing.0, element).unwrap();
            let options = via(route).staging_bytes(4 * block_bytes * random.usize(1..4));
            let options = if random.bool() { options } else { options.max_sms(random.u32(1..3)) };
            let (ours, packed) =
                (plain.copied(plain_place, order), stored.packed(packed_place, packing));
            let context = (seed, route, packing, order, shapes);
            match describe([&ours, &packed], 0, &options) {
                Err(Error::RouteUnavailable { .. }) if route != Route::Auto => continue,
                result => taken.insert(result.unwrap()),
            };
            let expected = stored.copied(Place::Pageable, order::OPERATIONAL);
            describe([&plain, &expected], 0, &Options::new()).unwrap();
            let expected_packed = expected.packed(Place::Pageable, packing);
            assert!(packed.blocks() == expected_packed.blocks(), "packing {context:?}");

            let (unpacked, before) = (expected, Cache::random(device, shape, element, &mut random));
            run(permute(&expected_packed.pool(), &unpacked.pool()));
            let ours = before.copied(plain_place, order);
            describe([&ours, &packed], 1, &options).unwrap();
            describe([&before, &unpacked], 1, &Options::new()).unwrap();
            assert!(ours.blocks() == before.blocks(), "unpacking {context:?}");
        }
    }
    let expected = if device.info().is_some() { 3 } else { 1 };
    assert!(taken.len() == expected || std::env::var_os("KVFERRY_SEEDS").is_some(), "{taken:?}");
}

pub fn ids_on_the_device_in_a_graph(device: &Device) {
    let (values, stream) = (
        Cache::random(device, SMALL, Element::Bf16, &mut Rng::with_seed(0)),
        device.stream().unwrap(),
    );
    let zeros = Cache::on_host(device, SMALL);
    device.write(zeros.arena.memory(), &vec![0; zeros.layout.part_bytes()]).unwrap();
    for route in [Route::Kernel, Route::Staged] {
        let [src, dst] =
            [&values, &zeros].map(|cache| cache.copied(Place::Device, order::VLLM_LBNHC));
        let packed = zeros.packed(Place::Pinned, PACKINGS[0]);
        let (from, to) = (upload(device, &[0i32; 4]), upload(device, &[0i64; 4]));
        let pack = transfer(&src.pool(), &packed.pool(), Ids::on_device_i32(&from), [0, 1, 2, 3]);
        let unpack =
            transfer(&packed.pool(), &dst.pool(), 0..4, Ids::on_device_i64(&to)).padding_id(0);
        let plans = [pack.plan(&Options::new()).unwrap(), unpack.plan(&via(route)).unwrap()];
        let graph = Graph::capture(device, &plans).unwrap();
        for (sources, targets, complaint) in [
            ([4, 2, 0, 9], [1, 3, 0, 0], "the source block id at position 3 is 9"),
            (
                [4, 2, 1, 0],
                [1, 3, 1 << 32, 4],
                "the destination block id at position 2 is 4294967296",
            ),
        ] {
            device.write(&from, bytemuck::bytes_of::<[i32; 4]>(&sources)).unwrap();
            device.write(&to, bytemuck::bytes_of::<[i64; 4]>(&targets)).unwrap();
            assert_refused(stream.scope(|scope| scope.replay(&graph)), complaint);
        }
        let (sent, none) = (values.blocks(), zeros.blocks().remove(0));
        assert!(dst.blocks().iter().eq([&none, &sent[4], &none, &sent[2], &sent[0]]), "{route}");
    }
}

pub fn damage_is_named_and_stays_in_bounds(device: &Device) {
    let places =
        if device.info().is_some() { [Place::Device, Place::Pinned] } else { [Place::Pageable; 2] };
    let ones = Cache::on_host(device, SMALL);
    device.write(ones.arena.memory(), &[0x80, 0x3f].repeat(ones.layout.part_bytes() / 2)).unwrap();
    let routes: &[Route] =
        if device.info().is_some() { &[Route::Kernel, Route::Staged] } else { &[Route::Cpu] };
    for (offset, byte, complaint) in [
        (
            0,
            b'X',
            "the signature in the packed block at position 1 is \"XVFP\", but must be \"KVFP\"",
        ),
        (4, 2, "the version in the packed block at position 1 is 2, but must be 1"),
        (5, 3, "is int4, but must be lossless"),
        (6, 1, "is f16, but must be bf16"),
        (11, 1, "the length in"),
        (12, 32, "the number of tokens in the packed block at position 1 is 32, but must be 16"),
        (22, 128, "the shape of the values in the packed block at position 1 is 2 heads of 128"),
        (26, 3, "is number 0 of 3, but must be number 0 of 2"),
        (32 + 1536, 250, "the first exponent of a tile in the packed block at position 1 is 250"),
        (32 + 1537, 200, "the count of escapes in a tile in the packed block at position 1 is 200"),
    ] {
        let packed = ones.packed(places[1], PACKINGS[0]);
        device
            .write(packed.arena.at(3 * packed.pool().block_bytes() + offset, 1), &[byte])
            .unwrap();
        assert_eq!(packed.pool().used_bytes(3).is_err(), offset < 32);
        for &route in routes {
            let dst = Cache::plain(device, places[0], SMALL, order::OPERATIONAL);
            let (before, plan) = (
                dst.blocks(),
                transfer(&packed.pool(), &dst.pool(), [0, 3], [0, 1]).plan(&via(route)),
            );
            assert_refused(plan.unwrap().run(), complaint);
            let after = dst.blocks();
            assert!(
                after[0] == ones.blocks()[0] && after[1][..128] == before[1][..128],
                "{complaint}"
            );
        }
    }

    // The last block ends where its memory does.
    for (seed, mut random) in seeds(30) {
        let packed = ones.packed(places[1], PACKINGS[seed as usize % PACKINGS.len()]);
        let mut bytes = device.read(packed.arena.memory()).unwrap();
        let layer_bytes =
            u32::from_le_bytes(bytes[8..12].try_into().unwrap()) as usize / SMALL.layers;
        for (at, byte) in bytes
            .chunks_mut(packed.pool().block_bytes())
            .flat_map(|block| block.iter_mut().enumerate())
        {
            if at % layer_bytes >= 32 && random.u64(..30) <= seed {
                *byte = *random.clone().choice(&[0, 0xff, random.u8(..)]).unwrap();
            }
        }
        device.write(packed.arena.memory(), &bytes).unwrap();
        let dst = Cache::plain(device, places[0], SMALL, order::OPERATIONAL);
        let result = permute(&packed.pool(), &dst.pool())
            .plan(&via(routes[seed as usize % routes.len()]))
            .unwrap()
            .run();
        assert!(matches!(result, Ok(_) | Err(Error::BadBlock { .. })), "{seed}: {result:?}");
        let end = dst.layout.part_bytes();
        assert_eq!(device.read(dst.arena.at(end, 16)).unwrap(), dst.arena.initial[end..], "{seed}");
    }
}

pub fn what_a_packed_pool_cannot_do(device: &Device) {
    let cache = Cache::on_host(device, SMALL);
    let [first, second, other] = [1, 1, 3].map(|at| cache.packed(Place::Pageable, PACKINGS[at]));
    let wide = Cache::on_host(device, Shape { dim: 128, ..SMALL });
    let split = Cache::plain(device, Place::Pageable, SMALL, "block layer kv head dim=8 token dim");
    let (plain, packed, before) = (cache.pool(), first.pool(), first.blocks());
    for (moved, complaint) in [
        (transfer_tokens(&plain, &packed, [0], [0]), "is single tokens, but must be whole blocks"),
        (transfer_tokens(&second.pool(), &packed, [0], [0]), "is single tokens"),
        (transfer(&packed, &packed, [0], [1]).in_place(), "in_place is set"),
        (transfer(&plain, &packed, [0, 1], [2, 2]), "overlaps"),
        (transfer(&plain, &packed, [0], [BLOCKS]), "is 5, but must be from 0 to 4"),
        (permute(&wide.pool(), &packed), "extent of dim in layer 0 is 64, but must be 128"),
        (permute(&split.pool(), &packed), "the source's dim axis is split in two"),
        (
            permute(&other.pool(), &packed),
            "the codec in the destination pool is int8, but must be int4",
        ),
        (permute(&second.pool(), &packed).layers(0..1), "between two packed pools"),
    ] {
        assert_refused(moved.plan(&Options::new()), complaint);
    }
    assert_refused(permute(&plain, &packed).plan(&via(Route::CopyEngine)), "cannot pack");
    assert_refused(Pool::join(&[plain.clone(), packed.clone()]), "pool 1 is packed as int8");
    assert_refused(Pool::like(&packed, 1, cache.arena.memory()), "is packed as int8");
    assert_refused(plain.packed_block_bytes(Codec::Int8, Element::F32), "must be f16 or bf16");
    let inside = Pool::packed(&plain, Codec::Int8, Element::Bf16, 1, cache.arena.memory()).unwrap();
    assert_refused(transfer(&plain, &inside, [4], [0]).plan(&Options::new()), "overlaps");
    assert!(first.blocks() == before);
}
