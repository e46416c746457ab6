//! One source for a warp, on the GPU and on the CPU.
//!
//! A [`PerLane`] holds a value for each lane that this thread stands for: its own on the GPU, and
//! all 32 on the CPU. The whole warp must come to every shuffle.

use core::array;

use crate::WARP_LANES;

const OWN_LANES: usize = if cfg!(target_arch = "nvptx64") { 1 } else { WARP_LANES as usize };

pub type PerLane<T> = [T; OWN_LANES];

/// Gives `work` each lane's index in a [`PerLane`], and its number in the warp.
#[inline(always)]
pub fn each<T>(mut work: impl FnMut(usize, u32) -> T) -> PerLane<T> {
    #[cfg(target_arch = "nvptx64")]
    return [work(0, crate::cuda::warp::opaque_lane())];
    #[cfg(not(target_arch = "nvptx64"))]
    array::from_fn(|own| work(own, own as u32))
}

/// Each lane gets the value of the lane that it names, modulo 32.
#[inline(always)]
pub fn gather(values: PerLane<u32>, from: PerLane<u32>) -> PerLane<u32> {
    // SAFETY: the callers branch only on what is the same in every lane.
    #[cfg(target_arch = "nvptx64")]
    return [unsafe { crate::cuda::warp::shuffle(values[0], from[0]) }];
    #[cfg(not(target_arch = "nvptx64"))]
    each(|own, _| values[(from[own] % WARP_LANES) as usize])
}

#[inline(always)]
pub fn shuffle(values: PerLane<u32>, from: impl Fn(u32) -> u32) -> PerLane<u32> {
    gather(values, each(|_, lane| from(lane)))
}

/// Lanes whose numbers differ by the bits of `distance` swap their values.
#[inline(always)]
pub fn shuffle_xor(values: PerLane<u32>, distance: u32) -> PerLane<u32> {
    // SAFETY: the callers branch only on what is the same in every lane.
    #[cfg(target_arch = "nvptx64")]
    return [unsafe { crate::cuda::warp::exchange(f32::from_bits(values[0]), distance) }.to_bits()];
    #[cfg(not(target_arch = "nvptx64"))]
    shuffle(values, |lane| lane ^ distance)
}

#[inline(always)]
pub fn any(conditions: PerLane<bool>) -> bool {
    // SAFETY: the callers branch only on what is the same in every lane.
    #[cfg(target_arch = "nvptx64")]
    return unsafe { crate::cuda::warp::any(conditions[0]) };
    #[cfg(not(target_arch = "nvptx64"))]
    conditions.contains(&true)
}

/// A bit for each lane in which a condition holds.
#[inline(always)]
pub fn ballot(conditions: PerLane<bool>) -> u32 {
    // SAFETY: the callers branch only on what is the same in every lane.
    #[cfg(target_arch = "nvptx64")]
    return unsafe { crate::cuda::warp::ballot(conditions[0]) };
    #[cfg(not(target_arch = "nvptx64"))]
    conditions.iter().rev().fold(0, |all, &holds| all << 1 | u32::from(holds))
}

/// The first lane in which a condition holds, or 32.
#[inline(always)]
pub fn first(conditions: PerLane<bool>) -> u32 {
    ballot(conditions).trailing_zeros()
}

/// Over the whole warp. It wraps.
#[inline(always)]
pub fn sum(values: PerLane<u32>) -> u32 {
    // SAFETY: the callers branch only on what is the same in every lane.
    #[cfg(target_arch = "nvptx64")]
    return unsafe { crate::cuda::warp::sum(values[0]) };
    #[cfg(not(target_arch = "nvptx64"))]
    values.into_iter().fold(0, u32::wrapping_add)
}

#[inline(always)]
pub fn least(values: PerLane<u32>) -> u32 {
    // SAFETY: the callers branch only on what is the same in every lane.
    #[cfg(target_arch = "nvptx64")]
    return unsafe { crate::cuda::warp::least(values[0]) };
    #[cfg(not(target_arch = "nvptx64"))]
    values.into_iter().fold(u32::MAX, u32::min)
}

