//! Pointer pairs listed on the host.

use fastrand::Rng;
use kvferry::{Device, Options, Route, Sizes};

use crate::support::{
    Arena, Piece, Place, assert_refused, directions, routes, scattered, seeds, via,
};

/// Pieces of one size or of many, at any alignment, and the room they need.
pub fn random_pieces(random: &mut Rng) -> (Vec<Piece>, usize) {
    let (most_bytes, most_pieces) =
        *random.choice(&[(40, 700), (300, 500), (3000, 300), (70_000, 12)]).unwrap();
    let alignment = *random.choice(&[1, 1, 2, 4, 16, 16]).unwrap();
    let size = |random: &mut Rng| random.usize(0..=most_bytes) / alignment * alignment;
    let common = random.bool().then(|| size(random));
    let sizes: Vec<_> = (0..random.usize(1..=most_pieces))
        .map(|_| common.unwrap_or_else(|| size(random)))
        .collect();

    let [src, dst] = [(); 2].map(|()| {
        let mut order: Vec<_> = (0..sizes.len()).collect();
        if random.bool() {
            random.shuffle(&mut order);
        }
        let (most_gap, mut next, mut offsets) =
            (*random.choice(&[0, 1, 40]).unwrap(), 32, vec![0; sizes.len()]);
        for index in order {
            offsets[index] = next + random.usize(0..=most_gap) * alignment;
            next = offsets[index] + sizes[index];
        }
        (offsets, next + 32)
    });
    let piece = |(index, &bytes): (usize, _)| Piece { src: src.0[index], dst: dst.0[index], bytes };
    (sizes.iter().enumerate().map(piece).collect(), src.1.max(dst.1))
}

/// Copies `pieces` by every route, twice with each plan.
fn check(
    device: &Device,
    places: [Place; 2],
    (pieces, room): (Vec<Piece>, usize),
    options: Options,
    seed: u64,
) {
    let [src, dst] = places.map(|place| Arena::new(device, place, room));
    for route in routes(device, places) {
        let plan =
            device.plan_copy(src.pairs(&dst, &pieces), &options.clone().route(route)).unwrap();
        assert!(route == Route::Auto || plan.route() == route, "{plan}");
        for _ in 0..2 {
            plan.run().unwrap();
            dst.assert_received(&src, &pieces, (seed, places, &plan));
            dst.reset();
        }
    }
    src.assert_untouched();
}

pub fn random_pairs(device: &Device) {
    let directions: Vec<_> = directions().chain([[Place::Device; 2]; 7]).collect();
    for (seed, mut random) in seeds(160) {
        let options =
            if random.bool() { Options::new() } else { Options::new().max_sms(random.u32(1..6)) };
        check(
            device,
            directions[seed as usize % directions.len()],
            random_pieces(&mut random),
            options,
            seed,
        );
    }
}

pub fn random_host_pairs(device: &Device) {
    for (seed, mut random) in seeds(20) {
        check(device, [Place::Pageable; 2], random_pieces(&mut random), Options::new(), seed);
    }
}

pub fn every_alignment(device: &Device) {
    for bytes in [1, 15, 16, 17, 31, 33, 47, 48, 255, 256, 1023, 1152, 8192, 8209] {
        let step = (bytes + 32usize).next_multiple_of(16);
        let piece = |index: usize| Piece {
            src: index * step + index / 16,
            dst: index * step + index % 16,
            bytes,
        };
        let pieces: Vec<_> = (0..256).map(piece).collect();
        let [src, dst] = [(); 2].map(|()| Arena::new(device, Place::Device, 256 * step));
        // Under a cap, even small work is tiled.
        for options in [via(Route::Kernel), via(Route::Kernel).max_sms(4)] {
            device.plan_copy(src.pairs(&dst, &pieces), &options).unwrap().run().unwrap();
            dst.assert_received(&src, &pieces, (bytes, options));
            dst.reset();
        }
    }
}

