//! The warpgroups that compute.
//!
//! Each overlaps one tile's softmax with the previous tile's P V. They also take turns on the
//! tensor cores, so that one's softmax runs under another's products.

use super::Block;
use crate::attention::softmax::{Softmax, band_bits, hide, operand, rescale};
use crate::attention::{Job, MASK_KEYS};
use crate::cuda::{shared, team, warp, wgmma};
use crate::tile::{
    Descriptor, ROW_BYTES, STAGING_BYTES, WARP_ROWS, WARPGROUP_ROWS, WARPGROUP_THREADS,
};

/// A turn passes between two warpgroups. Barrier 0 is the whole block's.
const TURN_THREADS: u32 = 2 * WARPGROUP_THREADS;
const FIRST_TURN: u32 = 1;
const MAX_STEPS: usize = 8;

/// A tile's weights, as left operands for each 16 keys.
type Weights = [[u32; 4]; MAX_STEPS];

impl<const BF16: bool, const ROWS: u32, const S: usize, const O: usize>
    Block<'_, BF16, ROWS, S, O>
{
    #[inline(always)]
    pub(super) unsafe fn consume(mut self, warp: u32) {
        // SAFETY: the module's contract.
        unsafe {
            if warp / 4 == Self::CONSUMERS - 1 {
                Self::pass_turn(warp);
            }
            while let Some((number, tiles)) = self.receive() {
                let job = self.params.job(number, ROWS, self.reader);
                let (mut out, mut softmax) = ([0.0; O], Softmax::NEW);
                if tiles != 0 {
                    self.attend(&job, warp, tiles, &mut out, &mut softmax);
                }
                let staging = shared::base() + Self::MEMORY.staging + warp * STAGING_BYTES;
                softmax.finish::<BF16, O>(
                    &out,
                    self.params,
                    &job,
                    job.first_row + warp * WARP_ROWS,
                    staging,
                );
            }
            // Takes up the last turn, so that no barrier is left half full.
            if warp / 4 == 0 {
                Self::await_turn(warp);
            }
        }
    }

    #[inline(always)]
    unsafe fn attend(
        &mut self,
        job: &Job,
        warp: u32,
        tiles: u32,
        out: &mut [f32; O],
        softmax: &mut Softmax,
    ) {
        let (params, first_row) = (self.params, job.first_row + warp * WARP_ROWS);
        let clear = params.clear_keys(job, first_row..first_row + WARP_ROWS);
        // Under a dense mask, only its place within a tile of the mask means anything.
        let mut key = if params.is_dense() {
            0
        } else {
            params.key_tiles(job, ROWS, Self::KEYS).start * Self::KEYS
        };
        let end_key = key + tiles * Self::KEYS;
        let mut scores = [0.0; S];
        // SAFETY: the module's contract. A stage is released only after the wait for its product.
        unsafe {
            let mut weigh = |block: &mut Self, scores: &mut [f32; S], key: u32| {
                wgmma::settle(scores);
                if key < clear.start || key + Self::KEYS > clear.end {
                    hide(scores, block.bits(job, warp, key));
                }
                block.keys.release_by(block.key_readers());
                block.keys.advance();
                softmax.weigh(scores, params.scale)
            };

            self.queries.wait_until_full();
            self.keys.wait_until_full();
            self.start_scores(&mut scores, warp);
            wgmma::wait::<0>();
            weigh(self, &mut scores, key);
            let mut weights = Self::operands(&scores);
            key += Self::KEYS;
            if key != end_key {
                self.keys.wait_until_full();
            }

            while key != end_key {
                Self::await_turn(warp);
                self.start_scores(&mut scores, warp);
                self.start_output(out, &weights);
                Self::pass_turn(warp);

                wgmma::wait::<1>();
                let factors = weigh(self, &mut scores, key);
                wgmma::settle(&mut scores);
                key += Self::KEYS;
                // This branch also stops ptxas from moving the next wait above the softmax.
                if key != end_key {
                    self.keys.wait_until_full();
                }
                self.finish_output(out);
                weights = Self::operands(&scores);
                rescale(out, factors);
            }

            self.queries.release();
            self.queries.advance();
            self.start_output(out, &weights);
            self.finish_output(out);
        }
    }

    #[inline(always)]
    unsafe fn start_scores(&self, scores: &mut [f32; S], warp: u32) {
        let queries = Descriptor::new(shared::base() + warp / 4 * WARPGROUP_ROWS * ROW_BYTES, ROWS);
        let keys = Self::stage(Self::MEMORY.keys, self.keys.stage);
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
        let values = Self::stage(Self::MEMORY.values, self.values.stage);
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
            wgmma::settle(out);
            self.values.release();
        }
        self.values.advance();
    }

    #[inline(always)]
    fn stage(first: u32, stage: u32) -> Descriptor {
        Descriptor::new(shared::base() + first, Self::KEYS).offset(stage * Self::TILING.key_bytes())
    }

    #[inline(always)]
    fn operands(weights: &[f32; S]) -> Weights {
        core::array::from_fn(|step| operand::<BF16, S>(weights, step % (S / 8)))
    }

    #[inline(always)]
    unsafe fn bits(&self, job: &Job, warp: u32, key: u32) -> [u32; 2] {
        if !self.params.is_dense() {
            return band_bits(self.params, job, job.first_row + warp * WARP_ROWS, key);
        }
        let stage =
            shared::base() + Self::MEMORY.masks + self.keys.stage * Self::TILING.mask_bytes();
        let first = stage + warp * WARP_ROWS * (MASK_KEYS / 8) + 4 * warp::lane();
        // SAFETY: the bits arrived with the keys, which this lane has not released yet.
        [0, 128].map(|offset| unsafe { shared::load_word(first + offset) } >> (key % MASK_KEYS / 4))
    }

    #[inline(always)]
    unsafe fn await_turn(warp: u32) {
        if Self::CONSUMERS > 1 {
            // SAFETY: the warpgroup before this one passes a turn for each that is awaited.
            unsafe { team::sync::<TURN_THREADS>(FIRST_TURN + warp / 4) }
        }
    }

    #[inline(always)]
    unsafe fn pass_turn(warp: u32) {
        if Self::CONSUMERS > 1 {
            let next = if warp / 4 + 1 == Self::CONSUMERS { 0 } else { warp / 4 + 1 };
            // SAFETY: the module's contract.
            unsafe { team::arrive::<TURN_THREADS>(FIRST_TURN + next) }
        }
    }
}
