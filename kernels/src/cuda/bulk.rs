//! Hopper's bulk copies between global and shared memory, and the barrier that counts them in.

use core::arch::asm;

/// Sets up a barrier for `arrivals` threads, visibly to the copy unit.
///
/// # Safety
/// `barrier` is 8 aligned bytes of shared memory that nothing else uses.
#[inline(always)]
pub unsafe fn init_barrier(barrier: u32, arrivals: u32) {
    // SAFETY: the caller vouches for the address.
    unsafe {
        asm!(
            "mbarrier.init.shared::cta.b64 [{}], {};",
            "fence.proxy.async.shared::cta;",
            in(reg32) barrier, in(reg32) arrivals,
            options(nostack),
        );
    }
}

/// Arrives at `barrier` and, unless `bytes` is 0, starts a copy that completes on it.
///
/// # Safety
/// The barrier is initialised; both ranges are valid, and they and `bytes` are multiples of 16.
#[inline(always)]
pub unsafe fn arrive_and_load(shared: u32, global: u64, bytes: u32, barrier: u32) {
    // SAFETY: the caller vouches for the barrier and both ranges.
    unsafe {
        asm!(
            "{{ .reg .pred p; setp.ne.u32 p, {2}, 0;",
            "mbarrier.arrive.expect_tx.shared::cta.b64 _, [{3}], {2};",
            "@p cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [{0}], [{1}], {2}, [{3}]; }}",
            in(reg32) shared, in(reg64) global, in(reg32) bytes, in(reg32) barrier,
            options(nostack),
        );
    }
}

/// Waits until the barrier's phase of this `parity` has completed.
///
/// # Safety
/// The barrier is initialised.
#[inline(always)]
#[expect(named_asm_labels, reason = "PTX scopes a label to its braces")]
pub unsafe fn wait(barrier: u32, parity: u32) {
    // SAFETY: the caller vouches for the barrier.
    unsafe {
        asm!(
            "{{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [{}], {};",
            "@!p bra again; }}",
            in(reg32) barrier, in(reg32) parity,
            options(nostack),
        );
    }
}

/// Starts a copy from shared to global memory, unless `bytes` is 0.
///
/// # Safety
/// Both ranges are valid, and they and `bytes` are multiples of 16. The shared range stays as it
/// is until [`wait_until_stores_have_read`].
#[inline(always)]
pub unsafe fn store(global: u64, shared: u32, bytes: u32) {
    // SAFETY: the caller vouches for both ranges.
    unsafe {
        asm!(
            "{{ .reg .pred p; setp.ne.u32 p, {2}, 0;",
            "@p cp.async.bulk.global.shared::cta.bulk_group [{0}], [{1}], {2}; }}",
            "cp.async.bulk.commit_group;",
            in(reg64) global, in(reg32) shared, in(reg32) bytes,
            options(nostack),
        );
    }
}

/// Waits until this thread's stores no longer need their shared memory.
#[inline(always)]
pub fn wait_until_stores_have_read() {
    // SAFETY: only waits, and returns at once when nothing is pending.
    unsafe { asm!("cp.async.bulk.wait_group.read 0;", options(nostack)) }
}

/// The same for all but its last store.
#[inline(always)]
pub fn wait_until_earlier_stores_have_read() {
    // SAFETY: only waits.
    unsafe { asm!("cp.async.bulk.wait_group.read 1;", options(nostack)) }
}
