//! Loads and stores through tensor maps.
//!
//! The contract of every unsafe function: `map` is the address of a tensor map of that kind,
//! `shared` is 1,024-byte aligned with room for its box, and `barrier` expects the box's bytes.

#![expect(clippy::missing_safety_doc, reason = "the module states it")]

use core::arch::asm;

/// Brings a map into its cache ahead of the first load.
#[inline(always)]
pub unsafe fn prefetch(map: u64) {
    // SAFETY: the module's contract.
    unsafe { asm!("prefetch.tensormap [{}];", in(reg64) map, options(nostack)) }
}

/// Starts to load the box at these coordinates, innermost first. What lies outside is zeros.
#[inline(always)]
pub unsafe fn load_box(shared: u32, map: u64, [a, b, c, d]: [u32; 4], barrier: u32) {
    // SAFETY: the module's contract.
    unsafe {
        asm!(
            "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes",
            "[{}], [{}, {{{}, {}, {}, {}}}], [{}];",
            in(reg32) shared, in(reg64) map, in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d,
            in(reg32) barrier,
            options(nostack),
        );
    }
}

/// Starts to store what lies inside the tensor of a box, if `active`. Either way, it counts as one
/// of this thread's [bulk stores](super::bulk::store).
#[inline(always)]
pub unsafe fn store_box(map: u64, [a, b, c, d]: [u32; 4], shared: u32, active: bool) {
    // SAFETY: the module's contract.
    unsafe {
        asm!(
            "{{ .reg .pred p; setp.ne.u32 p, {6}, 0;",
            "@p cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [{0}, {{{1}, {2}, {3}, {4}}}], [{5}]; }}",
            "cp.async.bulk.commit_group;",
            in(reg64) map, in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d, in(reg32) shared,
            in(reg32) active as u32,
            options(nostack),
        );
    }
}

/// Starts to bring that box into L2.
#[inline(always)]
pub unsafe fn prefetch_box(map: u64, [a, b, c, d]: [u32; 4]) {
    // SAFETY: the module's contract.
    unsafe {
        asm!(
            "cp.async.bulk.prefetch.tensor.4d.L2.global [{}, {{{}, {}, {}, {}}}];",
            in(reg64) map, in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d,
            options(nostack),
        );
    }
}

/// Starts to load what one filter tap sees of consecutive output pixels. The first pixel's window
/// starts at `[channel, x, y, image]`, and the tap lies `[x, y]` into each window.
#[inline(always)]
pub unsafe fn load_tap(shared: u32, map: u64, [c, x, y, n]: [u32; 4], tap: [u32; 2], barrier: u32) {
    // SAFETY: the module's contract.
    unsafe {
        asm!(
            "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes",
            "[{}], [{}, {{{}, {}, {}, {}}}], [{}], {{{}, {}}};",
            in(reg32) shared, in(reg64) map, in(reg32) c, in(reg32) x, in(reg32) y, in(reg32) n,
            in(reg32) barrier, in(reg16) tap[0] as u16, in(reg16) tap[1] as u16,
            options(nostack),
        );
    }
}

/// Starts to load plain bytes. Both ranges and `bytes` need only be multiples of 16.
#[inline(always)]
pub unsafe fn load_bytes(shared: u32, global: u64, bytes: u32, barrier: u32) {
    // SAFETY: the caller vouches for both ranges and the barrier.
    unsafe {
        asm!(
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [{}], [{}], {}, [{}];",
            in(reg32) shared, in(reg64) global, in(reg32) bytes, in(reg32) barrier,
            options(nostack),
        );
    }
}

/// A proxy fence: orders ordinary accesses to shared memory with bulk copies and with `wgmma`.
#[inline(always)]
pub fn fence() {
    // SAFETY: only orders.
    unsafe { asm!("fence.proxy.async.shared::cta;", options(nostack)) }
}
