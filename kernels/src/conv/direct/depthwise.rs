//! Depthwise convolution in f32, without the tensor cores. A step reads `TAPS` adjacent taps, whose
//! inputs the pixels of a strip share.

use core::array;

use cuda_std::thread;

use super::{Depthwise, THREADS};
use crate::common::simt::opaque;
use crate::conv::epilogue::join;
use crate::cuda::arithmetic::optimisation_barrier;
use crate::cuda::float::{fma, unpack_pair};
use crate::cuda::{memory, pdl, shared};

const PIXELS: usize = Depthwise::STRIP_PIXELS;
/// The most input pixels that a step reads.
const MAX_INPUTS: usize = 10;

#[inline(always)]
fn widen<const BF16: bool>(vector: [u32; 4]) -> [f32; 8] {
    array::from_fn(|at| unpack_pair::<BF16>(vector[at / 2])[at % 2])
}

/// # Safety
/// The launch is that of a checked plan. Unless `TAPS` is 1, the filter is that wide, is not
/// dilated along its width, and has this `STRIDE` there.
#[inline(always)]
pub unsafe fn run<const BF16: bool, const TAPS: usize, const STRIDE: usize>(
    params: &Depthwise,
    own_tables: u64,
) {
    let common = &params.common;
    let ([width, height], channels, output) = (common.size, common.channels, &common.output);
    let (down, across) = common.filter_tiles.div_rem(thread::block_idx_x());
    let first_channel = 8 * across * params.vectors.get();
    // The epilogue finds these again, since the loop has no registers to keep them.
    let own = || {
        let (in_block, vector) =
            params.vectors.div_rem(optimisation_barrier(thread::thread_idx_x()));
        let (strip, channel) = (down * params.block_strips + in_block, first_channel + 8 * vector);
        let exists =
            (in_block < params.block_strips) & (strip < params.strips) & (channel < channels);
        (channel, params.locate(strip), exists)
    };
    let (channel, place, exists) = own();
    let (inputs, spacing) =
        ((PIXELS - 1) * STRIDE + TAPS, if TAPS == 1 { common.stride[0] } else { 1 });
    let [x, y, image] = common.window_at(place);
    // The window's corner may lie far outside the image.
    let row = i64::from(image * height) + i64::from(y as i32);
    let pixel = row * i64::from(width) + i64::from(x as i32);
    let element = pixel.wrapping_mul(channels.into()).wrapping_add(channel.into());
    let corner = common.input.wrapping_add_signed(element.wrapping_mul(2));
    let reader = |step: u32| {
        let reach = common.reach(step * TAPS as u32);
        let reach = [if TAPS == 1 { reach[0] } else { 0 }, reach[1]];
        let (x, y) = (optimisation_barrier(x).wrapping_add(reach[0]), y.wrapping_add(reach[1]));
        let pixels = u64::from(reach[1]) * u64::from(width) + u64::from(reach[0]);
        let first = opaque(corner.wrapping_add(pixels.wrapping_mul(u64::from(2 * channels))));
        let has_row = exists & (y < height) & (step < common.steps);
        move |input: usize| {
            let along = input as u32 * spacing;
            let address = first.wrapping_add(u64::from(along) * u64::from(2 * channels));
            // SAFETY: the caller's contract, and only pixels of the image are read.
            unsafe { memory::load_vector(address, has_row & (x.wrapping_add(along) < width)) }
        }
    };
    // SAFETY: the same contract; the barrier parts the weights' writers from their readers.
    unsafe {
        // 1. Prologue: start the first step's loads, and put the weights in shared memory.
        pdl::follow_earlier_kernels();
        let read = reader(0);
        let mut vectors: [[u32; 4]; MAX_INPUTS] =
            array::from_fn(|input| if input < inputs { read(input) } else { [0; 4] });
        params.prefetch.start();
        let bias: [f32; 8] =
            if output.bias != 0 { output.bias_of(|next| channel + next as u32) } else { [0.0; 8] };
        load_weights::<BF16>(params, first_channel);
        thread::sync_threads();

        // 2. Main loop. As each input is used, that of the next step is loaded in its place.
        let (mut acc, own_weights) =
            ([bias; PIXELS], shared::base() + params.weight_offset(0, channel - first_channel));
        for step in 0..common.steps {
            let (read, mut weights) = (reader(step + 1), [[0.0; 8]; TAPS]);
            let _: [(); MAX_INPUTS] = array::from_fn(|input| {
                if input >= inputs {
                    return;
                }
                if input < TAPS {
                    let tap = step * TAPS as u32 + input as u32;
                    let half =
                        |half| shared::load_chunk(own_weights + params.weight_offset(tap, half));
                    weights[input] = join([half(0), half(4)]);
                }
                let values = widen::<BF16>(vectors[input]);
                vectors[input] = read(input);
                acc = array::from_fn(|pixel| match input.checked_sub(pixel * STRIDE) {
                    Some(tap) if tap < TAPS => {
                        array::from_fn(|at| fma(values[at], weights[tap][at], acc[pixel][at]))
                    }
                    _ => acc[pixel],
                });
            });
        }

        // 3. Epilogue.
        if output.has_relu != 0 {
            acc = array::from_fn(|pixel| array::from_fn(|at| output.activated(acc[pixel][at])));
        }
        let (channel, place, exists) = own();
        let first = output.memory.address(own_tables) + output.offset_at(place);
        let _: [(); PIXELS] = array::from_fn(|pixel| {
            let has_pixel = exists & (place[0] + (pixel as u32) < output.size[0].get());
            output.store(first + pixel as u64 * output.strides[0], has_pixel, channel, acc[pixel]);
        });
    }
}

/// Turns the block's weights from [channel, tap] to [tap, channel].
///
/// # Safety
/// The whole block calls it, in a checked plan's launch.
#[inline(always)]
unsafe fn load_weights<const BF16: bool>(params: &Depthwise, first_channel: u32) {
    let (taps, mut first) = (params.taps.get(), 8 * thread::thread_idx_x());
    let weights = params.common.weights + 2 * u64::from(first_channel) * u64::from(taps);
    let end = (params.common.channels - first_channel).min(8 * params.vectors.get()) * taps;
    while first < end {
        // SAFETY: the same contract, and eight channels' weights are whole vectors.
        unsafe {
            let values = widen::<BF16>(memory::load_vector(weights + 2 * u64::from(first), true));
            let _: [(); 8] = array::from_fn(|next| {
                let (channel, tap) = params.taps.div_rem(first + next as u32);
                shared::store_u32(
                    shared::base() + params.weight_offset(tap, channel),
                    values[next].to_bits(),
                );
            });
        }
        first += 8 * THREADS;
    }
}
