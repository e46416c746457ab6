//! Attention with `mma.sync`: a block for each work tile. V loads under Q Kᵀ, and the next K under P V.
//!
//! The contract of every unsafe function: the whole block calls it, for a work tile of a checked plan.

use core::array;

use cuda_std::thread;

use super::softmax::{
    OnlineSoftmax, Scaling, apply_mask, apply_softcap, operand, rescale, window_bits,
};
use super::work_tile::GpuReader;
use super::{MASK_KEYS, Params, Tiling, View, WorkTile};
use crate::WARP_LANES;
use crate::common::tile::{
    CHUNK_BYTES, ROW_BYTES, WARP_ROWS, WARPGROUP_ROWS, WARPGROUP_THREADS, left_operand_place,
    right_operand_place, swizzled,
};
use crate::cuda::arithmetic::optimisation_barrier;
use crate::cuda::{memory, mma, shared, warp};

/// A warp has one or two M tiles of 16 rows. Two halve the loads of K and V for each product.
const MAX_M_TILES: usize = 2;

/// `S` and `O` are the registers of scores and of output in an M tile.
struct Block<'a, const BF16: bool, const ROWS: u32, const S: usize, const O: usize, const DIM: u32>
{
    params: &'a Params,
    reader: GpuReader,
}

/// # Safety
/// The launch is that of a checked plan for this tiling.
#[inline(always)]
pub unsafe fn run<
    const BF16: bool,
    const ROWS: u32,
    const S: usize,
    const O: usize,
    const DIM: u32,
>(
    params: &Params,
    [_, own_tables]: [u64; 2],
) {
    // SAFETY: the same contract.
    unsafe {
        let reader = GpuReader::new(own_tables);
        let block = Block::<BF16, ROWS, S, O, DIM> { params, reader };
        if thread::block_idx_x() < params.work_tiles(reader) {
            block.run(&params.work_tile(thread::block_idx_x(), ROWS, reader));
        }
    }
}

