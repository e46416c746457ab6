//! Floats with every bit kept. Signs and mantissas do not shrink, but an exponent lies close to a base
//! that its token and its channel give, so its distance from that is Rice-coded.
//!
//! The arithmetic is on four bytes of a u32 at once. Word `at` of a lane's 8 is half of row `at / 2`.

mod bases;
mod unary;

use core::array::from_fn;

use self::bases::Bases;
use super::element_bytes;
use super::plain::Rows;
use super::scratch::Scratch;
use super::stored::{Planes, offset};
use crate::common::element::{BF16, E4M3, E5M2, F16};
use crate::common::simt::{PerLane, each, permute};

type Bytes = [u32; 8];

const ONES: u32 = 0x0101_0101;
const HIGH_BITS: u32 = 0x80 * ONES;
/// This distance above the base stands for the exponent 0, which may lie too far below it to code.
const ZERO: u32 = 11;

/// The words in which a lane stores its bits that are not coded, and its distances' signs.
#[inline(always)]
const fn words(element: u32) -> u32 {
    match element {
        F16 => 12,
        BF16 => 9,
        E4M3 => 5,
        _ => 4,
    }
}

#[inline(always)]
pub const fn tile_bytes(element: u32) -> u32 {
    128 * words(element) + unary::BYTES + bases::BYTES
}

/// 0xff in each byte whose high bit is set.
#[inline(always)]
fn spread(high_bits: u32) -> u32 {
    permute::<0xba98>(high_bits, 0)
}

/// The high bit of each byte says whether it is not zero.
#[inline(always)]
fn nonzero(bytes: u32) -> u32 {
    ((bytes & !HIGH_BITS) + !HIGH_BITS) | bytes
}

/// One bit of each of a lane's 32 bytes.
#[inline(always)]
fn bit_plane(bytes: &Bytes, bit: u32) -> u32 {
    (0..8).fold(0, |all, at| all | (bytes[at] >> bit & ONES) << at)
}

/// The exponents, and the words that hold all other bits.
#[inline(always)]
fn split<const TYPE: u32>(rows: &Rows) -> (Bytes, [u32; 12]) {
    let pairs = |at: usize| (rows[at / 2][at % 2 * 2], rows[at / 2][at % 2 * 2 + 1]);
    let lows: Bytes = from_fn(|at| permute::<0x6420>(pairs(at).0, pairs(at).1));
    let highs: Bytes = from_fn(|at| match element_bytes(TYPE) {
        2 => permute::<0x7531>(pairs(at).0, pairs(at).1),
        _ => rows[at / 2][at % 2],
    });
    let exponents = from_fn(|at| match TYPE {
        BF16 => (highs[at] << 1 & !ONES) | (lows[at] >> 7 & ONES),
        E4M3 => highs[at] >> 3 & (15 * ONES),
        _ => highs[at] >> 2 & (31 * ONES),
    });
    let nibble = |at: usize| (highs[at] >> 4 & (8 * ONES)) | (highs[at] & (7 * ONES));
    let kept = from_fn(|at| match (TYPE, at) {
        (BF16, 0..8) => (highs[at] & HIGH_BITS) | (lows[at] & !HIGH_BITS),
        (F16, 0..8) => lows[at],
        (E4M3, 0..4) => nibble(2 * at) | nibble(2 * at + 1) << 4,
        (F16, 8..11) | (E5M2, 0..3) => bit_plane(&highs, [0, 1, 7, 0][at % 4]),
        _ => 0,
    });
    // Else the elements themselves stay in registers until these are written.
    #[cfg(target_arch = "nvptx64")]
    let kept = kept.map(crate::cuda::arithmetic::optimisation_barrier);
    (exponents, kept)
}

#[inline(always)]
fn join<const TYPE: u32>(exponents: Bytes, kept: [u32; 12]) -> Rows {
    let high = |at: usize| {
        let bit = |plane: usize| kept[if TYPE == F16 { 8 + plane } else { plane }] >> at & ONES;
        let nibble = kept[at / 2] >> (at % 2 * 4);
        match TYPE {
            BF16 => (kept[at] & HIGH_BITS) | (exponents[at] >> 1 & !HIGH_BITS),
            E4M3 => {
                (nibble << 4 & HIGH_BITS)
                    | (exponents[at] << 3 & (0x78 * ONES))
                    | (nibble & (7 * ONES))
            }
            _ => bit(2) << 7 | (exponents[at] << 2 & (0x7c * ONES)) | bit(1) << 1 | bit(0),
        }
    };
    let low = |at: usize| match TYPE {
        BF16 => (exponents[at] << 7 & HIGH_BITS) | (kept[at] & !HIGH_BITS),
        _ => kept[at],
    };
    from_fn(|row| {
        from_fn(|at| match (element_bytes(TYPE), 2 * row + at / 2) {
            (2, half) if at % 2 == 0 => permute::<0x5140>(low(half), high(half)),
            (2, half) => permute::<0x7362>(low(half), high(half)),
            _ if at < 2 => high(2 * row + at),
            _ => 0,
        })
    })
}

