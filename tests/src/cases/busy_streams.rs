//! Work beside other streams' work, none of which it may wait for.

use kvferry::validate::PoolSpecimen;
use kvferry::{Device, Error, Ids, Layout, Options, Plan, Route, Shape, Stream, order};

use crate::support::pools::{Move, SMALL, pool};
use crate::support::raw::{Stall, promptly};
use crate::support::{Arena, Place, scattered, upload, via};

/// Blocks of 4 MiB, which are long enough to be staged even with no batch call.
const LARGE: Shape =
    Shape { blocks: 3, layers: 32, kv: 2, tokens: 16, heads: 1, dim: 512, element_bytes: 8 };

fn pools(device: &Device, shape: Shape) -> [PoolSpecimen; 2] {
    [(Place::Pinned, order::OPERATIONAL), (Place::Device, order::VLLM_NHD)]
        .map(|(place, order)| pool(device, place, shape, order))
}

/// Queues each of `plans` on a stalled stream of its own, and does `work` meanwhile.
fn beside_stalled(device: &Device, plans: &[&Plan], work: impl FnOnce()) {
    let streams = Vec::from_iter(plans.iter().map(|_| device.stream().unwrap()));
    let stalls = Vec::from_iter(streams.iter().map(Stall::new));
    for (plan, stream) in plans.iter().zip(&streams) {
        // SAFETY: the streams are waited for below, and a panic leaks nothing that a test reuses.
        unsafe { plan.enqueue(stream) }.unwrap();
    }
    work();
    stalls.into_iter().for_each(Stall::release);
    streams.iter().try_for_each(Stream::synchronize).unwrap();
}

pub fn a_short_load_overtakes_queued_dmas(device: &Device) {
    let ([host, gpu], [other_host, other_gpu]) = (pools(device, LARGE), pools(device, LARGE));
    let (work, blocked) = (
        Move::blocks(&host, &gpu, &[2, 0], &[0, 2]),
        Move::blocks(&other_host, &other_gpu, &[2, 0], &[0, 2]),
    );
    let [plan, queued] =
        [&work, &blocked].map(|work| work.transfer().plan(&Options::new()).unwrap());
    // Loading a kernel waits for every stream.
    work.transfer().plan(&via(Route::Kernel)).unwrap().run().unwrap();
    assert_eq!(plan.run(), Ok(Route::Staged));
    gpu.specimen().reset().unwrap();
    beside_stalled(device, &[&queued], || assert_eq!(plan.run(), Ok(Route::Kernel)));
    work.trial().verify(|| plan.run()).unwrap();
    assert_eq!(plan.run(), Ok(Route::Staged));
}

pub fn an_overtaking_load_has_the_tables_of_pools_that_are_gone(device: &Device) {
    // Over 160 parts that are unevenly spaced, so that a kernel needs the table of their addresses.
    let shape = Shape::mla(1, 170, 1, 4 << 20);
    let layout = Layout::new(shape, order::MLA).unwrap();
    let starts = Vec::from_iter((0..170).map(|part| 512 * (7 * part + part * part % 7)));
    let host = PoolSpecimen::with_parts_at(device, Place::Pinned, layout, starts).unwrap();
    let gpu = pool(device, Place::Device, Shape { layers: 3, ..shape }, order::MLA);
    let other = pool(device, Place::Device, Shape { layers: 170, ..SMALL }, order::VLLM_NHD);
    let [other_host, other_gpu] = pools(device, LARGE);
    let work = Move { layers: [0..3, 0..3], ..Move::blocks(&host, &gpu, &[0], &[0]) };
    let blocked = Move::blocks(&other_host, &other_gpu, &[2, 0], &[0, 2]);
    work.transfer().plan(&via(Route::Kernel)).unwrap().run().unwrap();
    let [plan, queued] =
        [&work, &blocked].map(|work| work.transfer().plan(&Options::new()).unwrap());
    assert_ne!(plan.route(), Route::Kernel, "{plan}");

    // Between them, these take every table that is free.
    let _unrelated = Vec::from_iter((0..200).map(|_| other.pool().unwrap()));
    gpu.specimen().reset().unwrap();
    let overtake = || {
        beside_stalled(device, &[&queued], || assert_eq!(plan.run(), Ok(Route::Kernel)));
        Ok(())
    };
    work.trial().verify(overtake).unwrap();
}