pub fn odd_records(device: &Device) {
    for places in directions() {
        check(device, places, scattered(3, 132), Options::new(), 0);
        let adjacent =
            (0..3).map(|index| Piece { src: 8 + index * 132, dst: 4 + index * 132, bytes: 132 });
        check(device, places, (adjacent.collect(), 420), Options::new(), 0);
    }
}

pub fn more_pairs_than_a_grid_side(device: &Device) {
    check(device, [Place::Pinned, Place::Device], scattered(70_000, 16), Options::new(), 0);
    let (pieces, room) = scattered(70_000, 16);
    let [src, dst] = [(); 2].map(|()| Arena::new(device, Place::Device, room));
    device.plan_copy(src.pairs(&dst, &pieces), &Options::new()).unwrap().run().unwrap();
    dst.assert_received(&src, &pieces, "on the device");
}

pub fn one_large_pair_fills_the_gpu(device: &Device) {
    let pieces = [Piece { src: 3, dst: 16, bytes: (5 << 20) + 1 }];
    let [src, dst] = [(); 2].map(|()| Arena::new(device, Place::Device, 6 << 20));
    let plan = device.plan_copy(src.pairs(&dst, &pieces), &via(Route::Kernel)).unwrap();
    plan.run().unwrap();
    dst.assert_received(&src, &pieces, &plan);
    assert!(blocks_of(&plan) >= device.info().unwrap().sms, "{plan}");

    let capped =
        device.plan_copy(src.pairs(&dst, &pieces), &via(Route::Kernel).max_sms(3)).unwrap();
    assert_eq!(blocks_of(&capped), 3, "{capped}");
}

/// The thread blocks that a plan says it launches.
pub fn blocks_of(plan: &kvferry::Plan) -> u32 {
    let text = plan.to_string();
    text.split(" x ").next().and_then(|start| start.rsplit(' ').next()?.parse().ok()).expect(&text)
}

pub fn empty_entry(device: &Device) {
    let pieces =
        [(0, 64), (100, 0), (200, 64)].map(|(at, bytes)| Piece { src: at, dst: at + 16, bytes });
    check(device, [Place::Pinned, Place::Device], (pieces.to_vec(), 300), Options::new(), 0);
}

pub fn empty_work(device: &Device) {
    let (stream, null) = (device.stream().unwrap(), std::ptr::null_mut());
    for route in routes(device, [Place::Pinned; 2]) {
        // SAFETY: no byte is touched.
        let zero_sized =
            unsafe { device.plan_copy_raw(&[null], &[null], Sizes::Same(0), &via(route)) };
        for plan in [device.plan_copy([], &via(route)).unwrap(), zero_sized.unwrap()] {
            assert_eq!(plan.bytes(), 0);
            plan.run().unwrap();
            stream.scope(|scope| scope.enqueue(&plan)).unwrap();
        }
    }
    assert!(device.read(&device.alloc(0).unwrap()).unwrap().is_empty());
    assert!(device.alloc_pinned(0).unwrap().is_empty());
}

pub fn mixed_directions(device: &Device) {
    for (host, route) in [(Place::Pinned, Route::Kernel), (Place::Pageable, Route::CopyEngine)] {
        let [on_host, on_device] =
            [host, Place::Device].map(|place| Arena::new(device, place, 4000));
        let [up, down] =
            [(0, 1000), (2000, 3000)].map(|(src, dst)| [Piece { src, dst, bytes: 700 }]);
        let pairs = [on_host.pairs(&on_device, &up), on_device.pairs(&on_host, &down)].concat();
        let plan = device.plan_copy(pairs, &Options::new()).unwrap();
        assert_eq!(plan.route(), route, "{plan}");
        plan.run().unwrap();
        on_device.assert_received(&on_host, &up, &plan);
        on_host.assert_received(&on_device, &down, &plan);
    }
}

