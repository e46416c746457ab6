//! The exponent that each element is expected to have: its token's, plus 0 to 3 steps for its channel.

use core::array::from_fn;

use super::{Bytes, ONES};
use crate::common::simt::{PerLane, dot, each, permute, reduce, reduce_scatter};
use crate::packing::plain::ALONG_CHANNEL;
use crate::packing::scratch::Scratch;

pub const BYTES: u32 = 32;
/// With any channel's part added, a base stays within a byte.
const MAX_OF_TOKEN: u32 = 249;

pub struct Bases {
    /// A byte for each of a lane's tokens.
    tokens: PerLane<u32>,
    /// Two bits for each of its channels.
    channels: PerLane<u32>,
    /// 1 if a step is 2, for channels that differ widely, and else 0.
    wide: u32,
}

impl Bases {
    /// Codes are shortest about 0.65 above the mean exponent. A token's part is one less than that,
    /// which leaves more room for larger channels than for smaller ones. With `wide` steps it is three less.
    #[inline(always)]
    pub fn fit(exponents: &PerLane<Bytes>, counted: &PerLane<Bytes>, wide: u32) -> Self {
        // 1. Each token's mean, from its sum in a word's low half and its count in the high one.
        let sums = each(|own, _| {
            from_fn(|row| {
                (2 * row..2 * row + 2).fold(0, |all, at| {
                    let ones = counted[own][at] & ONES;
                    dot(exponents[own][at], ones, all) + (ones.count_ones() << 16)
                })
            })
        });
        let sums = reduce_scatter::<0b011, 4, 1>(sums, |a, b| a + b);
        let sums = reduce::<0b100, 1>(sums, |_, a, b| a + b);
        let tokens = each(|own, lane| {
            let (sum, count) = (sums[own][0] & 0xffff, sums[own][0] >> 16);
            [((sum + count * 5 / 32) / count.max(1)).saturating_sub(2 * wide).min(MAX_OF_TOKEN)
                << (lane % 4 * 8)]
        });
        let tokens = reduce::<0b011, 1>(tokens, |_, a, b| a | b);
        let tokens = each(|own, _| tokens[own][0]);

        // 2. Each channel's mean above its tokens'. A byte that borrows only makes a base less apt.
        let sums = each(|own, _| {
            let halves = [0, 1].map(|half| {
                (0..4).fold(0x80 * ONES, |all, row| {
                    let (at, token) = (2 * row + half, repeated(tokens[own], row));
                    all.wrapping_add(exponents[own][at] & counted[own][at])
                        .wrapping_sub(token & counted[own][at])
                })
            });
            from_fn(|at| match at % 2 {
                0 => permute::<0x4140>(halves[at / 2], 0),
                _ => permute::<0x4342>(halves[at / 2], 0),
            })
        });
        let sums = reduce_scatter::<ALONG_CHANNEL, 4, 1>(sums, |a, b| a + b);
        let channels = each(|own, lane| {
            let part =
                |sum: u32| ((sum + 18 + 8 * wide).saturating_sub(4 * 0x80) >> (4 + wide)).min(3);
            [(part(sums[own][0] & 0xffff) | part(sums[own][0] >> 16) << 2) << (lane / 8 * 4)]
        });
        let channels = reduce::<ALONG_CHANNEL, 1>(channels, |_, a, b| a | b);
        Self { tokens, channels: each(|own, _| channels[own][0]), wide }
    }

    /// Of the four elements in word `at` of a lane.
    #[inline(always)]
    pub fn of(&self, own: usize, at: usize) -> u32 {
        let four = self.channels[own] >> (at % 2 * 8) & 0xff;
        let two = four | four << 12;
        repeated(self.tokens[own], at / 2)
            .wrapping_add(((two | two << 6) & (3 * ONES)) << self.wide)
    }

    #[inline(always)]
    pub fn write(&self, scratch: &mut Scratch, offset: u32) {
        each(|own, lane| {
            scratch.write::<16>(offset + lane % 8 * 2, self.channels[own], lane < 8);
            scratch.write::<32>(offset + 16 + lane / 8 * 4, self.tokens[own], lane % 8 == 0);
        });
    }

    #[inline(always)]
    pub fn read(scratch: &Scratch, offset: u32, wide: u32) -> Self {
        Self {
            wide,
            channels: each(|_, lane| scratch.read::<16>(offset + lane % 8 * 2)),
            tokens: each(|_, lane| scratch.read::<32>(offset + 16 + lane / 8 * 4)),
        }
    }
}

#[inline(always)]
fn repeated(bytes: u32, at: usize) -> u32 {
    (bytes >> (8 * at) & 0xff) * ONES
}
