//! Ids on the device, which the host cannot check.

use kvferry::{
    Codec, Device, Element, Error, Graph, Ids, Layout, Memory, Options, Pool, Route, Shape, order,
    transfer, transfer_tokens,
};

use crate::support::pools::{Move, SMALL, pool};
use crate::support::{Place, assert_refused, seeds, upload, via};

/// The skipped pair's destination is no longer mapped, so that even to read it would be a fault.
pub fn a_skipped_pair_touches_nothing(device: &Device) {
    const BLOCK: usize = 4 << 20;
    let shape = Shape::mla(3, 1, 1, BLOCK);
    let src = pool(device, Place::Device, shape, "block dim");
    let [first, skipped, last] = [(); 3].map(|()| device.alloc_pinned(BLOCK).unwrap());
    let mut blocks = [first, skipped, last];
    // SAFETY: the blocks that the transfers write outlive them.
    let parts =
        blocks.each_mut().map(|block| unsafe { Memory::from_raw(block.as_mut_ptr(), BLOCK) });
    let dst = Pool::new(device, Layout::new(shape, "block | dim").unwrap(), parts).unwrap();
    let slots = upload(device, &[2, -1, 0]);
    let offload = transfer_tokens(&src.pool().unwrap(), &dst, Ids::on_device_i32(&slots), 0..3);
    assert_refused(offload.clone().plan(&via(Route::Staged)), "only a kernel");
    let plan = offload.plan(&Options::new()).unwrap();

    let [first, skipped, last] = blocks;
    drop(skipped);
    plan.run().unwrap();
    let all = device.read(src.specimen().memory()).unwrap();
    let block = |id: usize| &all[src.part_starts()[0] + id * BLOCK..][..BLOCK];
    assert!(*first == *block(2) && *last == *block(0));
}

/// Whether a run reports a collision must agree with whether planning refuses the same ids.
pub fn collisions_are_reported(device: &Device) {
    let (mut collided, mut passed) = (0, 0);
    for (seed, mut random) in seeds(60) {
        let shape = Shape { blocks: 40, tokens: 8, ..SMALL };
        let orders = [order::VLLM_NHD, "layer kv block head dim token"];
        let src_place = [Place::Device, Place::Pinned][random.usize(..2)];
        let src = pool(device, src_place, shape, orders[0]);
        let other = pool(device, Place::Device, shape, orders[random.usize(..2)]);
        let (is_one_pool, by_token) = (random.bool(), random.bool());
        let (in_place, by_layer) = (random.u8(..4) == 0, random.bool());
        let (count, limit) = if by_token { (24, 320) } else { (7, 40) };
        let tables = [(); 2].map(|()| device.alloc(8 * count).unwrap());
        let work = Move {
            by_token,
            ..Move::blocks(&src, if is_one_pool { &src } else { &other }, &[], &[])
        };
        let describe = |ids| {
            let transfer = work.transfer_with(ids).padding_id(7);
            let transfer = if in_place { transfer.in_place() } else { transfer };
            if by_layer { transfer.by_layer() } else { transfer }
        };
        let options = if random.bool() { Options::new() } else { Options::new().max_sms(1) };
        let plan = describe(tables.each_ref().map(Ids::on_device_i64)).plan(&options).unwrap();
        let (graph, stream) = (Graph::capture(device, [&plan]).unwrap(), device.stream().unwrap());
        for run in 0..6 {
            let least = -i64::from(by_token);
            let ids =
                [(); 2].map(|()| Vec::from_iter((0..count).map(|_| random.i64(least..limit))));
            for (table, ids) in tables.iter().zip(&ids) {
                device.write(table, bytemuck::cast_slice(ids)).unwrap();
            }
            let expected = describe([ids[0].clone().into(), ids[1].clone().into()]).plan(&options);
            let outcome = match run % 2 {
                0 => plan.run().map(drop),
                _ => stream.scope(|scope| scope.replay(&graph)),
            };
            match (outcome, expected) {
                (Ok(()), Ok(_)) => passed += 1,
                (Err(Error::Overlap { .. }), Err(Error::Overlap { .. })) => collided += 1,
                both => panic!("seed {seed}, {ids:?}: {both:?}"),
            }
        }
    }
    assert!(collided > 0 && passed > 0, "{collided} collided and {passed} passed");
}

pub fn collisions_in_a_packed_transfer(device: &Device) {
    let plain = pool(device, Place::Device, SMALL, order::VLLM_NHD);
    let plain = plain.pool().unwrap();
    let bytes = 8 * plain.packed_block_bytes(Codec::Int8, Element::Bf16).unwrap();
    let mut memory = device.alloc_pinned(bytes).unwrap();
    let packed = Pool::packed(&plain, Codec::Int8, Element::Bf16, 8, &mut memory).unwrap();
    transfer(&plain, &packed, 0..8, 0..8).plan(&Options::new()).unwrap().run().unwrap();

    let ids = upload(device, &[5, 1, 5]);
    for (pools, route) in [
        ([&plain, &packed], Route::Kernel),
        ([&packed, &plain], Route::Kernel),
        ([&packed, &plain], Route::Staged),
    ] {
        let plan = transfer(pools[0], pools[1], 0..3, Ids::on_device_i32(&ids)).plan(&via(route));
        assert_refused(
            plan.unwrap().run(),
            "the destination block id at position 0 (5) overlaps the destination block id at position 2 (5)",
        );
    }
}

pub fn two_views_of_one_memory(device: &Device) {
    let (memory, ids) = (device.alloc(1024).unwrap(), upload(device, &[1]));
    let view = |first: usize| {
        let layout = Layout::strided(Shape::mla(4, 1, 1, 64), "block dim", &[128, 1]).unwrap();
        Pool::new(device, layout, [memory.memory().slice(first..).unwrap()]).unwrap()
    };
    let plan = |first| {
        transfer(&view(0), &view(first), Ids::on_device_i32(&ids), [0]).plan(&Options::new())
    };
    assert_refused(plan(128), "another view of the source's memory");
    assert_eq!(plan(64).unwrap().run(), Ok(Route::Kernel), "these only interleave");
}