pub fn auto_says_what_it_picked(device: &Device) {
    use Place::{Device as Gpu, Pageable, Pinned};
    for (places, count, bytes, route, reason) in [
        ([Gpu, Gpu], 100, 4096, Route::Kernel, "on the device"),
        ([Pinned, Gpu], 1000, 4096, Route::Kernel, "too short"),
        ([Gpu, Pinned], 2, 5 << 20, Route::CopyEngine, "long pieces"),
        ([Gpu, Pinned], 8, 256 << 10, Route::Kernel, "still ahead"),
        ([Gpu, Pinned], 1, 4096, Route::Kernel, "sooner"),
        ([Pageable, Gpu], 4, 4096, Route::CopyEngine, "pageable"),
        ([Pageable, Gpu], 100, 4096, Route::Staged, "CPU threads"),
        ([Pinned, Pageable], 100, 4096, Route::Cpu, "host memory"),
    ] {
        let (pieces, room) = scattered(count, bytes);
        let [src, dst] = places.map(|place| Arena::new(device, place, room));
        let plan = device.plan_copy(src.pairs(&dst, &pieces), &Options::new()).unwrap();
        assert_eq!((plan.route(), plan.bytes()), (route, (count * bytes) as u64), "{plan}");
        assert!(
            plan.reason().contains(reason) && plan.to_string().contains(plan.reason()),
            "{plan}"
        );
    }

    let adjacent: Vec<_> =
        (0..512).map(|i| Piece { src: i * 4096, dst: i * 4096, bytes: 4096 }).collect();
    let [src, dst] = [Pinned, Gpu].map(|place| Arena::new(device, place, 512 * 4096));
    let describe =
        |route| device.plan_copy(src.pairs(&dst, &adjacent), &via(route)).unwrap().to_string();
    assert!(describe(Route::Auto).contains("in 1 piece from pinned to device memory: copy_engine"));
    assert!(describe(Route::Loop).contains("in 512 pieces"), "a named route must not merge");
}

/// A pointer for each layer of each block, as an engine lists them, in any order and of any sizes.
pub fn pages_of_many_layers_are_staged(device: &Device) {
    const LAYERS: usize = 40;
    const BLOCKS: usize = 30;
    for (page, other_page) in [(8192, 8192), (8192, 12_288)] {
        let bytes = |layer: usize| if layer % 4 == 3 { other_page } else { page };
        let block_bytes: usize = (0..LAYERS).map(bytes).sum();
        let piece = |layer: usize, block: usize| Piece {
            src: (layer * 7 % LAYERS * (BLOCKS + 1) + block * 11 % BLOCKS) * other_page
                + layer % 3 * 256,
            dst: block * 7 % BLOCKS * block_bytes + (0..layer).map(bytes).sum::<usize>(),
            bytes: bytes(layer),
        };
        let by_block =
            Vec::from_iter((0..LAYERS * BLOCKS).map(|at| piece(at % LAYERS, at / LAYERS)));
        let by_layer =
            Vec::from_iter((0..LAYERS * BLOCKS).map(|at| piece(at / BLOCKS, at % BLOCKS)));
        let mut shuffled = by_block.clone();
        fastrand::Rng::with_seed(1).shuffle(&mut shuffled);
        let [gpu, host] = [Place::Device, Place::Pinned]
            .map(|place| Arena::new(device, place, LAYERS * (BLOCKS + 1) * other_page));
        for out in [by_block, by_layer, shuffled] {
            let back = out
                .iter()
                .map(|piece| Piece { src: piece.dst, dst: piece.src, ..*piece })
                .collect();
            for (src, dst, mut pieces) in [(&gpu, &host, out), (&host, &gpu, back)] {
                let plan =
                    |pieces: &[Piece], route| device.plan_copy(src.pairs(dst, pieces), &via(route));
                let can_batch = Device::has_batch_copy();
                assert!(!can_batch || plan(&pieces, Route::Auto).unwrap().route() == Route::Staged);
                assert_eq!(plan(&pieces, Route::Staged).unwrap().run(), Ok(Route::Staged));
                dst.assert_received(src, &pieces, other_page);
                dst.reset();
                pieces.extend_from_within(..);
                assert_refused(plan(&pieces, Route::Auto), "overlaps the destination of pair");
            }
        }
    }
}
