//! bf16 with every bit kept. The exponents of real KV lie close together, so each becomes a 4-bit
//! code; signs and mantissas do not shrink. The arithmetic is on four bytes of a u32 at once.

use core::array::from_fn;

use super::WINDOW_OFFSET;
use super::global::{Global, in_plane};
use super::header::Field;
use super::tiles::Rows;
use crate::common::simt::{PerLane, any, each, permute, prefix_sum, reduce, shuffle};

const ONES: u32 = 0x0101_0101;
const HIGH_BITS: u32 = 0x80 * ONES;
const NIBBLES: u32 = 0x0f * ONES;

/// Codes 1 to 14 stand for this many exponents; 0 stands for 0, and 15 for the next escape.
const WINDOW: u32 = 14;
const LAST_START: u32 = 256 - WINDOW;
const MAX_ESCAPES: u32 = 30;
/// How far above the lanes' mean maximum the window may reach, so that one outlier cannot move it.
const HEADROOM: u32 = 5;

/// 0xff in each byte whose high bit is set.
#[inline(always)]
fn spread(high_bits: u32) -> u32 {
    (high_bits >> 7) * 0xff
}

#[inline(always)]
fn nonzero(bytes: u32) -> u32 {
    (((bytes & !HIGH_BITS) + !HIGH_BITS) | bytes) & HIGH_BITS
}

/// The exponent that code 1 stands for.
#[inline(always)]
fn window_start(rows: &PerLane<Rows>) -> u32 {
    let largest = each(|own, _| {
        let pair = |at: usize| rows[own][at / 4][at % 4];
        let largest = (0..16).fold(0, |most: u32, at| most.max(pair(at) << 1).max(pair(at) << 17));
        // Lanes of zeros are unused slots, and count for nothing in the mean.
        [largest >> 24, largest >> 24 | u32::from(largest >> 24 != 0) << 16]
    });
    let [most, sums] =
        reduce::<31, 2>(largest, |at, a, b| if at == 0 { a.max(b) } else { a + b })[0];
    let mean = (sums & 0xffff) / (sums >> 16).max(1);
    most.min(mean + HEADROOM).max(WINDOW) - (WINDOW - 1)
}

/// A lane's 32 elements, four in each u32.
struct Split {
    signs_and_mantissas: [u32; 8],
    exponents: [u32; 8],
    codes: [u32; 8],
    /// A high bit for each element that the window misses.
    escapes: [u32; 8],
}

#[inline(always)]
fn split(rows: &Rows, start: u32) -> Split {
    let pairs = |at: usize| (rows[at / 2][at % 2 * 2], rows[at / 2][at % 2 * 2 + 1]);
    let lows: [_; 8] = from_fn(|at| permute::<0x6420>(pairs(at).0, pairs(at).1));
    let highs: [_; 8] = from_fn(|at| permute::<0x7531>(pairs(at).0, pairs(at).1));
    let exponents: [_; 8] = from_fn(|at| (highs[at] << 1 & !ONES) | (lows[at] >> 7 & ONES));

    let starts = start * ONES;
    let offsets = exponents
        .map(|own| ((own | HIGH_BITS) - (starts & !HIGH_BITS)) ^ ((own ^ !starts) & HIGH_BITS));
    let misses =
        offsets.map(|own| (((own & !HIGH_BITS) + (128 - WINDOW) * ONES) | own) & HIGH_BITS);
    let code = |at: usize| {
        let missed = spread(misses[at]);
        (((offsets[at] & !missed) | ((WINDOW * ONES) & missed)) + ONES)
            & spread(nonzero(exponents[at]))
    };
    Split {
        signs_and_mantissas: from_fn(|at| (highs[at] & HIGH_BITS) | (lows[at] & !HIGH_BITS)),
        codes: from_fn(code),
        escapes: from_fn(|at| misses[at] & nonzero(exponents[at])),
        exponents,
    }
}

/// Each lane's first escape, and the tile's number of them.
#[inline(always)]
fn count(escapes: impl Fn(usize, usize) -> u32) -> (PerLane<u32>, u32) {
    let counts = each(|own, _| (0..8).fold(0, |all, at| all | escapes(own, at) >> at).count_ones());
    if any(each(|own, _| counts[own] != 0)) { prefix_sum(counts) } else { (counts, 0) }
}

