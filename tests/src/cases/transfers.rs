//! Transfers between the layouts that engines use.

use kvferry::validate::{BlockFormat, Permutation, Piece, PoolSpecimen, Trial, compare};
use kvferry::{
    Axis, Device, Graph, Layout, Options, Pool, Route, Shape, order, reshard_heads, transfer,
};

use crate::support::pools::{Move, SMALL, check_routes, pool};
use crate::support::{Arena, Place, directions, routes, upload, via};

const DOWN: [Place; 2] = [Place::Device, Place::Pinned];

pub fn presets(device: &Device) {
    let presets = [
        order::VLLM_LBNHC,
        order::VLLM_LBHNC,
        order::VLLM_NHD,
        order::VLLM_HND,
        order::TRTLLM_HND,
        order::SGLANG_PAGE_FIRST_DIRECT,
        order::SGLANG_PAGE_HEAD,
        order::SGLANG_PER_LAYER,
        order::SGLANG_LAYER_FIRST,
        order::SGLANG_PAGE_FIRST,
        order::LMCACHE_CHUNKS,
        order::UNIVERSAL,
        order::OPERATIONAL,
    ];
    for (from, to) in presets.iter().flat_map(|from| presets.map(|to| (from, to))) {
        let (src, dst) = (pool(device, DOWN[0], SMALL, from), pool(device, DOWN[1], SMALL, to));
        let taken = Move::blocks(&src, &dst, &[5, 0, 2], &[1, 7, 3]).check(
            device,
            DOWN,
            &Options::new(),
            (from, to),
        );
        assert!(taken.contains(&Route::Staged));
    }
}

pub fn permutes(device: &Device) {
    use BlockFormat::{Hnd, Nhd, Operational, Universal};
    let formats = [Nhd, Hnd, Universal, Operational];
    for (formats, element_bytes) in formats
        .iter()
        .flat_map(|&from| formats.map(|to| [from, to]))
        .flat_map(|formats| [1, 2, 4, 8].map(|bytes| (formats, bytes)))
    {
        let shape = Shape { blocks: 3, tokens: 5, heads: 3, dim: 36, element_bytes, ..SMALL };
        let permutation = Permutation::new(device, shape, formats, [Place::Device; 2]).unwrap();
        let (trial, [src, dst]) =
            (permutation.trial(), permutation.sides().each_ref().map(|side| side.pool().unwrap()));
        trial.verify(|| kvferry::permute(&src, &dst).plan(&Options::new())?.run()).unwrap();

        let tables = permutation.sides().each_ref().map(|side| {
            let first = side.specimen().memory().as_ptr() as usize;
            upload(device, &Vec::from_iter(side.part_starts().iter().map(|start| first + start)))
        });
        let [from, to] = tables.each_ref().map(|table| table.memory().as_ptr());
        // SAFETY: the tables list the permutation's parts, and both outlive the plan.
        let plan = unsafe {
            device.plan_permute_device_tables(
                (src.layout(), from.cast()),
                (dst.layout(), to.cast()),
                &Options::new().max_sms(2),
            )
        };
        assert_eq!(trial.verify(|| plan?.run()), Ok(Route::Kernel), "{formats:?}");
    }
}

pub fn mla_records(device: &Device) {
    for (record_bytes, places) in [1152, 656, 132]
        .into_iter()
        .flat_map(|bytes| directions().map(move |places| (bytes, places)))
    {
        let shape = Shape::mla(4, 2, 3, record_bytes);
        let (src, dst) = (
            pool(device, places[0], shape, order::MLA),
            pool(device, places[1], shape, "block layer token dim"),
        );
        Move::blocks(&src, &dst, &[3, 1], &[0, 2]).check(
            device,
            places,
            &Options::new(),
            record_bytes,
        );
        Move::tokens(&src, &dst, &[7, 2, 9], &[1, 11, 5]).check(
            device,
            places,
            &Options::new(),
            record_bytes,
        );
    }
}

