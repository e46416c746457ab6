//! The decode kernel's loads. Small pages are looked up for each row, so they may have any size.

use core::array;

use super::kernel::{Block, Place};
use super::{Piece, Row, WARPS};
use crate::attention::View;
use crate::attention::fp8::queries_as_f16;
use crate::common::tile::{CHUNK_BYTES, ROW_BYTES};
use crate::cuda::shared::Policy;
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

    /// The key that a lane looks up: the first of its warp's, if they lie in one page.
    #[inline(always)]
    fn own_key(&self, tile: u32, Place { warp, lane }: Place) -> u32 {
        let row = if self.params.split.has_whole_slabs != 0 { 0 } else { lane % Self::OWN_ROWS };
        tile * Self::KEYS + warp * Self::OWN_ROWS + row
    }

    #[inline(always)]
    fn page(&self, piece: &Piece, tile: u32, own: Place) -> u32 {
        match tile < piece.tiles.end {
            true => self.params.listed_page(&piece.work, self.own_key(tile, own), self.reader),
            false => 0,
        }
    }

    #[inline(always)]
    pub(super) unsafe fn start_loading(&self, piece: &Piece, own: Place) -> Loader {
        let tile = piece.tiles.start;
        let mut loader = Loader { tile, stage: 0, page: self.page(piece, tile, own) };
        while loader.stage + 1 < self.params.split.stages {
            // SAFETY: the kernel's contract, and the last epilogue has finished with the stages.
            unsafe { self.load_next(piece, &mut loader, own) };
        }
        loader
    }

    /// Past the piece's end the group of copies is empty, so that the count of groups stays right.
    #[inline(always)]
    pub(super) unsafe fn load_next(&self, piece: &Piece, loader: &mut Loader, own: Place) {
        let (params, work, Loader { tile, stage, page }) = (self.params, &piece.work, *loader);
        let next = if stage + 1 == params.split.stages { 0 } else { stage + 1 };
        *loader = Loader { tile: tile + 1, stage: next, page: self.page(piece, tile + 1, own) };
        let (key, row) = (self.own_key(tile, own), own.lane / 8);
        // SAFETY: the kernel's contract; the caller has waited for the stage's readers.
        unsafe {
            if tile < piece.tiles.end && params.split.has_whole_slabs != 0 {
                let (used, token) = (params.used_keys(work), params.pages.tokens.div_rem(key).1);
                let count = if params.has_page(page) { used.end - used.start } else { 0 };
                let exists =
                    |pass: u32| (key + row + pass * ROWS_AT_ONCE).wrapping_sub(used.start) < count;
                self.copy(stage, own, |view| {
                    let unpaged = view.coordinates(work.batch, work.key_start, key);
                    let (outer, token) = if params.is_paged() { (page, token) } else { unpaged };
                    let (first, step) = (view.at(work.head, (outer, token + row)), view.token);
                    move |pass| (first + u64::from(pass * ROWS_AT_ONCE) * step, exists(pass))
                });
            } else if tile < piece.tiles.end {
                self.copy(stage, own, |view| {
                    let address = params.row_at(view, work, work.head, key, page);
                    move |pass| {
                        let from = warp::shuffle_wide(address, pass * ROWS_AT_ONCE + row);
                        (from, from != 0)
                    }
                });
            }
        }
        shared::commit_copies();
    }

    /// For K or V, `rows_of` gives the address of this lane's row in each pass, and whether it exists or is zeros.
    #[inline(always)]
    unsafe fn copy<R: Fn(u32) -> (u64, bool)>(
        &self,
        stage: u32,
        own: Place,
        rows_of: impl Fn(&View) -> R,
    ) {
        let (params, chunk) = (self.params, own.lane % 8);
        let (row, policy) =
            (own.warp * Self::OWN_ROWS + own.lane / 8, Policy::new(params.split.is_streamed != 0));
        // The swizzle repeats every eight rows. An XOR leaves ptxas no term to take out of the sum.
        let first = self.stage(stage) + row * ROW_BYTES;
        let firsts = [0, ROWS_AT_ONCE]
            .map(|later| (first + later * ROW_BYTES) ^ ((chunk ^ (row + later)) % 8 * CHUNK_BYTES));
        let copy = |tile: u32, atoms: u32, view: &View, dim: u32| {
            let row_at = rows_of(view);
            for pass in 0..Self::OWN_ROWS / ROWS_AT_ONCE {
                let (to, (from, has_row)) =
                    (firsts[pass as usize % 2] + tile + pass / 2 * 8 * ROW_BYTES, row_at(pass));
                for atom in 0..atoms {
                    let offset = atom * ROW_BYTES + chunk * CHUNK_BYTES;
                    let exists = has_row & (offset < dim * Self::TILING.element_bytes());
                    let to = to + atom * Self::KEYS * ROW_BYTES;
                    // SAFETY: the kernel's contract, and rows and columns are checked.
                    unsafe {
                        shared::copy_chunk_under(policy, to, from + u64::from(offset), exists)
                    };
                }
            }
        };
        let [key_atoms, value_atoms] = Self::TILING.atoms();
        copy(0, key_atoms, &params.k, params.dim);
        if params.split.values_offset != 0 {
            copy(Self::TILING.key_bytes(), value_atoms, &params.v, params.value_dim);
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
