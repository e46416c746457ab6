//! Pools of layers that differ, share a cache or are joined, and the pools that are like them.

use std::collections::HashSet;

use fastrand::Rng;
use kvferry::validate::Trial;
use kvferry::{
    Axis, Device, Ids, Layout, Options, Pool, Route, Shape, Transfer, order, transfer,
    transfer_tokens,
};

use crate::support::mixed::{Cache, Model};
use crate::support::pools::{Move, SMALL, check_routes, pool};
use crate::support::{Arena, Place, assert_refused, directions, seeds, upload, via};

const BLOCKS: usize = 7;

fn random_cache(device: &Device, place: Place, model: &Model, random: &mut Rng) -> Cache {
    match random.u8(..4) < if place == Place::Device { 1 } else { 3 } {
        true => Cache::stored(device, place, model, BLOCKS),
        false => Cache::separate(device, place, model, BLOCKS, random),
    }
}

fn check(device: &Device, directions: &[[Place; 2]], count: u64) -> HashSet<Route> {
    let mut taken = HashSet::new();
    for (seed, mut random) in seeds(count) {
        let (places, model) =
            (directions[seed as usize % directions.len()], Model::random(&mut random));
        let by_token = random.u8(..3) == 0;
        let models = [
            model.clone(),
            Model { tokens: if by_token { random.usize(1..5) } else { model.tokens }, ..model },
        ];
        let [src, dst] =
            [0, 1].map(|side| random_cache(device, places[side], &models[side], &mut random));
        let (id_tokens, pairs) =
            (if by_token { 1 } else { models[0].tokens }, random.usize(1..=BLOCKS));
        let ids = models.each_ref().map(|model| {
            let mut ids = Vec::from_iter(0..BLOCKS * model.tokens / id_tokens);
            if random.u8(..4) != 0 {
                random.shuffle(&mut ids);
            }
            ids[..pairs].to_vec()
        });
        let first = if random.bool() { 0 } else { random.usize(..models[0].layers()) };
        let layers = first..if random.bool() {
            models[0].layers()
        } else {
            random.usize(first..=models[0].layers())
        };
        let heads = (random.u8(..4) == 0).then(|| [random.usize(..2), random.usize(..2)]);
        let slots = (0..pairs * id_tokens)
            .map(|at| ids.each_ref().map(|ids| ids[at / id_tokens] * id_tokens + at % id_tokens));
        let pieces = src.pieces(&dst, &Vec::from_iter(slots), layers.clone(), heads);
        let (trial, by_layer) =
            (Trial::new(&src.specimen, &dst.specimen, pieces), random.u8(..3) == 0);

        let tables = device.info().map(|_| ids.each_ref().map(|ids| upload(device, ids)));
        let pools = [src.pool(), dst.pool()];
        let describe = |[from, to]: [Ids<'static>; 2]| {
            let describe = if by_token { transfer_tokens } else { transfer };
            let mut moved: Transfer =
                describe(&pools[0], &pools[1], from, to).layers(layers.clone());
            if let Some([from, to]) = heads {
                moved = moved.src_heads(from..from + 1).dst_heads(to..to + 1);
            }
            if by_layer { moved.by_layer() } else { moved }
        };
        let options =
            Options::new().staging_bytes(*random.choice(&[4096, 20_000, 1 << 20]).unwrap());
        let moved = describe(ids.each_ref().map(Ids::from));
        taken.extend(check_routes(device, places, &trial, &options, (seed, &models), |options| {
            moved.clone().plan(options)
        }));
        if let Some(tables) = tables.as_ref().filter(|_| !places.contains(&Place::Pageable)) {
            // SAFETY: the tables outlive the run.
            let on_device = tables.each_ref().map(|table| unsafe {
                kvferry::Memory::from_raw(table.memory().as_ptr(), 8 * pairs)
            });
            let plan = describe(on_device.map(Ids::on_device_i64)).plan(&options).unwrap();
            assert_eq!(trial.verify(|| plan.run()), Ok(Route::Kernel), "seed {seed}");
        }
    }
    taken
}

pub fn between_any_memory(device: &Device) {
    let link = [[Place::Device, Place::Pinned], [Place::Pinned, Place::Device]];
    let taken = check(device, &Vec::from_iter(directions().chain(link.repeat(8))), 160);
    assert!(std::env::var_os("KVFERRY_SEEDS").is_some() || taken.contains(&Route::Staged));
}

