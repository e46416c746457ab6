//! Packed pools. The Python tests hold the CPU's bytes to the specification, and these hold every
//! layout and route to the CPU's bytes.

use std::collections::HashSet;

use fastrand::Rng;
use half::{bf16, f16};
use kvferry::{
    Axis, Codec, Device, Element, Error, Fp8, Graph, Ids, Layout, Memory, Options, PackedLayout,
    Pool, Route, Shape, Transfer, order, permute, transfer, transfer_tokens,
};
use kvferry_kernels::elementwise::floats::to_fp8;

use crate::support::{Arena, Place, assert_refused, seeds, upload, via};

const BLOCKS: usize = 5;
const SMALL: Shape =
    Shape { blocks: BLOCKS, layers: 2, kv: 2, tokens: 16, heads: 2, dim: 64, element_bytes: 2 };
const E4M3: Element = Element::Fp8(Fp8::E4M3);
const E5M2: Element = Element::Fp8(Fp8::E5M2);
/// Their number is prime, so that seeds pair each with every place.
const PACKINGS: [(Codec, Element); 11] = [
    (Codec::Lossless, Element::Bf16),
    (Codec::Int8, Element::Bf16),
    (Codec::Int8, Element::F16),
    (Codec::Int4, Element::Bf16),
    (Codec::Int4, Element::F16),
    (Codec::Lossless, Element::F16),
    (Codec::Lossless, E4M3),
    (Codec::Lossless, E5M2),
    (Codec::Int4, E4M3),
    (Codec::Int4, E5M2),
    (Codec::Lossless, Element::Bf16),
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
        let (cache, mut bytes) = (Self::on_host(device, shape), Vec::new());
        while bytes.len() < cache.layout.part_bytes() {
            let (kind, scale) = (random.u8(..24), 2f32.powi(random.i32(-3..4)));
            for _ in 0..shape.dim * random.usize(1..24) {
                let value = (random.f32() - random.f32()) * scale;
                let bits = match (kind, element) {
                    (0 | 1, _) => 0,
                    (2, _) => random.u16(..),
                    (3..6, _) if random.u8(..100) == 0 => random.u16(..),
                    _ if random.u16(..500) == 0 => 0,
                    (_, Element::F16) => f16::from_f32(value).to_bits(),
                    (_, Element::Bf16) => bf16::from_f32(value).to_bits(),
                    _ => to_fp8(element == E5M2, value) as u16,
                };
                bytes.extend(&bits.to_le_bytes()[..element.bytes()]);
            }
        }
        device.write(cache.arena.memory(), &bytes[..cache.layout.part_bytes()]).unwrap();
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

fn random_shape(random: &mut Rng, element: Element) -> Shape {
    Shape {
        layers: random.usize(1..4),
        kv: random.usize(1..3),
        tokens: *random.choice(&[16, 16, 16, 32, 31, 1]).unwrap(),
        heads: random.usize(1..4),
        dim: *random.choice(&[64, 64, 128, 120, 123, 13, 320]).unwrap(),
        element_bytes: element.bytes(),
        ..SMALL
    }
}

/// Of a plain pool and a packed one.
fn usual_places(device: &Device) -> [Place; 2] {
    if device.info().is_some() { [Place::Device, Place::Pinned] } else { [Place::Pageable; 2] }
}

fn usual_routes(device: &Device) -> &'static [Route] {
    if device.info().is_some() { &[Route::Kernel, Route::Staged] } else { &[Route::Cpu] }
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
    for (seed, mut random) in seeds(66) {
        let packing @ (_, element) = PACKINGS[seed as usize % PACKINGS.len()];
        let [plain_place, packed_place] = places[seed as usize % places.len()];
        let shape = random_shape(&mut random, element);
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
    let (places, routes) = (usual_places(device), usual_routes(device));
    let ones = Cache::on_host(device, SMALL);
    device.write(ones.arena.memory(), &[0x80, 0x3f].repeat(ones.layout.part_bytes() / 2)).unwrap();
    for (offset, byte, complaint) in [
        (
            0,
            b'X',
            "the signature in the packed block at position 1 is \"XVFP\", but must be \"KVFP\"",
        ),
        (4, 3, "the version in the packed block at position 1 is 3, but must be 2"),
        (5, 3, "is int4, but must be lossless"),
        (8, 3, "the number of layers in the packed block at position 1 is 3, but must be 2"),
        (12, 9, "is 9, but must be 8, so the block has another shape"),
        (16, 2, "the checksum of a tile in the packed block at position 1 is"),
        (60, 1, "is 0x00000001, but must be 0x00000000, so the block is damaged"),
        (64, 32, "the number of tokens in the packed block at position 1 is 32, but must be 16"),
        (74, 128, "the shape of the values in the packed block at position 1 is 2 heads of 128"),
        (76, 1, "is f16 coded losslessly, but must be bf16 coded losslessly"),
        (96 + 1200, 7, "so the block is damaged or was cut short"),
    ] {
        let packed = ones.packed(places[1], PACKINGS[0]);
        device
            .write(packed.arena.at(3 * packed.pool().block_bytes() + offset, 1), &[byte])
            .unwrap();
        assert_eq!(packed.pool().used_bytes(3).is_err(), matches!(offset, 0..16 | 64..96));
        for &route in routes {
            let dst = Cache::plain(device, places[0], SMALL, order::OPERATIONAL);
            let (before, plan) = (
                dst.blocks(),
                transfer(&packed.pool(), &dst.pool(), [0, 3], [0, 1]).plan(&via(route)),
            );
            assert_refused(plan.unwrap().run(), complaint);
            let after = dst.blocks();
            // The padding belongs to the last tile, and all the rest to the first.
            let at = if offset == 60 { after[1].len() - 128 } else { 0 };
            assert!(
                after[0] == ones.blocks()[0] && after[1][at..][..128] == before[1][at..][..128],
                "{complaint}"
            );
        }
    }

    // The last block ends where its memory does.
    for (seed, mut random) in seeds(30) {
        let packing @ (_, element) = PACKINGS[seed as usize % PACKINGS.len()];
        let shape = Shape { element_bytes: element.bytes(), ..SMALL };
        let packed = Cache::random(device, shape, element, &mut random).packed(places[1], packing);
        let mut bytes = device.read(packed.arena.memory()).unwrap();
        for byte in &mut bytes {
            if random.u64(..30) <= seed {
                *byte = *random.clone().choice(&[0, 0xff, random.u8(..)]).unwrap();
            }
        }
        device.write(packed.arena.memory(), &bytes).unwrap();
        let dst = Cache::plain(device, places[0], shape, order::OPERATIONAL);
        let result = permute(&packed.pool(), &dst.pool())
            .plan(&via(routes[seed as usize % routes.len()]))
            .unwrap()
            .run();
        assert!(matches!(result, Err(Error::BadBlock { .. })), "{seed}: {result:?}");
        let end = dst.layout.part_bytes();
        assert_eq!(device.read(dst.arena.at(end, 16)).unwrap(), dst.arena.initial[end..], "{seed}");
    }
}

/// Each type has kernels of its own.
pub fn layers_of_several_types(device: &Device) {
    let ([plain_place, packed_place], mut random) = (usual_places(device), Rng::with_seed(0));
    let elements = [Element::Bf16, E4M3, Element::Integer(2), Element::F16];
    let mut draw = |element: Element| {
        let shape = Shape { element_bytes: element.bytes(), ..SMALL };
        Cache::random(device, shape, element, &mut random)
    };
    let (sent, before) = (elements.map(&mut draw), elements.map(&mut draw));
    let round_trip = |codec, [place, packed_place]: [Place; 2], route, by_layer| {
        let caches = [&sent, &before]
            .map(|all| all.each_ref().map(|own| own.copied(place, order::VLLM_LBNHC)));
        let [src, dst] = caches.each_ref().map(|all| {
            let typed = all
                .iter()
                .zip(elements)
                .map(|(own, element)| own.pool().with_element(element).unwrap());
            Pool::concat(Axis::Layer, &Vec::from_iter(typed)).unwrap()
        });
        let layout = PackedLayout::with_exact_layers(&src, codec, &[1]).unwrap();
        let memory = Arena::new(device, packed_place, BLOCKS * layout.block_bytes());
        let packed = layout.pool(BLOCKS, memory.memory()).unwrap();
        for moved in [permute(&src, &packed), permute(&packed, &dst)] {
            if by_layer { moved.by_layer() } else { moved }
                .plan(&via(route))
                .unwrap()
                .run()
                .unwrap();
        }
        caches[1].each_ref().map(Cache::blocks)
    };
    for codec in [Codec::Lossless, Codec::Int8, Codec::Int4] {
        let expected = round_trip(codec, [Place::Pageable; 2], Route::Cpu, false);
        assert!(
            expected[2] == sent[2].blocks()
                && (expected[1] == sent[1].blocks()) == (codec != Codec::Int4)
        );
        for (&route, by_layer) in
            usual_routes(device).iter().flat_map(|route| [(route, false), (route, true)])
        {
            assert!(
                round_trip(codec, [plain_place, packed_place], route, by_layer) == expected,
                "{codec} by {route}"
            );
        }
    }
}

/// Blocks that overflow and blocks that shrink take each other's places, many times over.
pub fn a_spill_area_is_shared_and_taken_back(device: &Device) {
    let ([plain_place, packed_place], routes) = (usual_places(device), usual_routes(device));
    let mut random = Rng::with_seed(0);
    for (element, place) in [(Element::Bf16, packed_place), (E4M3, plain_place)] {
        let shape = Shape { element_bytes: element.bytes(), ..SMALL };
        let noise = Cache::plain(device, plain_place, shape, order::OPERATIONAL);
        let ones = Cache::plain(device, plain_place, shape, order::OPERATIONAL);
        device
            .write(
                noise.arena.memory(),
                &Vec::from_iter((0..noise.layout.part_bytes()).map(|_| random.u8(..))),
            )
            .unwrap();
        device.write(ones.arena.memory(), &vec![0x3f; ones.layout.part_bytes()]).unwrap();
        let [noisy, calm] =
            [&noise, &ones].map(|cache| cache.pool().with_element(element).unwrap());
        let memory = Arena::new(device, place, 300 * calm.block_bytes());
        let packed =
            PackedLayout::new(&calm, Codec::Lossless).unwrap().fill(memory.memory()).unwrap();
        let (blocks, dst) =
            (packed.shape().blocks, Cache::plain(device, plain_place, shape, order::VLLM_LBNHC));
        let routes = if place == Place::Device { &routes[..1] } else { routes };
        run(transfer(&calm, &packed, vec![0; blocks], 0..blocks));

        let mut ids = Vec::from_iter(0..blocks);
        for round in 0..8 {
            let options = via(routes[round % routes.len()]);
            let go = |moved: Transfer| {
                if round >= 4 { moved.by_layer() } else { moved }.plan(&options)?.run()
            };
            let used = |blocks| {
                assert_eq!(
                    packed.spill_bytes().unwrap().used,
                    blocks * 8 * [112, 624][element.bytes() - 1]
                )
            };
            random.shuffle(&mut ids);
            for _ in 0..2 {
                go(transfer(&noisy, &packed, 0..BLOCKS, &ids[..BLOCKS])).unwrap();
                used(BLOCKS);
            }
            go(transfer(&packed, &dst.pool(), &ids[..BLOCKS], 0..BLOCKS)).unwrap();
            assert!(dst.blocks() == noise.blocks(), "{element} in round {round}");

            let Err(Error::DoesNotFit { block, .. }) =
                go(transfer(&noisy, &packed, vec![1; 100], &ids[..100]))
            else {
                panic!("a third of the pool cannot overflow");
            };
            assert_refused(
                go(transfer(&packed, &dst.pool(), [block], [0])),
                &format!("block {block} did not fit"),
            );
            go(transfer(&calm, &packed, vec![1; 100], &ids[..100])).unwrap();
            used(0);
        }
    }
}

/// Every tile of a block competes for its area, which starts with whatever the memory held.
pub fn a_block_s_own_spill_area_moves_with_it(device: &Device) {
    let ([plain_place, packed_place], routes) = (usual_places(device), usual_routes(device));
    let (shape, mut random) = (Shape { tokens: 256, ..SMALL }, Rng::with_seed(0));
    let [src, dst] = [order::OPERATIONAL, order::VLLM_LBNHC]
        .map(|order| Cache::plain(device, plain_place, shape, order));
    let typed = src.pool().with_element(Element::Bf16).unwrap();
    let layout = PackedLayout::new(&typed, Codec::Lossless).unwrap().with_spill(0.3).unwrap();
    let width = layout.block_bytes();
    let memory = Arena::new(device, packed_place, 2 * BLOCKS * width);
    let noise = |random: &mut Rng, bytes| Vec::from_iter((0..bytes).map(|_| random.u8(..)));
    device.write(memory.memory(), &noise(&mut random, 2 * BLOCKS * width)).unwrap();
    let packed = layout.pool(2 * BLOCKS, memory.memory()).unwrap();
    for round in 0..4 {
        let go = |moved: Transfer| {
            let moved = if round >= 2 { moved.by_layer() } else { moved };
            moved.plan(&via(routes[round % routes.len()]))?.run()
        };
        let mut bytes = vec![0x3f; src.layout.part_bytes()];
        for tokens in bytes.chunks_mut(16 * shape.heads * shape.dim * 2).skip(round).step_by(8) {
            tokens.copy_from_slice(&noise(&mut random, tokens.len()));
        }
        device.write(src.arena.memory(), &bytes).unwrap();
        go(transfer(&typed, &packed, 0..BLOCKS, 0..BLOCKS)).unwrap();
        let stored = device.read(memory.memory().slice(..BLOCKS * width).unwrap()).unwrap();
        device.write(memory.memory().slice(BLOCKS * width..).unwrap(), &stored).unwrap();
        go(transfer(&packed, &dst.pool(), BLOCKS..2 * BLOCKS, 0..BLOCKS)).unwrap();
        assert!(dst.blocks() == src.blocks(), "in round {round}");
        assert_eq!(packed.spill_bytes().unwrap().used, 2 * bytes.len() / 2048 / 8 * 624);
    }
    device.write(src.arena.memory(), &noise(&mut random, src.layout.part_bytes())).unwrap();
    let refused = transfer(&typed, &packed, [0], [3]).plan(&via(routes[0])).unwrap().run();
    assert!(matches!(refused, Err(Error::DoesNotFit { block: 3, .. })));
}

pub fn files_go_between_any_pools(device: &Device) {
    let folder = tempfile::tempdir().unwrap();
    let (path, [place, _]) = (folder.path().join("kv"), usual_places(device));
    for (seed, mut random) in seeds(12) {
        let (codec, element) = PACKINGS[seed as usize % PACKINGS.len()];
        let shape = Shape { element_bytes: element.bytes(), ..SMALL };
        let (values, tokens) =
            (Cache::random(device, shape, element, &mut random), random.usize(1..=64));
        let page = *random.choice(&[16, 16, 13]).unwrap();
        let before = Cache::random(device, Shape { tokens: page, ..shape }, element, &mut random);
        let loaded = [place, Place::Pageable].map(|place| {
            let [src, dst] = [&values, &before].map(|cache| cache.copied(place, order::VLLM_LBNHC));
            let typed = src.pool().with_element(element).unwrap();
            kvferry::save(&path, &typed, &[4, 0, 2, 1], tokens, (seed != 11).then_some(codec))
                .unwrap();
            assert_eq!(kvferry::load(&path, &dst.pool(), &[1, 3, 0, 2, 4]), Ok(tokens));
            dst.blocks()
        });
        assert!(loaded[0] == loaded[1] && loaded[0] != before.blocks(), "{seed}");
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
    assert_refused(
        plain.packed_block_bytes(Codec::Int8, Element::F32),
        "to pack as f32 is 2, but must be 4",
    );
    assert_refused(
        PackedLayout::new(&plain, Codec::Int4),
        "holds 16-bit integers, but must hold bf16, f16 or FP8",
    );
    let inside = Pool::packed(&plain, Codec::Int8, Element::Bf16, 1, cache.arena.memory()).unwrap();
    assert_refused(transfer(&plain, &inside, [4], [0]).plan(&Options::new()), "overlaps");
    assert!(first.blocks() == before);
}
