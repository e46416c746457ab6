//! Attention with `mma.sync`: a block for each job. V loads under Q Kᵀ, and the next K under P V.
//!
//! The contract of every unsafe function: the whole block calls it, for a job of a checked plan.

use core::array;

use cuda_std::thread;

use super::job::GpuReader;
use super::softmax::{Softmax, band_bits, hide, operand, rescale};
use super::{Job, MASK_KEYS, Params, Tiling, View};
use crate::WARP_LANES;
use crate::cuda::arithmetic::afresh;
use crate::cuda::{memory, mma, shared, warp};
use crate::tile::{
    CHUNK_BYTES, ROW_BYTES, WARP_ROWS, WARPGROUP_ROWS, WARPGROUP_THREADS, left_operand_place,
    right_operand_place, swizzled,
};

/// A warp has one or two bands of 16 rows. Two halve the loads of K and V for each product.
const MAX_BANDS: usize = 2;

/// `S` and `O` are the registers of scores and of output in a band.
struct Block<'a, const BF16: bool, const ROWS: u32, const S: usize, const O: usize> {
    params: &'a Params,
    reader: GpuReader,
    warp: u32,
}

/// # Safety
/// The launch is that of a checked plan for this tiling.
#[inline(always)]
pub unsafe fn run<const BF16: bool, const ROWS: u32, const S: usize, const O: usize>(
    params: &Params,
    [_, own_words]: [u64; 2],
) {
    // SAFETY: the same contract.
    unsafe {
        let reader = GpuReader::new(own_words);
        let block = Block::<BF16, ROWS, S, O> {
            params,
            reader,
            warp: warp::uniform(warp::index_in_block()),
        };
        block.run(&params.job(thread::block_idx_x(), ROWS, reader));
    }
}

