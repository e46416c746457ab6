//! Direct convolution with `mma.sync`, from a patch of the input in shared memory. Each input is
//! fetched once for all the taps that see it.
//!
//! A lane's four terms of a product are one quad, in both operands. No filter is ever multiplied
//! with another group's channels into a result that is kept, so a NaN stays in its group.

use core::array;

use cuda_std::thread;

use super::{Patch, Quad, THREADS};
use crate::WARP_LANES;
use crate::common::tile::{STAGING_BYTES, accumulator_place};
use crate::cuda::{memory, mma, pdl, shared, warp};

/// Two M tiles by four groups of eight filters.
const ACC: usize = 32;
/// Gathers that a thread has under way at once.
const BATCH: usize = 4;

/// # Safety
/// The launch is that of a checked plan, in which each `SHARED` filters are of one group unless that is 8.
/// The weights are interleaved just if it is 32.
#[inline(always)]
pub unsafe fn run<const BF16: bool, const SHARED: usize>(params: &Patch, own_tables: u64) {
    let (common, (corner, first_filter)) = (&params.common, params.locate(thread::block_idx_x()));
    let group_of = |filter: u32| common.group_filters.div_rem(first_filter + filter).0;
    let (base, lane, warp) = (shared::base(), warp::lane(), warp::index_in_block());
    // SAFETY: the same contract; the barrier parts the writers of shared memory from its readers.
    unsafe {
        // 1. Prologue: make the table of terms, and wait for the kernel before (PDL).
        in_turns(params.filter_quads.get(), |quad| {
            shared::store_u32(base + params.table() + 4 * quad, params.term(quad))
        });
        if thread::thread_idx_x() == 0 {
            shared::store_pair(base + params.zeros(), [0.0; 2]);
        }
        pdl::follow_earlier_kernels();

        // 2. Load the patch and the weights.
        let quads = params.patch_pixels * params.pixel_quads.get();
        match params.copy_quads[0] {
            0 => gather(common.input, quads, |at| params.input_quad(corner, group_of(0), at)),
            each => in_turns(params.columns.get() * params.bands, |task| {
                params.for_input_quads(corner, group_of(0), task, |quad| {
                    copy(common.input, each, quad)
                })
            }),
        }
        let quads = Patch::FILTERS * params.filter_quads.get();
        match params.copy_quads[1] {
            0 => gather(common.weights, quads, |at| params.weight_quad::<false>(first_filter, at)),
            each => in_turns(quads >> (each - 1), |task| {
                copy(common.weights, each, params.weight_quad::<true>(first_filter, each * task))
            }),
        }
        shared::commit_copies();
        shared::wait_for_copies::<0>();
        thread::sync_threads();

        let mut first_row = warp * Patch::WARP_PIXELS;
        let stages_over_weights = SHARED < 32 && params.weights == 0;
        while first_row < if stages_over_weights { THREADS } else { params.tile_pixels() } {
            // 3. Main loop. Where eight filters are of several groups, each group has a pass.
            let windows: [u32; 4] = array::from_fn(|part| {
                base + params.patch() + params.window(first_row + 8 * part as u32 + lane / 4)
            });
            let (mut acc, mut pass) = ([0.0; ACC], 0);
            loop {
                let groups = [0, 8, 16, 24].map(|filter| group_of(filter) + pass);
                let offsets = groups
                    .map(|group| (group - group_of(0)) * common.per_tap.get() * Patch::QUAD_BYTES);
                let sums = multiply::<BF16, SHARED>(params, windows, offsets);
                acc = array::from_fn(|at| {
                    let is_own = SHARED > 8
                        || group_of(accumulator_place(lane, at as u32 % 16).1)
                            == groups[at / 4 % 4];
                    if is_own { sums[at] } else { acc[at] }
                });
                pass += 1;
                if SHARED > 8 || pass == params.passes {
                    break;
                }
            }
            // 4. Epilogue.
            let address = common.output.memory.address(own_tables);
            let pixel_of = |row| params.pixel(corner, first_row + row);
            if SHARED == 32 {
                let _: [(); 4] = array::from_fn(|part| {
                    let values = array::from_fn(|at| {
                        acc[part / 2 * 16 + at / 2 * 4 + part % 2 * 2 + at % 2]
                    });
                    let lane = warp::opaque_lane();
                    let (pixel, filter) =
                        (pixel_of(8 * part as u32 + lane / 4), first_filter + lane % 4 * 8);
                    common.output.finish(address, pixel, filter, values);
                });
            } else {
                if stages_over_weights {
                    thread::sync_threads();
                }
                let (filters, staging) =
                    ([first_filter, Patch::FILTERS], base + warp * STAGING_BYTES);
                common.output.epilogue(&acc, address, pixel_of, filters, staging);
            }
            first_row += THREADS / WARP_LANES * Patch::WARP_PIXELS;
        }
    }
}

