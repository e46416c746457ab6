//! Values, rounded. A Hadamard rotation spreads each token's outliers over all its channels, which then
//! share one step.

use core::array::from_fn;

use super::codes::Codes;
use super::plain::{ALONG_TOKEN, Floats, Rows, as_pairs, narrow, widen};
use super::scratch::Scratch;
use super::stored::Planes;
use super::{INT8, TILE_TOKENS};
use crate::common::simt::{PerLane, each, reduce, shuffle_xor};
use crate::elementwise::floats::{exact_fma, larger_pair, unpack_pair};

/// A bit for each channel that is negated first. Else a constant token would rotate into one channel.
const SIGNS: u64 = 0x6A09_E667_F3BC_C908;
/// As bf16s: the least normal number, infinity, and the NaN that stands for a token that is not finite.
const LEAST_STEP: u32 = 0x0080;
const INFINITY: u32 = 0x7f80;
const NOT_FINITE: u32 = 0x7fc0;

#[inline(always)]
const fn bytes(bits: u32) -> u32 {
    128 * bits + 2 * TILE_TOKENS
}

#[inline(always)]
pub const fn tile_bytes(codec: u32) -> u32 {
    bytes(if codec == INT8 { 7 } else { 4 })
}

/// Of the steps of a lane's tokens.
#[inline(always)]
fn steps_offset(bits: u32, lane: u32) -> u32 {
    128 * bits + lane / 8 * 8
}

/// `magnitude`, with the sign of each of a lane's channels.
#[inline(always)]
fn signed(magnitude: f32, lane: u32) -> [f32; 8] {
    let signs = (SIGNS >> (lane % 8 * 8)) as u32;
    from_fn(|at| f32::from_bits(signs << (31 - at) & 1 << 31 | magnitude.to_bits()))
}

#[inline(always)]
fn hadamard(mut values: PerLane<Floats>) -> PerLane<Floats> {
    for step in 0..3 {
        let butterfly = |row: &[f32; 8], at: usize| {
            let (first, second) = (row[at & !(1 << step)], row[at | 1 << step]);
            if at >> step & 1 == 0 { first + second } else { first - second }
        };
        values = each(|own, _| from_fn(|row| from_fn(|at| butterfly(&values[own][row], at))));
    }
    for step in 0..3 {
        let others: [[_; 8]; 4] = from_fn(|row| {
            from_fn(|at| shuffle_xor(each(|own, _| values[own][row][at].to_bits()), 1 << step))
        });
        values = each(|own, lane| {
            let sign = if lane >> step & 1 == 0 { 1.0 } else { -1.0 };
            let other = |row: usize, at: usize| f32::from_bits(others[row][at][own]);
            from_fn(|row| from_fn(|at| exact_fma(values[own][row][at], sign, other(row, at))))
        });
    }
    values
}

#[inline(always)]
pub fn pack<const BITS: u32, const TYPE: u32>(rows: &PerLane<Rows>) -> Planes {
    // At this scale, no sum overflows.
    let rotated = hadamard(each(|own, lane| {
        let (values, scales) =
            (widen::<TYPE>(&as_pairs::<TYPE>(&rows[own])), signed(1.0 / 128.0, lane));
        from_fn(|row| from_fn(|at| values[row][at] * scales[at]))
    }));
    let half = (1 << (BITS - 1)) as f32;
    let steps = each(|own, _| {
        let step = |row: &[f32; 8]| {
            let largest = (1..8).fold(row[0].abs(), |most, at| most.max(row[at].abs()));
            // The margin keeps the largest value off the edge of the last level.
            let step = (largest * (1.001 / half)).abs().to_bits().min(INFINITY << 16);
            if largest == 0.0 { 0 } else { ((step + 0xffff) >> 16).max(LEAST_STEP) }
        };
        from_fn(|at| step(&rotated[own][2 * at]) | step(&rotated[own][2 * at + 1]) << 16)
    });
    let steps = reduce::<ALONG_TOKEN, 2>(steps, |_, a, b| larger_pair(true, a, b));
    let step = |own: usize, row: usize| steps[own][row / 2] >> (row % 2 * 16) & 0xffff;
    let mut scratch = Scratch::new();
    each(|own, lane| {
        let pair = if lane % 4 < 2 { steps[own][0] } else { steps[own][1] };
        let step = pair >> (lane % 2 * 16) & 0xffff;
        let step = if step == INFINITY { NOT_FINITE } else { step };
        scratch.write::<16>(steps_offset(BITS, lane) + lane % 4 * 2, step, lane % 8 < 4);
    });
    let levels: PerLane<[[f32; 2]; 4]> = each(|own, _| {
        from_fn(|row| {
            let step = f32::from_bits(step(own, row) << 16);
            [step * (0.5 - half), 1.0 / step]
        })
    });
    let is_live = |own, row| !matches!(step(own, row), 0 | INFINITY);
    let codes = Codes::<BITS>::new(each(|_, _| [BITS; 8]));
    codes.write(&mut scratch, &rotated, |own, row, _| levels[own][row], is_live);
    scratch.planes(bytes(BITS))
}

#[inline(always)]
pub fn unpack<const BITS: u32, const TYPE: u32>(planes: &Planes) -> PerLane<Rows> {
    let scratch = &Scratch::of(planes, bytes(BITS));
    let steps: PerLane<[f32; 4]> = each(|_, lane| {
        let pairs = [0, 4].map(|at| scratch.read::<32>(steps_offset(BITS, lane) + at));
        from_fn(|row| unpack_pair::<true>(pairs[row / 2])[row % 2])
    });
    let half = (1 << (BITS - 1)) as f32;
    let sums = hadamard(Codes::<BITS>::new(each(|_, _| [BITS; 8])).read(scratch, half));
    let values = each(|own, lane| {
        // The levels lie half a step above the codes, which the rotation gathers in channel 0.
        let (signs, halves) = (signed(2.0, lane), if lane % 8 == 0 { 32.0 } else { 0.0 });
        let sum = |row: usize, at: usize| {
            if at == 0 { sums[own][row][0] + halves } else { sums[own][row][at] }
        };
        from_fn(|row| from_fn(|at| sum(row, at) * signs[at] * steps[own][row]))
    });
    let most = each(|own, _| {
        let [a, b, c, d] = steps[own].map(f32::abs);
        a.max(b).max(c.max(d)) * (128.0 * half)
    });
    narrow::<TYPE>(values, most)
}
