//! The copy-engine routes: a batch, 2D copies, or a loop of single copies.

use kvferry_kernels::movement::Run;

use super::executor::Queue;
use super::runs::{RunSequence, Runs};
use crate::device::location::Location;
use crate::device::{peers, pointer_info};
use crate::driver::{Executable, INVALID_VALUE, NOT_SUPPORTED};
use crate::tuning::{
    BATCH_GROWTH, BATCH_RUNS, FIRST_BATCH_BYTES, FIRST_BATCH_RUNS, HOST_ALIGNMENT,
    LONG_RUN_IN_BATCH,
};
use crate::types::launch::Rows;
use crate::types::memory_kind::{Link, MemoryKinds};
use crate::{Error, Result, Route, Side, Stream};

/// One way of calling the copy engines, between two places.
pub struct Dma<'a> {
    /// Any route but `CopyEngine` names the driver's call.
    pub route: Route,
    pub sides: [&'a Location; 2],
    /// Whether earlier copies keep the engine busy while these are being prepared.
    pub follows_others: bool,
}

impl Dma<'_> {
    /// Queues `runs`, and returns the driver's call that took them.
    ///
    /// # Safety
    /// The runs are checked and not empty, and their memory is valid until they have been copied.
    pub unsafe fn submit(&self, queue: &Queue, runs: &Runs) -> Result<Route> {
        let (kinds, is_capturing) = (self.sides.map(|side| side.kinds), queue.run.is_capturing);
        let link = Link::between(kinds);
        let takes_graph =
            link == Link::WithinGpu && self.route == Route::CopyEngine && !is_capturing;
        let mut call = self.call(queue, runs, takes_graph)?;
        // The driver reads a pageable source during the call, ahead of the stream's earlier work.
        if kinds[0].has(MemoryKinds::PAGEABLE) && !is_capturing {
            queue.stream.synchronize()?;
        }
        let is_batch = call == Route::Batch;
        // SAFETY: the same contract.
        let mut submit = |stream: &Stream| unsafe {
            match call {
                Route::Pitched => self.submit_rows(stream, &mut call, &*runs.sequence),
                _ => self.submit_runs(stream, &mut call, &*runs.sequence),
            }
        };
        if takes_graph {
            // SAFETY: the same contract.
            unsafe { Executable::run_once(queue.stream, submit) }?;
        } else if is_batch {
            queue.for_batches(|queue| submit(queue.stream))?;
        } else {
            submit(queue.stream)?;
        }
        if !kinds[0].and(kinds[1]).has(MemoryKinds::PAGEABLE) {
            queue.run.dma_side.set(link.host_side());
        }
        Ok(call)
    }

    /// The driver's call to use on this queue.
    fn call(&self, queue: &Queue, runs: &Runs, takes_graph: bool) -> Result<Route> {
        let kinds = self.sides[0].kinds.and(self.sides[1].kinds);
        let obstacle = if queue.run.is_capturing || takes_graph {
            Some("cuMemcpyBatchAsync cannot be captured in a graph")
        } else if queue.stream.is_legacy() && self.route != Route::CopyEngine {
            Some("cuMemcpyBatchAsync does not work on the legacy stream")
        } else {
            None
        };
        // A 2D copy cannot span two registrations.
        let are_rows = runs.are_rows && !kinds.has(MemoryKinds::IN_STRIPS);
        match (self.route, queue.run.gpu.hardware().batch_obstacle(kinds).or(obstacle)) {
            (Route::Batch, Some(obstacle)) => Err(Error::unavailable(Route::Batch, obstacle)),
            (Route::Pitched, _) => Ok(Route::Pitched),
            (Route::CopyEngine | Route::BatchOrLoop, _) if self.lacks_peer_access() => {
                Ok(Route::Loop)
            }
            (Route::CopyEngine, _) if are_rows => Ok(Route::Pitched),
            (Route::Loop, _) | (_, Some(_)) => Ok(Route::Loop),
            (Route::CopyEngine, None) if runs.sequence.count() == 1 => Ok(Route::Loop),
            _ => Ok(Route::Batch),
        }
    }

    fn lacks_peer_access(&self) -> bool {
        self.sides.iter().any(|side| side.kinds.has(MemoryKinds::OUT_OF_REACH))
    }

    fn split(&self, run: Run, visitor: impl FnMut(Run)) {
        pointer_info::split(run, self.sides.map(|side| &*side.boundaries), visitor);
    }

    /// Moves `runs` with the driver call in `call`: by `at_once`, or else in a loop. If the driver
    /// refuses a call that was not named, `call` becomes the loop. To copy a run twice is harmless.
    ///
    /// # Safety
    /// As for [`submit`](Self::submit), and no run crosses a boundary.
    unsafe fn send(
        &self,
        stream: &Stream,
        call: &mut Route,
        at_once: impl FnOnce() -> Result<()>,
        mut runs: impl Iterator<Item = Run>,
    ) -> Result<()> {
        if *call != Route::Loop {
            match at_once() {
                Err(Error::Driver { code: INVALID_VALUE | NOT_SUPPORTED, .. })
                    if *call != self.route =>
                {
                    *call = Route::Loop
                }
                result => return result,
            }
        }
        let copy = if self.lacks_peer_access() { peers::copy } else { Stream::copy };
        // SAFETY: the same contract.
        runs.try_for_each(|run| unsafe { copy(stream, run) })
    }

    /// # Safety
    /// As for [`submit`](Self::submit).
    unsafe fn submit_runs(
        &self,
        stream: &Stream,
        call: &mut Route,
        runs: &dyn RunSequence,
    ) -> Result<()> {
        let (mut batch, mut held_bytes, mut result) = (Vec::new(), 0, Ok(()));
        let most = if *call == Route::Batch { BATCH_RUNS } else { 1 };
        let (mut batch_runs, mut batch_bytes) = match self.follows_others {
            true => (most, u64::MAX),
            false => (most.min(FIRST_BATCH_RUNS), FIRST_BATCH_BYTES),
        };
        let kinds = self.sides.map(|side| side.kinds);
        let may_align = self.route == Route::CopyEngine
            && Link::between(kinds) == Link::Host(Side::Destination)
            && !kinds[1].has(MemoryKinds::PAGEABLE);
        // SAFETY: the same contract, and the runs have been split.
        let mut send = |batch: &[Run]| unsafe {
            self.send(stream, call, || stream.copy_batch(batch), batch.iter().copied())
        };
        runs.visit(0..runs.bytes(), &mut |Run { src, dst, bytes }| {
            let needs_aligning = may_align && bytes >= LONG_RUN_IN_BATCH && dst % 64 != 0;
            let head = if needs_aligning { dst.wrapping_neg() % HOST_ALIGNMENT } else { 0 };
            self.split(Run { src, dst, bytes: head }, |run| batch.push(run));
            self.split(Run { src: src + head, dst: dst + head, bytes: bytes - head }, |run| {
                batch.push(run)
            });
            held_bytes += bytes;
            if batch.len() >= batch_runs || held_bytes >= batch_bytes {
                result = result.clone().and_then(|()| send(&batch));
                batch.clear();
                batch_bytes = batch_bytes.max(held_bytes).saturating_mul(BATCH_GROWTH);
                (batch_runs, held_bytes) = (most, 0);
            }
        });
        result.and_then(|()| if batch.is_empty() { Ok(()) } else { send(&batch) })
    }

    /// # Safety
    /// As for [`submit`](Self::submit).
    unsafe fn submit_rows(
        &self,
        stream: &Stream,
        call: &mut Route,
        runs: &dyn RunSequence,
    ) -> Result<()> {
        let on_device = self.sides.map(|side| side.kinds.has(MemoryKinds::DEVICE));
        let mut result = Ok(());
        runs.visit_rows(0..runs.bytes(), &mut |mut rows| {
            while rows.count != 0 && result.is_ok() {
                let part = Rows { count: self.rows_before_a_boundary(rows), ..rows };
                // SAFETY: the same contract, and nothing that is sent crosses a boundary.
                unsafe {
                    if part.count > 1 {
                        result = self.send(
                            stream,
                            call,
                            || stream.copy_rows(part, on_device),
                            part.runs(),
                        );
                    } else {
                        self.split(rows.first, |run| {
                            result = result.clone().and_then(|()| stream.copy(run))
                        });
                    }
                }
                rows = rows.skip(part.count.max(1));
            }
        });
        result
    }

    fn rows_before_a_boundary(&self, Rows { first, count, pitches }: Rows) -> u64 {
        let fitting = |side: Side, start: u64| {
            let spare = self.sides[side].boundaries.room(start).checked_sub(first.bytes);
            spare.map_or(0, |spare| spare / pitches[side].max(1) as u64 + 1)
        };
        count.min(fitting(Side::Source, first.src)).min(fitting(Side::Destination, first.dst))
    }
}
