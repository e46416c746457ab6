//! Copies between the tested GPU and GPU 0. Each case holds with peer access and without it.

use kvferry::validate::{PoolSpecimen, Trial};
use kvferry::{
    Codec, Device, Element, Graph, Ids, Layout, Memory, Options, PackedLayout, Plan, Pool, Route,
    Shape, Sizes, Transfer, order, permute, transfer,
};

use super::random_transfers::{random_move, random_options, random_shapes};
use crate::support::mixed::{Cache, Model};
use crate::support::pools::{Move, SMALL, check_routes, pool, random_pool};
use crate::support::raw::{Stall, has_peer_access};
use crate::support::reservation::{PAGE, Reservation};
use crate::support::{Arena, Place, assert_refused, scattered, seeds, upload, via};

const NO_ACCESS: &str = "no peer access";

/// The source's GPU and the destination's, each way round.
fn directions(device: &Device) -> [[Device; 2]; 2] {
    let other = Device::open(0).unwrap();
    [[device.clone(), other.clone()], [other, device.clone()]]
}

fn small_pools(gpus: &[Device; 2]) -> [PoolSpecimen; 2] {
    [(&gpus[0], order::VLLM_NHD), (&gpus[1], order::VLLM_HND)]
        .map(|(gpu, order)| pool(gpu, Place::Device, SMALL, order))
}

/// For short pieces.
#[track_caller]
fn assert_auto(plan: &Plan) {
    let (route, words) = match has_peer_access() {
        true => (Route::Kernel, "because with peer access"),
        false => (Route::Staged, "with no peer access, it gathers, copies and scatters"),
    };
    assert!(plan.route() == route && plan.to_string().contains(words), "{plan}");
}

/// On each route, and with each GPU doing the work.
fn check(gpus: &[Device; 2], moved: &Transfer, trial: &Trial, options: &Options, seed: u64) {
    for (doer, other) in [(&gpus[0], &gpus[1]), (&gpus[1], &gpus[0])] {
        for route in [Route::Auto, Route::Staged, Route::Kernel, Route::CopyEngine, Route::Loop] {
            let plan = moved.clone().on(doer).plan(&options.clone().route(route));
            match plan {
                Ok(plan) => {
                    assert!(plan.peers().eq([other.info().unwrap().ordinal]));
                    let result = trial.verify(|| plan.run());
                    result.unwrap_or_else(|error| panic!("{error}: seed {seed}, {plan}"));
                }
                Err(_) if route == Route::Kernel && !has_peer_access() => {
                    assert_refused(plan, NO_ACCESS)
                }
                Err(_) if route == Route::Staged => assert_refused(plan, "a quarter of staging"),
                Err(error) => panic!("{error}: seed {seed}, {route}"),
            }
        }
    }
}

pub fn random_transfers(device: &Device) {
    for (seed, mut random) in seeds(60) {
        let (gpus, random) = (&directions(device)[seed as usize % 2], &mut random);
        let (shapes, by_token) = random_shapes(random);
        let pools = [0, 1].map(|at| random_pool(&gpus[at], Place::Device, shapes[at], random));
        let work = random_move(pools.each_ref(), shapes, by_token, random);
        let moved = if seed % 3 == 0 { work.transfer().by_layer() } else { work.transfer() };
        check(gpus, &moved, &work.trial(), &random_options(random), seed);
    }
}

pub fn mixed_layers(device: &Device) {
    for (seed, mut random) in seeds(12) {
        let (gpus, model) = (&directions(device)[seed as usize % 2], Model::random(&mut random));
        let [src, dst] =
            gpus.each_ref().map(|gpu| Cache::separate(gpu, Place::Device, &model, 3, &mut random));
        let slots = Vec::from_iter((0..model.tokens).map(|at| [2 * model.tokens + at, at]));
        let pieces = src.pieces(&dst, &slots, 0..model.layers(), None);
        let trial = Trial::new(&src.specimen, &dst.specimen, pieces);
        let moved = transfer(&src.pool(), &dst.pool(), [2], [0]);
        check(gpus, &moved, &trial, &Options::new().staging_bytes(4096), seed);
    }
}