impl<const BF16: bool, const ROWS: u32, const S: usize, const O: usize>
    Block<'_, BF16, ROWS, S, O>
{
    const KEYS: u32 = 2 * S as u32;
    const TILING: Tiling = Tiling { dim: 2 * O as u32, rows: ROWS, keys: Self::KEYS };
    const BANDS: usize = (ROWS / WARPGROUP_ROWS) as usize;
    const K: u32 = Self::TILING.query_bytes();
    const V: u32 = Self::K + Self::TILING.key_bytes();
    const JOB: u32 = Self::V + Self::TILING.key_bytes();

    #[inline(always)]
    unsafe fn run(&self, job: &Job) {
        let (params, tiles) = (self.params, self.params.key_tiles(job, ROWS, Self::KEYS));
        let (mut out, mut softmax) = ([[0.0; O]; MAX_BANDS], [Softmax::NEW; MAX_BANDS]);
        // SAFETY: the module's contract; a barrier parts each tile's copy from its readers.
        unsafe {
            self.put_away(job, tiles.end);
            let mut tile = self.next_shown(tiles.start, tiles.end);
            if tile < tiles.end {
                let place = params.q.coordinates(job.batch, job.query_start, job.first_row);
                self.copy_rows(
                    0,
                    ROWS,
                    &params.q,
                    params.q.at(job.head, place),
                    job.queries - job.first_row,
                );
                self.copy_keys(Self::K, &params.k, tile);
            }
            while tile < self.end_tile() {
                let key = tile * Self::KEYS;
                finish_copies();
                self.copy_keys(Self::V, &params.v, tile);
                let mut scores = self.scores();

                finish_copies();
                let end = self.end_tile();
                tile = self.next_shown(tile + 1, end);
                if tile < end {
                    self.copy_keys(Self::K, &params.k, tile);
                }
                let first_row = self.job().first_row + self.band_row(0);
                let clear = params.clear_keys(&self.job(), first_row..first_row + ROWS / 4);
                if key < clear.start || key + Self::KEYS > clear.end {
                    let bits: [_; MAX_BANDS] =
                        array::from_fn(|band| self.bits(band % Self::BANDS, key));
                    Self::for_bands(|band| hide(&mut scores[band], bits[band]));
                }
                Self::for_bands(|band| {
                    rescale(&mut out[band], softmax[band].weigh(&mut scores[band], params.scale))
                });
                Self::add_values(&mut out, &scores);
            }
            let job = &self.job();
            Self::for_bands(|band| {
                // Nobody else reads these rows of Q.
                let (row, staging) =
                    (self.band_row(band), shared::base() + self.band_row(0) * ROW_BYTES);
                softmax[band].finish::<BF16, O>(
                    &out[band],
                    params,
                    job,
                    job.first_row + row,
                    staging,
                );
            });
        }
    }

    /// The job waits in shared memory, because the accumulators need nearly all the registers.
    #[inline(always)]
    unsafe fn put_away(&self, job: &Job, end_tile: u32) {
        let Job { batch, head, first_row, query_start, queries, key_start, keys } = *job;
        // SAFETY: the module's contract, and nothing reads the job before the barrier.
        unsafe {
            if thread::thread_idx_x() == 0 {
                shared::store_chunk(shared::base() + Self::JOB, [batch, head, key_start, keys]);
                shared::store_chunk(
                    shared::base() + Self::JOB + CHUNK_BYTES,
                    [first_row, queries, query_start, end_tile],
                );
            }
        }
        thread::sync_threads();
    }

    #[inline(always)]
    unsafe fn job(&self) -> Job {
        // SAFETY: the module's contract, and the job has been put away.
        let [[batch, head, key_start, keys], [first_row, queries, query_start, _]] =
            [0, CHUNK_BYTES]
                .map(|offset| unsafe { shared::load_chunk(shared::base() + Self::JOB + offset) });
        Job { batch, head, first_row, query_start, queries, key_start, keys }
    }

    #[inline(always)]
    unsafe fn end_tile(&self) -> u32 {
        // SAFETY: the module's contract, and it has been put away with the job.
        unsafe { shared::load_word(shared::base() + Self::JOB + 2 * CHUNK_BYTES - 4) }
    }

    /// A loop this large would be unrolled too late to keep its arrays in registers.
    #[inline(always)]
    fn for_bands(mut work: impl FnMut(usize)) {
        work(0);
        if Self::BANDS == MAX_BANDS {
            work(1);
        }
    }

    /// The first row, within the job, of one of this warp's bands.
    #[inline(always)]
    fn band_row(&self, band: usize) -> u32 {
        self.warp * (ROWS / 4) + band as u32 * WARP_ROWS
    }

    /// The first tile from `tile` that a dense mask does not hide.
    #[inline(always)]
    unsafe fn next_shown(&self, mut tile: u32, end: u32) -> u32 {
        // SAFETY: the module's contract, and the tile is one of the job's.
        let shows = |tile| unsafe {
            self.params.packed.shows(&self.job(), ROWS, tile / (MASK_KEYS / Self::KEYS))
        };
        while self.params.is_dense() && tile < end && !shows(tile) {
            tile += 1;
        }
        tile
    }

    #[inline(always)]
    unsafe fn bits(&self, band: usize, key: u32) -> [u32; 2] {
        // SAFETY: the module's contract.
        let (params, job, lane) = (self.params, &unsafe { self.job() }, warp::fresh_lane());
        let first_row = job.first_row + self.band_row(band);
        if !params.is_dense() {
            return band_bits(params, job, first_row, key);
        }
        let first =
            params.packed.bits_at(job.batch, key / MASK_KEYS, first_row) + u64::from(4 * lane);
        // SAFETY: the packed mask has whole jobs.
        [0, 128].map(
            |offset| unsafe { memory::load::<32>(first + offset, true) } >> (key % MASK_KEYS / 4),
        )
    }

    /// Starts to fill a tile. `source` gives the address of a row, and whether it exists.
    #[inline(always)]
    unsafe fn copy(&self, tile: u32, rows: u32, mut source: impl FnMut(u32, u32) -> (u64, bool)) {
        let (chunks, thread) =
            (Self::TILING.dim / 8, afresh(thread::thread_idx_x()) % WARPGROUP_THREADS);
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
                    exists & (8 * chunk < self.params.dim),
                )
            };
        }
        shared::commit_copies();
    }

    #[inline(always)]
    unsafe fn copy_rows(&self, tile: u32, rows: u32, view: &View, address: u64, remaining: u32) {
        let mut next = address;
        let source = |first: u32, further: u32| {
            let rows =
                if further == 0 { first } else { WARPGROUP_THREADS / (Self::TILING.dim / 8) };
            next += u64::from(rows) * view.token;
            (next, (further as i32) < remaining as i32 - first as i32)
        };
        // SAFETY: the module's contract.
        unsafe { self.copy(tile, rows, source) }
    }

    #[inline(always)]
    unsafe fn copy_keys(&self, tile: u32, view: &View, number: u32) {
        let (Self { params, reader, .. }, key) = (self, number * Self::KEYS);
        // SAFETY: the module's contract.
        unsafe {
            let job = &self.job();
            let head = params.kv_head(job);
            if params.is_paged() {
                // Each lane looks up one of the rows that its warp copies, and passes it round.
                let (together, lane) = (WARP_LANES / (Self::TILING.dim / 8), warp::fresh_lane());
                let row = (lane / together * 4 + self.warp) * together + lane % together;
                let place = params.page_of(job, key + row % Self::KEYS, *reader);
                let found = if place.0 < params.pages.count { view.at(head, place) } else { 0 };
                self.copy(tile, Self::KEYS, |first, further| {
                    let address = warp::shuffle_wide(found, further / 4 + first % together);
                    (address, address != 0)
                });
            } else {
                let address = view.at(head, view.coordinates(job.batch, job.key_start, key));
                self.copy_rows(tile, Self::KEYS, view, address, job.keys - key);
            }
        }
    }

    #[inline(always)]
    unsafe fn scores(&self) -> [[f32; S]; MAX_BANDS] {
        let mut scores = [[0.0; S]; MAX_BANDS];
        let lane = warp::fresh_lane();
        let (left, right) = (left_operand_place(lane), right_operand_place(lane));
        for step in 0..Self::TILING.dim / 16 {
            // SAFETY: the module's contract.
            unsafe {
                let mut queries = [[0; 4]; MAX_BANDS];
                Self::for_bands(|band| {
                    queries[band] =
                        mma::load(operand_at(self.band_row(band) * ROW_BYTES, ROWS, left, step))
                });
                for group in 0..Self::KEYS / 16 {
                    let keys = mma::load(operand_at(
                        Self::K + 16 * group * ROW_BYTES,
                        Self::KEYS,
                        right,
                        step,
                    ));
                    for band in 0..Self::BANDS {
                        mma::multiply_add::<BF16, S>(
                            &mut scores[band],
                            group as usize,
                            queries[band],
                            keys,
                        );
                    }
                }
            }
        }
        scores
    }

    #[inline(always)]
    unsafe fn add_values(out: &mut [[f32; O]; MAX_BANDS], weights: &[[f32; S]; MAX_BANDS]) {
        let place = left_operand_place(warp::fresh_lane());
        for group in 0..Self::KEYS / 16 {
            let weights = [0, 1].map(|band| operand::<BF16, S>(&weights[band], group as usize));
            for step in 0..Self::TILING.dim / 16 {
                // SAFETY: the module's contract.
                unsafe {
                    let values = mma::load_transposed(operand_at(
                        Self::V + 16 * group * ROW_BYTES,
                        Self::KEYS,
                        place,
                        step,
                    ));
                    for band in 0..Self::BANDS {
                        mma::multiply_add::<BF16, O>(
                            &mut out[band],
                            step as usize,
                            weights[band],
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
