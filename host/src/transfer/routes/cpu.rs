//! The CPU route.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;

use super::claim::Claim;
use crate::exec::executor::{Executor, Queue};
use crate::transfer::planner::runs::RunSequence;
use crate::{Result, Route};

/// Less than this does not pay for starting a thread.
const BYTES_PER_THREAD: u64 = 2 << 20;
/// More gain nothing against the memory's bandwidth.
const MAX_THREADS: usize = 16;

pub struct CpuCopy {
    runs: Arc<dyn RunSequence>,
    bytes: u64,
    /// If set, each stretch of this many bytes is read before any of it is written.
    in_place_bytes: Option<u64>,
}

impl CpuCopy {
    pub fn new(runs: Box<dyn RunSequence>, in_place_bytes: Option<u64>) -> Self {
        Self { bytes: runs.bytes(), runs: runs.into(), in_place_bytes }
    }

    /// # Safety
    /// The runs are valid host memory, and no other thread touches what `part` writes.
    unsafe fn copy_part(&self, part: Range<u64>) {
        let Some(stretch) = self.in_place_bytes else {
            // SAFETY: the same contract, and the planner refused overlap.
            return self.runs.visit(part, &mut |run| unsafe {
                (run.dst as *mut u8).copy_from_nonoverlapping(run.src as _, run.bytes as usize)
            });
        };
        let mut gathered = Vec::<u8>::with_capacity(stretch as usize);
        for start in part.step_by(stretch as usize) {
            for is_reading in [true, false] {
                let mut next = gathered.as_mut_ptr();
                // SAFETY: the same contract, and the runs add up to the vector's capacity.
                self.runs.visit(start..start + stretch, &mut |run| unsafe {
                    let (src, dst) =
                        if is_reading { (run.src as _, next) } else { (next, run.dst as _) };
                    dst.copy_from_nonoverlapping(src, run.bytes as usize);
                    next = next.add(run.bytes as usize);
                });
            }
        }
    }

    /// # Safety
    /// The runs are valid host memory.
    pub unsafe fn copy(&self) {
        let _claim = Claim::wait_for(&self.runs);
        // SAFETY: the caller vouches for the memory. Threads take different parts, and the claim
        // keeps other copies away.
        let copy_part = |part| unsafe { self.copy_part(part) };
        let threads = threads_for(self.bytes);
        let share = self.bytes.div_ceil(threads).next_multiple_of(self.in_place_bytes.unwrap_or(1));
        let part =
            |thread: u64| self.bytes.min(thread * share)..self.bytes.min((thread + 1) * share);
        on_threads(threads, |thread| copy_part(part(thread)));
    }
}

pub fn threads_for(bytes: u64) -> u64 {
    (bytes / BYTES_PER_THREAD).clamp(1, thread_limit())
}

/// This thread does the first share, and any for which no other can be started.
pub fn on_threads(threads: u64, share: impl Fn(u64) + Sync) {
    let share = &share;
    thread::scope(|scope| {
        for thread in 1..threads {
            if thread::Builder::new().spawn_scoped(scope, move || share(thread)).is_err() {
                share(thread);
            }
        }
        share(0);
    });
}

/// No lock guards it, since a fork could leave one held.
fn thread_limit() -> u64 {
    static LIMIT: AtomicU64 = AtomicU64::new(0);
    if LIMIT.load(Ordering::Relaxed) == 0 {
        let threads = thread::available_parallelism().map_or(1, |n| n.get().min(MAX_THREADS));
        LIMIT.store(threads as u64, Ordering::Relaxed);
    }
    LIMIT.load(Ordering::Relaxed)
}

impl Executor for CpuCopy {
    unsafe fn enqueue(self: Arc<Self>, queue: &Queue) -> Result<Route> {
        // SAFETY: the caller vouches for the memory until the work is done.
        let work = move || unsafe { self.copy() };
        // SAFETY: the work holds and uses nothing of CUDA's.
        unsafe { queue.stream.call(queue.is_capturing, work) }.map(|()| Route::Cpu)
    }

    unsafe fn run_here(&self, _: Option<usize>) -> Option<Route> {
        // SAFETY: the same contract.
        unsafe { self.copy() };
        Some(Route::Cpu)
    }
}
