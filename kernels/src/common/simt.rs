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

/// Each lane gets the value of lane `from(lane) % 32`.
#[inline(always)]
pub fn shuffle(values: PerLane<u32>, from: impl Fn(u32) -> u32) -> PerLane<u32> {
    // SAFETY: the callers branch only on what is the same in every lane.
    #[cfg(target_arch = "nvptx64")]
    return each(|own, lane| unsafe { crate::cuda::warp::shuffle(values[own], from(lane)) });
    #[cfg(not(target_arch = "nvptx64"))]
    each(|_, lane| values[(from(lane) % WARP_LANES) as usize])
}

#[inline(always)]
pub fn any(conditions: PerLane<bool>) -> bool {
    // SAFETY: the callers branch only on what is the same in every lane.
    #[cfg(target_arch = "nvptx64")]
    return unsafe { crate::cuda::warp::any(conditions[0]) };
    #[cfg(not(target_arch = "nvptx64"))]
    conditions.contains(&true)
}

/// The first lane in which a condition holds, or 32.
#[inline(always)]
pub fn first(conditions: PerLane<bool>) -> u32 {
    // SAFETY: the callers branch only on what is the same in every lane.
    #[cfg(target_arch = "nvptx64")]
    return unsafe { crate::cuda::warp::ballot(conditions[0]) }.trailing_zeros();
    #[cfg(not(target_arch = "nvptx64"))]
    {
        conditions.iter().take_while(|&&holds| !holds).count() as u32
    }
}

/// Combines `M` values among the lanes whose numbers differ only in the bits of `LANE_BITS`.
#[inline(always)]
pub fn reduce<const LANE_BITS: u32, const M: usize>(
    mut values: PerLane<[u32; M]>,
    combine: impl Fn(usize, u32, u32) -> u32,
) -> PerLane<[u32; M]> {
    for step in 0..WARP_LANES.ilog2() {
        if LANE_BITS >> step & 1 == 1 {
            let others: [_; M] = array::from_fn(|at| {
                shuffle(each(|own, _| values[own][at]), |lane| lane ^ 1 << step)
            });
            values =
                each(|own, _| array::from_fn(|at| combine(at, values[own][at], others[at][own])));
        }
    }
    values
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

/// Each nibble of `SELECTOR` picks one of the eight bytes of `low` and `high`.
#[inline(always)]
pub fn permute<const SELECTOR: u32>(low: u32, high: u32) -> u32 {
    #[cfg(target_arch = "nvptx64")]
    return crate::cuda::arithmetic::permute::<SELECTOR>(low, high);
    #[cfg(not(target_arch = "nvptx64"))]
    {
        let bytes = (u64::from(high) << 32 | u64::from(low)).to_le_bytes();
        u32::from_le_bytes(array::from_fn(|at| bytes[(SELECTOR >> (4 * at) & 7) as usize]))
    }
}
