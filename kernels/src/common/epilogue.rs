//! The epilogue's shared step: turns a warp's accumulators into whole rows, through shared memory.

use core::array;

use crate::common::tile::{WARP_ROWS, accumulator_place, swizzled};
use crate::cuda::{shared, warp};

/// Registers of accumulators in an atom.
pub const ATOM_ACCUMULATORS: usize = 32;
/// A lane gets a chunk of every fourth row.
pub const ROW_STEP: u32 = 4;

/// The first row that this lane gets, and its chunk.
#[inline(always)]
pub fn share_of_atom() -> (u32, u32) {
    let lane = warp::opaque_lane();
    (lane / 8, lane % 8)
}

/// Writes an atom with the tensor maps' swizzle. `reg` packs the pair of accumulators from this
/// register of the atom.
///
/// # Safety
/// The whole warp calls it, with staging memory of its own.
#[inline(always)]
pub unsafe fn stage_atom(staging: u32, reg: impl Fn(usize) -> u32) {
    let lane = warp::opaque_lane();
    for register in (0..ATOM_ACCUMULATORS / 2).map(|pair| 2 * pair) {
        let (row, column) = accumulator_place(lane, register as u32);
        let offset = swizzled(WARP_ROWS, row, register as u32 / 4) + column % 8 * 2;
        // SAFETY: the same contract.
        unsafe { shared::store_u32(staging + offset, reg(register)) }
    }
}

/// Stages an atom, and gives this lane its share.
///
/// # Safety
/// As for [`stage_atom`].
#[inline(always)]
pub unsafe fn atom_by_rows(staging: u32, reg: impl Fn(usize) -> u32) -> [[u32; 4]; 4] {
    let (first_row, chunk) = share_of_atom();
    // SAFETY: the same contract.
    unsafe {
        stage_atom(staging, reg);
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
