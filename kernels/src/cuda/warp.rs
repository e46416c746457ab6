//! Exchanges within a warp. Every function needs all 32 lanes to call it together.

use core::arch::asm;

use cuda_std::thread;

use crate::WARP_LANES;

/// This thread's place in its warp.
#[inline(always)]
pub fn lane() -> u32 {
    thread::thread_idx_x() % WARP_LANES
}

/// [`lane`], but what follows from it is not kept in registers through a loop.
#[inline(always)]
pub fn opaque_lane() -> u32 {
    super::arithmetic::optimisation_barrier(thread::thread_idx_x()) % WARP_LANES
}

/// This warp's place in its block.
#[inline(always)]
pub fn index_in_block() -> u32 {
    thread::thread_idx_x() / WARP_LANES
}

/// This warp's place in the grid, and the number of warps in the grid.
#[inline(always)]
pub fn index_in_grid() -> (u32, u32) {
    let per_block = thread::block_dim_x() / WARP_LANES;
    (thread::block_idx_x() * per_block + index_in_block(), thread::grid_dim_x() * per_block)
}

/// The `value` of lane `from % 32`.
///
/// # Safety
/// The whole warp calls it.
#[inline(always)]
pub unsafe fn shuffle(value: u32, from: u32) -> u32 {
    let result;
    // SAFETY: the caller guarantees that every lane in the mask takes part.
    unsafe {
        asm!(
            "shfl.sync.idx.b32 {}, {}, {}, 31, -1;",
            out(reg32) result, in(reg32) value, in(reg32) from,
            options(nostack, nomem),
        );
    }
    result
}

/// [`shuffle`] for 64 bits.
///
/// # Safety
/// The whole warp calls it.
#[inline(always)]
pub unsafe fn shuffle_wide(value: u64, from: u32) -> u64 {
    // SAFETY: the same contract.
    let (low, high) = unsafe { (shuffle(value as u32, from), shuffle((value >> 32) as u32, from)) };
    u64::from(high) << 32 | u64::from(low)
}

/// Lane 0's `value`, which ptxas then knows to be the same in every lane.
///
/// # Safety
/// The whole warp calls it.
#[inline(always)]
pub unsafe fn uniform(value: u32) -> u32 {
    // SAFETY: the same contract.
    unsafe { shuffle(value, 0) }
}

/// The `value` of lane `lane ^ distance`.
///
/// # Safety
/// The whole warp calls it.
#[inline(always)]
pub unsafe fn exchange(value: f32, distance: u32) -> f32 {
    let result;
    // SAFETY: the caller guarantees that every lane in the mask takes part.
    unsafe {
        asm!(
            "shfl.sync.bfly.b32 {}, {}, {}, 31, -1;",
            out(reg32) result, in(reg32) value, in(reg32) distance,
            options(nostack, nomem),
        );
    }
    result
}

macro_rules! reduction {
    ($(#[$doc:meta])* $name:ident, $operation:literal) => {
        $(#[$doc])*
        ///
        /// # Safety
        /// The whole warp calls it.
        #[inline(always)]
        pub unsafe fn $name(value: u32) -> u32 {
            let result;
            // SAFETY: the caller guarantees that every lane in the mask takes part.
            unsafe {
                asm!(
                    concat!("redux.sync.", $operation, ".u32 {}, {}, -1;"),
                    out(reg32) result, in(reg32) value,
                    options(nostack, nomem),
                );
            }
            result
        }
    };
}

reduction!(
    /// The sum of all lanes' values.
    sum, "add"
);
reduction!(
    /// The least of all lanes' values.
    least, "min"
);

/// A bit for each lane in which `condition` holds.
///
/// # Safety
/// The whole warp calls it.
#[inline(always)]
pub unsafe fn ballot(condition: bool) -> u32 {
    let lanes;
    // SAFETY: the caller guarantees that every lane in the mask takes part.
    unsafe {
        asm!(
            "{{ .reg .pred p; setp.ne.u32 p, {1}, 0; vote.sync.ballot.b32 {0}, p, -1; }}",
            out(reg32) lanes, in(reg32) condition as u32,
            options(nostack, nomem),
        );
    }
    lanes
}

/// Whether `condition` holds in any thread of the block.
///
/// # Safety
/// The whole block calls it.
#[inline(always)]
pub unsafe fn any_in_block(condition: bool) -> bool {
    let result: u32;
    // SAFETY: the caller guarantees that every thread comes to the barrier.
    unsafe {
        asm!(
            "{{ .reg .pred p; setp.ne.u32 p, {1}, 0;",
            "barrier.red.or.pred p, 0, p; selp.u32 {0}, 1, 0, p; }}",
            out(reg32) result, in(reg32) condition as u32,
            options(nostack),
        );
    }
    result != 0
}

/// Whether `condition` holds in any lane.
///
/// # Safety
/// The whole warp calls it.
#[inline(always)]
pub unsafe fn any(condition: bool) -> bool {
    let result: u32;
    // SAFETY: the caller guarantees that every lane in the mask takes part.
    unsafe {
        asm!(
            "{{ .reg .pred p; setp.ne.u32 p, {1}, 0;",
            "vote.sync.any.pred p, p, -1; selp.u32 {0}, 1, 0, p; }}",
            out(reg32) result, in(reg32) condition as u32,
            options(nostack, nomem),
        );
    }
    result != 0
}

/// The sum of `value` over this lane and those before it, and the sum over all lanes.
///
/// # Safety
/// The whole warp calls it.
#[inline(always)]
pub unsafe fn prefix_sum(value: u32) -> (u32, u32) {
    let mut sum = value;
    for step in 0..WARP_LANES.ilog2() {
        let distance = 1 << step;
        // SAFETY: the same contract.
        let earlier = unsafe { shuffle(sum, lane().wrapping_sub(distance)) };
        sum += if lane() >= distance { earlier } else { 0 };
    }
    // SAFETY: the same contract.
    (sum, unsafe { shuffle(sum, WARP_LANES - 1) })
}

/// Orders the lanes' memory accesses.
///
/// # Safety
/// The whole warp calls it.
#[inline(always)]
pub unsafe fn sync() {
    // SAFETY: the caller guarantees that every lane in the mask takes part.
    unsafe { cuda_std::warp::sync_warp(u32::MAX) }
}