/// Also says whether the tile fits. `channels` are those that a lane has, and
/// `wide` is 1 if their bases are to count twice.
#[inline(always)]
pub fn pack<const TYPE: u32>(
    rows: &PerLane<Rows>,
    channels: PerLane<u32>,
    wide: u32,
) -> (Planes, bool) {
    let parts = each(|own, _| split::<TYPE>(&rows[own]));
    let exponents = each(|own, _| parts[own].0);
    let present = each(|own, _| {
        [0, 4].map(|first| !u32::MAX.unbounded_shl(8 * channels[own].saturating_sub(first)))
    });
    // A zero says nothing of the others' size, unless exponents are as few as e4m3's.
    let counted = each(|own, _| {
        from_fn(|at| {
            if TYPE == E4M3 { present[own][at % 2] } else { spread(nonzero(exponents[own][at])) }
        })
    });
    let bases = Bases::fit(&exponents, &counted, wide);
    let coded = each(|own, _| distances(&exponents[own], |at| bases.of(own, at), present[own]));
    let Some(string) = unary::encode(&each(|own, _| coded[own].0), each(|own, _| coded[own].2))
    else {
        return (each(|_, _| [[0; 4]; 4]), false);
    };
    let (words, mut scratch) = (words(TYPE), Scratch::new());
    each(|own, lane| {
        let all: [_; 12] =
            from_fn(|at| if at as u32 == words - 1 { coded[own].1 } else { parts[own].1[at] });
        for plane in 0..words as usize / 4 {
            scratch.write_vector(offset(lane, plane), from_fn(|at| all[4 * plane + at]));
        }
        scratch.write::<32>(128 * (words - 1) + 4 * lane, coded[own].1, words % 4 == 1);
        let low = string[own] as u32 | if lane == unary::LAST_LANE { wide } else { 0 };
        for (at, half) in [(0, low), (4, (string[own] >> 32) as u32)] {
            scratch.write::<32>(128 * words + 8 * lane + at, half, lane <= unary::LAST_LANE);
        }
    });
    bases.write(&mut scratch, 128 * words + unary::BYTES);
    (scratch.planes(tile_bytes(TYPE)), true)
}

/// Each exponent's distance from its base, its side of it, and whether all can be coded. They wrap.
#[inline(always)]
fn distances(
    exponents: &Bytes,
    base: impl Fn(usize) -> u32,
    present: [u32; 2],
) -> (Bytes, u32, bool) {
    let (mut sides, mut too_far) = (0, 0);
    let distances = from_fn(|at| {
        let (exponent, base) = (exponents[at], base(at));
        let difference =
            ((exponent | HIGH_BITS) - (base & !HIGH_BITS)) ^ ((exponent ^ !base) & HIGH_BITS);
        let difference = difference & present[at % 2];
        let distance = difference ^ spread(difference);
        let is_far = distance + (0x80 - ZERO) * ONES;
        let is_zero = spread(is_far & !nonzero(exponent));
        let distance = distance & !is_zero | (ZERO * ONES) & is_zero;
        sides |= (difference & !is_zero & HIGH_BITS) >> (7 - at);
        too_far |= is_far & !difference & !is_zero & HIGH_BITS | distance & (0x60 * ONES);
        distance
    });
    (distances, sides, too_far == 0)
}

#[inline(always)]
pub fn unpack<const TYPE: u32>(planes: &Planes) -> PerLane<Rows> {
    let (words, scratch) = (words(TYPE), Scratch::of(planes, tile_bytes(TYPE)));
    let string = each(|_, lane| {
        let [low, high] = [0, 4].map(|at| scratch.read::<32>(128 * words + 8 * lane + at));
        if lane <= unary::LAST_LANE { u64::from(high) << 32 | u64::from(low) } else { 0 }
    });
    let kept: PerLane<[u32; 12]> = each(|own, lane| {
        from_fn(|at| match words % 4 == 1 && at as u32 == words - 1 {
            true => scratch.read::<32>(128 * (words - 1) + 4 * lane),
            false => planes[own][at / 4][at % 4],
        })
    });
    let wide = scratch.read::<32>(128 * words + 8 * unary::LAST_LANE) & 1;
    let bases = Bases::read(&scratch, 128 * words + unary::BYTES, wide);
    let distances = unary::decode(string);
    each(|own, _| {
        let exponents = from_fn(|at| {
            let (distance, base) = (distances[own][at], bases.of(own, at));
            let is_below = spread(kept[own][words as usize - 1] << (7 - at));
            let difference = distance ^ is_below;
            let sum = ((base & !HIGH_BITS) + (difference & !HIGH_BITS))
                ^ ((base ^ difference) & HIGH_BITS);
            sum & (is_below | !spread(distance + (0x80 - ZERO) * ONES))
        });
        join::<TYPE>(exponents, kept[own])
    })
}
