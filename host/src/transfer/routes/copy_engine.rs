//! The copy-engine routes: a batch, 2D copies, or a loop of single copies.

use std::sync::Arc;

use kvferry_kernels::movement::Run;

use crate::device::location::Location;
use crate::device::pointer_info;
use crate::device::state::Gpu;
use crate::driver::{INVALID_VALUE, NOT_SUPPORTED};
use crate::exec::executor::{Executor, Queue};
use crate::transfer::planner::route::LONG_RUN_IN_BATCH;
use crate::transfer::planner::runs::RunSequence;
use crate::types::launch::Rows;
use crate::types::memory_kind::MemoryKinds;
use crate::{Error, Result, Route, Stream};

/// Copies in one driver call. The engine starts on a group while the next is being prepared.
const GROUP: usize = 1024;
/// An idle engine waits for the first group, so that is small.
const FIRST_GROUP: usize = 32;
const FIRST_GROUP_BYTES: u64 = 1 << 20;
/// Each later group may have this many times the bytes of the one before, which hides preparing it.
const GROUP_GROWTH: u64 = 4;
/// A DMA to the host that starts off such a boundary runs at 0.85 of the speed for all its length.
const HOST_ALIGNMENT: u64 = 256;

pub struct Engine {
    pub gpu: Gpu,
    /// `Pitched` if the planner has chosen 2D copies.
    pub route: Route,
    /// Whether the caller asked for just this driver call, so that no loop may take its place.
    pub is_named: bool,
    pub runs: Box<dyn RunSequence>,
    pub is_one_run: bool,
    /// Whether earlier copies keep the engine busy while these are being prepared.
    pub follows_others: bool,
    pub sides: [Location; 2],
}

