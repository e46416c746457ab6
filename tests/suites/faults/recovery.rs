//! What kvferry does when the driver fails or refuses.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use kvferry::{Device, Error, Graph, Options, Plan, Result, Route, Shape, order};
use kvferry_tests::support::pools::{Move, SMALL, pool};
use kvferry_tests::support::raw::{ForeignGraph, fail_calls};
use kvferry_tests::support::{Arena, Piece, Place, assert_refused, scattered, via};

use crate::device;

const INVALID_VALUE: i32 = 1;
const NOT_SUPPORTED: i32 = 801;
const UNKNOWN: i32 = 999;

/// Eight scattered pieces on their way to the host.
struct Offload {
    device: Device,
    sides: [Arena; 2],
    pieces: Vec<Piece>,
}

impl Offload {
    fn to(host: Place) -> Self {
        let (device, (pieces, room)) = (device(), scattered(8, 64));
        let sides = [Place::Device, host].map(|place| Arena::new(&device, place, room));
        Self { device, sides, pieces }
    }

    fn plan(&self, route: Route) -> Result<Plan<'_>> {
        self.device.plan_copy(self.sides[0].pairs(&self.sides[1], &self.pieces), &via(route))
    }

    #[track_caller]
    fn assert_arrived(&self, context: impl std::fmt::Debug) {
        self.sides[1].assert_received(&self.sides[0], &self.pieces, context);
        self.sides[1].reset();
    }
}

pub fn work_is_over_whichever_wait_fails() {
    let offload = Offload::to(Place::Pinned);
    let Offload { device, sides: [src, dst], pieces } = &offload;
    let (plan, streams) = (
        offload.plan(Route::CopyEngine).unwrap(),
        [device.stream().unwrap(), device.legacy_stream().unwrap()],
    );
    let graph = Graph::capture(device, [&plan]).unwrap();
    let panics = || {
        let body = || {
            streams[0]
                .scope::<()>(|scope| scope.enqueue(&plan).map(|_| resume_unwind(Box::new(()))))
        };
        catch_unwind(AssertUnwindSafe(body)).unwrap_or(Err(Error::Capturing))
    };
    let ways: [&dyn Fn() -> Result<()>; 5] = [
        &|| plan.run().map(drop),
        &|| streams[0].scope(|scope| scope.enqueue(&plan).map(drop)),
        &|| streams[1].scope(|scope| scope.enqueue(&plan).map(drop)),
        &|| streams[0].scope(|scope| scope.replay(&graph)),
        &panics,
    ];
    for (way, run) in ways.into_iter().enumerate() {
        for (calls, count) in [
            (c"Synchronize", 1),
            (c"Synchronize", 4),
            (c"cuStreamSynchronize", 9),
            (c"cuEventSynchronize", 9),
            (c"cuEventRecord", 9),
        ] {
            fail_calls(calls, UNKNOWN, count);
            let result = run();
            // Reading through the device would wait for the work.
            // SAFETY: it is live host memory, and the simulator runs work only inside a call.
            let seen =
                unsafe { std::slice::from_raw_parts(dst.memory().as_ptr(), dst.initial.len()) }
                    .to_vec();
            fail_calls(c"", 0, 0);
            streams.iter().for_each(|stream| stream.synchronize().unwrap());
            dst.assert_holds(&seen, (way, calls, "it changed afterwards"));
            assert!(result.is_err() || calls != c"Synchronize", "{way}: the failure was lost");
            if result.is_ok() || calls != c"cuEventRecord" {
                dst.assert_received(src, pieces, (way, calls));
            }
            dst.reset();
        }
    }
}

pub fn no_wait_works() {
    let offload = Offload::to(Place::Pinned);
    let plan = offload.plan(Route::Kernel).unwrap();
    fail_calls(c"Synchronize", UNKNOWN, usize::MAX);
    let _ = plan.run();
}

