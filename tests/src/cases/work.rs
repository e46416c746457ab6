//! The handle to a run, and the faults that runs meet.

use kvferry::{
    Codec, Device, Element, Error, Ids, Layout, Options, Plan, Pool, Route, Shape, Stream, Work,
    order, permute, transfer,
};

use crate::support::pools::{Move, SMALL, pool};
use crate::support::raw::{ForeignGraph, Stall};
use crate::support::{Arena, Place, assert_refused, upload, via};

fn submit(plan: &Plan, stream: &Stream) -> Work {
    // SAFETY: each case waits for its streams before it lets go of their memory.
    unsafe { plan.submit(stream, &[], None) }.unwrap()
}

pub fn each_run_has_its_own_fault(device: &Device) {
    let [src, dst] = [(); 2].map(|()| pool(device, Place::Device, SMALL, order::VLLM_NHD));
    let ([ids, bad, good], stream) =
        ([1, 99, 1].map(|id| upload(device, &[id])), device.stream().unwrap());
    let moved = Move::blocks(&src, &dst, &[1], &[2]);
    let plan =
        moved.transfer_with([Ids::on_device_i32(&ids), [2].into()]).plan(&Options::new()).unwrap();
    let [spoil, mend] = [&bad, &good]
        .map(|id| device.plan_copy([(id.memory(), ids.memory())], &via(Route::Loop)).unwrap());
    let stall = Stall::new(&stream);
    let works = [&plan, &spoil, &plan, &mend, &plan].map(|plan| submit(plan, &stream));
    assert_eq!(works[2].is_done(), Ok(false));
    stall.release();
    assert_eq!([works[4].wait(), works[0].wait()], [Ok(()), Ok(())]);
    // Its holder has asked once, so other calls leave the fault to it.
    plan.run().unwrap();
    for outcome in [works[2].is_done().map(drop), works[2].wait(), works[2].elapsed().map(drop)] {
        assert!(matches!(outcome, Err(Error::SkippedId { value: 99, .. })), "{outcome:?}");
    }
    assert_eq!(plan.check_ids(), Ok(()));
}

pub fn an_unasked_fault_fails_the_next_call(device: &Device) {
    let specimens = [(); 3].map(|()| pool(device, Place::Device, SMALL, order::VLLM_NHD));
    let [src, dst, other] = specimens.each_ref().map(|specimen| specimen.pool().unwrap());
    let (ids, stream, options) = (upload(device, &[99]), device.stream().unwrap(), Options::new());
    let bad =
        transfer(&src, &dst, Ids::on_device_i32(&ids), [2]).by_layer().plan(&options).unwrap();
    let graph = ForeignGraph::capture(&stream, || {
        assert_eq!(submit(&bad, &stream).wait(), Err(Error::Captured))
    });
    let by_layer =
        || (0..SMALL.layers).for_each(|layer| drop(submit(&bad.layer(layer).unwrap(), &stream)));
    // SAFETY: the pools and the ids are alive.
    let replay = || unsafe { graph.replay(&stream) };
    let ways: [&dyn Fn(); 3] = [&|| drop(submit(&bad, &stream)), &by_layer, &replay];
    for (way, used) in ways.into_iter().flat_map(|way| [(way, &src), (way, &dst)]) {
        way();
        stream.synchronize().unwrap();
        transfer(&other, &other, 0..0, 0..0).plan(&options).unwrap().run().unwrap();
        specimens[2].specimen().reset().unwrap();
        let next = permute(used, &other).plan(&options).unwrap();
        assert_refused(next.run(), "was not checked: the source block id at position 0 is 99");
        specimens[2].specimen().check(specimens[0].specimen(), &[]).unwrap();
        next.run().unwrap();
    }
}

pub fn a_work_orders_and_times_its_run(device: &Device) {
    let [host, gpu, copy] = [Place::Pinned, Place::Device, Place::Device]
        .map(|place| pool(device, place, SMALL, order::VLLM_NHD));
    let (all, [first, second]) = (Vec::from_iter(0..8), [(); 2].map(|()| device.stream().unwrap()));
    let load =
        Move::blocks(&host, &gpu, &all, &all).transfer().by_layer().plan(&Options::new()).unwrap();
    for layers in [0..1, 0..SMALL.layers] {
        let narrowed = |src| Move {
            layers: [layers.clone(), layers.clone()],
            ..Move::blocks(src, &copy, &all, &all)
        };
        let onward = narrowed(&gpu).transfer().plan(&Options::new()).unwrap();
        gpu.specimen().reset().unwrap();
        let both = || {
            first.scope(|scope| {
                let work = scope.submit(&load.clone().timed())?;
                if layers.len() == 1 {
                    work.wait_layer(0, &second)
                } else {
                    work.block_stream(&second)
                }?;
                second.scope(|scope| scope.enqueue(&onward))?;
                assert_eq!((work.route(), work.bytes()), (Route::Kernel, load.bytes()));
                assert_refused(
                    work.wait_layer(3, &second),
                    "the layer is 3, but must be from 0 to 2",
                );
                assert_refused(scope.submit(&load)?.elapsed(), "the plan is not timed");
                work.elapsed()
            })
        };
        assert!(!narrowed(&host).trial().verify(both).unwrap().is_zero());
    }
}

