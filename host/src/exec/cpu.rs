//! The CPU route.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;

pub use super::claim::Claim;
use super::runs::RunSequence;

/// Less than this does not pay for starting a thread.
const BYTES_PER_THREAD: u64 = 2 << 20;
/// More gain nothing against the memory's bandwidth.
const MAX_THREADS: usize = 16;

/// Copies `runs`. If there is a `stretch`, that many bytes at a time are read before any is written.
///
/// # Safety
/// The runs are valid host memory, and overlap only within a stretch.
pub unsafe fn copy(runs: &Arc<dyn RunSequence>, stretch: Option<u64>) {
    let (_claim, bytes) = (Claim::wait_for(runs), runs.bytes());
    let threads = threads_for(bytes);
    let share = bytes.div_ceil(threads).next_multiple_of(stretch.unwrap_or(1));
    on_threads(threads, |thread| {
        let part = bytes.min(thread * share)..bytes.min((thread + 1) * share);
        // SAFETY: the caller vouches for the memory. Threads take different parts, and the claim
        // keeps other copies away.
        unsafe { copy_part(&**runs, part, stretch) }
    });
}

/// # Safety
/// As for [`copy`], and no other thread touches what `part` writes.
unsafe fn copy_part(runs: &dyn RunSequence, part: Range<u64>, stretch: Option<u64>) {
    let Some(stretch) = stretch else {
        // SAFETY: the same contract.
        return runs.visit(part, &mut |run| unsafe {
            (run.dst as *mut u8).copy_from_nonoverlapping(run.src as _, run.bytes as usize)
        });
    };
    let mut gathered = Vec::<u8>::with_capacity(stretch as usize);
    for start in part.step_by(stretch as usize) {
        for is_reading in [true, false] {
            let mut next = gathered.as_mut_ptr();
            // SAFETY: the same contract, and the runs add up to the vector's capacity.
            runs.visit(start..start + stretch, &mut |run| unsafe {
                let (src, dst) =
                    if is_reading { (run.src as _, next) } else { (next, run.dst as _) };
                dst.copy_from_nonoverlapping(src, run.bytes as usize);
                next = next.add(run.bytes as usize);
            });
        }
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
