//! The producer of a kernel that gathers. Two warps copy each tile of K with `cp.async`, half of its
//! rows each, and two copy V. Each row is looked up for itself, so pages may have any size.
//!
//! Tiles that are in the workspace's [copy](crate::attention::CacheCopy) come from there, with TMA.
//!
//! FP8 is widened to f16 where it lands: a lane copies each chunk to the first of the two that it
//! becomes, and later reads back only what it copied. So that takes neither memory nor a barrier.

use core::array;

use cuda_std::thread;

use super::Block;
use super::producer::Verdict;
use crate::WARP_LANES;
use crate::attention::WorkTile;
use crate::common::element::E5M2;
use crate::common::simt::rolled;
use crate::common::tile::{ATOM_COLUMNS, CHUNK_BYTES, ROW_BYTES, TENSOR_MAP_BYTES, swizzled};
use crate::cuda::arithmetic::optimisation_barrier;
use crate::cuda::float::widen_fp8;
use crate::cuda::pipeline::Pipeline;
use crate::cuda::{memory, shared, tma, warp};

/// The lanes that copy a row of an atom: of 16-bit elements, and of FP8.
const WIDE_LANES: u32 = 8;
const FP8_LANES: u32 = 4;
/// Chunks that a lane reads back before it widens the first.
const WIDENED_AT_ONCE: usize = 2;

/// What a warp copies: half the rows of each tile of K, or of V.
struct Share {
    /// Of the producer's four.
    warp: u32,
    pipeline: Pipeline,
}

impl Share {
    /// Opaque, so that what follows from it is not kept in registers through the loops.
    #[inline(always)]
    fn warp(&self) -> u32 {
        optimisation_barrier(self.warp)
    }

    /// The first for a warp that copies K, and the second for V.
    #[inline(always)]
    fn pick<T>(&self, of_keys: T, of_values: T) -> T {
        if self.warp() < 2 { of_keys } else { of_values }
    }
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
    const OWN_ROWS: u32 = Self::KEYS / 2;

    /// Beside its copies, warp 0 claims the work tiles, 1 loads Q, and 3 checks the tables. All four
    /// run the same code, which keeps the kernel short.
    #[inline(always)]
    pub(super) unsafe fn gather(mut self, warp: u32) {
        const { assert!(!GATHERS || Self::TILING.dim == Self::TILING.value_dim) };
        let params = self.params;
        let mut share = Share { warp, pipeline: if warp < 2 { self.keys } else { self.values } };
        let (mut number, mut verdict) = (thread::block_idx_x(), Verdict::NONE);
        // SAFETY: the module's contract.
        unsafe {
            loop {
                // 1. Learn the next work tile.
                let mut tiles = 0;
                if warp != 0 {
                    (number, tiles) = self.receive().unwrap_or((u32::MAX, 0));
                }
                if number >= params.work_tiles(self.reader) {
                    if warp == 0 {
                        self.send(u32::MAX, 0);
                    }
                    break;
                }
                let work = params.work_tile(number, ROWS, self.reader);
                match warp {
                    0 => self.announce(number, &work),
                    1 if tiles != 0 => self.load_query_tile(&work),
                    _ => {}
                }

                // 2. Load the tiles that are in the workspace.
                let (tiles, span) = (self.candidate_tiles(&work), params.copy.span_at(work.batch));
                let [shift, end] = memory::load_pair(span, params.copy.spans != 0);
                let rest = (end / Self::KEYS).max(tiles.start)..tiles.end;
                self.for_each_tile_of(
                    &work,
                    tiles.start..rest.start.min(rest.end),
                    |block, key| block.load_rows(&mut share, &work, key, key.wrapping_add(shift)),
                );

                // 3. Copy the rest. Each one's pages are looked up while the last one's rows arrive.
                let mut is_copying = false;
                self.for_each_tile_of(&work, rest, |block, key| {
                    let first = key + share.warp() % 2 * Self::OWN_ROWS + warp::opaque_lane();
                    let keys = [first, first + WARP_LANES];
                    let pages = keys.map(|key| params.listed_page(&work, key, block.reader));
                    if is_copying {
                        block.finish_copies(&mut share);
                    }
                    let view = share.pick(params.k, params.v);
                    let rows = [0, 1].map(|at| {
                        params.row_at(&view, &work, params.kv_head(&work), keys[at], pages[at])
                    });
                    share.pipeline.wait_until_empty();
                    if warp == 0 {
                        block.load_mask(share.pipeline, &work, key, 0);
                    }
                    match block.is_fp8() {
                        true => block.start_copies::<FP8_LANES>(&share, rows),
                        false => block.start_copies::<WIDE_LANES>(&share, rows),
                    }
                    is_copying = true;
                });
                if is_copying {
                    self.finish_copies(&mut share);
                }

                // 4. The consumers have two tiles left, which hides this.
                match warp {
                    0 => number = self.claim_after(number),
                    3 if params.has_tables_to_check() => {
                        self.give_verdict::<4>(&work, &mut verdict)
                    }
                    _ => {}
                }
            }
        }
    }