/// `fills_overflow` has a tile that shrinks write zeros there.
#[inline(always)]
pub fn pack(
    memory: &mut impl Global,
    rows: &PerLane<Rows>,
    [tile, overflow]: [u64; 2],
    fills_overflow: bool,
) {
    let start = window_start(rows);
    let splits = each(|own, _| split(&rows[own], start));
    let (firsts, total) = count(|own, at| splits[own].escapes[at]);
    let (window, shrinks) = (tile + u64::from(WINDOW_OFFSET), total <= MAX_ESCAPES);
    each(|own, lane| {
        if !shrinks {
            for plane in 0..3 {
                memory.write_vector(in_plane(tile, plane, lane), rows[own][plane as usize], true);
            }
            memory.write_vector(in_plane(overflow, 0, lane), rows[own][3], true);
            return memory.write::<8>(window + u64::from(lane), 0, true);
        }
        let Split { signs_and_mantissas: kept, exponents, codes, escapes } = &splits[own];
        memory.write_vector(in_plane(tile, 0, lane), from_fn(|at| kept[at]), true);
        memory.write_vector(in_plane(tile, 1, lane), from_fn(|at| kept[4 + at]), true);
        let nibbles = from_fn(|row| codes[2 * row] | codes[2 * row + 1] << 4);
        memory.write_vector(in_plane(tile, 2, lane), nibbles, true);
        memory.write_vector(in_plane(overflow, 0, lane), [0; 4], fills_overflow);

        let own_byte = if lane < 2 { (start | total << 8) >> (8 * lane) } else { 0 };
        memory.write::<8>(window + u64::from(lane), own_byte, lane < 2 || lane >= 2 + total);
        let mut next = window + u64::from(2 + firsts[own]);
        for at in 0..8 {
            let mut left = escapes[at];
            while left != 0 {
                memory.write::<8>(next, exponents[at] >> (left.trailing_zeros() - 7), true);
                (next, left) = (next + 1, left & (left - 1));
            }
        }
    });
}

/// A lane's part of a tile, as it was read.
pub struct Stored {
    planes: [[u32; 4]; 3],
    /// The window's start, and the number of escapes.
    window: u32,
}

#[inline(always)]
pub fn read(memory: &mut impl Global, tile: u64) -> PerLane<Stored> {
    each(|_, lane| Stored {
        planes: from_fn(|plane| memory.read_vector(in_plane(tile, plane as u32, lane), true)),
        window: memory.read::<16>(tile + u64::from(WINDOW_OFFSET), true),
    })
}

/// Fails with a field, its value and the right one.
#[inline(always)]
pub fn unpack(
    memory: &mut impl Global,
    stored: &PerLane<Stored>,
    [tile, overflow]: [u64; 2],
) -> Result<PerLane<Rows>, [u32; 3]> {
    // One lane's reading decides for all, even if another thread is writing the tile.
    let window = shuffle(each(|own, _| stored[own].window), |_| 0)[0];
    let (start, listed) = (window & 0xff, window >> 8);
    if window == 0 {
        return Ok(each(|own, lane| {
            let [first, second, third] = stored[own].planes;
            [first, second, third, memory.read_vector(in_plane(overflow, 0, lane), true)]
        }));
    } else if start == 0 || start > LAST_START {
        return Err([Field::Window as u32, start, LAST_START]);
    }
    let codes: PerLane<[u32; 8]> =
        each(|own, _| from_fn(|at| stored[own].planes[2][at / 2] >> (at % 2 * 4) & NIBBLES));
    let escapes = |own: usize, at: usize| (codes[own][at] + (0x80 - 15) * ONES) & HIGH_BITS;
    let (firsts, total) = count(escapes);
    if listed != total || total > MAX_ESCAPES {
        return Err([Field::Escapes as u32, listed, total]);
    }
    Ok(each(|own, _| {
        let mut next = tile + u64::from(WINDOW_OFFSET + 2 + firsts[own]);
        let quads: [_; 8] = from_fn(|at| {
            let (code, mut left) = (codes[own][at], escapes(own, at));
            let in_window = spread(nonzero(code) ^ left);
            let mut exponents = (code & in_window) + (((start - 1) * ONES) & in_window);
            while left != 0 {
                exponents |= memory.read::<8>(next, true) << (left.trailing_zeros() - 7);
                (next, left) = (next + 1, left & (left - 1));
            }
            let kept = stored[own].planes[at / 4][at % 4];
            let lows = (exponents << 7 & HIGH_BITS) | (kept & !HIGH_BITS);
            let highs = (kept & HIGH_BITS) | (exponents >> 1 & !HIGH_BITS);
            [permute::<0x5140>(lows, highs), permute::<0x7362>(lows, highs)]
        });
        from_fn(|row| from_fn(|at| quads[2 * row + at / 2][at % 2]))
    }))
}
