//! The producer: a warp each for the TMA loads of K, V and Q, and one to check the tables.

use core::ops::Range;

use cuda_std::thread;

use super::{Block, clean};
use crate::WARP_LANES;
use crate::attention::{MASK_KEYS, View, WorkTile};
use crate::common::tile::{ATOM_COLUMNS, ROW_BYTES, TENSOR_MAP_BYTES};
use crate::cuda::pipeline::Pipeline;
use crate::cuda::{memory, pdl, shared, tma, warp};

/// Whether the tables are wrong for the sequence that was checked last.
pub struct Verdict {
    batch: u32,
    is_wrong: bool,
}

impl Verdict {
    pub const NONE: Self = Self { batch: u32::MAX, is_wrong: false };
}

impl<
    const BF16: bool,
    const GATHERS: bool,
    const ROWS: u32,
    const S: usize,
    const O: usize,
    const DIM: u32,
> Block<'_, BF16, GATHERS, ROWS, S, O, DIM>
{
    const ATOMS: u32 = Self::TILING.dim / ATOM_COLUMNS;
    const VALUE_ATOMS: u32 = Self::TILING.value_dim / ATOM_COLUMNS;

    /// Under a dense mask these are whole tiles of the mask, so that a consumer can tell from its
    /// count which part of one it has.
    #[inline(always)]
    pub(super) fn candidate_tiles(&self, work: &WorkTile) -> Range<u32> {
        let (tiles, parts) =
            (self.params.key_tiles(work, ROWS, Self::KEYS), MASK_KEYS / Self::KEYS);
        if self.params.is_dense() {
            tiles.start / parts * parts..tiles.end.div_ceil(parts) * parts
        } else {
            tiles
        }
    }

    /// Gives `visit` the first of each 32 of `tiles`, and a bit for each that is not skipped.
    #[inline(always)]
    unsafe fn for_visible_tiles(
        &mut self,
        work: &WorkTile,
        tiles: Range<u32>,
        mut visit: impl FnMut(&mut Self, u32, u32),
    ) {
        let (params, mut first) = (self.params, tiles.start);
        while first < tiles.end {
            let tile = first + warp::lane();
            // SAFETY: the module's contract, and the tile is one of the work tile's.
            let visible = unsafe {
                let is_visible =
                    || params.packed.is_visible(work, ROWS, tile / (MASK_KEYS / Self::KEYS));
                warp::ballot(tile < tiles.end && (!self.skips_tiles() || is_visible()))
            };
            visit(self, first, visible);
            first += WARP_LANES;
        }
    }

    /// Gives `load` each visible tile's first key.
    #[inline(always)]
    unsafe fn for_each_tile(&mut self, work: &WorkTile, load: impl FnMut(&mut Self, u32)) {
        // SAFETY: the module's contract.
        unsafe { self.for_each_tile_of(work, self.candidate_tiles(work), load) }
    }

    /// The same for some of the [candidates](Self::candidate_tiles).
    #[inline(always)]
    pub(super) unsafe fn for_each_tile_of(
        &mut self,
        work: &WorkTile,
        tiles: Range<u32>,
        mut load: impl FnMut(&mut Self, u32),
    ) {
        pdl::follow_earlier_kernels();
        let visit = |block: &mut Self, first: u32, mut visible: u32| {
            while visible != 0 {
                let key = (first + visible.trailing_zeros()) * Self::KEYS;
                visible &= visible - 1;
                load(block, key);
            }
        };
        // SAFETY: the module's contract.
        unsafe { self.for_visible_tiles(work, tiles, visit) }
    }

    /// The coordinates of this lane's box of a tile.
    #[inline(always)]
    fn box_place(&self, work: &WorkTile, view: &View, key: u32) -> (u32, u32) {
        let params = self.params;
        match params.is_paged() {
            true => params.page_of(work, key + self.box_row(), params.pages.box_rows, self.reader),
            false => view.coordinates(work.batch, work.key_start, key),
        }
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
    pub(super) unsafe fn send(&mut self, number: u32, tiles: u32) {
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

    /// Tells the other warps of a work tile, and of how many tiles of keys it has.
    #[inline(always)]
    pub(super) unsafe fn announce(&mut self, number: u32, work: &WorkTile) {
        let mut count = 0;
        if self.params.is_dense() {
            pdl::follow_earlier_kernels();
        }
        // SAFETY: the module's contract.
        unsafe {
            self.for_visible_tiles(work, self.candidate_tiles(work), |_, _, visible| {
                count += visible.count_ones()
            });
            self.send(number, count);
        }
    }

    /// The work tile after this one: from a counter if they are uneven, else by stride. It is
    /// claimed as late as possible, which keeps the blocks even.
    #[inline(always)]
    pub(super) unsafe fn claim_after(&self, mut number: u32) -> u32 {
        if self.params.counter != 0 {
            // SAFETY: the module's contract, and the counter is in the workspace.
            number =
                unsafe { warp::uniform(memory::count(self.params.counter, warp::lane() == 0)) };
        }
        number + thread::grid_dim_x()
    }

    #[inline(always)]
    pub(super) unsafe fn claim_work_and_load_keys(mut self) {
        let (params, mut number) = (self.params, thread::block_idx_x());
        // SAFETY: the module's contract.
        unsafe {
            let work_tiles = params.work_tiles(self.reader);
            while number < work_tiles {
                let work = params.work_tile(number, ROWS, self.reader);
                self.announce(number, &work);
                self.for_each_tile(&work, |block, key| block.load_keys(&work, key));
                number = self.claim_after(number);
            }
            self.send(u32::MAX, 0);
        }
    }

    #[inline(always)]
    unsafe fn load_keys(&mut self, work: &WorkTile, key: u32) {
        let (place, bytes) = (self.box_place(work, &self.params.k, key), Self::TILING.key_bytes());
        // SAFETY: the module's contract.
        unsafe {
            self.keys.wait_until_empty();
            self.load_mask(self.keys, work, key, bytes);
            let tile = Self::MEMORY.keys + self.keys.stage * bytes;
            self.load_tile(tile, 1, work, place, self.keys.full());
        }
        self.keys.advance();
    }

    /// Has an empty stage of K wait for its bits of a dense mask, and for `other_bytes`.
    #[inline(always)]
    pub(super) unsafe fn load_mask(
        &self,
        keys: Pipeline,
        work: &WorkTile,
        key: u32,
        other_bytes: u32,
    ) {
        let params = self.params;
        let mask_bytes = if params.is_dense() { Self::TILING.mask_bytes() } else { 0 };
        // SAFETY: the module's contract, and the packed mask has whole work tiles.
        unsafe {
            if warp::lane() == 0 {
                keys.fill(other_bytes + mask_bytes);
                if params.is_dense() {
                    let bits = params.packed.bits_at(work, key / MASK_KEYS, work.first_row);
                    let to = shared::base() + Self::MEMORY.masks + keys.stage * mask_bytes;
                    // The consumers read the stage's last mask with ordinary loads.
                    tma::fence();
                    tma::load_bytes(to, bits, mask_bytes, keys.full());
                }
            }
            warp::sync();
        }
    }

    #[inline(always)]
    pub(super) unsafe fn load_values(mut self) {
        let params = self.params;
        // SAFETY: the module's contract.
        unsafe {
            while let Some((number, _)) = self.receive() {
                let work = params.work_tile(number, ROWS, self.reader);
                self.for_each_tile(&work, |block, key| block.load_value_tile(&work, key));
            }
        }
    }

    /// The rows of keys that are not used are cleaned.
    #[inline(always)]
    unsafe fn load_value_tile(&mut self, work: &WorkTile, key: u32) {
        let (params, bytes) = (self.params, Self::TILING.value_bytes());
        let place = self.box_place(work, &params.v, key);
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
                self.cleaning.advance_phase();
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
                if tiles != 0 {
                    self.load_query_tile(&self.params.work_tile(number, ROWS, self.reader));
                }
            }
        }
    }

    #[inline(always)]
    pub(super) unsafe fn load_query_tile(&mut self, work: &WorkTile) {
        let (outer, token) =
            self.params.q.coordinates(work.batch, work.query_start, work.first_row);
        // SAFETY: the module's contract.
        unsafe {
            self.queries.wait_until_empty();
            pdl::follow_earlier_kernels();
            if warp::lane() == 0 {
                self.queries.fill(Self::TILING.query_bytes());
                for atom in 0..Self::ATOMS {
                    let to = shared::base() + atom * ROWS * ROW_BYTES;
                    let coordinates = [atom * ATOM_COLUMNS, token, work.head, outer];
                    tma::load_box(to, self.maps, coordinates, self.queries.full());
                }
            }
            warp::sync();
        }
        self.queries.advance_phase();
    }

    /// The consumers need the verdict only in their epilogue, so its loads delay nothing.
    #[inline(always)]
    pub(super) unsafe fn check_tables(mut self) {
        let mut last = Verdict::NONE;
        if !self.params.has_tables_to_check() {
            return;
        }
        pdl::follow_earlier_kernels();
        // SAFETY: the module's contract.
        unsafe {
            while let Some((number, _)) = self.receive() {
                self.give_verdict::<2>(
                    &self.params.work_tile(number, ROWS, self.reader),
                    &mut last,
                );
            }
        }
    }

    /// On the work tile that was received last. Each lane loads `PAGES` pages at a time.
    #[inline(always)]
    pub(super) unsafe fn give_verdict<const PAGES: usize>(
        &self,
        work: &WorkTile,
        last: &mut Verdict,
    ) {
        // SAFETY: the module's contract.
        unsafe {
            if work.batch != last.batch {
                let lanes = (warp::opaque_lane(), WARP_LANES);
                let found = if GATHERS && self.params.verdicts != 0 {
                    memory::load::<8>(self.params.verdicts + u64::from(work.batch), true) != 0
                } else {
                    self.params.has_wrong_tables::<PAGES>(work, 0..u32::MAX, lanes, self.reader)
                };
                *last = Verdict { batch: work.batch, is_wrong: warp::any(found) };
            }
            let (pipeline, verdict) = self.verdict();
            pipeline.wait_until_empty();
            if warp::lane() == 0 {
                shared::store_u32(verdict, last.is_wrong.into());
                pipeline.fill(0);
            }
            warp::sync();
        }
    }
}