pub fn on_the_host(device: &Device) {
    assert!(check(device, &[[Place::Pageable; 2]], 100).contains(&Route::Cpu));
}

/// Five layers of one shape and then one of another, twice.
fn two_shapes() -> Model {
    let layer = |layer| vec![if layer % 6 == 5 { [2, 512, 2] } else { [8, 256, 2] }; 2];
    Model { tokens: 4, shares_caches: false, rows: vec![(0..12).map(layer).collect()] }
}

/// Neither shape alone has runs on the host that are long enough for a copy engine.
pub fn two_shapes_are_staged_as_whole_blocks(device: &Device) {
    let (model, mut random) = (two_shapes(), Rng::with_seed(2));
    let caches = [
        Cache::separate(device, Place::Device, &model, 30, &mut random),
        Cache::stored(device, Place::Pinned, &model, 30),
    ];
    let ids = [7, 11].map(|step| Vec::from_iter((0..28).map(|id| id * step % 30)));
    for (from, to) in [(0, 1), (1, 0)] {
        let (src, dst) = (&caches[from], &caches[to]);
        src.specimen.reset().unwrap();
        let slots = Vec::from_iter(
            (0..28 * 4).map(|at| [from, to].map(|side| ids[side][at / 4] * 4 + at % 4)),
        );
        let plan =
            transfer(&src.pool(), &dst.pool(), &ids[from], &ids[to]).plan(&Options::new()).unwrap();
        let can_batch = Device::has_batch_copy();
        assert_eq!(plan.route(), if can_batch { Route::Staged } else { Route::Kernel }, "{plan}");
        Trial::new(&src.specimen, &dst.specimen, src.pieces(dst, &slots, 0..12, None))
            .verify(|| plan.run())
            .unwrap();
    }
}

/// Each layer's event must cover both shapes, and every joined pool.
pub fn each_layer_arrives_whole(device: &Device) {
    let mut model = two_shapes();
    model.rows.push(vec![vec![[1, 132, 1]]; 9]);
    let (src, stream) = (Cache::stored(device, Place::Device, &model, 3), device.stream().unwrap());
    let dst = Cache::separate(device, Place::Pinned, &model, 3, &mut Rng::with_seed(2));
    let (events, slots) =
        ([(); 12].map(|()| device.event().unwrap()), [0, 1, 2, 3].map(|token| [8 + token, token]));
    let noise = device.read(src.specimen.memory()).unwrap();
    for route in [Route::Kernel, Route::Staged, Route::CopyEngine] {
        dst.specimen.reset().unwrap();
        let plan =
            transfer(&src.pool(), &dst.pool(), [2], [0]).by_layer().plan(&via(route)).unwrap();
        let check = |layer: usize| {
            for piece in src.pieces(&dst, &slots, 0..layer + 1, None) {
                // SAFETY: it is live host memory, and the event says that its one writer is done.
                let found = unsafe {
                    std::slice::from_raw_parts(
                        dst.specimen.memory().as_ptr().add(piece.dst),
                        piece.bytes,
                    )
                };
                assert!(*found == noise[piece.src..][..piece.bytes], "layer {layer} by {route}");
            }
        };
        let run = stream.scope(|scope| {
            scope.enqueue_layers(&plan, &events)?;
            (0..12).try_for_each(|layer| events[layer].synchronize().map(|()| check(layer)))
        });
        run.unwrap();
    }
}

pub fn split_axes(device: &Device) {
    let shape = Shape { heads: 6, ..SMALL };
    let places =
        if device.info().is_some() { [Place::Device, Place::Pinned] } else { [Place::Pageable; 2] };
    let (unified, by_kernel_block) =
        (order::sglang_page_unified(3), "layer | block token=2 head token kv dim");
    for orders in [
        [order::VLLM_LBNHC, &unified],
        [by_kernel_block, &unified],
        ["layer kv | block head dim=4 token dim", by_kernel_block],
    ] {
        let pools = [0, 1].map(|side| pool(device, places[side], shape, orders[side]));
        for (from, to) in [(0, 1), (1, 0)] {
            pools[from].specimen().reset().unwrap();
            let whole = Move::blocks(&pools[from], &pools[to], &[5, 0, 3], &[1, 7, 2]);
            for moved in [whole.clone(), Move { heads: [1..4, 3..6], ..whole }] {
                moved.check(device, [places[from], places[to]], &Options::new(), orders);
            }
        }
    }
    let split = pool(device, places[0], shape, by_kernel_block);
    let moved = Move::tokens(&split, &split, &[0], &[1]).transfer();
    assert_refused(moved.plan(&Options::new()), "the source's token axis is split in two");
}

