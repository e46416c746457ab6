//! The consumers.
//!
//! Each overlaps one tile's softmax with the previous tile's P V. They also ping-pong on the tensor
//! cores, so that one's softmax runs under another's GEMMs.

use core::ops::Range;

use super::Block;
use crate::attention::softmax::{
    OnlineSoftmax, apply_mask, apply_softcap, operand, rescale, window_bits,
};
use crate::attention::{MASK_KEYS, WorkTile};
use crate::common::tile::{Descriptor, ROW_BYTES, WARP_ROWS, WARPGROUP_ROWS, WARPGROUP_THREADS};
use crate::cuda::{named_barrier, pdl, shared, warp, wgmma};

/// Each ping-pong barrier joins two warpgroups. Barrier 0 is the whole block's.
const PING_PONG_THREADS: u32 = 2 * WARPGROUP_THREADS;
const FIRST_PING_PONG_BARRIER: u32 = 1;
/// After those of up to three consumers comes one for each warpgroup alone.
pub const FIRST_WARPGROUP_BARRIER: u32 = FIRST_PING_PONG_BARRIER + 3;
const MAX_STEPS: usize = 8;

/// A tile's weights, as left operands for each 16 keys.
type Weights = [[u32; 4]; MAX_STEPS];

/// A warp's 16 rows of a work tile.
pub struct Rows<'a> {
    work: &'a WorkTile,
    pub warp: u32,
    /// The keys that all of them see.
    clear: Range<u32>,
    /// Where their last tile of keys ends.
    pub end_key: u32,
    /// Their [`first_scales`](Block::first_scales).
    pub scales: [f32; 2],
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
    /// Of each eight under a soft cap. Larger heads hide enough of the real ones under their products.
    const EMULATED_EXPONENTIALS: usize = if DIM == 64 && !GATHERS { 4 } else { 0 };

    #[inline(always)]
    pub(super) unsafe fn consume(mut self, warp: u32) {
        // SAFETY: the module's contract.
        unsafe {
            if warp / 4 == Self::CONSUMERS - 1 {
                self.ping_pong_arrive(warp);
            }
            while let Some((number, tiles)) = self.receive() {
                let work = self.params.work_tile(number, ROWS, self.reader);
                if GATHERS {
                    // The last epilogue's barriers came after the warp's reads.
                    if warp::lane() == 0 {
                        work.spill(Self::spill_address(warp), self.messages.position());
                    }
                    warp::sync();
                }
                let (mut out, mut softmax) = ([0.0; O], OnlineSoftmax::NEW);
                let scales = match tiles {
                    0 => self.first_scales(),
                    _ => self.attend(&work, warp, tiles, &mut out, &mut softmax),
                };
                // 7. Epilogue.
                let work = Self::recall(&work, warp);
                if GATHERS {
                    self.messages.resume(WorkTile::spilled_beside(Self::spill_address(warp)));
                }
                pdl::follow_earlier_kernels();
                softmax.nan_if(self.has_wrong_tables()).epilogue(
                    &out,
                    self.scaling(&work, scales),
                    self.params,
                    &work,
                    work.first_row + warp * WARP_ROWS,
                    Self::staging(warp),
                );
            }
            // Takes up the last arrival, so that no barrier is left half full.
            if warp / 4 == 0 {
                self.ping_pong_wait(warp);
            }
        }
    }

    #[inline(always)]
    unsafe fn has_wrong_tables(&self) -> bool {
        if !self.params.has_tables_to_check() {
            return false;
        }
        let (pipeline, verdict) = self.verdict();
        // SAFETY: the module's contract.
        unsafe {
            pipeline.wait_until_full();
            let is_wrong = warp::any(shared::load_u32(verdict) != 0);
            pipeline.release();
            is_wrong
        }
    }

    #[inline(always)]
    fn spill_address(warp: u32) -> u32 {
        shared::base() + Self::MEMORY.work_tiles + warp * WorkTile::SPILLED_BYTES
    }

    /// `work`, which a kernel that gathers has no registers to keep through its loop.
    #[inline(always)]
    unsafe fn recall(work: &WorkTile, warp: u32) -> WorkTile {
        // SAFETY: the module's contract, and the warp has spilled this work tile.
        if GATHERS { unsafe { WorkTile::spilled(Self::spill_address(warp)) } } else { *work }
    }

    #[inline(always)]
    pub(super) fn staging(warp: u32) -> u32 {
        shared::base() + Self::MEMORY.staging + warp * Self::MEMORY.staging_bytes
    }

    /// Returns the rows' [`first_scales`](Self::first_scales).
    #[inline(always)]
    unsafe fn attend(
        &mut self,
        work: &WorkTile,
        warp: u32,
        tiles: u32,
        out: &mut [f32; O],
        softmax: &mut OnlineSoftmax,
    ) -> [f32; 2] {
        let (params, first_row) = (self.params, work.first_row + warp * WARP_ROWS);
        let clear = params.clear_keys(work, first_row..first_row + WARP_ROWS);
        // If tiles are skipped, only its place within a tile of the mask means anything.
        let mut key =
            if self.skips_tiles() { 0 } else { self.candidate_tiles(work).start * Self::KEYS };
        let end_key = key + tiles * Self::KEYS;
        let mut scores = [0.0; S];
        // SAFETY: the module's contract. A stage is released only after the wait for its product.
        unsafe {
            if self.stages_bias() {
                self.stage_bias(work, warp, key);
            }
            self.queries.wait_until_full();
            let scales = match DIM {
                _ if !self.is_fp8() => self.first_scales(),
                64 => self.convert_queries::<4>(work, warp),
                128 => self.convert_queries::<8>(work, warp),
                _ => self.convert_queries::<16>(work, warp),
            };
            let rows = Rows { work, warp, clear, end_key, scales };

            // 1. Prologue: S = Q Kᵀ for the first tile, then its mask and online softmax.
            self.keys.wait_until_full();
            self.start_scores(&mut scores, warp);
            wgmma::wait::<0>();
            self.weigh(&mut scores, softmax, &rows, key);
            let mut weights = Self::operands(&scores);
            key += Self::KEYS;
            if key != end_key {
                self.keys.wait_until_full();
            }

            while key != end_key {
                // 2. In this warpgroup's half of the ping-pong, issue this tile's S = Q Kᵀ and
                //    the previous tile's O += P V.
                self.ping_pong_wait(warp);
                self.start_scores(&mut scores, warp);
                self.start_output(out, &weights);
                self.ping_pong_arrive(warp);

                // 3. Mask and online softmax, while P V runs.
                wgmma::wait::<1>();
                let factors = self.weigh(&mut scores, softmax, &rows, key);
                wgmma::fence_operand(&mut scores);
                key += Self::KEYS;
                // This branch also stops ptxas from moving the next wait above the softmax.
                if key != end_key {
                    self.keys.wait_until_full();
                }
                // 4. Wait for P V, and release V.
                self.finish_output(out);
                // 5. Convert P to 16 bits, and rescale O.
                weights = Self::operands(&scores);
                rescale(out, factors);
            }

            // 6. Release Q, and do the last tile's O += P V.
            self.queries.release();
            self.queries.advance_phase();
            self.start_output(out, &weights);
            self.finish_output(out);
            scales
        }
    }

    /// Turns a tile's scores into weights, releases K, and returns the factors for the output so far.
    #[inline(always)]
    unsafe fn weigh(
        &mut self,
        scores: &mut [f32; S],
        softmax: &mut OnlineSoftmax,
        rows: &Rows,
        key: u32,
    ) -> [f32; 2] {
        wgmma::fence_operand(scores);
        let (params, &Rows { work, warp, .. }) = (self.params, rows);
        let is_masked = key < rows.clear.start || key + Self::KEYS > rows.clear.end;
        // SAFETY: the module's contract, and the caller has waited for the scores.
        unsafe {
            let release = |block: &mut Self| {
                block.keys.release_by(block.key_readers());
                block.keys.advance();
            };
            // All tiles of one head size must agree, so those with no bounded path here have a `BOUNDED` kernel.
            let has_both = if GATHERS { DIM != 256 } else { Self::CONSUMERS == 1 || DIM > 128 };
            let is_bounded = BF16 && has_both && params.is_bounded() && !self.has_bias();
            if self.is_only_bounded || is_bounded {
                let mask = is_masked.then_some(|| self.bits(&Self::recall(work, warp), warp, key));
                softmax.update_bounded(scores, params, Self::EMULATED_EXPONENTIALS, mask);
                release(self);
                return [1.0; 2];
            }
            // This has barriers, so it stays outside the next branch, on which ptxas cannot tell
            // that the lanes agree.
            if GATHERS && (params.softcap != 0.0) | self.has_bias() {
                self.cap_and_bias(scores, rows, || Self::recall(work, warp), key);
            }
            // Most tiles have neither, and then take one branch.
            if is_masked | (!GATHERS && params.softcap != 0.0) {
                if !GATHERS {
                    apply_softcap(scores, params);
                }
                if is_masked {
                    apply_mask(scores, self.bits(&Self::recall(work, warp), warp, key));
                }
            }
            release(self);
            // Only these tiles have the registers to work ahead.
            match Self::CONSUMERS < 3 && O <= 64 {
                true if GATHERS => {
                    softmax.update_ahead::<S, 8>(scores, self.softmax_scales(rows.scales))
                }
                true => softmax.update_ahead::<S, 16>(scores, self.softmax_scales(rows.scales)),
                false => softmax.update(scores, self.softmax_scales(rows.scales)),
            }
        }
    }

    #[inline(always)]
    unsafe fn start_scores(&self, scores: &mut [f32; S], warp: u32) {
        let queries = Descriptor::new(shared::base() + warp / 4 * WARPGROUP_ROWS * ROW_BYTES, ROWS);
        let keys = Self::stage(Self::MEMORY.keys, self.keys.stage * Self::TILING.key_bytes());
        // SAFETY: the module's contract.
        unsafe {
            wgmma::begin(scores);
            for step in 0..Self::TILING.dim / 16 {
                wgmma::multiply::<BF16, S>(
                    scores,
                    queries.columns(ROWS, step),
                    keys.columns(Self::KEYS, step),
                    step != 0,
                );
            }
            wgmma::commit();
        }
    }

    #[inline(always)]
    unsafe fn start_output(&self, out: &mut [f32; O], weights: &Weights) {
        let values =
            Self::stage(Self::MEMORY.values, self.values.stage * Self::TILING.value_bytes());
        // SAFETY: the module's contract.
        unsafe {
            self.values.wait_until_full();
            wgmma::begin(out);
            for step in 0..Self::KEYS / 16 {
                wgmma::multiply_add::<BF16, O>(out, weights[step as usize], values.rows(step));
            }
            wgmma::commit();
        }
    }

    #[inline(always)]
    unsafe fn finish_output(&mut self, out: &mut [f32; O]) {
        // SAFETY: the module's contract.
        unsafe {
            wgmma::wait::<0>();
            wgmma::fence_operand(out);
            self.values.release();
        }
        self.values.advance();
    }

    #[inline(always)]
    fn stage(first: u32, offset: u32) -> Descriptor {
        Descriptor::new(shared::base() + first, Self::KEYS).offset(offset)
    }

    #[inline(always)]
    fn operands(weights: &[f32; S]) -> Weights {
        core::array::from_fn(|step| operand::<BF16, S>(weights, step % (S / 8)))
    }

    #[inline(always)]
    unsafe fn bits(&self, work: &WorkTile, warp: u32, key: u32) -> [u32; 2] {
        if !self.params.is_dense() {
            return window_bits(self.params, work, work.first_row + warp * WARP_ROWS, key);
        }
        let stage =
            shared::base() + Self::MEMORY.masks + self.keys.stage * Self::TILING.mask_bytes();
        let first = stage + warp * WARP_ROWS * (MASK_KEYS / 8) + 4 * warp::lane();
        // SAFETY: the bits arrived with the keys, which this lane has not released yet.
        [0, 128].map(|offset| unsafe { shared::load_u32(first + offset) } >> (key % MASK_KEYS / 4))
    }

    /// Under a soft cap the softmax outlasts the products, so taking turns would only add waits.
    /// Three consumers spill without the barriers, since ptxas then overlaps too much.
    #[inline(always)]
    fn ping_pongs(&self) -> bool {
        Self::CONSUMERS > 1 + u32::from(self.is_only_bounded)
    }

    #[inline(always)]
    unsafe fn ping_pong_wait(&self, warp: u32) {
        if self.ping_pongs() {
            // SAFETY: the warpgroup before this one arrives once for each wait.
            unsafe { named_barrier::sync(FIRST_PING_PONG_BARRIER + warp / 4, PING_PONG_THREADS) }
        }
    }

    #[inline(always)]
    unsafe fn ping_pong_arrive(&self, warp: u32) {
        if self.ping_pongs() {
            let next = if warp / 4 + 1 == Self::CONSUMERS { 0 } else { warp / 4 + 1 };
            // SAFETY: the module's contract.
            unsafe { named_barrier::arrive(FIRST_PING_PONG_BARRIER + next, PING_PONG_THREADS) }
        }
    }
}
