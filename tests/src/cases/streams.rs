//! Streams, ordering and capture.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::time::{Duration, Instant};

use kvferry::{Device, Error, Graph, Options, Route};

use crate::support::raw::{self, ForeignGraph, Stall};
use crate::support::{Arena, Piece, Place, apply, assert_refused, routes, scattered, via};
use crate::{driver, driver_code};

const UP: [Place; 2] = [Place::Pinned, Place::Device];

fn arenas(device: &Device, places: [Place; 2], room: usize) -> [Arena; 2] {
    places.map(|place| Arena::new(device, place, room))
}

pub fn legacy_stream(device: &Device) {
    let ((pieces, room), stream) = (scattered(8, 8), device.legacy_stream().unwrap());
    for route in routes(device, UP) {
        let [src, dst] = arenas(device, UP, room);
        let plan = device.plan_copy(src.pairs(&dst, &pieces), &via(route)).unwrap();
        let taken = stream.scope(|scope| scope.enqueue(&plan));
        if route == Route::Batch {
            assert!(matches!(taken, Err(Error::RouteUnavailable { route: Route::Batch, .. })));
            dst.assert_untouched();
        } else {
            assert!(
                taken.is_ok() && (route != Route::BatchOrLoop || taken == Ok(Route::Loop)),
                "{taken:?}"
            );
            dst.assert_received(&src, &pieces, &plan);
        }
    }
}

pub fn batch_modes(device: &Device) {
    let (pieces, room) = scattered(2500, 24);
    let has_batch = Device::has_batch_copy();
    let is_off = std::env::var("KVFERRY_BATCH_COPY").is_ok_and(|value| value == "0");
    assert_eq!(has_batch, !is_off && device.info().unwrap().driver_version >= (12, 8));
    let best = if has_batch { Route::Batch } else { Route::Loop };
    for (route, taken) in
        [(Route::Loop, Route::Loop), (Route::BatchOrLoop, best), (Route::Batch, Route::Batch)]
    {
        let [src, dst] = arenas(device, UP, room);
        let plan = device.plan_copy(src.pairs(&dst, &pieces), &via(route));
        if route == Route::Batch && !has_batch {
            assert_refused(plan, "CUDA 12.8");
            dst.assert_untouched();
        } else {
            assert_eq!(plan.unwrap().run(), Ok(taken));
            dst.assert_received(&src, &pieces, route);
        }
    }
}

/// Changes the source before each of two replays.
fn check_replays(device: &Device, [src, dst]: &[Arena; 2], pieces: &[Piece], replay: impl Fn()) {
    dst.assert_untouched();
    for change in [0x55, 0xF0] {
        let current: Vec<u8> = src.initial.iter().map(|byte| byte ^ change).collect();
        device.write(src.memory(), &current).unwrap();
        replay();
        dst.assert_holds(&apply(&current, &dst.initial, pieces), change);
    }
}

pub fn capture(device: &Device) {
    let ((pieces, room), stream) = (scattered(2, 4096), device.stream().unwrap());
    for places in [UP, [Place::Device; 2], [Place::Pinned; 2], [Place::Pageable, Place::Device]] {
        for route in routes(device, places) {
            let arenas = arenas(device, places, room);
            let plan = device.plan_copy(arenas[0].pairs(&arenas[1], &pieces), &via(route)).unwrap();
            let graph = Graph::capture(device, [&plan]);
            drop(plan);
            if route == Route::Batch {
                assert_refused(graph, "cannot be captured");
            } else {
                let graph = graph.unwrap();
                check_replays(device, &arenas, &pieces, || {
                    stream.scope(|scope| scope.replay(&graph)).unwrap()
                });
            }
        }
    }
}

pub fn foreign_capture(device: &Device) {
    let ((pieces, room), owner) = (scattered(1000, 48), device.stream().unwrap());
    // SAFETY: the owner outlives it, and no scope is open when the capture begins.
    let stream = unsafe { device.borrow_stream(owner.as_raw()) }.unwrap();
    let (arenas, others) = (arenas(device, UP, room), arenas(device, UP, room));
    device.release_scratch().unwrap();
    let graph = ForeignGraph::capture(&stream, || {
        // Planning allocates its tables in the middle of the capture.
        let plan =
            device.plan_copy(arenas[0].pairs(&arenas[1], &pieces), &via(Route::Kernel)).unwrap();
        assert_eq!(stream.scope(|scope| scope.enqueue(&plan)), Err(Error::Capturing));
        // SAFETY: the arenas outlive the graph.
        unsafe { plan.enqueue(&stream) }.unwrap();
    });
    // These would overwrite the graph's tables if dropping the plan had given them back.
    for _ in 0..80 {
        device
            .plan_copy(others[0].pairs(&others[1], &pieces), &via(Route::Kernel))
            .unwrap()
            .run()
            .unwrap();
    }
    // SAFETY: the arenas are alive.
    check_replays(device, &arenas, &pieces, || unsafe { graph.replay(&stream) });
}

pub fn tables_in_flight(device: &Device) {
    let stream = device.stream().unwrap();
    // Tables by value, read in place, and uploaded.
    for (per_call, bytes) in [(2, 64), (300, 64), (230, 33_000)] {
        let (pieces, room) = scattered(2 * per_call, bytes);
        let [src, dst] = arenas(device, UP, room);
        let plan = |pieces| device.plan_copy(src.pairs(&dst, pieces), &via(Route::Kernel));
        drop([plan(&pieces[..per_call]), plan(&pieces[per_call..])]);
        stream
            .scope(|scope| {
                let stall = Stall::new(&stream);
                pieces
                    .chunks(per_call)
                    .try_for_each(|call| scope.enqueue(&plan(call)?).map(drop))?;
                stall.release();
                Ok(())
            })
            .unwrap();
        dst.assert_received(&src, &pieces, per_call);
    }
}

