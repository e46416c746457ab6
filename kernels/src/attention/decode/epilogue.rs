//! The decode kernel's epilogue: warps that shared a row merge it through shared memory.

use core::array;

use cuda_std::thread;

use super::kernel::Block;
use super::partial::{Destination, Partial};
use super::{Piece, WARPS};
use crate::attention::softmax::Totals;
use crate::common::tile::WARP_ROWS;
use crate::cuda::{memory, shared, warp};

impl<const BF16: bool, const FP8: u32, const PARTS: u32, const Q: usize, const O: usize>
    Block<'_, BF16, FP8, PARTS, Q, O>
{
    /// The bytes of a row's values, which its totals follow.
    const VALUE_BYTES: u32 = 8 * O as u32;

    #[inline(always)]
    fn result_row(warp: u32, row: u32) -> u32 {
        shared::base() + (warp * WARP_ROWS + row) * Self::TILING.result_row_bytes()
    }

    #[inline(always)]
    pub(super) unsafe fn epilogue(&self, piece: &Piece, out: &[f32; O], totals: [Totals; 2]) {
        let (lane, row_bits) = (warp::opaque_lane(), Self::row_bits(piece));
        // SAFETY: the kernel's contract. No copy is in flight, and barriers part the stages' readers,
        // these stores, these loads and the next piece's copies.
        unsafe {
            thread::sync_threads();
            let store = |half: usize| {
                let Totals { base, sum } = totals[half];
                let row = Self::result_row(self.warp(), lane / 4 + 8 * half as u32);
                for step in 0..O / 8 {
                    let (own, to) =
                        (|at: usize| out[8 * step + 2 * half + at], row + 64 * step as u32);
                    if Self::IS_FP8 {
                        shared::store_chunk(
                            to + lane % 4 * 16,
                            [0, 4, 1, 5].map(|at| own(at).to_bits()),
                        );
                    } else {
                        shared::store_pair(to + lane % 4 * 8, [own(0), own(1)]);
                        shared::store_pair(to + lane % 4 * 8 + 32, [own(4), own(5)]);
                    }
                }
                shared::store_pair(row + Self::VALUE_BYTES + lane % 4 * 8, [base, sum]);
            };
            store(0);
            store(1);
            thread::sync_threads();

            let (slot, mut number) = (piece.slot(thread::block_idx_x()), self.warp());
            while number < piece.rows * PARTS {
                let (row, part) = (number / PARTS, number % PARTS);
                let has_columns = 16 * lane < Self::VALUE_BYTES;
                let Partial { totals, values } =
                    Partial::NONE.merge::<{ WARPS as usize }>(array::from_fn(|keys| {
                        let warp = (((keys as u32) << row_bits) + row / WARP_ROWS) * PARTS + part;
                        let (from, exists) =
                            (Self::result_row(warp, row % WARP_ROWS), warp < WARPS);
                        let [base, sum, ..] =
                            memory::load_shared_vector(from + Self::VALUE_BYTES, exists);
                        let values =
                            memory::load_shared_vector(from + 16 * lane, exists & has_columns);
                        Partial::from_bits(values, [base, sum], exists)
                    }));
                let to =
                    Destination::new(self.params, (piece, slot), row, totals, (part | lane) == 0);
                if has_columns {
                    to.store(part * 2 * O as u32 + 4 * lane, values);
                }
                number += WARPS;
            }
            thread::sync_threads();
        }
    }
}
