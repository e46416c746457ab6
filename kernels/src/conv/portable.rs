//! Implicit GEMM with `mma.sync` and a multistage `cp.async` pipeline. There is a block for each
//! square tile and split-K slice, and a warp for each quarter of it.
//!
//! The contract of every unsafe function: the whole block calls it, in a checked plan's launch.

use core::array;

use cuda_std::thread;

use super::{Corner, Output, Params, Tiling};
use crate::common::element::{BF16, F32};
use crate::common::tile::{
    CHUNK_BYTES, STAGING_BYTES, WARPGROUP_THREADS, left_operand_place, right_operand_place,
};
use crate::cuda::arithmetic::optimisation_barrier;
use crate::cuda::float::pack;
use crate::cuda::{memory, mma, shared, warp};

const STAGES: u32 = Tiling::PORTABLE_STAGES;
/// Rows of each operand that a thread loads, at most.
const MAX_PASSES: usize = 4;

pub struct Block<'a, const INPUT: u32, const SIDE: u32, const DEPTH: u32, const ACC: usize> {
    params: &'a Params,
    /// Of this thread's pixels. One that does not exist has a window outside the image.
    windows: [[u32; 3]; MAX_PASSES],
    corner: Corner,
}

impl<const INPUT: u32, const SIDE: u32, const DEPTH: u32, const ACC: usize>
    Block<'_, INPUT, SIDE, DEPTH, ACC>
{
    const TILING: Tiling = Tiling { pixels: SIDE, filters: SIDE, depth: DEPTH };
    const ROW_BYTES: u32 = Self::TILING.portable_row_bytes();
    const OPERAND_BYTES: u32 = SIDE * Self::ROW_BYTES;
    const PASS_ROWS: u32 = WARPGROUP_THREADS / (DEPTH / 8);
    const PASSES: usize = (SIDE / Self::PASS_ROWS) as usize;
    const INPUT_BYTES: u64 = if INPUT == F32 { 4 } else { 2 };

    #[inline(always)]
    pub unsafe fn run(params: &Params, [_, own_tables]: [u64; 2]) {
        // 1. Prologue: find the tile, and the windows of the pixels that this thread loads.
        let (tile, split) = params.splits.div_rem(thread::block_idx_x());
        let corner = params.corner(Self::TILING, tile);
        let windows = array::from_fn(|pass| {
            let pixel = corner.pixel + Self::row(pass);
            if pixel < params.output.pixels { params.window(pixel) } else { [1 << 31, 0, 0] }
        });
        let block = Block::<INPUT, SIDE, DEPTH, ACC> { params, windows, corner };
        let (steps, warp) = (params.steps_of(split), warp::index_in_block());
        let quarter = [warp / 2, warp % 2].map(|half| half * SIDE / 2);
        let (mut acc, mut stage) = ([0.0; ACC], 0);
        // SAFETY: the module's contract; the barrier parts each stage's writers from its readers.
        unsafe {
            // 2. Main loop over K: gather one stage while an earlier one is multiplied.
            for step in steps.start..steps.end + STAGES - 1 {
                shared::wait_for_copies::<{ STAGES - 2 }>();
                thread::sync_threads();
                if step < steps.end {
                    block.load(step, shared::base() + stage * 2 * Self::OPERAND_BYTES);
                }
                shared::commit_copies();
                stage = if stage + 1 == STAGES { 0 } else { stage + 1 };
                if step >= steps.start + STAGES - 1 {
                    Self::multiply(
                        &mut acc,
                        shared::base() + stage * 2 * Self::OPERAND_BYTES,
                        quarter,
                    );
                }
            }
            // 3. Epilogue. Under split-K it writes partial sums, which a second kernel reduces.
            thread::sync_threads();
            let output = Output { filters: corner.end_filter, ..params.output };
            let address = output.memory.address(own_tables) + u64::from(split) * output.strides[3];
            let (pixel_of, filters) =
                (|row| corner.pixel + quarter[0] + row, [corner.filter + quarter[1], SIDE / 2]);
            output.epilogue(
                &acc,
                address,
                pixel_of,
                filters,
                shared::base() + warp * STAGING_BYTES,
            );
        }
    }

    #[inline(always)]
    fn row(pass: usize) -> u32 {
        thread::thread_idx_x() / (DEPTH / 8) + pass as u32 * Self::PASS_ROWS
    }

    /// The address of a term of one of this thread's pixels, unless it is padding.
    #[inline(always)]
    fn input_at(&self, pass: usize, term: u32) -> (u64, bool) {
        let (Params { input, size: [width, height], channels, per_tap, depth, .. }, [x, y, image]) =
            (*self.params, self.windows[pass]);
        let (tap, channel) = per_tap.div_rem(term);
        let reach = self.params.reach(tap);
        let (x, y) = (x.wrapping_add(reach[0]), y.wrapping_add(reach[1]));
        let pixel = image.wrapping_mul(height).wrapping_add(y).wrapping_mul(width).wrapping_add(x);
        let element =
            u64::from(pixel) * u64::from(channels) + u64::from(self.corner.channel + channel);
        (input + element * Self::INPUT_BYTES, (x < width) & (y < height) & (term < depth))
    }

    #[inline(always)]
    fn weight_at(&self, pass: usize, term: u32) -> (u64, bool) {
        let (params, filter) = (self.params, self.corner.filter + Self::row(pass));
        let element = u64::from(filter) * u64::from(params.depth) + u64::from(term);
        (params.weights + 2 * element, (filter < self.corner.end_filter) & (term < params.depth))
    }

    /// Fills a stage, eight terms of a row at a time.
    #[inline(always)]
    unsafe fn load(&self, step: u32, stage: u32) {
        let chunk = thread::thread_idx_x() % (DEPTH / 8);
        let (term, to) = (step * DEPTH + 8 * chunk, |pass| {
            stage + Self::row(pass) * Self::ROW_BYTES + chunk * CHUNK_BYTES
        });
        // SAFETY: the module's contract, and only elements that exist are read.
        unsafe {
            if self.params.is_vectorised != 0 {
                Self::for_passes(|pass| {
                    let ((input, is_inside), (weight, exists)) =
                        (self.input_at(pass, term), self.weight_at(pass, term));
                    shared::copy_chunk(to(pass) + Self::OPERAND_BYTES, weight, exists);
                    if INPUT == F32 {
                        let vectors =
                            [0, 16].map(|offset| memory::load_vector(input + offset, is_inside));
                        shared::store_chunk(
                            to(pass),
                            narrow::<F32>(array::from_fn(|at| vectors[at / 4][at % 4])),
                        );
                    } else {
                        shared::copy_chunk(to(pass), input, is_inside);
                    }
                });
            } else {
                Self::for_passes(|pass| {
                    let term = optimisation_barrier(term);
                    let inputs = gather::<INPUT>(|at| self.input_at(pass, term + at));
                    let weights = gather::<BF16>(|at| self.weight_at(pass, term + at));
                    shared::store_chunk(to(pass), inputs);
                    shared::store_chunk(to(pass) + Self::OPERAND_BYTES, weights);
                });
            }
        }
    }

    /// A loop this large would be unrolled too late to keep its arrays in registers.
    #[inline(always)]
    fn for_passes(work: impl Fn(usize)) {
        let _: [(); MAX_PASSES] = array::from_fn(|pass| {
            if pass < Self::PASSES {
                work(pass)
            }
        });
    }

    #[inline(always)]
    unsafe fn multiply(acc: &mut [f32; ACC], stage: u32, [pixel, filter]: [u32; 2]) {
        let address = |first: u32, (row, chunk): (u32, u32)| {
            stage + (first + row) * Self::ROW_BYTES + chunk * CHUNK_BYTES
        };
        let left = address(pixel, left_operand_place(warp::lane()));
        let right = address(SIDE + filter, right_operand_place(warp::lane()));
        let groups = (SIDE / 32) as usize;
        for step in 0..DEPTH / 16 {
            let offset =
                |group: usize| 16 * group as u32 * Self::ROW_BYTES + 2 * step * CHUNK_BYTES;
            // SAFETY: the module's contract.
            unsafe {
                let load = |first: u32| -> [_; 4] {
                    array::from_fn(|group| {
                        if group < groups { mma::load(first + offset(group)) } else { [0; 4] }
                    })
                };
                let (pixels, filters) = (load(left), load(right));
                for at in 0..groups * groups {
                    match INPUT {
                        BF16 => mma::multiply_add::<true, ACC>(
                            acc,
                            at,
                            pixels[at / groups],
                            filters[at % groups],
                        ),
                        _ => mma::multiply_add::<false, ACC>(
                            acc,
                            at,
                            pixels[at / groups],
                            filters[at % groups],
                        ),
                    }
                }
            }
        }
    }
}

/// Eight elements of 16 bits, or of f32 rounded to f16, as a chunk.
#[inline(always)]
fn narrow<const ELEMENT: u32>(elements: [u32; 8]) -> [u32; 4] {
    array::from_fn(|reg| match (ELEMENT, elements[2 * reg], elements[2 * reg + 1]) {
        (F32, first, second) => pack::<false>(f32::from_bits(first), f32::from_bits(second)),
        (_, first, second) => first | second << 16,
    })
}

/// # Safety
/// Each element that `place` says exists is readable.
#[inline(always)]
unsafe fn gather<const ELEMENT: u32>(place: impl Fn(u32) -> (u64, bool)) -> [u32; 4] {
    narrow::<ELEMENT>(array::from_fn(|at| {
        let (address, exists) = place(at as u32);
        // SAFETY: the same contract.
        unsafe {
            if ELEMENT == F32 {
                memory::load::<32>(address, exists)
            } else {
                memory::load::<16>(address, exists)
            }
        }
    }))
}
