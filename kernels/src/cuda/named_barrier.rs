//! Named barriers, for some of a block's warps.

use core::arch::asm;

/// Waits at barrier `id` until `threads` have waited or arrived there.
///
/// # Safety
/// The whole warp calls it, and that many threads do come.
#[inline(always)]
pub unsafe fn sync(id: u32, threads: u32) {
    // SAFETY: the same contract.
    unsafe { asm!("bar.sync {}, {};", in(reg32) id, in(reg32) threads, options(nostack)) }
}

/// Counts at barrier `id` without waiting.
///
/// # Safety
/// The whole warp calls it.
#[inline(always)]
pub unsafe fn arrive(id: u32, threads: u32) {
    // SAFETY: the same contract.
    unsafe { asm!("bar.arrive {}, {};", in(reg32) id, in(reg32) threads, options(nostack)) }
}