impl Engine {
    fn batch_obstacle(&self, queue: &Queue) -> Option<&'static str> {
        let kinds = self.sides[0].kinds.and(self.sides[1].kinds);
        if let Some(obstacle) = self.gpu.hardware().batch_obstacle(kinds) {
            Some(obstacle)
        } else if queue.is_capturing {
            Some("cuMemcpyBatchAsync cannot be captured in a graph")
        } else if queue.stream.is_legacy() && self.route != Route::CopyEngine {
            Some("cuMemcpyBatchAsync does not work on the legacy stream")
        } else {
            None
        }
    }

    /// The driver call to use on this queue.
    fn call(&self, queue: &Queue) -> Result<Route> {
        match (self.route, self.batch_obstacle(queue)) {
            (Route::Batch, Some(obstacle)) => Err(Error::unavailable(Route::Batch, obstacle)),
            (Route::Pitched, _) => Ok(Route::Pitched),
            (Route::Loop, _) | (_, Some(_)) => Ok(Route::Loop),
            (Route::CopyEngine, None) if self.is_one_run => Ok(Route::Loop),
            _ => Ok(Route::Batch),
        }
    }

    fn split(&self, run: Run, visitor: impl FnMut(Run)) {
        pointer_info::split(run, self.sides.each_ref().map(|side| &*side.boundaries), visitor);
    }

    /// Moves `runs` with the driver call in `call`: by `at_once`, or else in a loop. If the driver
    /// refuses a call that was not named, `call` becomes the loop. To copy a run twice is harmless.
    ///
    /// # Safety
    /// As for [`Executor::enqueue`], and no run is empty or crosses a boundary.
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
                    if !self.is_named =>
                {
                    *call = Route::Loop
                }
                result => return result,
            }
        }
        // SAFETY: the same contract.
        runs.try_for_each(|run| unsafe { stream.copy(run) })
    }

    /// # Safety
    /// As for [`Executor::enqueue`].
    unsafe fn submit_runs(&self, stream: &Stream, call: &mut Route) -> Result<()> {
        let (mut group, mut result) = (Vec::new(), Ok(()));
        let most = if *call == Route::Batch { GROUP } else { 1 };
        let mut group_runs = if self.follows_others { most } else { most.min(FIRST_GROUP) };
        let mut group_bytes = if self.follows_others { u64::MAX } else { FIRST_GROUP_BYTES };
        let mut held_bytes = 0;
        let may_align = self.route == Route::CopyEngine
            && self.sides.each_ref().map(|side| side.kinds)
                == [MemoryKinds::DEVICE, MemoryKinds::PINNED];
        // SAFETY: the runs are checked and not empty, and the caller vouches for their memory.
        let mut send = |group: &[Run]| unsafe {
            self.send(stream, call, || stream.copy_batch(group), group.iter().copied())
        };
        self.runs.visit(0..self.runs.bytes(), &mut |Run { src, dst, bytes }| {
            let head = if may_align && bytes >= LONG_RUN_IN_BATCH && dst % 64 != 0 {
                dst.wrapping_neg() % HOST_ALIGNMENT
            } else {
                0
            };
            for run in [
                Run { src, dst, bytes: head },
                Run { src: src + head, dst: dst + head, bytes: bytes - head },
            ] {
                self.split(run, |piece| group.push(piece));
            }
            held_bytes += bytes;
            if group.len() >= group_runs || held_bytes >= group_bytes {
                result = result.clone().and_then(|()| send(&group));
                group.clear();
                group_bytes = group_bytes.max(held_bytes).saturating_mul(GROUP_GROWTH);
                (group_runs, held_bytes) = (most, 0);
            }
        });
        result.and_then(|()| if group.is_empty() { Ok(()) } else { send(&group) })
    }

    /// Cuts `rows` wherever an allocation ends.
    ///
    /// # Safety
    /// As for [`Executor::enqueue`].
    unsafe fn submit_rows(&self, stream: &Stream, call: &mut Route, mut rows: Rows) -> Result<()> {
        let on_device = self.sides.each_ref().map(|side| side.kinds.has(MemoryKinds::DEVICE));
        while rows.count != 0 {
            let fitting = |side: usize, start: u64| {
                let spare = self.sides[side].boundaries.room(start).checked_sub(rows.first.bytes);
                spare.map_or(0, |spare| spare / rows.pitches[side].max(1) as u64 + 1)
            };
            let count = rows.count.min(fitting(0, rows.first.src)).min(fitting(1, rows.first.dst));
            let (part, mut result) = (Rows { count, ..rows }, Ok(()));
            // SAFETY: the rows are checked, and the caller vouches for their memory.
            unsafe {
                match count {
                    0 | 1 => self.split(rows.first, |run| {
                        result = result.clone().and_then(|()| stream.copy(run))
                    }),
                    _ => {
                        let at_once = || stream.copy_rows(part, on_device);
                        result = self.send(stream, call, at_once, part.runs())
                    }
                }
            }
            result?;
            rows = rows.skip(count.max(1));
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Executor::enqueue`].
    pub unsafe fn submit(&self, queue: &Queue) -> Result<Route> {
        let mut call = self.call(queue)?;
        // The driver reads a pageable source during the call, ahead of the stream's earlier work.
        if self.sides[0].kinds.has(MemoryKinds::PAGEABLE) && !queue.is_capturing {
            queue.stream.synchronize()?;
        }
        if call == Route::Pitched {
            let mut result = Ok(());
            self.runs.visit_rows(0..self.runs.bytes(), &mut |rows| {
                // SAFETY: the same contract.
                let submit = |()| unsafe { self.submit_rows(queue.stream, &mut call, rows) };
                result = result.clone().and_then(submit);
            });
            result?;
        } else if call == Route::Batch && queue.stream.is_legacy() {
            let (side_stream, event) = &*self.gpu.shared.side_stream.lock();
            // SAFETY: the same contract.
            let submit = || unsafe { self.submit_runs(side_stream, &mut call) };
            queue.fork(side_stream, event, submit)?;
        } else {
            // SAFETY: the same contract.
            unsafe { self.submit_runs(queue.stream, &mut call) }?;
        }
        Ok(call)
    }
}

impl Executor for Engine {
    unsafe fn enqueue(self: Arc<Self>, queue: &Queue) -> Result<Route> {
        // SAFETY: the same contract.
        unsafe { self.submit(queue) }
    }
}
