//! Decode with `mma.sync`. Q stays in registers, and K and V stream through a `cp.async` pipeline.
//!
//! FP8 is widened to f16 in registers. To save shuffles, its columns meet the tensor cores in
//! another order, which Q's load and the epilogue follow.
//!
//! The contract of every unsafe function: the whole block calls it, for a piece of a checked plan.

use core::array;
use core::f32::consts::{LN_2, LOG2_E};

use cuda_std::thread;

use super::snapshot::Snapshot;
use super::{Piece, Row, Share, Tiling, WARPS};
use crate::WARP_LANES;
use crate::attention::softmax::{OnlineSoftmax, apply_mask, operand, rescale, row_of};
use crate::attention::{GpuReader, Params, range_bits};
use crate::common::element::E5M2;
use crate::common::tile::{
    CHUNK_BYTES, ROW_BYTES, WARP_ROWS, accumulator_place, left_operand_place, right_operand_place,
    swizzled,
};
use crate::cuda::arithmetic::{optimisation_barrier, permute};
use crate::cuda::float::{tanh, widen_fp8};
use crate::cuda::{mma, pdl, shared, warp};

/// A lane's scores of 16 rows on 16 keys.
type Scores = [f32; 8];

/// A thread's place in its block.
#[derive(Clone, Copy)]
pub struct Place {
    pub warp: u32,
    pub lane: u32,
}

/// `FP8` is as in [`Params`]. `Q` is a warp's steps of 16 along the head, and `O` its registers of output.
pub struct Block<
    'a,
    const BF16: bool,
    const FP8: u32,
    const PARTS: u32,
    const Q: usize,
    const O: usize,
> {
    pub params: &'a Params,
    pub reader: GpuReader,
    warp: u32,
}

/// # Safety
/// The launch is that of a checked plan for this tiling.
#[inline(always)]
pub unsafe fn run<
    const BF16: bool,
    const FP8: u32,
    const PARTS: u32,
    const Q: usize,
    const O: usize,
>(
    params: &Params,
    own_tables: u64,
) {
    let (number, is_leader) = (thread::block_idx_x(), thread::thread_idx_x() == 0);
    // Finding the first piece takes microseconds. So with PDL it is found while the kernel before
    // still runs, and found again only if that may have changed the lengths.
    // The barriers keep the compiler from giving each pass code of its own.
    let mut is_early = cfg!(feature = "hopper") && optimisation_barrier(1) != 0;
    // SAFETY: the same contract. Once the lengths hold, every warp finds the same pieces.
    unsafe {
        let (reader, warp) = (GpuReader::new(own_tables), warp::uniform(warp::index_in_block()));
        let block = Block::<BF16, FP8, PARTS, Q, O> { params, reader, warp };
        params.split.write_header(number, None, is_leader & !is_early);
        loop {
            let reader = reader.opaque(true).early(is_early);
            let lengths = Snapshot::new(params, reader);
            let mut share =
                Share::new(params, number, Block::<BF16, FP8, PARTS, Q, O>::KEYS, lengths);
            loop {
                let piece = share.next(params, lengths);
                if is_early {
                    pdl::follow_earlier_kernels();
                    params.split.write_header(number, None, is_leader);
                    is_early = optimisation_barrier(0) != 0;
                    if !lengths.still_holds(params) {
                        break;
                    }
                }
                let Some(piece) = piece else { return };
                params.split.write_header(number, Some(&piece), is_leader);
                block.attend(&piece);
            }
        }
    }
}

