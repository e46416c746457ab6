//! Turns a warp's accumulators into whole rows, through shared memory.

use core::array;

use crate::cuda::{shared, warp};
use crate::tile::{WARP_ROWS, accumulator_place, swizzled};

/// Registers of accumulators in a slab.
pub const SLAB_SUMS: usize = 32;
/// A lane gets a chunk of every fourth row.
pub const ROW_STEP: u32 = 4;

/// The first row that this lane gets, and its chunk.
#[inline(always)]
pub fn share_of_slab() -> (u32, u32) {
    let lane = warp::fresh_lane();
    (lane / 8, lane % 8)
}

/// `word` packs the pair of sums from this register of the slab.
///
/// # Safety
/// The whole warp calls it, with staging memory of its own.
#[inline(always)]
pub unsafe fn slab_by_rows(staging: u32, word: impl Fn(usize) -> u32) -> [[u32; 4]; 4] {
    let ((first_row, chunk), lane) = (share_of_slab(), warp::fresh_lane());
    // SAFETY: the same contract.
    unsafe {
        for register in (0..SLAB_SUMS / 2).map(|pair| 2 * pair) {
            let (row, column) = accumulator_place(lane, register as u32);
            shared::store_word(
                staging + swizzled(WARP_ROWS, row, register as u32 / 4) + column % 8 * 2,
                word(register),
            );
        }
        warp::sync();
        let rows = array::from_fn(|pass| {
            shared::load_chunk(
                staging + swizzled(WARP_ROWS, first_row + ROW_STEP * pass as u32, chunk),
            )
        });
        warp::sync();
        rows
    }
}