pub fn a_third_stream_does_without_staging_buffers(device: &Device) {
    let ([host, gpu], [other_host, other_gpu]) = (pools(device, LARGE), pools(device, LARGE));
    let (work, load) = (
        Move::blocks(&gpu, &host, &[2, 0], &[0, 2]),
        Move::blocks(&other_host, &other_gpu, &[2, 0], &[0, 2]),
    );
    let (plan, queued) = (
        work.transfer().plan(&Options::new()).unwrap(),
        load.transfer().plan(&via(Route::Staged)).unwrap(),
    );
    work.transfer().plan(&via(Route::Kernel)).unwrap().run().unwrap();
    let run_beside = |plans: &[&Plan], route| {
        let run = || {
            beside_stalled(device, plans, || assert_eq!(plan.run(), Ok(route)));
            Ok(())
        };
        work.trial().verify(run).unwrap();
    };
    run_beside(&[&queued, &queued], Route::Kernel);
    run_beside(&[&queued], Route::Staged);
}

pub fn tables_wait_for_no_other_stream(device: &Device) {
    // Each plan has 1 MiB of tables.
    let (pieces, room) = scattered(1 << 16, 16);
    let [src, dst] = [(); 2].map(|()| Arena::new(device, Place::Device, room));
    let plan = || device.plan_copy(src.pairs(&dst, &pieces), &Options::new()).unwrap();
    let (first, stalled) = (plan(), device.stream().unwrap());
    first.run().unwrap();
    stalled
        .scope(|scope| {
            let stall = Stall::new(&stalled);
            scope.enqueue(&first)?;
            (0..40).try_for_each(|_| scope.enqueue(&plan()).map(drop))?;
            first.run().and(plan().run())?;
            stall.release();
            Ok(())
        })
        .unwrap();
    dst.assert_received(&src, &pieces, "beside a stalled stream");
}

pub fn a_load_to_ids_on_the_device_is_staged(device: &Device) {
    let ([host, gpu], table) = (pools(device, LARGE), upload(device, &[2, 3, 0]));
    let work = Move::blocks(&host, &gpu, &[1, 0, 2], &[2, -1, 0]);
    let ids = [[1, 0, 2].into(), Ids::on_device_i32(&table)];
    let plan = work.transfer_with(ids).plan(&Options::new()).unwrap();
    assert_eq!(plan.route(), Route::Staged, "{plan}");
    let outcome = work.trial().verify(|| Ok(plan.run())).unwrap();
    assert!(matches!(outcome, Err(Error::SkippedId { position: 1, value: 3, .. })), "{outcome:?}");
}

pub fn an_idle_stream_s_ids_are_fetched(device: &Device) {
    let [host, gpu] = pools(device, Shape { blocks: 17, ..LARGE });
    let (from, mut to) = (
        Vec::from_iter((0..16).map(|id| id * 5 % 17)),
        Vec::from_iter((0..16).map(|id| id * 7 % 17)),
    );
    let tables = [&from, &to].map(|ids| upload(device, ids));
    let work = Move::blocks(&gpu, &host, &from, &to);
    let plan = work
        .transfer_with(tables.each_ref().map(Ids::on_device_i64))
        .plan(&Options::new())
        .unwrap();
    promptly(|is_simulated| {
        let route = work.trial().verify(|| plan.run()).unwrap();
        assert!(route == Route::Staged || !is_simulated, "{route}");
        // The kernel takes what planning refuses.
        to[3] = -1;
        device.write(&tables[1], bytemuck::cast_slice(&to)).unwrap();
        let outcome = Move::blocks(&gpu, &host, &from, &to).trial().verify(|| Ok(plan.run()));
        assert!(matches!(outcome, Ok(Err(Error::SkippedId { position: 3, .. }))), "{outcome:?}");
    });
    let stream = device.stream().unwrap();
    device.write(&tables[1], bytemuck::cast_slice(&[-1i64; 16])).unwrap();
    let outcome = stream.scope(|scope| {
        let stall = Stall::new(&stream);
        assert_eq!(scope.enqueue(&plan), Ok(Route::Kernel));
        stall.release();
        Ok(())
    });
    assert!(matches!(outcome, Err(Error::SkippedId { .. })), "{outcome:?}");
}