impl<const BF16: bool, const ROWS: u32, const S: usize, const O: usize, const DIM: u32>
    Block<'_, BF16, ROWS, S, O, DIM>
{
    const KEYS: u32 = 2 * S as u32;
    const TILING: Tiling =
        Tiling { dim: DIM, value_dim: 2 * O as u32, rows: ROWS, keys: Self::KEYS };
    const M_TILES: usize = (ROWS / WARPGROUP_ROWS) as usize;
    const K: u32 = Self::TILING.query_bytes();
    const V: u32 = Self::K + Self::TILING.key_bytes();
    const WORK: u32 = Self::V + Self::TILING.key_bytes();
    /// Holds whether the sequence's tables are wrong.
    const VERDICT: u32 = Self::WORK + WorkTile::SPILLED_BYTES;

    #[inline(always)]
    unsafe fn run(&self, work: &WorkTile) {
        let (params, tiles) = (self.params, self.params.key_tiles(work, ROWS, Self::KEYS));
        let (mut out, mut softmax) = ([[0.0; O]; MAX_M_TILES], [OnlineSoftmax::NEW; MAX_M_TILES]);
        // SAFETY: the module's contract; a barrier parts each tile's copy from its readers.
        unsafe {
            // 1. Prologue: check the tables, and start to load Q and the first tile of K.
            self.check_tables(work);
            self.spill_work_tile(work, tiles.end);
            let mut tile = self.next_visible(tiles.start, tiles.end);
            if tile < tiles.end {
                let place = params.q.coordinates(work.batch, work.query_start, work.first_row);
                self.copy_rows(
                    (0, params.dim),
                    ROWS,
                    &params.q,
                    params.q.at(work.head, place),
                    [0, (work.queries - work.first_row) as i32],
                );
                self.copy_keys((Self::K, params.dim), &params.k, tile);
            }
            while tile < self.end_tile() {
                let key = tile * Self::KEYS;
                // 2. S = Q Kᵀ, while V loads.
                finish_copies();
                self.copy_keys((Self::V, params.value_dim), &params.v, tile);
                let mut scores = self.scores();

                // 3. Start to load the next tile of K.
                finish_copies();
                let end = self.end_tile();
                tile = self.next_visible(tile + 1, end);
                if tile < end {
                    self.copy_keys((Self::K, params.dim), &params.k, tile);
                }
                // 4. Cap the scores, and mask them unless every row sees every key of the tile.
                Self::for_m_tiles(|m_tile| apply_softcap(&mut scores[m_tile], params));
                let first_row = self.work_tile().first_row + self.m_tile_row(0);
                let clear = params.clear_keys(&self.work_tile(), first_row..first_row + ROWS / 4);
                if key < clear.start || key + Self::KEYS > clear.end {
                    let bits: [_; MAX_M_TILES] =
                        array::from_fn(|m_tile| self.bits(m_tile % Self::M_TILES, key));
                    Self::for_m_tiles(|m_tile| apply_mask(&mut scores[m_tile], bits[m_tile]));
                }
                // 5. Online softmax: S becomes P, and O is rescaled.
                Self::for_m_tiles(|m_tile| {
                    rescale(
                        &mut out[m_tile],
                        softmax[m_tile].update(&mut scores[m_tile], [params.scale; 2]),
                    )
                });
                // 6. O += P V.
                Self::add_values(&mut out, &scores);
            }
            // 7. Epilogue.
            let work = &self.work_tile();
            Self::for_m_tiles(|m_tile| {
                // Nobody else reads these rows of Q.
                let (row, staging) =
                    (self.m_tile_row(m_tile), shared::base() + self.m_tile_row(0) * ROW_BYTES);
                let is_wrong = shared::load_u32(shared::base() + Self::VERDICT) != 0;
                softmax[m_tile].nan_if(is_wrong).epilogue(
                    &out[m_tile],
                    Scaling::plain(params, BF16),
                    params,
                    work,
                    work.first_row + row,
                    staging,
                );
            });
        }
    }

    #[inline(always)]
    unsafe fn check_tables(&self, work: &WorkTile) {
        let threads = (thread::thread_idx_x(), Self::TILING.portable_threads());
        let is_wrong = self.params.has_wrong_tables::<8>(work, 0..u32::MAX, threads, self.reader);
        // SAFETY: the module's contract, and the work tile's barrier comes before any read.
        unsafe {
            if let (is_wrong, 0) = (warp::any_in_block(is_wrong), threads.0) {
                shared::store_u32(shared::base() + Self::VERDICT, is_wrong.into());
            }
        }
    }

    #[inline(always)]
    unsafe fn spill_work_tile(&self, work: &WorkTile, end_tile: u32) {
        if thread::thread_idx_x() == 0 {
            // SAFETY: the module's contract, and nothing reads the work tile before the barrier.
            unsafe { work.spill(shared::base() + Self::WORK, end_tile) };
        }
        thread::sync_threads();
    }

    #[inline(always)]
    unsafe fn work_tile(&self) -> WorkTile {
        // SAFETY: the module's contract, and the work tile has been spilled.
        unsafe { WorkTile::spilled(shared::base() + Self::WORK) }
    }

    #[inline(always)]
    unsafe fn end_tile(&self) -> u32 {
        // SAFETY: the module's contract, and it has been spilled with the work tile.
        unsafe { WorkTile::spilled_beside(shared::base() + Self::WORK) }
    }

    /// A loop this large would be unrolled too late to keep its arrays in registers.
    #[inline(always)]
    fn for_m_tiles(mut work: impl FnMut(usize)) {
        work(0);
        if Self::M_TILES == MAX_M_TILES {
            work(1);
        }
    }

    /// Worked out each time, since there is no register to keep it in.
    #[inline(always)]
    fn warp() -> u32 {
        optimisation_barrier(thread::thread_idx_x()) / crate::WARP_LANES
    }

    /// The first row, within the work tile, of one of this warp's M tiles.
    #[inline(always)]
    fn m_tile_row(&self, m_tile: usize) -> u32 {
        Self::warp() * (ROWS / 4) + m_tile as u32 * WARP_ROWS
    }

    /// The first tile from `tile` that a dense mask does not hide.
    #[inline(always)]
    unsafe fn next_visible(&self, mut tile: u32, end: u32) -> u32 {
        // SAFETY: the module's contract, and the tile is one of the work tile's.
        let is_visible = |tile| unsafe {
            self.params.packed.is_visible(&self.work_tile(), ROWS, tile / (MASK_KEYS / Self::KEYS))
        };
        while self.params.is_dense() && tile < end && !is_visible(tile) {
            tile += 1;
        }
        tile
    }

    #[inline(always)]
    unsafe fn bits(&self, m_tile: usize, key: u32) -> [u32; 2] {
        // SAFETY: the module's contract.
        let (params, work, lane) = (self.params, &unsafe { self.work_tile() }, warp::opaque_lane());
        let first_row = work.first_row + self.m_tile_row(m_tile);
        if !params.is_dense() {
            return window_bits(params, work, first_row, key);
        }
        let first = params.packed.bits_at(work, key / MASK_KEYS, first_row) + u64::from(4 * lane);
        // SAFETY: the packed mask has whole work tiles.
        [0, 128].map(
            |offset| unsafe { memory::load::<32>(first + offset, true) } >> (key % MASK_KEYS / 4),
        )
    }

    /// Starts to fill a tile, whose rows have `dim` elements. `source` gives the address of a row, and whether it exists.
    #[inline(always)]
    unsafe fn copy(
        &self,
        (tile, dim): (u32, u32),
        rows: u32,
        mut source: impl FnMut(u32, u32) -> (u64, bool),
    ) {
        let (chunks, thread) = (
            Self::TILING.dim / 8,
            optimisation_barrier(thread::thread_idx_x()) % WARPGROUP_THREADS,
        );
        let (first, chunk, step) = (thread / chunks, thread % chunks, WARPGROUP_THREADS / chunks);
        for pass in 0..rows / step {
            let (address, exists) = source(first, pass * step);
            let to = shared::base()
                + tile
                + swizzled(rows, first + pass * step % 8, chunk)
                + pass * step / 8 * 8 * ROW_BYTES;
            // SAFETY: the module's contract, and rows and columns are checked.
            unsafe {
                shared::copy_chunk(
                    to,
                    address + u64::from(chunk * CHUNK_BYTES),
                    exists & (8 * chunk < dim),
                )
            };
        }
        shared::commit_copies();
    }

    /// Only the rows from `start` to `end` exist.
    #[inline(always)]
    unsafe fn copy_rows(
        &self,
        tile: (u32, u32),
        rows: u32,
        view: &View,
        address: u64,
        [start, end]: [i32; 2],
    ) {
        let mut next = address;
        let source = |first: u32, further: u32| {
            let rows =
                if further == 0 { first } else { WARPGROUP_THREADS / (Self::TILING.dim / 8) };
            next += u64::from(rows) * view.token;
            (next, (start - first as i32..end - first as i32).contains(&(further as i32)))
        };
        // SAFETY: the module's contract.
        unsafe { self.copy(tile, rows, source) }
    }

    #[inline(always)]
    unsafe fn copy_keys(&self, tile: (u32, u32), view: &View, number: u32) {
        let (Self { params, reader, .. }, key) = (self, number * Self::KEYS);
        // SAFETY: the module's contract.
        unsafe {
            let work = &self.work_tile();
            let head = params.kv_head(work);
            if params.is_paged() {
                // Each lane looks up one of the rows that its warp copies, and passes it round.
                let (together, lane) = (WARP_LANES / (Self::TILING.dim / 8), warp::opaque_lane());
                let row = (lane / together * 4 + Self::warp()) * together + lane % together;
                let place = params.page_of(work, key + row % Self::KEYS, 1, *reader);
                let found = if place.0 < params.pages.count { view.at(head, place) } else { 0 };
                self.copy(tile, Self::KEYS, |first, further| {
                    let address = warp::shuffle_wide(found, further / 4 + first % together);
                    (address, address != 0)
                });
            } else {
                let address = view.at(head, view.coordinates(work.batch, work.key_start, key));
                let used = params.used_keys(work);
                let rows = [used.start, used.end].map(|end| end as i32 - key as i32);
                self.copy_rows(tile, Self::KEYS, view, address, rows);
            }
        }
    }

    #[inline(always)]
    unsafe fn scores(&self) -> [[f32; S]; MAX_M_TILES] {
        let mut scores = [[0.0; S]; MAX_M_TILES];
        let lane = warp::opaque_lane();
        let (left, right) = (left_operand_place(lane), right_operand_place(lane));
        for step in 0..Self::TILING.dim / 16 {
            // SAFETY: the module's contract.
            unsafe {
                let mut queries = [[0; 4]; MAX_M_TILES];
                Self::for_m_tiles(|m_tile| {
                    queries[m_tile] =
                        mma::load(operand_at(self.m_tile_row(m_tile) * ROW_BYTES, ROWS, left, step))
                });
                for group in 0..Self::KEYS / 16 {
                    let keys = mma::load(operand_at(
                        Self::K + 16 * group * ROW_BYTES,
                        Self::KEYS,
                        right,
                        step,
                    ));
                    for m_tile in 0..Self::M_TILES {
                        mma::multiply_add::<BF16, S>(
                            &mut scores[m_tile],
                            group as usize,
                            queries[m_tile],
                            keys,
                        );
                    }
                }
            }
        }
        scores
    }

    #[inline(always)]
    unsafe fn add_values(out: &mut [[f32; O]; MAX_M_TILES], weights: &[[f32; S]; MAX_M_TILES]) {
        let place = left_operand_place(warp::opaque_lane());
        for group in 0..Self::KEYS / 16 {
            let weights = [0, 1].map(|m_tile| operand::<BF16, S>(&weights[m_tile], group as usize));
            for step in 0..Self::TILING.dim / 16 {
                // SAFETY: the module's contract.
                unsafe {
                    let values = mma::load_transposed(operand_at(
                        Self::V + 16 * group * ROW_BYTES,
                        Self::KEYS,
                        place,
                        step,
                    ));
                    for m_tile in 0..Self::M_TILES {
                        mma::multiply_add::<BF16, O>(
                            &mut out[m_tile],
                            step as usize,
                            weights[m_tile],
                            values,
                        );
                    }
                }
            }
        }
    }
}

/// A lane's address for columns `16 × step` onwards of the 16 rows at `offset`, in a tile of `rows`.
#[inline(always)]
fn operand_at(offset: u32, rows: u32, (row, chunk): (u32, u32), step: u32) -> u32 {
    shared::base()
        + swizzled(rows, row, chunk + 2 * (step % 4))
        + offset
        + step / 4 * rows * ROW_BYTES
}

#[inline(always)]
fn finish_copies() {
    shared::wait_for_copies::<0>();
    thread::sync_threads();
}