    /// Loads the warp's rows of the tile from `key`, which starts at `row` of the workspace's copy.
    #[inline(always)]
    unsafe fn load_rows(&self, share: &mut Share, work: &WorkTile, key: u32, row: u32) {
        let (own_row, map) = (share.warp() % 2 * Self::OWN_ROWS, share.pick(1, 2));
        // SAFETY: the module's contract, and the stage is empty.
        unsafe {
            share.pipeline.wait_until_empty();
            if share.warp() == 0 {
                self.load_mask(share.pipeline, work, key, 0);
            }
            if warp::lane() == 0 {
                share.pipeline.fill(Self::TILING.key_bytes() / 2);
                for atom in 0..DIM / ATOM_COLUMNS {
                    tma::load_box(
                        Self::tile(share) + (atom * Self::KEYS + own_row) * ROW_BYTES,
                        self.maps + map * TENSOR_MAP_BYTES,
                        [atom * ATOM_COLUMNS, row + own_row, self.params.kv_head(work), 0],
                        share.pipeline.full(),
                    );
                }
            }
            warp::sync();
        }
        share.pipeline.advance();
    }

    #[inline(always)]
    fn tile(share: &Share) -> u32 {
        let tiles = shared::base() + share.pick(Self::MEMORY.keys, Self::MEMORY.values);
        tiles + share.pipeline.stage * Self::TILING.key_bytes()
    }

    /// Where this lane's chunk of the first atom goes, when its warp copies the rows from `row`.
    #[inline(always)]
    fn landing<const LANES: u32>(share: &Share, row: u32) -> u32 {
        let (lane, first_row) = (warp::opaque_lane(), share.warp() % 2 * Self::OWN_ROWS + row);
        let chunk = lane % LANES * (WIDE_LANES / LANES);
        Self::tile(share) + swizzled(Self::KEYS, first_row + lane / LANES, chunk)
    }

    /// Lane `i` gives the addresses of the warp's rows `i` and `32 + i`, or 0 for a row of zeros.
    #[inline(always)]
    unsafe fn start_copies<const LANES: u32>(&self, share: &Share, rows: [u64; 2]) {
        let row_bytes = share.pick(self.params.dim, self.params.value_dim) * LANES / FP8_LANES;
        let firsts = [0, 4].map(|row| Self::landing::<LANES>(share, row));
        let (lane, rows_at_once) = (warp::opaque_lane(), WARP_LANES / LANES);
        let own = optimisation_barrier(lane % LANES * CHUNK_BYTES);
        for pass in 0..Self::OWN_ROWS / rows_at_once {
            let row = pass * rows_at_once;
            // The swizzle repeats every eight rows, so most of this is a constant.
            let to = firsts[row as usize % 8 / 4] + row / 8 * 8 * ROW_BYTES;
            // SAFETY: the module's contract; the stage is empty, and rows and columns are checked.
            unsafe {
                let from =
                    warp::shuffle_wide(rows[(row / WARP_LANES) as usize], row + lane / LANES);
                for atom in 0..DIM / ATOM_COLUMNS {
                    let offset = atom * LANES * CHUNK_BYTES;
                    let exists = (from != 0) & (own + offset < row_bytes);
                    let to = to + atom * Self::KEYS * ROW_BYTES;
                    shared::copy_chunk(to, from + u64::from(own) + u64::from(offset), exists);
                }
            }
        }
        shared::commit_copies();
    }

    /// Waits for the warp's rows of a stage, and hands them to the consumers.
    #[inline(always)]
    unsafe fn finish_copies(&self, share: &mut Share) {
        shared::wait_for_copies::<0>();
        // SAFETY: the module's contract, and each lane's fence comes before the warp's arrival.
        unsafe {
            match self.params.fp8 {
                _ if !self.is_fp8() => {}
                E5M2 => Self::widen(share, true),
                _ => Self::widen(share, false),
            }
            tma::fence();
            warp::sync();
            if warp::lane() == 0 {
                share.pipeline.fill(0);
            }
        }
        share.pipeline.advance();
    }

    #[inline(always)]
    unsafe fn widen(share: &Share, is_e5m2: bool) {
        const BAND_ROWS: u32 = WIDENED_AT_ONCE as u32 * WARP_LANES / FP8_LANES;
        let (first, bands) = (Self::landing::<FP8_LANES>(share, 0), Self::OWN_ROWS / BAND_ROWS);
        // SAFETY: the module's contract. This lane's copies have arrived, and both chunks are its own.
        rolled(DIM / ATOM_COLUMNS * bands, |round| unsafe {
            let first =
                first + (round / bands * Self::KEYS + round % bands * BAND_ROWS) * ROW_BYTES;
            let offset = |at: u32| at * WARP_LANES / FP8_LANES * ROW_BYTES;
            let chunks: [_; WIDENED_AT_ONCE] =
                array::from_fn(|at| shared::load_chunk(first + offset(at as u32)));
            let _: [(); WIDENED_AT_ONCE] = array::from_fn(|at| {
                let [[a, b], [c, d], [e, f], [g, h]] =
                    chunks[at].map(|bytes| widen_fp8(is_e5m2, bytes));
                shared::store_chunk(first + offset(at as u32), [a, b, c, d]);
                shared::store_chunk((first ^ CHUNK_BYTES) + offset(at as u32), [e, f, g, h]);
            });
        });
    }
}