impl<const BF16: bool, const FP8: u32, const PARTS: u32, const Q: usize, const O: usize>
    Block<'_, BF16, FP8, PARTS, Q, O>
{
    pub const IS_FP8: bool = FP8 != 0;
    pub const TILING: Tiling = Tiling {
        dim: 16 * Q as u32 * PARTS,
        value_dim: 2 * O as u32 * PARTS,
        parts: PARTS,
        is_fp8: Self::IS_FP8,
    };
    pub const KEYS: u32 = Self::TILING.keys();

    /// Opaque, so that what follows from it is not kept in registers through the loops.
    #[inline(always)]
    pub fn warp(&self) -> u32 {
        optimisation_barrier(self.warp)
    }

    /// Only a small head on Hopper has the registers to keep its lanes' addresses through the loop.
    #[inline(always)]
    fn place(&self, kept: Place) -> Place {
        if PARTS == 1 && cfg!(feature = "hopper") {
            kept
        } else {
            Place { warp: self.warp(), lane: warp::opaque_lane() }
        }
    }

    /// The log2 of a piece's groups of 16 rows. Warps that are left over split each tile's keys.
    #[inline(always)]
    pub fn row_bits(piece: &Piece) -> u32 {
        u32::from(piece.rows > WARP_ROWS) + u32::from(piece.rows > 2 * WARP_ROWS)
    }

    #[inline(always)]
    unsafe fn has_wrong_tables(&self, piece: &Piece) -> bool {
        let (params, keys) = (self.params, piece.keys_to_check(self.params, Self::KEYS));
        let threads = (self.warp() * WARP_LANES + warp::opaque_lane(), WARPS * WARP_LANES);
        // SAFETY: the module's contract.
        params.has_tables_to_check()
            && unsafe {
                warp::any_in_block(params.has_wrong_tables::<4>(
                    &piece.work,
                    keys,
                    threads,
                    self.reader.opaque(true),
                ))
            }
    }

    #[inline(always)]
    unsafe fn attend(&self, piece: &Piece) {
        let (params, stages) = (self.params, self.params.split.stages);
        let (group, row_groups) = (self.warp() / PARTS, 1 << Self::row_bits(piece));
        let (row_group, first_slice) = (group & (row_groups - 1), group & !(row_groups - 1));
        let own_rows = || {
            let first = row_group * WARP_ROWS + warp::opaque_lane() / 4;
            [0, 8].map(|row| piece.row(params, first + row))
        };
        // SAFETY: the module's contract; a barrier parts each stage's copy from its readers.
        unsafe {
            // 1. Prologue: fill all stages but one, load Q, and check the tables.
            let kept = Place { warp: self.warp(), lane: warp::opaque_lane() };
            let mut loader = self.start_loading(piece, kept);
            let (queries, factors) = self.load_queries(piece, own_rows());
            let mut softmax = OnlineSoftmax::NEW.nan_if(self.has_wrong_tables(piece));
            let mut out = [0.0; O];
            let scale = if params.softcap == 0.0 { params.scale * LN_2 } else { params.softcap };
            let scales = factors.map(|own| own * scale * params.cache_scale(0, piece.work.head));
            let [first, last] = [0, piece.rows].map(|row| piece.row(params, row).query);
            let has_bias = params.bias.address != 0;
            let clear =
                if has_bias { 0..0 } else { params.clear_keys(&piece.work, first..last + 1) };

            let (mut tile, mut stage) = (piece.tiles.start, 0);
            while tile < piece.tiles.end {
                // 2. Wait for this tile, and refill the stage of the one before.
                shared::wait_for_copies::<2>();
                if stages <= 3 {
                    shared::wait_for_copies::<1>();
                }
                if stages <= 2 {
                    shared::wait_for_copies::<0>();
                }
                match PARTS == 1 && params.split.has_free_warps != 0 {
                    true => warp::sync(),
                    false => thread::sync_threads(),
                }
                self.load_next(piece, &mut loader, self.place(kept));

                let mut step = 0;
                while step < row_groups {
                    let slice = (first_slice + step) * WARP_ROWS;
                    let (keys, key) =
                        (self.stage(stage) + slice * ROW_BYTES, tile * Self::KEYS + slice);
                    // 3. S = Q Kᵀ, summed over the head's parts.
                    let scores = self.scores(&queries, keys, self.place(kept));
                    let mut scores =
                        self.add_parts(array::from_fn(|at| scores[at] * scales[row_of(at)]), step);
                    // 4. Soft cap, bias and masks.
                    if params.softcap != 0.0 {
                        scores = scores.map(|score| tanh(score) * (params.scale * LN_2));
                    }
                    if (key < clear.start) | (key + WARP_ROWS > clear.end) {
                        let (rows, lane) = (own_rows(), warp::opaque_lane());
                        let visible = |row: Row| params.visible(&piece.work, row.query);
                        let bits = rows.map(|row| range_bits(lane, key, visible(row)));
                        if params.is_dense() | has_bias {
                            scores = self.biased(piece, rows, key, scores, bits);
                        }
                        apply_mask(&mut scores, bits);
                    }
                    // 5. Online softmax, and O += P V.
                    rescale(&mut out, softmax.update(&mut scores, [LOG2_E; 2]));
                    let values = keys + params.split.values_offset;
                    self.add_values(&mut out, &scores, values, self.place(kept));
                    step += 1;
                }
                (tile, stage) = (tile + 1, if stage + 1 == stages { 0 } else { stage + 1 });
            }
            // 6. Epilogue.
            self.epilogue(piece, &out, softmax.totals([1.0; 2]));
        }
    }

    /// Applies the bias and the dense mask, which are read only where `bits` show a key.
    #[inline(always)]
    unsafe fn biased(
        &self,
        piece: &Piece,
        rows: [Row; 2],
        key: u32,
        scores: Scores,
        bits: [u32; 2],
    ) -> Scores {
        let (params, lane) = (self.params, warp::opaque_lane());
        array::from_fn(|register| {
            let (Row { head, query, .. }, bit) =
                (rows[row_of(register)], register / 4 * 2 + register % 2);
            let place =
                [piece.work.batch, head, query, key + accumulator_place(lane, register as u32).1];
            let exists = bits[row_of(register)] >> bit & 1 != 0;
            // SAFETY: a key that the window shows is one of the mask's and the bias's.
            let (bias, shows) = unsafe {
                (params.bias.float_or(0.0, place, exists), params.dense.shows(place, exists))
            };
            if shows { scores[register] + bias } else { f32::NEG_INFINITY }
        })
    }

    #[inline(always)]
    pub fn stage(&self, stage: u32) -> u32 {
        shared::base() + Self::TILING.exchange_bytes() + stage * self.params.split.stage_bytes
    }

    /// A lane's address for two chunks of 16 rows. A part has `steps` of 16 elements.
    #[inline(always)]
    fn operand_at(
        &self,
        first_row: u32,
        (row, chunk): (u32, u32),
        steps: usize,
        pair: usize,
    ) -> u32 {
        let first_chunk = self.warp() % PARTS * steps as u32 * Self::TILING.element_bytes();
        first_row + swizzled(Self::KEYS, row, first_chunk + 2 * pair as u32 + chunk)
    }

    #[inline(always)]
    unsafe fn scores(&self, queries: &[[u32; 4]; Q], keys: u32, own: Place) -> Scores {
        // Two chains of sums hide the tensor cores' latency.
        let (mut chains, place) = ([[0.0; 8]; 2], right_operand_place(own.lane));
        for pair in 0..if Self::IS_FP8 { Q.div_ceil(2) } else { Q } {
            // SAFETY: the module's contract.
            unsafe {
                let regs = mma::load(self.operand_at(keys, place, Q, pair));
                if !Self::IS_FP8 {
                    mma::multiply_add::<BF16, 8>(&mut chains[pair % 2], 0, queries[pair], regs);
                    continue;
                }
                for half in 0..2.min(Q - 2 * pair) {
                    let [[a, b], [c, d]] =
                        [regs[half], regs[2 + half]].map(|bytes| widen_fp8(FP8 == E5M2, bytes));
                    mma::multiply_add::<false, 8>(
                        &mut chains[half],
                        0,
                        queries[2 * pair + half],
                        [a, b, c, d],
                    );
                }
            }
        }
        array::from_fn(|at| chains[0][at] + chains[1][at])
    }

    /// Every part adds in one order, and so has the same scores. Each step has memory of its own.
    #[inline(always)]
    unsafe fn add_parts(&self, scores: Scores, step: u32) -> Scores {
        if PARTS == 1 {
            return scores;
        }
        let place = |warp: u32, half: usize| {
            let plane = (step * WARPS + warp) * 2 + half as u32;
            shared::base() + (plane * WARP_LANES + warp::opaque_lane()) * CHUNK_BYTES
        };
        // SAFETY: the module's contract; the next tile's barrier follows the loads.
        unsafe {
            for half in 0..2 {
                let bits = array::from_fn(|at| scores[4 * half + at].to_bits());
                shared::store_chunk(place(self.warp(), half), bits);
            }
            thread::sync_threads();
            (0..PARTS).fold([0.0; 8], |sums, part| {
                let warp = self.warp() / PARTS * PARTS + part;
                let own = [0, 1].map(|half| shared::load_chunk(place(warp, half)));
                array::from_fn(|at| sums[at] + f32::from_bits(own[at / 4][at % 4]))
            })
        }
    }

    #[inline(always)]
    unsafe fn add_values(&self, out: &mut [f32; O], weights: &Scores, values: u32, own: Place) {
        let (weights, place) = (operand::<BF16, 8>(weights, 0), left_operand_place(own.lane));
        for pair in 0..if Self::IS_FP8 { O / 16 } else { O / 8 } {
            // SAFETY: the module's contract.
            unsafe {
                let regs = mma::load_transposed(self.operand_at(values, place, O / 8, pair));
                if !Self::IS_FP8 {
                    mma::multiply_add::<BF16, O>(out, pair, weights, regs);
                    continue;
                }
                for half in 0..2 {
                    // A register has two columns of two keys. The even columns come first.
                    let [[a, c], [b, d]] = [0, 1].map(|keys| {
                        widen_fp8(FP8 == E5M2, permute::<0x3120>(regs[2 * half + keys], 0))
                    });
                    mma::multiply_add::<false, O>(out, 2 * pair + half, weights, [a, b, c, d]);
                }
            }
        }
    }
}
