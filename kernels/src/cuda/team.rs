//! Hopper's ways for warps, blocks and launches to work together.

use core::arch::asm;

/// Waits at barrier `id` until `THREADS` have waited or arrived there.
///
/// # Safety
/// The whole warp calls it, and that many threads do come.
#[inline(always)]
pub unsafe fn sync<const THREADS: u32>(id: u32) {
    // SAFETY: the same contract.
    unsafe { asm!("bar.sync {}, {};", in(reg32) id, const THREADS, options(nostack)) }
}

/// Counts at barrier `id` without waiting.
///
/// # Safety
/// The whole warp calls it.
#[inline(always)]
pub unsafe fn arrive<const THREADS: u32>(id: u32) {
    // SAFETY: the same contract.
    unsafe { asm!("bar.arrive {}, {};", in(reg32) id, const THREADS, options(nostack)) }
}

/// Gives up all but `COUNT` registers for each thread.
///
/// # Safety
/// The whole warpgroup calls it.
#[inline(always)]
pub unsafe fn shrink_registers<const COUNT: u32>() {
    // SAFETY: the same contract.
    unsafe { asm!("setmaxnreg.dec.sync.aligned.u32 {};", const COUNT, options(nostack)) }
}

/// Waits until each thread can have `COUNT` registers.
///
/// # Safety
/// The whole warpgroup calls it, and others give up that many.
#[inline(always)]
pub unsafe fn grow_registers<const COUNT: u32>() {
    // SAFETY: the same contract.
    unsafe { asm!("setmaxnreg.inc.sync.aligned.u32 {};", const COUNT, options(nostack)) }
}

/// Waits for every thread of the cluster, and sees what they wrote.
///
/// # Safety
/// Every thread of the cluster calls it.
#[inline(always)]
pub unsafe fn sync_cluster() {
    // SAFETY: the same contract.
    unsafe { asm!("barrier.cluster.arrive;", "barrier.cluster.wait;", options(nostack)) }
}

/// Waits for every thread of the cluster, but not for their writes.
///
/// # Safety
/// Every thread of the cluster calls it.
#[inline(always)]
pub unsafe fn meet_cluster() {
    // SAFETY: the same contract.
    unsafe { asm!("barrier.cluster.arrive.relaxed;", "barrier.cluster.wait;", options(nostack)) }
}

/// Loads a chunk from the shared memory of block `rank` of the cluster, or zeros unless `active`.
///
/// # Safety
/// If `active`, that block is running, and the address is aligned and inside its shared memory.
#[inline(always)]
pub unsafe fn load_from_block(rank: u32, address: u32, active: bool) -> [f32; 4] {
    let (a, b, c, d);
    // SAFETY: the same contract.
    unsafe {
        asm!(
            "{{ .reg .pred p; .reg .b32 remote; setp.ne.u32 p, {6}, 0;",
            "@p mapa.shared::cluster.u32 remote, {4}, {5};",
            "@p ld.shared::cluster.v4.f32 {{{0}, {1}, {2}, {3}}}, [remote]; }}",
            inout(reg32) 0f32 => a, inout(reg32) 0f32 => b, inout(reg32) 0f32 => c, inout(reg32) 0f32 => d,
            in(reg32) address, in(reg32) rank, in(reg32) active as u32,
            options(nostack),
        );
    }
    [a, b, c, d]
}

/// Waits for the stream's earlier kernels, which an early start overlaps, and lets the next one
/// start early. It comes before any access to global memory.
#[inline(always)]
pub fn follow_earlier_kernels() {
    // SAFETY: only waits and signals.
    unsafe { asm!("griddepcontrol.wait;", "griddepcontrol.launch_dependents;", options(nostack)) }
}