pub fn padded_pages(device: &Device) {
    let padded = Layout::new(SMALL, order::VLLM_LBHNC).unwrap().padded(Axis::Block, 640).unwrap();
    let (src, dst) = (
        PoolSpecimen::new(device, DOWN[0], padded).unwrap(),
        pool(device, DOWN[1], SMALL, order::UNIVERSAL),
    );
    Move::blocks(&src, &dst, &[7, 1], &[0, 1]).check(device, DOWN, &Options::new(), "out");
    dst.specimen().reset().unwrap();
    Move::blocks(&dst, &src, &[0, 1], &[7, 1]).check(
        device,
        [DOWN[1], DOWN[0]],
        &Options::new(),
        "back",
    );
}

pub fn padding_slot(device: &Device) {
    let shape = Shape { blocks: 2, ..SMALL };
    let [src, dst] = DOWN.map(|place| pool(device, place, shape, order::VLLM_HND));
    Move::tokens(&src, &dst, &[0, 1, 2], &[3, -1, 5]).check(
        device,
        DOWN,
        &Options::new(),
        "destination",
    );
    Move::tokens(&src, &dst, &[3, -1, 5], &[0, 0, 2]).check(
        device,
        DOWN,
        &Options::new(),
        "source",
    );
    Move::tokens(&src, &dst, &[-1], &[-1]).check(device, DOWN, &Options::new(), "only padding");
}

pub fn reblocking(device: &Device) {
    let src = pool(device, DOWN[0], Shape { blocks: 12, tokens: 16, ..SMALL }, order::VLLM_HND);
    let dst = pool(device, DOWN[1], Shape { blocks: 4, tokens: 64, ..SMALL }, order::UNIVERSAL);
    // Two whole large blocks, one whole small one, and five tokens.
    let slots = |blocks: &[i64], size: i64| {
        Vec::from_iter(blocks.iter().flat_map(|block| block * size..(block + 1) * size).take(149))
    };
    let work = Move::tokens(
        &src,
        &dst,
        &slots(&[9, 2, 11, 0, 5, 7, 1, 3, 10, 4], 16),
        &slots(&[3, 0, 1], 64),
    );
    work.check(device, DOWN, &Options::new().staging_bytes(1 << 16), "16 to 64");
    let plan = work.transfer().plan(&via(Route::Kernel)).unwrap().to_string();
    assert!(
        plan.contains(&format!(" in {} pieces ", (9 + 1) * 3 * 2 * 2)),
        "each small block, and the tail, must be one run for each head: {plan}"
    );
}

pub fn resharding(device: &Device) {
    for (kv_heads, src_ranks, dst_ranks) in [(8, 4, 8), (8, 4, 2), (2, 1, 4), (2, 4, 1), (6, 2, 3)]
    {
        let rank = |ranks: usize, order| {
            pool(
                device,
                Place::Device,
                Shape { heads: usize::div_ceil(kv_heads, ranks), ..SMALL },
                order,
            )
        };
        let (src, dst) = (rank(src_ranks, order::VLLM_NHD), rank(dst_ranks, order::VLLM_HND));
        for share in reshard_heads(kv_heads, src_ranks, dst_ranks).unwrap() {
            let work = Move {
                heads: [share.src_heads.clone(), share.dst_heads.clone()],
                ..Move::blocks(&src, &dst, &[6, 2], &[0, 5])
            };
            work.check(device, [Place::Device; 2], &Options::new(), share);
        }
    }
}

pub fn within_one_pool(device: &Device) {
    let (places, options) = ([Place::Device; 2], Options::new());
    let cache = pool(device, Place::Device, SMALL, order::VLLM_NHD);
    Move::blocks(&cache, &cache, &[0, 0, 3], &[1, 2, 7]).check(
        device,
        places,
        &options,
        "other blocks",
    );
    let same = Move::blocks(&cache, &cache, &[0, 1], &[1, 0]);
    Move { layers: [0..1, 2..3], ..same.clone() }.check(device, places, &options, "other layers");
    Move { heads: [0..1, 1..2], ..same }.check(device, places, &options, "other heads");
}