pub fn mistakes_name_their_layer(device: &Device) {
    let (model, options) = (
        Model { tokens: 2, shares_caches: false, rows: vec![vec![vec![[2, 8, 2]; 2]; 3]] },
        Options::new(),
    );
    let cache = |model: &Model| Cache::stored(device, Place::Pageable, model, 2);
    let changed = |change: fn(&mut Model)| {
        let mut other = model.clone();
        change(&mut other);
        cache(&other)
    };
    let src = cache(&model);
    for (dst, complaint) in [
        (
            changed(|model| model.rows[0][1][1][1] = 4),
            "extent of dim in the values of layer 1 is 4, but must be 8",
        ),
        (
            changed(|model| model.rows[0][2][0][0] = 1),
            "destination heads in the keys of layer 2 is 1, but must be 2",
        ),
        (changed(|model| model.rows[0][0][0][2] = 1), "element size in the keys of layer 0 is 1"),
        (
            changed(|model| model.rows.push(model.rows[0].clone())),
            "pools joined in the destination is 2, but must be 1",
        ),
    ] {
        assert_refused(transfer(&src.pool(), &dst.pool(), [0], [0]).plan(&options), complaint);
        dst.specimen.check(&dst.specimen, &[]).unwrap();
    }
    let (plain, longer) = (src.pool(), changed(|model| model.tokens = 3));
    assert_refused(Pool::concat(Axis::Head, std::slice::from_ref(&plain)), "must be layer or kv");
    assert_refused(
        Pool::concat(Axis::Layer, &[plain.clone(), longer.pool()]),
        "token in pool 1 is 3, but must be 2",
    );
    assert_refused(Pool::join(&[]), "the number of pools is 0");
    assert_refused(
        Pool::like(&plain, 3, src.specimen.memory()),
        "3 blocks of 384 bytes is 832, but must be from 1152",
    );

    let (arena, layout) = (
        Arena::new(device, Place::Pageable, 1024),
        Layout::new(plain.shape(), order::VLLM_LBNHC).unwrap(),
    );
    let overlapping =
        Pool::new(device, layout, [0, 512, 700].map(|start| arena.at(start, 256))).unwrap();
    assert_refused(
        transfer(&plain, &overlapping, 0..2, 0..2).plan(&options),
        "layers 1 and 2 share memory",
    );
    arena.assert_untouched();
}

/// Written by NumPy from the documented order. Element `n` of each array is `n` plus its number
/// times 1,000, with blocks outermost.
pub fn the_stored_sample_opens(device: &Device) {
    let sample = include_bytes!("../../samples/block-format-1.bin");
    let rows = vec![vec![vec![[2, 3, 2], [2, 2, 2]], vec![[1, 4, 2]; 2]], vec![vec![[1, 5, 2]]; 2]];
    let model = Model { tokens: 2, shares_caches: false, rows };
    let dst = Cache::separate(device, Place::Pageable, &model, 2, &mut Rng::with_seed(2));
    let stored = Pool::like(&dst.pool(), 2, kvferry::Memory::new(sample)).unwrap();
    assert_eq!((kvferry::BLOCK_FORMAT, 2 * stored.block_bytes()), (1, sample.len()));
    transfer(&stored, &dst.pool(), 0..2, 0..2).plan(&Options::new()).unwrap().run().unwrap();

    let found = device.read(dst.specimen.memory()).unwrap();
    let in_order = dst.pieces(&dst, &[0, 1, 2, 3].map(|slot| [slot; 2]), 0..2, None);
    let found = in_order.iter().flat_map(|piece| &found[piece.dst..][..piece.bytes]).copied();
    let rows = model.rows.iter().flatten().flatten().zip(0u16..);
    let expected = rows.flat_map(|([heads, dim, _], array)| {
        (0..(4 * heads * dim) as u16).map(move |n| 1000 * array + n)
    });
    assert!(found.eq(expected.flat_map(u16::to_le_bytes)));
}
