//! Layouts that have kernels or routes of their own.

use kvferry::validate::PoolSpecimen;
use kvferry::{Device, Graph, Layout, Options, Route, Shape, order};

use crate::support::pools::{Move, pool};
use crate::support::{Place, seeds, via};

const LINK: [[Place; 2]; 2] = [[Place::Device, Place::Pinned], [Place::Registered, Place::Device]];

pub fn token_and_dim_swapped(device: &Device) {
    for (seed, mut random) in seeds(24) {
        let places = [LINK[0], LINK[1], [Place::Device; 2]][seed as usize % 3];
        let (element_bytes, side) = [(1, 16), (2, 8), (4, 4), (8, 2)][seed as usize / 3 % 4];
        let [tokens, dim] = [(); 2].map(|()| side * random.usize(1..4));
        let shape = Shape { blocks: 5, layers: 2, kv: 2, tokens, heads: 3, dim, element_bytes };
        let mut orders = [order::VLLM_LBNHC, "block layer kv head dim token"];
        random.shuffle(&mut orders);
        let [src, dst] = [0, 1].map(|side| pool(device, places[side], shape, orders[side]));
        let work = Move::blocks(&src, &dst, &[4, 0, 1], &[2, 3, 0]);
        let plan = work.transfer().plan(&via(Route::Kernel)).unwrap();
        // A thread takes a tile of `side` rows, not an element.
        let tiles = plan.bytes() / 16 / side as u64;
        let grid = |threads| format!(" {} x {threads} threads", tiles.div_ceil(threads));
        assert!(
            places.contains(&Place::Pinned)
                || places.contains(&Place::Registered)
                || (1..=32).any(|warps| plan.to_string().contains(&grid(32 * warps))),
            "{plan}"
        );
        verify_on_each_route(&work, places, seed);
    }
}

/// The rows are not whole vectors, or the parts are off their alignment.
pub fn token_and_dim_swapped_in_unaligned_rows(device: &Device) {
    for (seed, mut random) in seeds(54) {
        let places = [LINK[0], LINK[1], [Place::Device; 2]][seed as usize % 3];
        let element_bytes = [1, 2, 4][seed as usize / 3 % 3];
        let [tokens, dim] = [(); 2].map(|()| random.choice([2, 3, 12, 16, 32, 33, 66]).unwrap());
        let shape = Shape { blocks: 5, layers: 2, kv: 2, tokens, heads: 3, dim, element_bytes };
        let mut orders = ["block layer kv token head dim", "block layer head kv dim token"];
        random.shuffle(&mut orders);
        let [src, dst] = [0, 1].map(|side| {
            let (layout, start) = (Layout::new(shape, orders[side]).unwrap(), element_bytes * side);
            PoolSpecimen::with_parts_at(device, places[side], layout, vec![start]).unwrap()
        });
        let work = Move::blocks(&src, &dst, &[4, 0, 1], &[2, 3, 0]);
        if places[0] == places[1] {
            // A warp takes a tile, and a block has eight.
            let tiles = 3 * 12 * tokens.div_ceil(32) * dim.div_ceil(32);
            let plan = work.transfer().plan(&via(Route::Kernel)).unwrap();
            let grid = format!(" {} x 256 threads", tiles.div_ceil(8));
            assert!(plan.to_string().contains(&grid), "{plan} should have{grid}");
        }
        verify_on_each_route(&work, places, seed);
    }
}

fn verify_on_each_route(work: &Move, places: [Place; 2], seed: u64) {
    let routes = &[Route::Kernel, Route::Staged][..1 + usize::from(places[0] != places[1])];
    for options in [Options::new().staging_bytes(40_000), Options::new().max_sms(1)] {
        for &route in routes {
            let transfer =
                if seed.is_multiple_of(2) { work.transfer().by_layer() } else { work.transfer() };
            let plan = transfer.plan(&options.clone().route(route)).unwrap();
            work.trial()
                .verify(|| plan.run())
                .unwrap_or_else(|error| panic!("{error}: seed {seed}, {plan}"));
        }
    }
}

pub fn host_memory_off_its_lines(device: &Device) {
    for (seed, mut random) in seeds(40) {
        let record = *random.choice(&[96, 132, 656, 1024, 1028, 4100, 4112, 8192, 12_300]).unwrap();
        let places = LINK[seed as usize % 2];
        let layout = Layout::new(Shape::mla(9, 2, 1, record), order::MLA).unwrap();
        let [src, dst] = places.map(|place| {
            let starts =
                [0, 1].map(|part| part * (layout.part_bytes() + 128) + 4 * random.usize(1..32));
            PoolSpecimen::with_parts_at(device, place, layout.clone(), starts.into()).unwrap()
        });
        let work = Move::blocks(&src, &dst, &[8, 0, 5, 3], &[2, 7, 8, 0]);
        let options = via(Route::Kernel).max_sms(random.u32(1..4));
        let pieces = src.pieces(
            &dst,
            [(8, 2), (0, 7), (5, 8), (3, 0)],
            work.layers.clone(),
            work.heads.clone(),
        );
        let as_pairs =
            device.plan_copy(src.specimen().pairs(dst.specimen(), &pieces).unwrap(), &options);
        for plan in [work.transfer().plan(&options).unwrap(), as_pairs.unwrap()] {
            work.trial()
                .verify(|| plan.run())
                .unwrap_or_else(|error| panic!("{error}: seed {seed}, {plan}"));
        }
    }
}

pub fn long_dmas_to_unaligned_host_memory(device: &Device) {
    let layout = Layout::new(Shape::mla(4, 1, 1, (256 << 10) + 16), order::MLA).unwrap();
    let [src, dst] = LINK[0]
        .map(|place| PoolSpecimen::with_parts_at(device, place, layout.clone(), vec![17]).unwrap());
    let work = Move::blocks(&src, &dst, &[3, 0, 1], &[0, 3, 2]);
    work.check(device, LINK[0], &Options::new(), "unaligned");
}

pub fn tokens_in_pageable_memory(device: &Device) {
    let (shape, stream) = (Shape::mla(20, 3, 4, 200), device.stream().unwrap());
    let (from, to) = (
        Vec::from_iter((0..50).map(|id| id * 7 % 80)),
        Vec::from_iter((0..50).map(|id| id * 11 % 80)),
    );
    for places in [[Place::Device, Place::Pageable], [Place::Pageable, Place::Device]] {
        let [src, dst] = places.map(|place| pool(device, place, shape, order::MLA));
        let work = Move::tokens(&src, &dst, &from, &to);
        for transfer in [work.transfer(), work.transfer().by_layer()] {
            let plan = transfer.plan(&Options::new().staging_bytes(16 << 10)).unwrap();
            assert!(plan.reason().contains("CPU threads"), "{plan}");
            assert_eq!(work.trial().verify(|| plan.run()), Ok(Route::Staged));
            let graph = Graph::capture(device, [&plan]).unwrap();
            work.trial().verify(|| stream.scope(|scope| scope.replay(&graph))).unwrap();
        }
    }
}
