//! Thread block clusters, and their distributed shared memory.

use core::arch::asm;

/// Tells the cluster that this thread has got here, but nothing of its writes.
///
/// # Safety
/// Every thread of the cluster calls it, and then [`wait`].
#[inline(always)]
pub unsafe fn arrive() {
    // SAFETY: the same contract.
    unsafe { asm!("barrier.cluster.arrive.relaxed;", options(nostack)) }
}

/// # Safety
/// It follows [`arrive`].
#[inline(always)]
pub unsafe fn wait() {
    // SAFETY: the same contract.
    unsafe { asm!("barrier.cluster.wait;", options(nostack)) }
}

/// [`arrive`], and then [`wait`].
///
/// # Safety
/// Every thread of the cluster calls it.
#[inline(always)]
pub unsafe fn sync() {
    // SAFETY: the same contract.
    unsafe {
        arrive();
        wait();
    }
}

/// Lets the next [`sync`] show the cluster the barriers that this thread has initialised.
#[inline(always)]
pub fn publish_barriers() {
    // SAFETY: only orders.
    unsafe { asm!("fence.mbarrier_init.release.cluster;", options(nostack)) }
}

/// Starts a copy to the shared memory of block `rank`, which completes on that block's `barrier`.
///
/// # Safety
/// `rank` is another block's, as PTX requires. Both ranges are valid, and they and `bytes` are
/// multiples of 16. Until the barrier completes, both blocks run and leave the ranges alone.
#[inline(always)]
pub unsafe fn copy_to_block(rank: u32, [src, dst]: [u32; 2], bytes: u32, barrier: u32) {
    // SAFETY: the same contract.
    unsafe {
        asm!(
            "{{ .reg .b32 dst, barrier;",
            "mapa.shared::cluster.u32 dst, {2}, {0};",
            "mapa.shared::cluster.u32 barrier, {4}, {0};",
            "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [dst], [{1}], {3}, [barrier]; }}",
            in(reg32) rank, in(reg32) src, in(reg32) dst, in(reg32) bytes, in(reg32) barrier,
            options(nostack),
        );
    }
}