/// Combines `M` values among the lanes whose numbers differ only in the bits of `LANE_BITS`.
#[inline(always)]
pub fn reduce<const LANE_BITS: u32, const M: usize>(
    mut values: PerLane<[u32; M]>,
    combine: impl Fn(usize, u32, u32) -> u32,
) -> PerLane<[u32; M]> {
    for step in 0..WARP_LANES.ilog2() {
        if LANE_BITS >> step & 1 == 1 {
            let others: [_; M] =
                array::from_fn(|at| shuffle_xor(each(|own, _| values[own][at]), 1 << step));
            values =
                each(|own, _| array::from_fn(|at| combine(at, values[own][at], others[at][own])));
        }
    }
    values
}

/// As [`reduce`] for two neighbouring bits, but each of the four lanes gets only its own quarter of the results.
#[inline(always)]
pub fn reduce_scatter<const LANE_BITS: u32, const M: usize, const QUARTER: usize>(
    mut values: PerLane<[u32; M]>,
    combine: impl Fn(u32, u32) -> u32,
) -> PerLane<[u32; QUARTER]> {
    for step in 0..2 {
        let (distance, kept) = (1 << (LANE_BITS.ilog2() - step), M >> (step + 1));
        let pick = |at: usize, is_own: bool| {
            each(|own, lane| {
                if (lane & distance == 0) == is_own {
                    values[own][at]
                } else {
                    values[own][(kept + at) % M]
                }
            })
        };
        let combined: [_; M] = array::from_fn(|at| {
            let (ours, theirs) = (pick(at, true), pick(at, false));
            let theirs = if at < kept { shuffle_xor(theirs, distance) } else { theirs };
            each(|own, _| if at < kept { combine(ours[own], theirs[own]) } else { 0 })
        });
        values = each(|own, _| array::from_fn(|at| combined[at][own]));
    }
    each(|own, _| array::from_fn(|at| values[own][at]))
}

/// The sum over the lanes before each, and the sum over all. They wrap.
#[inline(always)]
pub fn prefix_sum(values: PerLane<u32>) -> (PerLane<u32>, u32) {
    let mut sums = values;
    for step in 0..WARP_LANES.ilog2() {
        let earlier = shuffle(sums, |lane| lane.wrapping_sub(1 << step));
        sums = each(|own, lane| {
            sums[own].wrapping_add(if lane >> step != 0 { earlier[own] } else { 0 })
        });
    }
    (each(|own, _| sums[own].wrapping_sub(values[own])), shuffle(sums, |_| WARP_LANES - 1)[0])
}

/// Each nibble of `SELECTOR` picks one of the eight bytes of `low` and `high`. With its top bit set, it
/// gives eight copies of that byte's top bit.
#[inline(always)]
pub fn permute<const SELECTOR: u32>(low: u32, high: u32) -> u32 {
    #[cfg(target_arch = "nvptx64")]
    return crate::cuda::arithmetic::permute::<SELECTOR>(low, high);
    #[cfg(not(target_arch = "nvptx64"))]
    {
        let bytes = (u64::from(high) << 32 | u64::from(low)).to_le_bytes();
        u32::from_le_bytes(array::from_fn(|at| {
            let byte = bytes[(SELECTOR >> (4 * at) & 7) as usize];
            if SELECTOR >> (4 * at) & 8 == 0 { byte } else { (byte as i8 >> 7) as u8 }
        }))
    }
}

/// `sum`, plus the products of the four bytes of `a` and `b`.
#[inline(always)]
pub fn dot(a: u32, b: u32, sum: u32) -> u32 {
    #[cfg(target_arch = "nvptx64")]
    return crate::cuda::arithmetic::dot(a, b, sum);
    #[cfg(not(target_arch = "nvptx64"))]
    (0..4).fold(sum, |all, at| all + (a >> (8 * at) & 0xff) * (b >> (8 * at) & 0xff))
}

/// `value`, of which the GPU's compiler then knows nothing.
#[inline(always)]
pub fn opaque(value: u64) -> u64 {
    let halves = [value as u32, (value >> 32) as u32];
    #[cfg(target_arch = "nvptx64")]
    let halves = halves.map(crate::cuda::arithmetic::optimisation_barrier);
    u64::from(halves[1]) << 32 | u64::from(halves[0])
}

/// A loop that the compilers leave as it is.
#[inline(always)]
pub fn rolled(count: u32, mut body: impl FnMut(u32)) {
    #[cfg(target_arch = "nvptx64")]
    let count = crate::cuda::arithmetic::optimisation_barrier(count);
    for index in 0..count {
        #[cfg(target_arch = "nvptx64")]
        crate::cuda::arithmetic::no_unroll();
        body(index);
    }
}
