//! Shares a token's bits among the channels of a tile of keys, so that their steps come out alike.

use crate::common::simt::{PerLane, ballot, each, sum};

const LEAST: u32 = 2;
const MOST: u32 = 8;

/// The widths of each lane's two channels, which come to `bits` in all.
///
/// A range's code rises by 8 as the range doubles. Each bit goes to the channel whose code, less 8 for
/// each bit that it has, is the highest; among equals, to the first.
#[inline(always)]
pub fn of(ranges: PerLane<[u32; 2]>, bits: u32) -> PerLane<[u32; 2]> {
    let above = |threshold: u32| {
        let width = |range: u32| (range as i32 + 8 * MOST as i32 - threshold as i32) >> 3;
        each(|own, _| {
            ranges[own].map(|range| width(range).max(LEAST as i32).min(MOST as i32) as u32)
        })
    };
    let total = |widths: PerLane<[u32; 2]>| sum(each(|own, _| widths[own][0] + widths[own][1]));
    let threshold = (0..8).rev().fold(0, |found, bit| {
        if total(above(found | 1 << bit)) >= bits { found | 1 << bit } else { found }
    });
    let (sure, tied) = (above(threshold + 1), above(threshold));
    let spare = bits - total(sure);
    let ties = [0, 1].map(|at| ballot(each(|own, _| tied[own][at] != sure[own][at])));
    each(|own, lane| {
        let [first, second] = ties.map(|lanes| (lanes & !(u32::MAX << lane)).count_ones());
        let ranks = [first + second, first + second + (ties[0] >> lane & 1)];
        [0, 1].map(|at| if ranks[at] < spare { tied[own][at] } else { sure[own][at] })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gives_what_handing_out_one_bit_at_a_time_gives() {
        let mut random = fastrand::Rng::with_seed(0);
        for round in 0..300 {
            let (low, bits) = (random.u32(..128), [264, 320, 448][round % 3]);
            let high = random.u32(low..128);
            let ranges = each(|_, _| [(); 2].map(|()| random.u32(low..=high)));
            let (codes, mut expected) = (ranges.as_flattened(), [LEAST; 64]);
            for _ in 64 * LEAST..bits {
                let open = (0..64).filter(|&at| expected[at] < MOST);
                expected[open.min_by_key(|&at| 8 * expected[at] + 128 - codes[at]).unwrap()] += 1;
            }
            assert_eq!(of(ranges, bits).as_flattened(), expected, "{codes:?}");
        }
    }
}