pub fn parts_in_allocations_of_their_own(device: &Device) {
    let (layout, chunk) = (Layout::new(SMALL, "layer | block kv token head dim").unwrap(), 512);
    for place in [Place::Device, Place::Pinned, Place::Registered, Place::Pageable] {
        let layers: Vec<_> =
            (0..3).map(|_| Arena::new(device, place, layout.part_bytes())).collect();
        let packed = Arena::new(device, Place::Device, 3 * layout.part_bytes());
        let src = Pool::new(device, layout.clone(), layers.iter().map(Arena::memory)).unwrap();
        let dst =
            Pool::new(device, Layout::new(SMALL, order::OPERATIONAL).unwrap(), [packed.memory()])
                .unwrap();
        let expected = (0..8).flat_map(|block| {
            layers.iter().flat_map(move |layer| &layer.initial[block * chunk..][..chunk])
        });
        let expected: Vec<_> = expected.copied().collect();
        for route in routes(device, [place, Place::Device]) {
            packed.reset();
            kvferry::permute(&src, &dst).plan(&via(route)).unwrap().run().unwrap();
            packed.assert_holds(&expected, (place, route));
        }
    }
}

pub fn a_pool_of_many_parts_may_go_before_its_work(device: &Device) {
    let (shape, stream) = (Shape { blocks: 40, ..SMALL }, device.stream().unwrap());
    let (src, dst) = (
        pool(device, DOWN[0], shape, order::HND_STACK),
        pool(device, Place::Registered, shape, order::NHD_STACK),
    );
    let work = Move { layers: [1..3, 0..2], ..Move::blocks(&src, &dst, &[39, 4, 17], &[8, 30, 0]) };
    work.check(device, [DOWN[0], Place::Registered], &Options::new(), "tables on the device");
    let plan = || work.transfer().plan(&via(Route::Kernel));
    assert!(plan().unwrap().to_string().contains(" 32 bytes of tables"), "only the ids travel");
    work.trial().verify(|| stream.scope(|scope| scope.enqueue(&plan()?))).unwrap();
    let graph = Graph::capture(device, [&plan().unwrap()]).unwrap();
    work.trial().verify(|| stream.scope(|scope| scope.replay(&graph))).unwrap();
}

pub fn more_blocks_than_a_grid_side(device: &Device) {
    let shape = Shape::mla(70_000, 1, 1, 16);
    let [src, dst] = DOWN.map(|place| pool(device, place, shape, "block dim"));
    let (from, to): (Vec<_>, Vec<_>) = (0..70_000).map(|id| (id * 3 % 70_000, id)).unzip();
    let work = Move::blocks(&src, &dst, &from, &to);
    for route in [Route::Kernel, Route::Staged] {
        assert_eq!(work.trial().verify(|| work.transfer().plan(&via(route))?.run()), Ok(route));
    }
}

pub fn pools_past_4_gib(device: &Device) {
    const BLOCK: usize = 32_768;
    let shape = Shape {
        blocks: 131_073,
        layers: 1,
        kv: 2,
        tokens: 16,
        heads: 4,
        dim: 128,
        element_bytes: 2,
    };
    let buffer = device.alloc(shape.blocks * BLOCK).unwrap();
    let large =
        Pool::new(device, Layout::new(shape, order::OPERATIONAL).unwrap(), [&buffer]).unwrap();
    let block = |id: usize| {
        device.read(buffer.memory().slice(id * BLOCK..(id + 1) * BLOCK).unwrap()).unwrap()
    };
    // Equally spaced ids become a stride, and the others a table.
    for (ids, route) in [&[65_536, 131_072][..], &[131_072, 9, 65_536]]
        .into_iter()
        .flat_map(|ids| [Route::Kernel, Route::Staged, Route::CopyEngine].map(|route| (ids, route)))
    {
        let layout = Layout::new(Shape { blocks: ids.len(), ..shape }, order::OPERATIONAL).unwrap();
        let [before, after] =
            [(); 2].map(|()| Arena::new(device, Place::Pinned, ids.len() * BLOCK));
        let [src, dst] = [&before, &after]
            .map(|arena| Pool::new(device, layout.clone(), [arena.memory()]).unwrap());
        transfer(&src, &large, 0..ids.len(), ids).plan(&via(route)).unwrap().run().unwrap();
        compare(&ids.iter().flat_map(|&id| block(id)).collect::<Vec<_>>(), &before.initial)
            .unwrap();
        compare(&block(0), &[0; BLOCK]).unwrap();
        transfer(&large, &dst, ids, 0..ids.len()).plan(&via(route)).unwrap().run().unwrap();
        after.assert_holds(&before.initial, route);
    }
}