/// Such a pool keeps its table of addresses on its own GPU.
pub fn many_parts(device: &Device) {
    for gpus in &directions(device) {
        let shape = Shape { layers: 170, ..SMALL };
        let [src, dst] =
            gpus.each_ref().map(|gpu| pool(gpu, Place::Device, shape, order::VLLM_NHD));
        let work = Move::blocks(&src, &dst, &[5, 1, 2], &[0, 7, 3]);
        check(gpus, &work.transfer(), &work.trial(), &Options::new(), 0);
        let plan = work.transfer().plan(&Options::new()).unwrap();
        assert_auto(&plan);
        assert_eq!(plan.device().info().unwrap().ordinal, gpus[1].info().unwrap().ordinal);
    }
}

const TILES: Shape = Shape { blocks: 4, tokens: 16, dim: 64, ..SMALL };

fn typed(specimen: &PoolSpecimen) -> Pool<'_> {
    specimen.pool().unwrap().with_element(Element::Bf16).unwrap()
}

/// Noise does not shrink, so every tile has an overflow.
pub fn packed_pools(device: &Device) {
    for gpus @ [near, far] in &directions(device) {
        let [src, dst] =
            [order::VLLM_NHD, order::VLLM_HND].map(|order| pool(near, Place::Device, TILES, order));
        let layout = PackedLayout::new(&typed(&src), Codec::Lossless).unwrap();
        let memories = [far, near].map(|gpu| gpu.alloc(4 * layout.block_bytes()).unwrap());
        let [packed, copy] = memories.each_ref().map(|memory| layout.pool(4, memory).unwrap());
        let options = Options::new().staging_bytes(4 * layout.block_bytes());
        let trial = Move::blocks(&src, &dst, &[3, 0, 1], &[1, 2, 0]).trial();
        for doer in gpus {
            let [pack, unpack, as_they_are, unpack_near] = [
                transfer(&typed(&src), &packed, [3, 0, 1], [2, 0, 3]).on(doer),
                transfer(&packed, &typed(&dst), [2, 0, 3], [1, 2, 0]).by_layer().on(doer),
                transfer(&packed, &copy, [2, 0, 3], [0, 3, 1]).on(doer),
                transfer(&copy, &typed(&dst), [0, 3, 1], [1, 2, 0]),
            ]
            .map(|moved| moved.plan(&options).unwrap());
            [&pack, &unpack].into_iter().for_each(assert_auto);
            trial.verify(|| pack.run().and_then(|_| unpack.run())).unwrap();
            trial.verify(|| as_they_are.run().and_then(|_| unpack_near.run())).unwrap();
            far.write(&memories[0], &[0xff; 32]).unwrap();
            assert_refused(unpack.run(), "signature");
        }
    }
}

pub fn spill_areas(device: &Device) {
    let [near, far] = &directions(device)[0];
    let src = pool(near, Place::Device, TILES, order::VLLM_NHD);
    let layout = PackedLayout::new(&typed(&src), Codec::Lossless).unwrap().with_spill(0.1).unwrap();
    let memory = far.alloc(4 * layout.block_bytes()).unwrap();
    let plan = permute(&typed(&src), &layout.pool(4, &memory).unwrap()).plan(&Options::new());
    match has_peer_access() {
        true => assert_refused(plan.unwrap().run(), "spill area"),
        false => assert_refused(plan, "cannot be staged from one GPU to another"),
    }
}