pub fn used_bytes_follows_the_writers_of_its_block(device: &Device) {
    let shape =
        Shape { blocks: 2, layers: 1, kv: 1, tokens: 16, heads: 1, dim: 64, element_bytes: 2 };
    let (cache, stored) =
        (Arena::new(device, Place::Device, 4096), Arena::new(device, Place::Pinned, 8192));
    // The ones shrink, and the noise in the second block overflows.
    device.write(cache.memory(), bytemuck::cast_slice(&[0x3F80u16; 1024])).unwrap();
    let plain = Pool::new(device, Layout::new(shape, "block token dim").unwrap(), [cache.memory()])
        .unwrap();
    let packed = Pool::packed(&plain, Codec::Lossless, Element::Bf16, 2, stored.memory()).unwrap();
    let plan =
        |from: [i32; 1], to| transfer(&plain, &packed, from, to).plan(&Options::new()).unwrap();
    let (stream, first) = (device.stream().unwrap(), upload(device, &[0]));
    for to in [[0].into(), (0..1).into(), Ids::on_device_i32(&first)] {
        for block in [0, 1] {
            plan([0], Ids::from([block])).run().unwrap();
        }
        let short = packed.used_bytes(0).unwrap();
        submit(&plan([1], to), &stream);
        assert_eq!(packed.used_bytes(0), Ok(short + 624));
    }
    let stall = Stall::new(&stream);
    submit(&plan([1], [0].into()), &stream);
    packed.used_bytes(1).unwrap();
    stall.release();
    stream.synchronize().unwrap();
}

pub fn layers_are_staged_together(device: &Device) {
    // A layer of a block has 64 KiB, and 23 layers do not divide into equal stages.
    let shape =
        Shape { blocks: 12, layers: 23, kv: 2, tokens: 16, heads: 2, dim: 512, element_bytes: 2 };
    let [host, gpu] = [(Place::Pinned, order::OPERATIONAL), (Place::Device, order::VLLM_NHD)]
        .map(|(place, order)| pool(device, place, shape, order));
    let (options, stream) = (Options::new().staging_bytes(4 << 20), device.stream().unwrap());
    let (scattered, on_gpu) = ([11, 2, 7, 0, 9, 4, 5, 10, 1, 8], [3, 1, 4, 11, 5, 9, 2, 6, 8, 7]);
    let consecutive = Vec::from_iter(1..11);
    for (on_host, is_load) in [(&scattered[..], true), (&consecutive, true), (&scattered, false)] {
        let moved = match is_load {
            true => Move::blocks(&host, &gpu, on_host, &on_gpu),
            false => Move::blocks(&gpu, &host, &on_gpu, on_host),
        };
        moved.pools[0].specimen().reset().unwrap();
        let plan = moved.transfer().by_layer().plan(&options).unwrap();
        let can_batch = Device::has_batch_copy();
        assert!(plan.reason().contains("several layers") || !can_batch, "{plan}");
        moved.trial().verify(|| plan.run()).unwrap();
        let fifth = Move { layers: [4..5, 4..5], ..moved.clone() };
        fifth.trial().verify(|| plan.layer(4)?.run()).unwrap();
    }

    // What follows a layer's event finds that layer there, plain or packed.
    let (plain, copy) = (gpu.pool().unwrap(), pool(device, Place::Device, shape, order::VLLM_NHD));
    let stored = Arena::new(device, Place::Pinned, 13 * plain.block_bytes());
    let packed = Pool::packed(&plain, Codec::Lossless, Element::Bf16, 12, stored.memory()).unwrap();
    let (all, follower) = (Vec::from_iter(0..12), device.stream().unwrap());
    host.specimen().reset().unwrap();
    permute(&host.pool().unwrap(), &packed).plan(&options).unwrap().run().unwrap();
    for (source, layer) in [(&host.pool().unwrap(), 9), (&packed, 22)] {
        let load = permute(source, &plain).by_layer().plan(&options).unwrap();
        let narrowed = |src| Move {
            layers: [0..layer + 1, 0..layer + 1],
            ..Move::blocks(src, &copy, &all, &all)
        };
        let onward = narrowed(&gpu).transfer().plan(&options).unwrap();
        gpu.specimen().reset().unwrap();
        let both = || {
            stream.scope(|scope| {
                scope
                    .submit(&load)?
                    .wait_layer(layer, &follower)
                    .and_then(|()| follower.scope(|scope| scope.enqueue(&onward)))
            })
        };
        narrowed(&host).trial().verify(both).unwrap();
    }
}
