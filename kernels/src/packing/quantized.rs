//! int8 and int4. Every step is one IEEE operation on f32, so that all devices give the same bytes.

use core::array::from_fn;

use super::global::{Global, Vector, in_plane};
use super::tiles::Rows;
use crate::common::simt::{PerLane, each, permute, reduce};
use crate::elementwise::floats::{finite_pair, fma, pack, pick_pair, unpack};

/// The bits in which the lanes that share tokens differ, and those of the lanes that share channels.
const ALONG_TOKEN: u32 = 0b00111;
const ALONG_CHANNEL: u32 = 0b11000;
/// The last bit of a sum with this is a unit, so the addition rounds to an integer in the low byte.
const ROUNDER: f32 = 12_582_912.0;
const INT8_NAN: u32 = 0x80;

/// Infinities become NaN, which `min` and `max` pass over.
#[inline(always)]
fn finite<const IS_BF16: bool>(rows: &PerLane<Rows>) -> PerLane<Rows> {
    each(|own, _| rows[own].map(|row| row.map(finite_pair::<IS_BF16>)))
}

/// Value `at` of some pairs.
#[inline(always)]
fn value<const IS_BF16: bool>(pairs: &[u32], at: usize) -> f32 {
    unpack(IS_BF16, pairs[at / 2] >> (at % 2 * 16))
}

/// The greatest or the least value of each of a lane's 4 tokens, in pairs.
#[inline(always)]
fn token_ends<const IS_BF16: bool>(rows: &PerLane<Rows>, is_greatest: bool) -> PerLane<[u32; 2]> {
    let pick = |a, b| pick_pair::<IS_BF16>(is_greatest, a, b);
    let own = each(|own, _| {
        let rows = rows[own].map(|[a, b, c, d]| pick(pick(a, b), pick(c, d)));
        from_fn(|at| {
            let (first, second) = (rows[2 * at], rows[2 * at + 1]);
            pick(permute::<0x5410>(first, second), permute::<0x7632>(first, second))
        })
    });
    reduce::<ALONG_TOKEN, 2>(own, |_, a, b| pick(a, b))
}

/// The same of each of its 8 channels.
#[inline(always)]
fn channel_ends<const IS_BF16: bool>(rows: &PerLane<Rows>, is_greatest: bool) -> PerLane<[u32; 4]> {
    let pick = |a, b| pick_pair::<IS_BF16>(is_greatest, a, b);
    let own = each(|own, _| {
        let [a, b, c, d] = rows[own];
        from_fn(|at| pick(pick(a[at], b[at]), pick(c[at], d[at])))
    });
    reduce::<ALONG_CHANNEL, 4>(own, |_, a, b| pick(a, b))
}

#[inline(always)]
fn narrow<const IS_BF16: bool>(value: impl Fn(usize, usize) -> f32) -> Rows {
    from_fn(|row| from_fn(|at| pack::<IS_BF16>(value(row, 2 * at), value(row, 2 * at + 1))))
}

/// The low bytes of four u32s.
#[inline(always)]
fn low_bytes(word: impl Fn(usize) -> u32) -> u32 {
    permute::<0x5410>(permute::<0x40>(word(0), word(1)), permute::<0x40>(word(2), word(3)))
}

/// Byte `at` of `bytes`, less `bias`. The GPU's own conversion is slower.
#[inline(always)]
fn to_float(bytes: u32, at: usize, bias: f32) -> f32 {
    let rounder = ROUNDER.to_bits();
    let sum = match at {
        0 => permute::<0x7650>(bytes, rounder),
        1 => permute::<0x7651>(bytes, rounder),
        2 => permute::<0x7652>(bytes, rounder),
        _ => permute::<0x7653>(bytes, rounder),
    };
    f32::from_bits(sum) - (ROUNDER + bias)
}

#[inline(always)]
pub fn pack_int8<const IS_BF16: bool>(memory: &mut impl Global, rows: &PerLane<Rows>, tile: u64) {
    let rows = finite::<IS_BF16>(rows);
    let magnitudes = each(|own, _| rows[own].map(|row| row.map(|pair| pair & 0x7fff_7fff)));
    let largest = token_ends::<IS_BF16>(&magnitudes, true);
    each(|own, lane| {
        // Rounded up to a bf16, so that no code passes 127.
        let scales: [_; 4] = from_fn(|row| {
            let step = value::<IS_BF16>(&largest[own], row) * (1.0 / 127.0);
            (step.max(f32::MIN_POSITIVE).to_bits() + 0xffff) >> 16
        });
        let inverses = scales.map(|scale| 1.0 / f32::from_bits(scale << 16));
        let code = |row: usize, at: usize| {
            let scaled = value::<IS_BF16>(&rows[own][row], at) * inverses[row];
            (scaled + ROUNDER).max(ROUNDER - INT8_NAN as f32).to_bits()
        };
        for plane in 0..2 {
            let codes = from_fn(|at| low_bytes(|byte| code(2 * plane + at / 2, at % 2 * 4 + byte)));
            memory.write_vector(in_plane(tile, plane as u32, lane), codes, true);
        }
        let pair =
            if lane % 2 == 0 { scales[0] | scales[1] << 16 } else { scales[2] | scales[3] << 16 };
        memory.write::<32>(int8_scales(tile, lane) + u64::from(lane % 2 * 4), pair, lane % 8 < 2);
    });
}

#[inline(always)]
fn int8_scales(tile: u64, lane: u32) -> u64 {
    tile + u64::from(1024 + lane / 8 * 8)
}