pub fn pairs_and_rows(device: &Device) {
    let options = Options::new().staging_bytes(20_000);
    for gpus in &directions(device) {
        let (pieces, len) = scattered(50, 1152);
        let [src, dst] = gpus.each_ref().map(|gpu| Arena::new(gpu, Place::Device, len));
        let pinned = Arena::new(device, Place::Pinned, len);
        for doer in gpus {
            let pairs = doer.plan_copy(src.pairs(&dst, &pieces), &options).unwrap();
            assert_auto(&pairs);
            pairs.run().unwrap();
            dst.assert_received(&src, &pieces, &pairs);
            dst.reset();

            let rows =
                doer.plan_pitched((src.memory(), 100), (dst.memory(), 70), 33, 400, &options);
            assert_auto(rows.as_ref().unwrap());
            rows.unwrap().run().unwrap();
            let row =
                |at: usize| kvferry::validate::Piece { src: 100 * at, dst: 70 * at, bytes: 33 };
            dst.assert_received(&src, &Vec::from_iter((0..400).map(row)), "rows");
            dst.reset();

            // One call may go in several directions.
            let mut mixed = src.pairs(&dst, &pieces[..9]);
            mixed.extend(src.pairs(&pinned, &pieces[9..20]));
            doer.plan_copy(mixed, &options).unwrap().run().unwrap();
            dst.assert_received(&src, &pieces[..9], "mixed");
            pinned.assert_received(&src, &pieces[9..20], "mixed");
            [&dst, &pinned].into_iter().for_each(Arena::reset);
        }
        let [from, to] = gpus.each_ref().map(|gpu| Arena::new(gpu, Place::Device, 2 << 20));
        let long = device.plan_copy([(from.memory(), to.memory())], &options).unwrap();
        assert_eq!((long.route(), long.run()), (Route::CopyEngine, Ok(Route::Loop)));
        to.assert_holds(&from.initial, &long);
    }
    // Work within the other GPU takes every route but those that need what is lacking.
    let other = Device::open(0).unwrap();
    let (pieces, len) = scattered(5, 100);
    let [src, dst] = [(); 2].map(|()| kvferry::validate::Specimen::new(&other, Place::Device, len));
    let (src, dst) = (src.unwrap(), dst.unwrap());
    let (pairs, trial) = (src.pairs(&dst, &pieces).unwrap(), Trial::new(&src, &dst, pieces));
    let places = [if has_peer_access() { Place::Device } else { Place::Pageable }, Place::Device];
    check_routes(device, places, &trial, &options, "within the other", |options| {
        device.plan_copy(pairs.clone(), options)
    });
}

/// Peer access does not cover memory such as PyTorch's expandable segments.
pub fn mapped_ranges(device: &Device) {
    let (other, reservation) = (Device::open(0).unwrap(), Reservation::new(2));
    (0..2).for_each(|page| reservation.map(page));
    let (cache, bytes) = (reservation.pages(0..2), 1024);
    let shape = Shape { blocks: 2 * PAGE / bytes, ..Shape::mla(0, 1, 1, bytes) };
    let layout = Layout::new(shape, order::OPERATIONAL).unwrap();
    let src = Arena::new(&other, Place::Device, 2 * PAGE);
    let (from, to) = ([9, 3, 4000], [4095, 0, 2047]);
    for shared in 0..if has_peer_access() { 3 } else { 1 } {
        (0..shared).for_each(|page| reservation.share(page, 0));
        device.write(cache, &vec![0; 2 * PAGE]).unwrap();
        let pools = [(&other, src.memory()), (device, cache)]
            .map(|(gpu, memory)| Pool::new(gpu, layout.clone(), [memory]).unwrap());
        let plan = transfer(&pools[0], &pools[1], from, to).on(&other).plan(&Options::new());
        let expected = if shared == 2 { Route::Kernel } else { Route::Staged };
        assert_eq!(plan.unwrap().run(), Ok(expected), "{shared} pages are shared");
        let found = device.read(cache).unwrap();
        for (from, to) in from.into_iter().zip(to) {
            assert_eq!(found[to * bytes..][..bytes], src.initial[from * bytes..][..bytes]);
        }
        let whole = other.plan_copy([(src.memory(), cache)], &via(Route::CopyEngine)).unwrap();
        assert!(whole.run().is_ok() && device.read(cache).unwrap() == src.initial);
    }
}

pub fn ids_and_tables_on_a_gpu(device: &Device) {
    for gpus in &directions(device) {
        let [src, dst] = &small_pools(gpus);
        let work = Move::blocks(src, dst, &[5, 1, 2], &[0, 7, 3]);
        let tables = [0, 1].map(|side| upload(&gpus[side], &work.ids[side]));
        let on_each = work.transfer_with(tables.each_ref().map(Ids::on_device_i64));
        let on_one = work.transfer_with([(&work.ids[0]).into(), Ids::on_device_i64(&tables[1])]);
        for plan in [on_each, on_one].map(|moved| moved.plan(&Options::new())) {
            match has_peer_access() {
                true => assert_eq!(work.trial().verify(|| plan?.run()), Ok(Route::Kernel)),
                false => assert_refused(plan, NO_ACCESS),
            }
        }

        let (pieces, len) = scattered(5, 100);
        let [src, dst] = gpus.each_ref().map(|gpu| Arena::new(gpu, Place::Device, len));
        let (from, to): (Vec<_>, Vec<_>) = src.pairs(&dst, &pieces).into_iter().unzip();
        let address = |memory: &Memory| memory.as_ptr() as usize;
        let tables =
            [from, to].map(|all| upload(&gpus[0], &Vec::from_iter(all.iter().map(address))));
        let [from, to] = tables.each_ref().map(|table| table.memory().as_ptr());
        // SAFETY: the tables list the pieces, and the plan runs only if there is peer access.
        let plan = unsafe {
            let (sizes, options) = (Sizes::Same(100), Options::new());
            gpus[1].plan_copy_device_tables(from.cast(), to.cast(), sizes, 5, &options)
        };
        if has_peer_access() {
            plan.unwrap().run().unwrap();
            dst.assert_received(&src, &pieces, "tables");
        } else {
            assert_refused(plan, NO_ACCESS);
        }
    }
}