pub fn scratch_outlives_its_work_when_waits_fail() {
    let (device, shape) =
        (device(), Shape { blocks: 1000, layers: 2, tokens: 1, heads: 1, ..SMALL });
    let [src, dst] = [(Place::Device, order::VLLM_NHD), (Place::Pinned, order::UNIVERSAL)]
        .map(|(place, order)| pool(&device, place, shape, order));
    let [from, to] = [7, 1].map(|step| Vec::from_iter((0..1000).map(|id| id * step % 1000)));
    let (moved, stream) = (Move::blocks(&src, &dst, &from, &to), device.stream().unwrap());
    for route in [Route::Kernel, Route::Staged] {
        let work = || {
            // SAFETY: the specimens outlive the wait below.
            unsafe { moved.transfer().plan(&via(route))?.enqueue(&stream) }?;
            fail_calls(c"cuEventSynchronize", UNKNOWN, usize::MAX);
            // Only staging memory is waited for. Unfinished work keeps its tables.
            assert_eq!(device.release_scratch().is_err(), route == Route::Staged);
            fail_calls(c"", 0, 0);
            stream.synchronize()
        };
        moved.trial().verify(work).unwrap();
    }
}

pub fn an_owner_that_a_graph_cannot_take_is_leaked() {
    let device = device();
    let stream = device.stream().unwrap();
    for call in [c"cuStreamGetCaptureInfo", c"cuUserObjectCreate", c"cuGraphRetainUserObject"] {
        let owner = Arc::new(());
        let _graph = ForeignGraph::capture(&stream, || {
            fail_calls(call, UNKNOWN, 1);
            assert!(stream.keep_alive(owner.clone()).is_err());
        });
        device.release_scratch().unwrap();
        assert_eq!(Arc::strong_count(&owner), 2, "{call:?}");
    }
}

pub fn refused_calls_become_loops() {
    let offload = Offload::to(Place::Pinned);
    for code in [INVALID_VALUE, NOT_SUPPORTED] {
        fail_calls(c"cuMemcpyBatchAsync", code, usize::MAX);
        for route in [Route::BatchOrLoop, Route::CopyEngine] {
            assert_eq!(offload.plan(route).unwrap().run(), Ok(Route::Loop));
            offload.assert_arrived(route);
        }
        assert_refused(offload.plan(Route::Batch).unwrap().run(), &format!("({code})"));
    }
    fail_calls(c"cuMemcpyBatchAsync", UNKNOWN, 1);
    assert_refused(offload.plan(Route::BatchOrLoop).unwrap().run(), "(999)");

    let device = device();
    let [src, dst] = [(); 2].map(|()| Arena::new(&device, Place::Device, 1000));
    let rows = |options: Options| {
        device.plan_pitched((src.memory(), 99), (dst.memory(), 71), 50, 9, &options)?.run()
    };
    fail_calls(c"cuMemcpy2DAsync", INVALID_VALUE, usize::MAX);
    assert_refused(rows(via(Route::Pitched)), "cuMemcpy2DAsync");
    dst.assert_untouched();
    assert_eq!(rows(via(Route::CopyEngine)), Ok(Route::Loop));
    let pieces =
        Vec::from_iter((0..9).map(|row| Piece { src: 99 * row, dst: 71 * row, bytes: 50 }));
    dst.assert_received(&src, &pieces, "row by row");
}

fn assert_loops(offload: &Offload, reason: &str) {
    assert_refused(offload.plan(Route::Batch), reason);
    for route in [Route::BatchOrLoop, Route::CopyEngine] {
        assert_eq!(offload.plan(route).unwrap().run(), Ok(Route::Loop));
        offload.assert_arrived(route);
    }
}

pub fn registered_memory_is_not_batched() {
    assert_loops(&Offload::to(Place::Registered), "WSL2");
    assert_eq!(
        Offload::to(Place::Pinned).plan(Route::BatchOrLoop).unwrap().run(),
        Ok(Route::Batch)
    );
}

pub fn the_batch_call_is_off() {
    assert!(!Device::has_batch_copy());
    assert_loops(&Offload::to(Place::Pinned), "KVFERRY_BATCH_COPY");
}

pub fn the_switch_is_misspelt() {
    assert_refused(Device::open(0), "KVFERRY_BATCH_COPY is `off`, but must be 0 or 1");
}