#[inline(always)]
fn in_turns(tasks: u32, mut work: impl FnMut(u32)) {
    let mut task = thread::thread_idx_x();
    while task < tasks {
        work(task);
        task += THREADS;
    }
}

/// Starts to copy `each` quads, from the given one.
///
/// # Safety
/// They are whole, adjacent and aligned, in `tensor` and in shared memory, and have one thread.
#[inline(always)]
unsafe fn copy(tensor: u64, each: u32, Quad { offset, element, count }: Quad) {
    let (to, from) = (shared::base() + offset, tensor.wrapping_add(element.wrapping_mul(2)));
    // SAFETY: the same contract.
    unsafe {
        match each {
            1 => shared::copy_half_chunk(to, from, count != 0),
            _ => shared::copy_chunk(to, from, count != 0),
        }
    }
}

/// Loads the quads element by element.
///
/// # Safety
/// Their elements are in `tensor`.
#[inline(always)]
unsafe fn gather(tensor: u64, quads: u32, quad_at: impl Fn(u32) -> Quad) {
    let mut index = thread::thread_idx_x();
    // SAFETY: the same contract, and each quad has one thread.
    unsafe {
        while index < quads {
            let exists = |next: usize| index + next as u32 * THREADS < quads;
            let gathered: [(u32, [u32; 4]); BATCH] = array::from_fn(|next| {
                let Quad { offset, element, count } = quad_at(index + next as u32 * THREADS);
                let (first, count) = (tensor + 2 * element, if exists(next) { count } else { 0 });
                (
                    offset,
                    array::from_fn(|at| {
                        memory::load::<16>(first + 2 * at as u64, (at as u32) < count)
                    }),
                )
            });
            let _: [(); BATCH] = array::from_fn(|next| {
                let (offset, [a, b, c, d]) = gathered[next];
                if exists(next) {
                    shared::store_pair(
                        shared::base() + offset,
                        [a | b << 16, c | d << 16].map(f32::from_bits),
                    );
                }
            });
            index += BATCH as u32 * THREADS;
        }
    }
}

/// The sums of a warp's pixels. Each eight filters see the group at their offset in a pixel.
///
/// # Safety
/// The whole warp calls it, once shared memory is filled.
#[inline(always)]
unsafe fn multiply<const BF16: bool, const SHARED: usize>(
    params: &Patch,
    windows: [u32; 4],
    offsets: [u32; 4],
) -> [f32; ACC] {
    let (base, lane, mut acc) = (shared::base(), warp::lane(), [0.0; ACC]);
    let (weights, zeros) =
        (base + params.weights + lane / 4 * params.filter_pitch, base + params.zeros());
    let mut quad = lane % 4;
    for _ in 0..params.common.steps {
        // SAFETY: the same contract, and no address lies past the zeros.
        unsafe {
            let (term, mut pixels) =
                (shared::load_u32(base + params.table() + 4 * quad), [[0; 2]; 4]);
            let _: [(); 4] = array::from_fn(|across| {
                if (8 * across).is_multiple_of(SHARED) {
                    pixels = windows.map(|window| {
                        shared::load_pair((window + offsets[across] + term).min(zeros))
                    });
                }
                let right = shared::load_pair(
                    weights + 8 * across as u32 * params.filter_pitch + quad * Patch::QUAD_BYTES,
                );
                for m_tile in 0..2 {
                    let (upper, lower) = (pixels[2 * m_tile], pixels[2 * m_tile + 1]);
                    let left = [upper[0], lower[0], upper[1], lower[1]];
                    mma::multiply_add_narrow::<BF16, ACC>(
                        &mut acc,
                        16 * m_tile + 4 * across,
                        left,
                        right,
                    );
                }
            });
        }
        quad += 4;
    }
    acc
}