pub fn stream_order(device: &Device) {
    let ([a, b], event) = ([(); 2].map(|()| device.stream().unwrap()), device.event().unwrap());
    for route in routes(device, UP) {
        let [new, cache] = arenas(device, [Place::Device; 2], 4096);
        let host = Arena::new(device, Place::Pinned, 4096);
        let overwrite =
            device.plan_copy([(new.memory(), cache.memory())], &via(Route::Kernel)).unwrap();
        let offload = device.plan_copy([(cache.memory(), host.memory())], &via(route)).unwrap();
        a.scope(|on_a| {
            b.scope(|on_b| {
                let stall = Stall::new(&a);
                on_a.enqueue(&overwrite)?;
                a.record(&event)?;
                b.wait(&event)?;
                on_b.enqueue(&offload)?;
                assert!(!event.is_done()?);
                stall.release();
                Ok(())
            })
        })
        .unwrap();
        assert!(event.is_done().unwrap());
        host.assert_holds(&new.initial, route);
    }
}

pub fn pageable_source_follows_the_stream(device: &Device) {
    let stream = device.stream().unwrap();
    let [first, middle] = arenas(device, [Place::Pageable; 2], 4 << 20);
    let last = Arena::new(device, Place::Device, 4 << 20);
    let plans = [(&first, &middle), (&middle, &last)].map(|(src, dst)| {
        device.plan_copy([(src.memory(), dst.memory())], &Options::new()).unwrap()
    });
    stream.scope(|scope| scope.enqueue(&plans[0]).and_then(|_| scope.enqueue(&plans[1]))).unwrap();
    last.assert_holds(&first.initial, &plans);
}

pub fn one_plan_on_two_streams(device: &Device) {
    let ([a, b], (pieces, room)) =
        ([(); 2].map(|()| device.stream().unwrap()), scattered(230, 33_000));
    let [src, dst] = arenas(device, [Place::Device; 2], room);
    let plan = device.plan_copy(src.pairs(&dst, &pieces), &via(Route::Kernel)).unwrap();
    // The second use must not run ahead of the upload that the first one queued.
    a.scope(|on_a| {
        on_a.enqueue(&plan)?;
        b.scope(|on_b| on_b.enqueue(&plan))?;
        dst.assert_received(&src, &pieces, &plan);
        Ok(())
    })
    .unwrap();
}

pub fn scope_waits_after_a_panic(device: &Device) {
    let (stream, event) = (device.stream().unwrap(), device.event().unwrap());
    let [src, dst] = arenas(device, UP, 8 << 20);
    let plan = device.plan_copy([(src.memory(), dst.memory())], &Options::new()).unwrap();
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        stream.scope::<()>(|scope| {
            scope.enqueue(&plan)?;
            stream.record(&event)?;
            resume_unwind(Box::new(()))
        })
    }));
    assert!(outcome.is_err() && event.is_done().unwrap());
}

pub fn context_is_left_alone(device: &Device) {
    std::thread::scope(|scope| {
        scope.spawn(|| {
            super::memory::pageable_memory(device);
            assert_eq!(raw::current_context(), 0);
            raw::in_context(|| {
                let context = raw::current_context();
                super::memory::pageable_memory(device);
                assert_eq!(raw::current_context(), context);
            });
        });
    });
}

pub fn owners_outlive_their_work(device: &Device) {
    let (stream, owner) = (device.stream().unwrap(), Arc::new(()));
    let await_release = || {
        let start = Instant::now();
        while Arc::strong_count(&owner) > 1 {
            assert!(start.elapsed() < Duration::from_secs(60), "the owner was never dropped");
            std::thread::sleep(Duration::from_millis(5));
        }
    };
    let stall = Stall::new(&stream);
    stream.keep_alive(owner.clone()).unwrap();
    stream.keep_alive(()).unwrap();
    assert_eq!(Arc::strong_count(&owner), 2);
    stall.release();
    stream.synchronize().unwrap();
    await_release();

    let graph = ForeignGraph::capture(&stream, || stream.keep_alive(owner.clone()).unwrap());
    device.release_scratch().unwrap();
    assert_eq!(Arc::strong_count(&owner), 2);
    drop(graph);
    await_release();
}

pub fn owners_may_free_memory_during_a_capture(device: &Device) {
    struct Owner(u64, Sender<i32>);
    impl Drop for Owner {
        fn drop(&mut self) {
            // SAFETY: this is the allocation's only owner.
            let _ = self.1.send(raw::in_context(|| unsafe { driver_code!(cuMemFree_v2(self.0)) }));
        }
    }
    let (sender, results) = channel();
    let [of_stream, of_graph] = [(); 2].map(|()| {
        let mut owner = Owner(0, sender.clone());
        // SAFETY: the pointer is to a local.
        raw::in_context(|| unsafe { driver!(cuMemAlloc_v2(&raw mut owner.0, 256)) });
        owner
    });
    let [captured, other] = [(); 2].map(|()| device.stream().unwrap());
    let graph = ForeignGraph::capture(&captured, || drop(captured.keep_alive(of_graph)));
    ForeignGraph::capture(&captured, || {
        other.keep_alive(of_stream).and_then(|()| other.synchronize()).unwrap();
        drop(graph);
        assert_eq!([(); 2].map(|()| results.recv_timeout(Duration::from_secs(60))), [Ok(0); 2]);
    });
}
