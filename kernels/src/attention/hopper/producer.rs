//! The warps that load.

use core::ops::Range;

use cuda_std::thread;

use super::Block;
use crate::WARP_LANES;
use crate::attention::{Job, MASK_KEYS, View};
use crate::cuda::{memory, shared, tma, warp};
use crate::tile::{CHUNK_BYTES, ROW_BYTES, SLAB_COLUMNS, TENSOR_MAP_BYTES};

impl<const BF16: bool, const ROWS: u32, const S: usize, const O: usize>
    Block<'_, BF16, ROWS, S, O>
{
    const SLABS: u32 = Self::TILING.dim / SLAB_COLUMNS;

    /// Under a dense mask these are whole tiles of the mask, so that a consumer can tell from its
    /// count which part of one it has.
    #[inline(always)]
    fn candidate_tiles(&self, job: &Job) -> Range<u32> {
        let (tiles, parts) = (self.params.key_tiles(job, ROWS, Self::KEYS), MASK_KEYS / Self::KEYS);
        if self.params.is_dense() {
            tiles.start / parts * parts..tiles.end.div_ceil(parts) * parts
        } else {
            tiles
        }
    }

    /// Gives `visit` the first of each 32 tiles, and a bit for each that is not hidden.
    #[inline(always)]
    unsafe fn for_shown_tiles(
        params: &crate::attention::Params,
        job: &Job,
        tiles: Range<u32>,
        mut visit: impl FnMut(u32, u32),
    ) {
        let mut first = tiles.start;
        while first < tiles.end {
            let tile = first + warp::lane();
            // SAFETY: the module's contract, and the tile is one of the job's.
            visit(first, unsafe {
                let shows = || params.packed.shows(job, ROWS, tile / (MASK_KEYS / Self::KEYS));
                warp::ballot(tile < tiles.end && (!params.is_dense() || shows()))
            });
            first += WARP_LANES;
        }
    }

    /// Gives `load` each shown tile's first key, and the coordinates of this lane's box of it.
    #[inline(always)]
    unsafe fn for_each_tile(
        &mut self,
        job: &Job,
        view: &View,
        mut load: impl FnMut(&mut Self, u32, (u32, u32)),
    ) {
        let (params, tiles) = (self.params, self.candidate_tiles(job));
        let visit = |first: u32, mut shown: u32| {
            while shown != 0 {
                let key = (first + shown.trailing_zeros()) * Self::KEYS;
                shown &= shown - 1;
                let place = match params.is_paged() {
                    true => params.page_of(job, key + self.box_row(), self.reader),
                    false => view.coordinates(job.batch, job.key_start, key),
                };
                load(self, key, place);
            }
        };
        // SAFETY: the module's contract.
        unsafe { Self::for_shown_tiles(params, job, tiles, visit) }
    }

    /// Each lane loads one box of one slab. Lanes whose box would start past the tile load nothing.
    #[inline(always)]
    fn box_row(&self) -> u32 {
        warp::lane() / Self::SLABS * self.params.pages.box_rows
    }

    #[inline(always)]
    unsafe fn load_tile(
        &self,
        tile: u32,
        map: u64,
        job: &Job,
        (outer, token): (u32, u32),
        barrier: u32,
    ) {
        let (slab, row) = (warp::lane() % Self::SLABS, self.box_row());
        let to = shared::base() + tile + (slab * Self::KEYS + row) * ROW_BYTES;
        let coordinates = [slab * SLAB_COLUMNS, token, self.params.kv_head(job), outer];
        // SAFETY: the module's contract; the caller has waited for the stage.
        unsafe {
            if row < Self::KEYS {
                tma::load_box(to, self.maps + map * TENSOR_MAP_BYTES, coordinates, barrier);
            }
            warp::sync();
        }
    }

    #[inline(always)]
    unsafe fn send(&mut self, number: u32, tiles: u32) {
        // SAFETY: the module's contract.
        unsafe {
            self.messages.wait_until_empty();
            if warp::lane() == 0 {
                shared::store_word(self.message(), number);
                shared::store_word(self.message() + 4, tiles);
                self.messages.fill(0);
            }
            warp::sync();
        }
        self.messages.advance();
    }

    /// The next job is claimed as late as possible, which keeps the blocks even.
    #[inline(always)]
    pub(super) unsafe fn claim_jobs_and_load_keys(mut self) {
        let (params, mut number) = (self.params, thread::block_idx_x());
        // SAFETY: the module's contract.
        unsafe {
            while number < params.schedule.jobs {
                let (job, mut count) = (params.job(number, ROWS, self.reader), 0);
                Self::for_shown_tiles(params, &job, self.candidate_tiles(&job), |_, shown| {
                    count += shown.count_ones()
                });
                self.send(number, count);
                self.for_each_tile(&job, &params.k, |block, key, place| {
                    block.load_keys(&job, key, place)
                });
                if params.counter != 0 {
                    number = warp::uniform(memory::count(params.counter, warp::lane() == 0));
                }
                number += thread::grid_dim_x();
            }
            self.send(number, 0);
        }
    }

    #[inline(always)]
    unsafe fn load_keys(&mut self, job: &Job, key: u32, place: (u32, u32)) {
        let (params, ring) = (self.params, self.keys);
        let mask_bytes = if params.is_dense() { Self::TILING.mask_bytes() } else { 0 };
        // SAFETY: the module's contract, and the packed mask has whole jobs.
        unsafe {
            ring.wait_until_empty();
            if warp::lane() == 0 {
                ring.fill(Self::TILING.key_bytes() + mask_bytes);
                if params.is_dense() {
                    let bits = params.packed.bits_at(job.batch, key / MASK_KEYS, job.first_row);
                    let to = shared::base() + Self::MEMORY.masks + ring.stage * mask_bytes;
                    tma::load_bytes(to, bits, mask_bytes, ring.full());
                }
            }
            warp::sync();
            self.load_tile(
                Self::MEMORY.keys + ring.stage * Self::TILING.key_bytes(),
                1,
                job,
                place,
                ring.full(),
            );
        }
        self.keys.advance();
    }

    #[inline(always)]
    pub(super) unsafe fn load_values(mut self) {
        let params = self.params;
        // SAFETY: the module's contract.
        unsafe {
            while let Some((number, _)) = self.receive() {
                let job = params.job(number, ROWS, self.reader);
                self.for_each_tile(&job, &params.v, |block, key, place| {
                    block.load_value_tile(&job, key, place)
                });
            }
        }
    }

    /// Rows past the sequence's end may hold NaN, which a weight of 0 does not hide.
    #[inline(always)]
    unsafe fn load_value_tile(&mut self, job: &Job, key: u32, place: (u32, u32)) {
        let (params, bytes) = (self.params, Self::TILING.key_bytes());
        let (tile, rows) =
            (Self::MEMORY.values + self.values.stage * bytes, job.keys.saturating_sub(key));
        let map_ends_there = !params.is_paged() && !params.keys.integers.table.is_present();
        let needs_cleaning = rows < Self::KEYS && !map_ends_there;
        let arrival = if needs_cleaning { self.cleaning } else { self.values };
        // SAFETY: the module's contract; consumers see the tile only once it is clean.
        unsafe {
            self.values.wait_until_empty();
            if warp::lane() == 0 {
                arrival.fill(bytes);
            }
            warp::sync();
            self.load_tile(tile, 2, job, place, arrival.full());
            if needs_cleaning {
                self.cleaning.wait_until_full();
                self.cleaning.advance();
                let mut offset = rows * ROW_BYTES + warp::lane() * CHUNK_BYTES;
                while offset < Self::KEYS * ROW_BYTES {
                    for slab in 0..Self::SLABS {
                        shared::store_chunk(
                            shared::base() + tile + slab * Self::KEYS * ROW_BYTES + offset,
                            [0; 4],
                        );
                    }
                    offset += WARP_LANES * CHUNK_BYTES;
                }
                tma::fence();
                warp::sync();
                if warp::lane() == 0 {
                    self.values.fill(0);
                }
            }
        }
        self.values.advance();
    }

    #[inline(always)]
    pub(super) unsafe fn load_queries(mut self) {
        // SAFETY: the module's contract.
        unsafe {
            while let Some((number, tiles)) = self.receive() {
                if tiles == 0 {
                    continue;
                }
                let job = self.params.job(number, ROWS, self.reader);
                let (outer, token) =
                    self.params.q.coordinates(job.batch, job.query_start, job.first_row);
                self.queries.wait_until_empty();
                if warp::lane() == 0 {
                    self.queries.fill(Self::TILING.query_bytes());
                    for slab in 0..Self::SLABS {
                        let (to, column) =
                            (shared::base() + slab * ROWS * ROW_BYTES, slab * SLAB_COLUMNS);
                        tma::load_box(
                            to,
                            self.maps,
                            [column, token, job.head, outer],
                            self.queries.full(),
                        );
                    }
                }
                warp::sync();
                self.queries.advance();
            }
        }
    }
}