pub fn empty_transfers(device: &Device) {
    let [src, dst] = DOWN.map(|place| pool(device, place, SMALL, order::VLLM_NHD));
    Move::blocks(&src, &dst, &[], &[]).check(device, DOWN, &Options::new(), "no ids");
    Move { layers: [1..1, 3..3], ..Move::blocks(&src, &dst, &[1], &[2]) }.check(
        device,
        DOWN,
        &Options::new(),
        "no layers",
    );
    for shape in
        [Shape { blocks: 0, ..SMALL }, Shape { layers: 0, ..SMALL }, Shape { dim: 0, ..SMALL }]
    {
        let [src, dst] = DOWN.map(|place| pool(device, place, shape, order::NHD_STACK));
        let (trial, [from, to]) = (
            Trial::new(src.specimen(), dst.specimen(), Vec::<Piece>::new()),
            [&src, &dst].map(|side| side.pool().unwrap()),
        );
        check_routes(device, DOWN, &trial, &Options::new(), shape, |options| {
            kvferry::permute(&from, &to).plan(options)
        });
    }
}

pub fn auto_picks_by_the_host_side(device: &Device) {
    let shape =
        Shape { blocks: 4, layers: 64, kv: 2, tokens: 16, heads: 8, dim: 128, element_bytes: 2 };
    let gpu = pool(device, Place::Device, shape, order::VLLM_NHD);
    let operational = pool(device, Place::Device, shape, order::OPERATIONAL);
    for (src, place, order, route) in [
        (&gpu, Place::Pinned, order::UNIVERSAL, Route::Staged),
        (&gpu, Place::Pageable, order::UNIVERSAL, Route::Staged),
        (&gpu, Place::Pinned, order::SGLANG_LAYER_FIRST, Route::Kernel),
        (&gpu, Place::Device, order::UNIVERSAL, Route::Kernel),
        (&operational, Place::Pinned, order::OPERATIONAL, Route::CopyEngine),
    ] {
        let dst = pool(device, place, shape, order);
        let work = Move::blocks(src, &dst, &[2, 0, 3], &[0, 3, 1]);
        let plan = work.transfer().plan(&Options::new()).unwrap();
        assert_eq!(plan.route(), route, "{plan}");
        work.trial().verify(|| plan.run()).unwrap();
    }
}

pub fn staging_is_capped(device: &Device) {
    let shape =
        Shape { blocks: 24, layers: 64, kv: 2, tokens: 16, heads: 8, dim: 128, element_bytes: 2 };
    let [gpu, host] = [(Place::Device, order::VLLM_NHD), (Place::Pinned, order::OPERATIONAL)]
        .map(|(place, order)| pool(device, place, shape, order));
    let ids: Vec<_> = (0..24).collect();
    let (out, back) =
        (Move::blocks(&gpu, &host, &ids, &ids), Move::blocks(&host, &gpu, &ids, &ids));
    // The driver takes memory of its own the first time that a kernel or a stream is used.
    let first_plans = [&out, &back].map(|work| work.transfer().plan(&via(Route::Staged)).unwrap());
    first_plans.into_iter().for_each(|plan| assert_eq!(plan.run(), Ok(Route::Staged)));
    for (options, cap) in
        [(via(Route::Staged), 256 << 20), (via(Route::Staged).staging_bytes(8 << 20), 8 << 20)]
    {
        device.release_scratch().unwrap();
        let before = device.free_bytes().unwrap();
        let plans = [&out, &back, &out, &back].map(|work| work.transfer().plan(&options).unwrap());
        out.trial().verify(|| plans.iter().try_for_each(|plan| plan.run().map(drop))).unwrap();
        let held = before.saturating_sub(device.free_bytes().unwrap());
        assert!(held <= cap, "{held} bytes of staging");
    }
}
