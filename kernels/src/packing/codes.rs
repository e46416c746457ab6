//! The lossy codecs' codes, whose width may differ from channel to channel.
//!
//! A token's codes are one string of bits, cut at whole bytes among its 8 lanes. A stored word has one
//! byte of each of a lane's 4 tokens, so all four are moved at once.

use core::array::from_fn;

use super::plain::Floats;
use super::scratch::Scratch;
use crate::common::simt::{PerLane, ballot, each, permute, shuffle};
use crate::elementwise::floats::{ROUNDER, round_product};

/// The widths of a lane's 8 channels, from 2 to 8. `FIXED` is that of all channels, or else 0.
pub struct Codes<const FIXED: u32> {
    widths: PerLane<[u32; 8]>,
    /// Of the lane's codes in a token, and of the bits before them in their first byte.
    bits: PerLane<u32>,
    skipped: PerLane<u32>,
}

#[inline(always)]
fn transposed([a, b, c, d]: [u32; 4]) -> [u32; 4] {
    let (low, high) = (permute::<0x5140>, permute::<0x7362>);
    let [ab, cd, last_ab, last_cd] = [low(a, b), low(c, d), high(a, b), high(c, d)];
    let (low, high) = (permute::<0x5410>, permute::<0x7632>);
    [low(ab, cd), high(ab, cd), low(last_ab, last_cd), high(last_ab, last_cd)]
}

/// The bits before a channel in its half of a lane's 8.
#[inline(always)]
fn before(widths: &[u32; 8], at: usize) -> u32 {
    (0..3).fold(
        0,
        |all, earlier| if earlier < at % 4 { all + widths[at / 4 * 4 + earlier] } else { all },
    )
}

#[inline(always)]
fn half_bits(widths: &[u32; 8], half: usize) -> u32 {
    before(widths, 4 * half + 3) + widths[4 * half + 3]
}

impl<const FIXED: u32> Codes<FIXED> {
    /// A token's widths come to whole bytes.
    #[inline(always)]
    pub fn new(widths: PerLane<[u32; 8]>) -> Self {
        let bits = each(|own, _| half_bits(&widths[own], 0) + half_bits(&widths[own], 1));
        let mut ends = bits;
        for step in 0..if FIXED == 0 { 3 } else { 0 } {
            let earlier = shuffle(ends, |lane| lane.wrapping_sub(1 << step));
            ends = each(|own, lane| {
                ends[own] + if (lane % 8) >> step != 0 { earlier[own] } else { 0 }
            });
        }
        Self { widths, bits, skipped: each(|own, _| (ends[own] - bits[own]) % 8) }
    }

    /// The bits of the lane's last byte that the next lane stores.
    #[inline(always)]
    fn left_over(&self, own: usize) -> u32 {
        (self.skipped[own] + self.bits[own]) % 8
    }

    /// The offset of each of a lane's words, if it has that many. All first words come first.
    #[inline(always)]
    fn places(&self) -> [PerLane<(u32, bool)>; 8] {
        let mut earlier = 0;
        from_fn(|word| {
            let exists =
                each(|own, _| word < 2 || (word as u32) < (self.skipped[own] + self.bits[own]) / 8);
            let lanes = if FIXED != 0 || word < 2 { u32::MAX } else { ballot(exists) };
            let rank = |lane: u32| match FIXED != 0 || word < 2 {
                true => lane,
                false => (lanes & !(u32::MAX << lane)).count_ones(),
            };
            let places = each(|own, lane| (4 * (earlier + rank(lane)), exists[own]));
            earlier += lanes.count_ones();
            places
        })
    }

    /// `level` gives the value of code 0 and the inverse of the step, for a lane's row and channel. The
    /// rows that are not `live` get zeros.
    #[inline(always)]
    pub fn write(
        &self,
        scratch: &mut Scratch,
        values: &PerLane<Floats>,
        level: impl Fn(usize, usize, usize) -> [f32; 2],
        live: impl Fn(usize, usize) -> bool,
    ) {
        let strings: PerLane<[u64; 4]> = each(|own, _| {
            let widths = &self.widths[own];
            from_fn(|row| {
                let [low, high] = [0, 1].map(|half| {
                    (0..4).fold(0u32, |all, at| {
                        let at = 4 * half + at;
                        let [least, inverse] = level(own, row, at);
                        let code = round_product(values[own][row][at] - least, inverse);
                        let place = 1u32.wrapping_shl(before(widths, at));
                        // The compiler takes the rounder's bits off once, for all four.
                        all.wrapping_add(code.wrapping_mul(place))
                            .wrapping_sub(ROUNDER.to_bits().wrapping_mul(place))
                    })
                });
                let both = u64::from(low) | u64::from(high).wrapping_shl(half_bits(widths, 0));
                if live(own, row) { both } else { 0 }
            })
        });
        let left_over = each(|own, _| {
            let last = |row: usize| strings[own][row].wrapping_shr(self.bits[own] - 8) as u32;
            (0..4).fold(0, |all, row| all | last(row) >> (8 - self.left_over(own)) << (8 * row))
        });
        let carried =
            if FIXED == 0 { shuffle(left_over, |lane| lane + 31) } else { each(|_, _| 0) };
        let places = self.places();
        each(|own, _| {
            let shifted = strings[own].map(|string| string << self.skipped[own]);
            let mut words =
                [0, 32].map(|shift| transposed(shifted.map(|own| (own >> shift) as u32)));
            words[0][0] |= carried[own];
            for word in 0..if FIXED == 0 { 8 } else { FIXED as usize } {
                let (offset, exists) = places[word][own];
                scratch.write::<32>(offset, words[word / 4][word % 4], exists);
            }
        });
    }

    /// Gives each code less `bias`.
    #[inline(always)]
    pub fn read(&self, scratch: &Scratch, bias: f32) -> PerLane<Floats> {
        let places = self.places();
        let words: PerLane<[u32; 8]> = each(|own, _| {
            from_fn(|word| match FIXED == 0 || word < FIXED as usize {
                true => {
                    scratch.read::<32>(places[word][own].0)
                        & u32::from(places[word][own].1).wrapping_neg()
                }
                false => 0,
            })
        });
        let firsts = each(|own, _| words[own][0]);
        let left_over = if FIXED == 0 { shuffle(firsts, |lane| lane + 1) } else { each(|_, _| 0) };
        each(|own, _| {
            let halves = [0, 4].map(|first| transposed(from_fn(|at| words[own][first + at])));
            let (widths, stored_bits) = (&self.widths[own], self.bits[own] - self.left_over(own));
            from_fn(|row| {
                let string = (u64::from(halves[1][row]) << 32 | u64::from(halves[0][row]))
                    >> self.skipped[own]
                    | u64::from(left_over[own] >> (8 * row) & 0xff).unbounded_shl(stored_bits);
                let halves = [string as u32, string.wrapping_shr(half_bits(widths, 0)) as u32];
                from_fn(|at| {
                    let code = halves[at / 4].wrapping_shr(before(widths, at))
                        & !u32::MAX.wrapping_shl(widths[at]);
                    f32::from_bits(ROUNDER.to_bits() | code) - (ROUNDER + bias)
                })
            })
        })
    }
}