#[inline(always)]
pub fn unpack_int8<const IS_BF16: bool>(memory: &mut impl Global, tile: u64) -> PerLane<Rows> {
    let largest = if IS_BF16 { f32::from_bits(0x7f7f << 16) } else { 65504.0 };
    each(|_, lane| {
        let codes = [0, 1].map(|plane| memory.read_vector(in_plane(tile, plane, lane), true));
        let scales = [0, 4].map(|at| memory.read::<32>(int8_scales(tile, lane) + at, true));
        narrow::<IS_BF16>(|row, at| {
            let biased = codes[row / 2][row % 2 * 2 + at / 4] ^ 0x8080_8080;
            let code = to_float(biased, at % 4, INT8_NAN as f32);
            let value = code * unpack(true, scales[row / 2] >> (row % 2 * 16));
            if code == -(INT8_NAN as f32) { f32::NAN } else { value.min(largest).max(-largest) }
        })
    })
}

/// The 16 levels from a group's least value to its greatest. They are kept at half their size, at
/// which no difference overflows.
#[derive(Clone, Copy)]
struct Levels {
    half_least: f32,
    half_step: f32,
    greatest: f32,
}

impl Levels {
    #[inline(always)]
    fn new<const IS_BF16: bool>(ends: u32) -> Self {
        let (half_least, greatest) = (unpack(IS_BF16, ends) * 0.5, unpack(IS_BF16, ends >> 16));
        let half_step = ((greatest * 0.5 - half_least) * (1.0 / 15.0)).max(f32::MIN_POSITIVE);
        Self { half_least, half_step, greatest }
    }
}

/// Each group's least and greatest value, as they are stored.
#[inline(always)]
fn stored_ends<const IS_BF16: bool, const GROUPS: usize>(pairs: [&[u32]; 2]) -> [u32; GROUPS] {
    from_fn(|group| {
        // Devices differ in which zero `min` gives, and adding 0 leaves just one.
        let [low, high] = pairs.map(|pairs| value::<IS_BF16>(pairs, group) + 0.0);
        if low <= high { pack::<IS_BF16>(low, high) } else { 0 }
    })
}

#[inline(always)]
fn encode<const IS_BF16: bool, const GROUPS: usize>(
    rows: &Rows,
    ends: [u32; GROUPS],
    group: impl Fn(usize, usize) -> usize,
) -> Vector {
    let levels = ends.map(Levels::new::<IS_BF16>);
    let inverses = levels.map(|levels| 1.0 / levels.half_step);
    let code = |row: usize, at: usize| {
        // Halving is exact, so this rounds as the two steps would.
        let above = fma(value::<IS_BF16>(&rows[row], at), 0.5, -levels[group(row, at)].half_least);
        (above * inverses[group(row, at)] + ROUNDER).max(ROUNDER).to_bits()
    };
    from_fn(|row| low_bytes(|at| code(row, at)) | low_bytes(|at| code(row, 4 + at)) << 4)
}

/// Of a lane's 8 channels, or of its 4 tokens.
#[inline(always)]
fn int4_ends(tile: u64, is_keys: bool, lane: u32) -> u64 {
    tile + u64::from(512 + if is_keys { lane % 8 * 32 } else { lane / 8 * 16 })
}

/// Keys have outlying channels, so each channel has its own levels. In values, each token has.
#[inline(always)]
pub fn pack_int4<const IS_BF16: bool>(
    memory: &mut impl Global,
    rows: &PerLane<Rows>,
    tile: u64,
    is_keys: bool,
) {
    let rows = finite::<IS_BF16>(rows);
    if is_keys {
        let [least, greatest] = [false, true].map(|end| channel_ends::<IS_BF16>(&rows, end));
        each(|own, lane| {
            let ends = stored_ends::<IS_BF16, 8>([&least[own], &greatest[own]]);
            let codes = encode::<IS_BF16, 8>(&rows[own], ends, |_, at| at);
            memory.write_vector(in_plane(tile, 0, lane), codes, true);
            let half = from_fn(|at| if lane < 8 { ends[at] } else { ends[4 + at] });
            let place = int4_ends(tile, true, lane) + u64::from(lane / 8 * 16);
            memory.write_vector(place, half, lane < 16);
        });
    } else {
        let [least, greatest] = [false, true].map(|end| token_ends::<IS_BF16>(&rows, end));
        each(|own, lane| {
            let ends = stored_ends::<IS_BF16, 4>([&least[own], &greatest[own]]);
            let codes = encode::<IS_BF16, 4>(&rows[own], ends, |row, _| row);
            memory.write_vector(in_plane(tile, 0, lane), codes, true);
            memory.write_vector(int4_ends(tile, false, lane), ends, lane % 8 == 0);
        });
    }
}

#[inline(always)]
fn decode<const IS_BF16: bool>(codes: Vector, levels: impl Fn(usize, usize) -> Levels) -> Rows {
    narrow::<IS_BF16>(|row, at| {
        let Levels { half_least, half_step, greatest } = levels(row, at);
        let code = to_float(codes[row] >> (at / 4 * 4) & 0x0f0f_0f0f, at % 4, 0.0);
        ((half_least + code * half_step) * 2.0).min(greatest)
    })
}

#[inline(always)]
pub fn unpack_int4<const IS_BF16: bool>(
    memory: &mut impl Global,
    tile: u64,
    is_keys: bool,
) -> PerLane<Rows> {
    each(|_, lane| {
        let codes = memory.read_vector(in_plane(tile, 0, lane), true);
        let ends = [0, 16]
            .map(|at| memory.read_vector(int4_ends(tile, is_keys, lane) + at, is_keys || at == 0));
        let levels = ends.map(|ends| ends.map(Levels::new::<IS_BF16>));
        match is_keys {
            true => decode::<IS_BF16>(codes, |_, at| levels[at / 4][at % 4]),
            false => decode::<IS_BF16>(codes, |row, _| levels[0][row]),
        }
    })
}
