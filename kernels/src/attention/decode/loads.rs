//! The decode kernel's loads. Each row is looked up for itself, so pages may have any size.

use core::array;

use super::kernel::Block;
use super::{Piece, Row, WARPS};
use crate::attention::fp8::queries_as_f16;
use crate::common::tile::{CHUNK_BYTES, ROW_BYTES, swizzled};
use crate::cuda::{memory, shared, warp};

/// A warp copies a whole line of this many rows at once.
const ROWS_AT_ONCE: u32 = 4;

/// The next tile to load.
#[derive(Clone, Copy)]
pub struct Loader {
    tile: u32,
    stage: u32,
    /// The page of this lane's row, which is read a tile ahead to hide its latency.
    page: u32,
}

impl<const BF16: bool, const FP8: u32, const PARTS: u32, const Q: usize, const O: usize>
    Block<'_, BF16, FP8, PARTS, Q, O>
{
    /// The rows of a tile that one warp copies.
    const OWN_ROWS: u32 = Self::KEYS / WARPS;

    #[inline(always)]
    fn own_key(&self, tile: u32) -> u32 {
        tile * Self::KEYS + self.warp() * Self::OWN_ROWS + warp::opaque_lane() % Self::OWN_ROWS
    }

    #[inline(always)]
    fn page(&self, piece: &Piece, tile: u32) -> u32 {
        match tile < piece.tiles.end {
            true => self.params.listed_page(&piece.work, self.own_key(tile), self.reader),
            false => 0,
        }
    }

    #[inline(always)]
    pub(super) unsafe fn start_loading(&self, piece: &Piece) -> Loader {
        let tile = piece.tiles.start;
        let mut loader = Loader { tile, stage: 0, page: self.page(piece, tile) };
        while loader.stage + 1 < self.params.split.stages {
            // SAFETY: the kernel's contract, and the last epilogue has finished with the stages.
            unsafe { self.load_next(piece, &mut loader) };
        }
        loader
    }

    /// Past the piece's end the group of copies is empty, so that the count of groups stays right.
    #[inline(always)]
    pub(super) unsafe fn load_next(&self, piece: &Piece, loader: &mut Loader) {
        let (params, work, Loader { tile, stage, page }) = (self.params, &piece.work, *loader);
        let next = if stage + 1 == params.split.stages { 0 } else { stage + 1 };
        *loader = Loader { tile: tile + 1, stage: next, page: self.page(piece, tile + 1) };
        if tile < piece.tiles.end {
            let key = self.own_key(tile);
            let address = |view| params.row_at(view, work, work.head, key, page);
            let ([key_atoms, value_atoms], to) = (Self::TILING.atoms(), self.stage(stage));
            // SAFETY: the kernel's contract; the caller has waited for the stage's readers.
            unsafe {
                self.copy(to, key_atoms, address(&params.k), params.dim);
                if let offset @ 1.. = params.split.values_offset {
                    self.copy(to + offset, value_atoms, address(&params.v), params.value_dim);
                }
            }
        }
        shared::commit_copies();
    }

    /// Lane `i` gives the address of the warp's row `i`, or 0 for a row of zeros.
    #[inline(always)]
    unsafe fn copy(&self, tile: u32, atoms: u32, address: u64, dim: u32) {
        let (lane, bytes) = (warp::opaque_lane(), dim * Self::TILING.element_bytes());

        for pass in 0..Self::OWN_ROWS / ROWS_AT_ONCE {
            let (row, chunk) = (pass * ROWS_AT_ONCE + lane / 8, lane % 8);
            let to = tile + swizzled(Self::KEYS, self.warp() * Self::OWN_ROWS + row, chunk);
            // SAFETY: the kernel's contract, and rows and columns are checked.
            unsafe {
                let from = warp::shuffle_wide(address, row);
                for atom in 0..atoms {
                    let offset = atom * ROW_BYTES + chunk * CHUNK_BYTES;
                    let exists = (from != 0) & (offset < bytes);
                    shared::copy_chunk(
                        to + atom * Self::KEYS * ROW_BYTES,
                        from + u64::from(offset),
                        exists,
                    );
                }
            }
        }
    }

    /// This warp's part of Q as left operands, and what each row's scores must be multiplied by.
    #[inline(always)]
    pub(super) unsafe fn load_queries(
        &self,
        piece: &Piece,
        rows: [Row; 2],
    ) -> ([[u32; 4]; Q], [f32; 2]) {
        let (params, work) = (self.params, &piece.work);
        let (lane_step, half_step) = if Self::IS_FP8 { (4, 2) } else { (2, 8) };
        let first = self.warp() % PARTS * 16 * Q as u32 + warp::opaque_lane() % 4 * lane_step;
        let starts = rows.map(|row| {
            let place = params.q.coordinates(work.batch, work.query_start, row.query);
            params.q.at(row.head, place) + u64::from(2 * first)
        });
        let queries: [[u32; 4]; Q] = array::from_fn(|step| {
            array::from_fn(|reg| {
                let column = 16 * step as u32 + reg as u32 / 2 * half_step;
                let exists = rows[reg % 2].exists & (first + column < params.dim);
                // SAFETY: the kernel's contract, and the row and the column are checked.
                unsafe { memory::load::<32>(starts[reg % 2] + u64::from(2 * column), exists) }
            })
        });
        if !Self::IS_FP8 || params.is_bf16 == 0 {
            return (queries, [1.0; 2]);
        }
        queries_as_f16(queries)
    }
}