/// The source is filled just before on its own stream, and is overwritten there just after.
pub fn both_streams_are_followed(device: &Device) {
    for gpus in &directions(device) {
        let [src, dst] = &small_pools(gpus);
        let [early, late] = [(); 2].map(|()| pool(&gpus[0], Place::Device, SMALL, order::VLLM_NHD));
        let [fill, overwrite] = [&early, &late].map(|from| {
            permute(&from.pool().unwrap(), &src.pool().unwrap()).plan(&Options::new()).unwrap()
        });
        let ids = (&[5, 1, 2][..], &[0, 7, 3][..]);
        let plan = Move::blocks(src, dst, ids.0, ids.1).transfer().plan(&Options::new()).unwrap();
        let [theirs, ours] = gpus.each_ref().map(|gpu| gpu.stream().unwrap());
        let run = || {
            theirs.scope(|source| {
                ours.scope(|destination| {
                    source.enqueue(&fill)?;
                    destination.enqueue_between(&plan, &theirs)?;
                    source.enqueue(&overwrite).and_then(|_| theirs.synchronize())
                })
            })
        };
        Move::blocks(&early, dst, ids.0, ids.1).trial().verify(run).unwrap();
    }
}

pub fn layer_by_layer(device: &Device) {
    let gpus = &directions(device)[1];
    let [src, dst] = &small_pools(gpus);
    let work = Move::blocks(src, dst, &[5, 1, 2], &[0, 7, 3]);
    let plan = work.transfer().by_layer().plan(&Options::new().staging_bytes(4096)).unwrap();
    let (stream, reader) = (device.stream().unwrap(), gpus[0].stream().unwrap());
    let first = Move { layers: [0..1, 0..1], ..work.clone() };
    first.trial().verify(|| plan.layer(0)?.run()).unwrap();
    let last_layer_has_all = stream.scope(|scope| {
        // The first run has made the buffers, so nothing here waits for the GPU.
        let stall = Stall::new(&stream);
        let queued = scope.submit(&plan)?;
        stall.release();
        queued.wait_layer(SMALL.layers - 1, &reader).and_then(|()| reader.synchronize())?;
        let pieces = src.pieces(dst, [(20, 0)], [2..3, 2..3], [0..1, 0..1]);
        let [from, to] = [src, dst].map(|pool| pool.specimen().memory());
        let read = |gpu: &Device, memory: Memory, at| gpu.read(memory.slice(at..at + 32)?);
        Ok(read(&gpus[0], from, pieces[0].src)? == read(device, to, pieces[0].dst)?)
    });
    assert_eq!(last_layer_has_all, Ok(true));
}

pub fn graphs(device: &Device) {
    let [src, dst] = &small_pools(&directions(device)[1]);
    let work = Move::blocks(src, dst, &[5, 1, 2], &[0, 7, 3]);
    let (plan, stream) = (work.transfer().plan(&Options::new()).unwrap(), device.stream().unwrap());
    match (Graph::capture(device, [&plan]), has_peer_access()) {
        (Ok(graph), true) => {
            work.trial().verify(|| stream.scope(|own| own.replay(&graph))).unwrap()
        }
        (graph, _) => assert_refused(graph, "only by peer access"),
    }
}

pub fn opposite_transfers_on_two_threads(device: &Device) {
    std::thread::scope(|threads| {
        for gpus in directions(device) {
            threads.spawn(move || {
                let [src, dst] = &small_pools(&gpus);
                let work = Move::blocks(src, dst, &[5, 1, 2], &[0, 7, 3]);
                let plan = work.transfer().plan(&via(Route::Staged).staging_bytes(4096)).unwrap();
                (0..50).for_each(|_| {
                    assert_eq!(work.trial().verify(|| plan.run()), Ok(Route::Staged))
                });
            });
        }
    });
}
