//! The producer: a warp each for the TMA loads of K, V and Q, and one to check the tables.

use core::ops::Range;

use cuda_std::thread;

use super::{Block, clean};
use crate::WARP_LANES;
use crate::attention::{MASK_KEYS, View, WorkTile};
use crate::common::tile::{ATOM_COLUMNS, ROW_BYTES, TENSOR_MAP_BYTES};
use crate::cuda::{memory, pdl, shared, tma, warp};

impl<const BF16: bool, const ROWS: u32, const S: usize, const O: usize, const DIM: u32>
    Block<'_, BF16, ROWS, S, O, DIM>
{
    const ATOMS: u32 = Self::TILING.dim / ATOM_COLUMNS;
    const VALUE_ATOMS: u32 = Self::TILING.value_dim / ATOM_COLUMNS;

    /// Under a dense mask these are whole tiles of the mask, so that a consumer can tell from its
    /// count which part of one it has.
    #[inline(always)]
    fn candidate_tiles(&self, work: &WorkTile) -> Range<u32> {
        let (tiles, parts) =
            (self.params.key_tiles(work, ROWS, Self::KEYS), MASK_KEYS / Self::KEYS);
        if self.params.is_dense() {
            tiles.start / parts * parts..tiles.end.div_ceil(parts) * parts
        } else {
            tiles
        }
    }

    /// Gives `visit` the first of each 32 tiles, and a bit for each that is not hidden.
    #[inline(always)]
    unsafe fn for_visible_tiles(
        params: &crate::attention::Params,
        work: &WorkTile,
        tiles: Range<u32>,
        mut visit: impl FnMut(u32, u32),
    ) {
        let mut first = tiles.start;
        while first < tiles.end {
            let tile = first + warp::lane();
            // SAFETY: the module's contract, and the tile is one of the work tile's.
            visit(first, unsafe {
                let is_visible =
                    || params.packed.is_visible(work, ROWS, tile / (MASK_KEYS / Self::KEYS));
                warp::ballot(tile < tiles.end && (!params.is_dense() || is_visible()))
            });
            first += WARP_LANES;
        }
    }

    /// Gives `load` each visible tile's first key, and the coordinates of this lane's box of it.
    #[inline(always)]
    unsafe fn for_each_tile(
        &mut self,
        work: &WorkTile,
        view: &View,
        mut load: impl FnMut(&mut Self, u32, (u32, u32)),
    ) {
        let (params, tiles) = (self.params, self.candidate_tiles(work));
        pdl::follow_earlier_kernels();
        let visit = |first: u32, mut visible: u32| {
            while visible != 0 {
                let key = (first + visible.trailing_zeros()) * Self::KEYS;
                visible &= visible - 1;
                let place = match params.is_paged() {
                    true => params.page_of(
                        work,
                        key + self.box_row(),
                        params.pages.box_rows,
                        self.reader,
                    ),
                    false => view.coordinates(work.batch, work.key_start, key),
                };
                load(self, key, place);
            }
        };
        // SAFETY: the module's contract.
        unsafe { Self::for_visible_tiles(params, work, tiles, visit) }
    }

    /// Each lane loads one box of one atom. Lanes whose box would start past the tile load nothing.
    #[inline(always)]
    fn box_row(&self) -> u32 {
        warp::lane() / Self::ATOMS * self.params.pages.box_rows
    }

    #[inline(always)]
    unsafe fn load_tile(
        &self,
        tile: u32,
        map: u64,
        work: &WorkTile,
        (outer, token): (u32, u32),
        barrier: u32,
    ) {
        let (atom, row) = (warp::lane() % Self::ATOMS, self.box_row());
        let to = shared::base() + tile + (atom * Self::KEYS + row) * ROW_BYTES;
        let coordinates = [atom * ATOM_COLUMNS, token, self.params.kv_head(work), outer];
        // SAFETY: the module's contract; the caller has waited for the stage.
        unsafe {
            if row < Self::KEYS && (map == 1 || atom < Self::VALUE_ATOMS) {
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
                shared::store_u32(self.message(), number);
                shared::store_u32(self.message() + 4, tiles);
                self.messages.fill(0);
            }
            warp::sync();
        }
        self.messages.advance();
    }

    /// The next work tile is claimed as late as possible, which keeps the blocks even.
    #[inline(always)]
    pub(super) unsafe fn claim_work_and_load_keys(mut self) {
        let (params, mut number) = (self.params, thread::block_idx_x());
        // SAFETY: the module's contract.
        unsafe {
            let work_tiles = params.work_tiles(self.reader);
            while number < work_tiles {
                // 1. Count the tiles of keys that are not wholly masked.
                let (work, mut count) = (params.work_tile(number, ROWS, self.reader), 0);
                if params.is_dense() {
                    pdl::follow_earlier_kernels();
                }
                Self::for_visible_tiles(
                    params,
                    &work,
                    self.candidate_tiles(&work),
                    |_, visible| count += visible.count_ones(),
                );
                // 2. Tell the other warps, and load each tile of K, with its mask.
                self.send(number, count);
                self.for_each_tile(&work, &params.k, |block, key, place| {
                    block.load_keys(&work, key, place)
                });
                // 3. Claim the next work tile: from a counter if they are uneven, else by stride.
                if params.counter != 0 {
                    number = warp::uniform(memory::count(params.counter, warp::lane() == 0));
                }
                number += thread::grid_dim_x();
            }
            self.send(u32::MAX, 0);
        }
    }

    #[inline(always)]
    unsafe fn load_keys(&mut self, work: &WorkTile, key: u32, place: (u32, u32)) {
        let (params, pipeline) = (self.params, self.keys);
        let mask_bytes = if params.is_dense() { Self::TILING.mask_bytes() } else { 0 };
        // SAFETY: the module's contract, and the packed mask has whole work tiles.
        unsafe {
            pipeline.wait_until_empty();
            if warp::lane() == 0 {
                pipeline.fill(Self::TILING.key_bytes() + mask_bytes);
                if params.is_dense() {
                    let bits = params.packed.bits_at(work.batch, key / MASK_KEYS, work.first_row);
                    let to = shared::base() + Self::MEMORY.masks + pipeline.stage * mask_bytes;
                    // The consumers read the stage's last mask with ordinary loads.
                    tma::fence();
                    tma::load_bytes(to, bits, mask_bytes, pipeline.full());
                }
            }
            warp::sync();
            self.load_tile(
                Self::MEMORY.keys + pipeline.stage * Self::TILING.key_bytes(),
                1,
                work,
                place,
                pipeline.full(),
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
                let work = params.work_tile(number, ROWS, self.reader);
                self.for_each_tile(&work, &params.v, |block, key, place| {
                    block.load_value_tile(&work, key, place)
                });
            }
        }
    }

    /// The rows of keys that are not used are cleaned.
    #[inline(always)]
    unsafe fn load_value_tile(&mut self, work: &WorkTile, key: u32, place: (u32, u32)) {
        let (params, bytes) = (self.params, Self::TILING.value_bytes());
        let (tile, used) =
            (Self::MEMORY.values + self.values.stage * bytes, params.used_keys(work));
        let map_ends_there =
            !params.is_paged() && !params.keys.integers.table.is_present() && used.end == work.keys;
        let needs_cleaning = key < used.start || (key + Self::KEYS > used.end && !map_ends_there);
        let arrival = if needs_cleaning { self.cleaning } else { self.values };
        // SAFETY: the module's contract; consumers see the tile only once it is clean.
        unsafe {
            self.values.wait_until_empty();
            if warp::lane() == 0 {
                arrival.fill(bytes);
            }
            warp::sync();
            self.load_tile(tile, 2, work, place, arrival.full());
            if needs_cleaning {
                self.cleaning.wait_until_full();
                self.cleaning.advance();
                clean(shared::base() + tile, [Self::KEYS, Self::VALUE_ATOMS], key, used, (0, 1));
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
                let work = self.params.work_tile(number, ROWS, self.reader);
                let (outer, token) =
                    self.params.q.coordinates(work.batch, work.query_start, work.first_row);
                self.queries.wait_until_empty();
                pdl::follow_earlier_kernels();
                if warp::lane() == 0 {
                    self.queries.fill(Self::TILING.query_bytes());
                    for atom in 0..Self::ATOMS {
                        let (to, column) =
                            (shared::base() + atom * ROWS * ROW_BYTES, atom * ATOM_COLUMNS);
                        tma::load_box(
                            to,
                            self.maps,
                            [column, token, work.head, outer],
                            self.queries.full(),
                        );
                    }
                }
                warp::sync();
                self.queries.advance();
            }
        }
    }

    /// The consumers need the verdict only in their epilogue, so its loads delay nothing.
    #[inline(always)]
    pub(super) unsafe fn check_tables(mut self) {
        let (params, mut checked, mut is_wrong) = (self.params, u32::MAX, false);
        if !params.has_tables_to_check() {
            return;
        }
        pdl::follow_earlier_kernels();
        // SAFETY: the module's contract.
        unsafe {
            while let Some((number, _)) = self.receive() {
                let work = params.work_tile(number, ROWS, self.reader);
                if work.batch != checked {
                    let lanes = (warp::opaque_lane(), WARP_LANES);
                    let found =
                        params.has_wrong_tables::<2>(&work, 0..u32::MAX, lanes, self.reader);
                    (checked, is_wrong) = (work.batch, warp::any(found));
                }
                let (pipeline, verdict) = self.verdict();
                pipeline.wait_until_empty();
                if warp::lane() == 0 {
                    shared::store_u32(verdict, is_wrong.into());
                    pipeline.fill(0);
                }
                warp::sync();
            }
        }
    }
}
