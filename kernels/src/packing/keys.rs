//! Keys, rounded. Their channels have offsets and ranges of their own, so each has its own levels.
//!
//! Every token is first scaled by a power of two to within twice the size of the smallest. So no
//! token's error depends on how large the others are, which matters in slots that hold stale data.

use core::array::from_fn;

use super::codes::Codes;
use super::plain::{ALONG_CHANNEL, ALONG_TOKEN, Floats, Rows, as_pairs, narrow, widen, widen_pair};
use super::scratch::Scratch;
use super::stored::Planes;
use super::{INT8, TILE_TOKENS, element_bytes, widths};
use crate::common::element::BF16;
use crate::common::simt::{PerLane, each, least, permute, reduce, reduce_scatter, shuffle};
use crate::elementwise::floats::{exact_fma, floor, larger_pair};

/// The smallest token's largest element is scaled to at least 2 to this power, and all to under `REACH`.
const UNIT_BITS: u32 = 10;
const REACH: i32 = 4 << UNIT_BITS;
/// A token's exponent, if it is all zeros and if it is not finite.
const ZERO: u32 = 0;
const NOT_FINITE: u32 = 255;
/// The top 12 bits of the least range, 0.25, as an f32.
const FIRST_RANGE: u32 = 125 << 3;

/// Of a token's codes.
#[inline(always)]
const fn token_bytes(codec: u32, element: u32) -> u32 {
    match (codec, element_bytes(element)) {
        (INT8, _) => 56,
        (_, 2) => 40,
        _ => 33,
    }
}

#[inline(always)]
pub const fn tile_bytes(codec: u32, element: u32) -> u32 {
    TILE_TOKENS * token_bytes(codec, element) + 176
}

/// Of a lane's word and byte with two channels' levels, and of its tokens' exponents.
#[inline(always)]
fn offsets(token_bytes: u32, lane: u32) -> [u32; 3] {
    [4 * lane, 128 + lane, 160 + lane / 8 * 4].map(|offset| TILE_TOKENS * token_bytes + offset)
}

/// Each lane has the values of 2 of its 8 channels, and gets those of all.
#[inline(always)]
fn gathered(values: PerLane<[u32; 2]>) -> PerLane<[u32; 8]> {
    let all: [_; 8] = from_fn(|at| {
        shuffle(each(|own, _| values[own][at % 2]), |lane| lane % 8 + at as u32 / 2 * 8)
    });
    each(|own, _| from_fn(|at| all[at][own]))
}

/// For each of a lane's two channels: its step as a bf16, its least value, and its width less one.
#[inline(always)]
fn levels(channels: PerLane<[u32; 2]>, token_bytes: u32) -> PerLane<[u32; 2]> {
    let ranges = each(|own, _| channels[own].map(|channel| channel >> 13));
    let widths = widths::of(ranges, 8 * token_bytes);
    each(|own, _| {
        from_fn(|at| {
            let (range, width) =
                (f32::from_bits((FIRST_RANGE + ranges[own][at]) << 20), widths[own][at]);
            let step = range / !u32::MAX.wrapping_shl(width) as f32;
            (step.to_bits() + 0xffff) & !0xffff | (channels[own][at] & 0x1fff) << 3 | (width - 1)
        })
    })
}

#[inline(always)]
fn step_of(level: u32) -> f32 {
    f32::from_bits(level & !0xffff)
}

#[inline(always)]
fn least_of(level: u32) -> f32 {
    ((level as i32 >> 3 & 0x1fff) - REACH) as f32
}

#[inline(always)]
fn codes_of(levels: &PerLane<[u32; 8]>) -> Codes<0> {
    Codes::new(each(|own, _| levels[own].map(|level| level % 8 + 1)))
}

/// The exponent of the power of two that each of a lane's tokens is divided by.
#[inline(always)]
fn exponents<const TYPE: u32>(pairs: &PerLane<Rows>) -> PerLane<[u32; 4]> {
    let larger = |a, b| larger_pair(TYPE == BF16, a, b);
    let largest = each(|own, _| {
        let rows: [_; 4] = from_fn(|row| {
            let [a, b, c, d] = pairs[own][row].map(|pair| pair & 0x7fff_7fff);
            larger(larger(a, b), larger(c, d))
        });
        from_fn(|at| {
            let (first, second) = (rows[2 * at], rows[2 * at + 1]);
            larger(permute::<0x5410>(first, second), permute::<0x7632>(first, second))
        })
    });
    let largest = reduce::<ALONG_TOKEN, 2>(largest, |_, a, b| larger(a, b));
    let sizes: PerLane<[u32; 4]> =
        each(|own, _| from_fn(|row| widen_pair::<TYPE>(largest[own][row / 2])[row % 2].to_bits()));
    let is_zero = |size: u32| size >> 23 <= UNIT_BITS;
    let smallest = least(each(|own, _| {
        let [a, b, c, d] = sizes[own].map(|size| if is_zero(size) { u32::MAX } else { size });
        a.min(b).min(c.min(d))
    }));
    each(|own, _| {
        sizes[own].map(|size| match size {
            _ if is_zero(size) => ZERO,
            0x7f80_0000.. => NOT_FINITE,
            _ => ((size - smallest % (1 << 23)) >> 23) - UNIT_BITS,
        })
    })
}

