//! A tile's 1,024 distances as one string of bits: for each, that many zeros and then a one.
//!
//! Lane `i` holds bits `64 * i` and on, from the top of a u64 down. A reader finds where its own
//! distances start by counting ones, so no lengths are stored.

use core::array::from_fn;

use super::{Bytes, ONES};
use crate::common::simt::{PerLane, any, dot, each, gather, prefix_sum};

/// The last bit is not the string's.
pub const BYTES: u32 = 240;
pub const LAST_LANE: u32 = BYTES / 8 - 1;

#[inline(always)]
fn shuffle_wide(values: PerLane<u64>, from: PerLane<u32>) -> PerLane<u64> {
    let [low, high] =
        [0, 32].map(|shift| gather(each(|own, _| (values[own] >> shift) as u32), from));
    each(|own, _| u64::from(high[own]) << 32 | u64::from(low[own]))
}

/// How many lanes have one of these rising `ends` below each lane's `limit`, or 31 if all have.
#[inline(always)]
fn count_below(ends: PerLane<u32>, limit: impl Fn(u32) -> u32) -> PerLane<u32> {
    (0..5).rev().fold(each(|_, _| 0), |found, bit| {
        let last = gather(ends, each(|own, _| found[own] + (1 << bit) - 1));
        each(|own, lane| if last[own] < limit(lane) { found[own] + (1 << bit) } else { found[own] })
    })
}

/// None if a lane's distances are not all below 32, as `are_near` says, or if they take too many bits.
#[inline(always)]
pub fn encode(distances: &PerLane<Bytes>, are_near: PerLane<bool>) -> Option<PerLane<u64>> {
    // 1. Each half of a lane's distances must fit a u64.
    let lengths = each(|own, _| {
        [0, 4]
            .map(|first| (first..first + 4).fold(16, |all, at| dot(distances[own][at], ONES, all)))
    });
    let (starts, total) = prefix_sum(each(|own, _| lengths[own][0] + lengths[own][1]));
    let fits = |own: usize| are_near[own] & (lengths[own][0] <= 64) & (lengths[own][1] <= 64);
    if any(each(|own, _| !fits(own) | (total >= 8 * BYTES))) {
        return None;
    }

    // 2. A lane's bits fall into three of the string's u64s at most.
    let pieces: PerLane<[u64; 3]> = each(|own, _| {
        let [first, second] = [0, 1].map(|half| {
            let bits = (0..16).fold(0u64, |all, at| {
                let lengths = distances[own][4 * half + at / 4] + ONES;
                all.wrapping_shl(lengths >> (at % 4 * 8)) | 1
            });
            let (bits, start) = (
                bits << (64 - lengths[own][half]),
                starts[own] % 64 + half as u32 * lengths[own][0],
            );
            let [head, tail] = [bits >> (start % 64), bits << 1 << (63 - start % 64)];
            if start < 64 { [head, tail, 0] } else { [0, head, tail] }
        });
        from_fn(|at| first[at] | second[at])
    });

    // 3. A lane has 32 bits or more, so at most three have a part in each u64.
    let ends = each(|own, _| starts[own] + lengths[own][0] + lengths[own][1]);
    let first = count_below(ends, |lane| 64 * lane + 1);
    let part = |later: u32, piece: usize| {
        let from = each(|own, _| first[own] + later);
        let (start, bits) =
            (gather(starts, from), shuffle_wide(each(|own, _| pieces[own][piece]), from));
        each(|own, lane| if start[own] / 64 + piece as u32 == lane { bits[own] } else { 0 })
    };
    let parts = [part(0, 0), part(0, 1), part(0, 2), part(1, 0), part(2, 0)];
    Some(each(|own, _| (0..5).fold(0, |all, at| all | parts[at][own])))
}

/// The bits of `word` up to and with its `count`th one.
#[inline(always)]
fn through_one(word: u64, count: u32) -> u32 {
    let ones = ((word >> 32) as u32).count_ones();
    let (half, count, skipped) = if count <= ones {
        ((word >> 32) as u32, count, 0)
    } else {
        (word as u32, count - ones, 32)
    };
    let before = (0..5).rev().fold(0, |found, bit| {
        if (half >> (32 - (found | 1 << bit))).count_ones() < count {
            found | 1 << bit
        } else {
            found
        }
    });
    skipped + before + 1
}

/// Any bits give some distances, none of them over 32.
#[inline(always)]
pub fn decode(string: PerLane<u64>) -> PerLane<Bytes> {
    let ones = each(|own, _| string[own].count_ones());
    let before = prefix_sum(ones).0;
    let holder = count_below(each(|own, _| before[own] + ones[own]), |lane| 32 * lane);
    let (words, before) = (shuffle_wide(string, holder), gather(before, holder));
    let mut starts = each(|own, lane| match lane {
        0 => 0,
        _ => 64 * holder[own] + through_one(words[own], (32 * lane).wrapping_sub(before[own])),
    });
    let halves: [PerLane<[u32; 4]>; 2] = from_fn(|_| {
        let [first, second] =
            [0, 1].map(|next| shuffle_wide(string, each(|own, _| starts[own] / 64 + next)));
        each(|own, _| {
            let mut bits =
                first[own] << (starts[own] % 64) | second[own] >> 1 >> (63 - starts[own] % 64);
            from_fn(|_| {
                let lengths = (0..4).fold(0, |all, at| {
                    let length = ((bits >> 32) as u32).leading_zeros() + 1;
                    bits <<= length;
                    all + (length << (8 * at))
                });
                starts[own] = dot(lengths, ONES, starts[own]);
                lengths - ONES
            })
        })
    });
    each(|own, _| from_fn(|at| halves[at / 4][own][at % 4]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whatever_fits_comes_back() {
        let (mut random, mut fitted) = (fastrand::Rng::with_seed(0), 0);
        for _ in 0..2000 {
            let odds = random.f32() * 0.62;
            let distances: PerLane<Bytes> = each(|_, _| {
                let odds = odds * [0.0, 1.0, 1.0, 1.2][random.usize(..4)];
                let mut distance = |_| (0..31).take_while(|_| random.f32() < odds).count() as u8;
                from_fn(|_| u32::from_le_bytes(from_fn(&mut distance)))
            });
            if let Some(string) = encode(&distances, each(|_, _| true)) {
                assert_eq!((decode(string), string[30], string[31]), (distances, 0, 0));
                fitted += 1;
            }
        }
        assert!((1000..1990).contains(&fitted), "{fitted}");
    }
}