#[inline(always)]
pub fn pack<const CODEC: u32, const TYPE: u32>(rows: &PerLane<Rows>) -> Planes {
    // 1. Scale the tokens. Those that take no part become NaN, which `max` passes over.
    let pairs = each(|own, _| as_pairs::<TYPE>(&rows[own]));
    let exponents = exponents::<TYPE>(&pairs);
    let is_live = |own: usize, row: usize| !matches!(exponents[own][row], ZERO | NOT_FINITE);
    let scaled: PerLane<Floats> = each(|own, _| {
        let values = widen::<TYPE>(&pairs[own]);
        from_fn(|row| {
            let inverse = f32::from_bits(254u32.wrapping_sub(exponents[own][row]) << 23);
            let inverse = if is_live(own, row) { inverse } else { f32::NAN };
            from_fn(|at| values[row][at] * inverse)
        })
    });

    // 2. Find each channel's least value and its range.
    let ends = each(|own, _| {
        from_fn(|at| {
            let [a, b, c, d] = from_fn(|row| scaled[own][row][at / 2]);
            if at % 2 == 0 { -a.min(b).min(c.min(d)) } else { a.max(b).max(c.max(d)) }.to_bits()
        })
    });
    let ends = reduce_scatter::<ALONG_CHANNEL, 16, 4>(ends, |a, b| {
        f32::from_bits(a).max(f32::from_bits(b)).to_bits()
    });
    let channels = each(|own, _| {
        from_fn(|at| {
            let [negated, greatest] = [0, 1].map(|end| f32::from_bits(ends[own][2 * at + end]));
            let least = floor((-negated).max(-REACH as f32));
            let range = ((greatest - least).max(0.25).to_bits() + 0xf_ffff) >> 20;
            (range - FIRST_RANGE) << 13 | (least as i32 + REACH) as u32
        })
    });
    let (token_bytes, mut scratch) = (token_bytes(CODEC, TYPE), Scratch::new());
    each(|own, lane| {
        let ([word, byte, tokens], [first, second]) = (offsets(token_bytes, lane), channels[own]);
        scratch.write::<32>(word, permute::<0x5410>(first, second), true);
        scratch.write::<8>(byte, first >> 16 | second >> 16 << 4, true);
        let exponents = (0..4).fold(0, |all, row| all | exponents[own][row] << (8 * row));
        scratch.write::<32>(tokens, exponents, lane % 8 == 0);
    });

    // 3. Round.
    let levels = levels(channels, token_bytes);
    let inverses =
        gathered(each(|own, _| levels[own].map(|level| (1.0 / step_of(level)).to_bits())));
    let levels = gathered(levels);
    let level =
        |own: usize, _, at: usize| [least_of(levels[own][at]), f32::from_bits(inverses[own][at])];
    codes_of(&levels).write(&mut scratch, &scaled, level, is_live);
    scratch.planes(tile_bytes(CODEC, TYPE))
}

#[inline(always)]
pub fn unpack<const CODEC: u32, const TYPE: u32>(planes: &Planes) -> PerLane<Rows> {
    let scratch = &Scratch::of(planes, tile_bytes(CODEC, TYPE));
    let token_bytes = token_bytes(CODEC, TYPE);
    let read = each(|_, lane| {
        let [word, byte, tokens] = offsets(token_bytes, lane);
        [scratch.read::<32>(word), scratch.read::<8>(byte), scratch.read::<32>(tokens)]
    });
    let channels = each(|own, _| {
        let [word, byte, _] = read[own];
        [word & 0xffff | (byte & 0xf) << 16, word >> 16 | byte >> 4 << 16]
    });
    let levels = gathered(levels(channels, token_bytes));
    let codes = codes_of(&levels).read(scratch, 0.0);
    let scales: PerLane<[f32; 4]> = each(|own, _| {
        from_fn(|row| match read[own][2] >> (8 * row) & 0xff {
            NOT_FINITE => f32::NAN,
            exponent => f32::from_bits(exponent << 23),
        })
    });
    let values = each(|own, _| {
        let value = |code, level| exact_fma(code, step_of(level), least_of(level));
        from_fn(|row| from_fn(|at| value(codes[own][row][at], levels[own][at]) * scales[own][row]))
    });
    let most = each(|own, _| {
        let [a, b, c, d] = scales[own];
        a.max(b).max(c.max(d)) * (5 * REACH) as f32
    });
    narrow::<TYPE>(values, most)
}
