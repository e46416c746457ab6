//! A tile's bytes as a packed block has them, and their checksum.

use core::array::from_fn;

use super::global::{Global, Vector};
use super::{MAX_TILE_BYTES, OVERFLOWS};
use crate::common::simt::{PerLane, each, sum};

const STEP: u32 = 0x9E37_79B9;
const FIRST_WEIGHT: u32 = 0x7F4A_7C15;
const MIXER: u64 = 0xBF58_476D_1CE4_E5B9;

/// A vector for each lane of each 512 bytes, with zeros past the tile's end. Whole vectors cross the
/// link best, and all can be asked for at once.
pub type Planes = PerLane<[Vector; 4]>;

/// Of a lane's vector, in its tile.
#[inline(always)]
pub fn offset(lane: u32, plane: usize) -> u32 {
    512 * plane as u32 + 16 * lane
}

/// The `bytes` of a tile that has at most `most`, which is known when the kernel is compiled.
#[inline(always)]
pub fn read(memory: &mut impl Global, tile: u64, [bytes, most]: [u32; 2]) -> Planes {
    each(|_, lane| {
        from_fn(|plane| match offset(0, plane) < most {
            true => memory
                .read_vector(tile + u64::from(offset(lane, plane)), offset(lane, plane) < bytes),
            false => [0; 4],
        })
    })
}

#[inline(always)]
pub fn write(memory: &mut impl Global, tile: u64, [bytes, most]: [u32; 2], planes: &Planes) {
    each(|own, lane| {
        for plane in 0..most.div_ceil(512) as usize {
            let offset = offset(lane, plane);
            memory.write_vector(tile + u64::from(offset), planes[own][plane], offset < bytes);
        }
    });
}

#[inline(always)]
fn weighted(offset: u32, word: u32) -> u64 {
    u64::from(offset.wrapping_mul(STEP).wrapping_add(FIRST_WEIGHT)) * u64::from(word)
}

#[inline(always)]
fn mixed(total: u64) -> u32 {
    (total.wrapping_mul(MIXER) >> 32) as u32 & !OVERFLOWS
}

/// Each lane's word of `context` counts as if it followed the largest tile.
#[inline(always)]
pub fn checksum(planes: &Planes, context: PerLane<u32>) -> u32 {
    let sums = each(|own, lane| {
        (0..16).fold(weighted(MAX_TILE_BYTES + 4 * lane, context[own]), |all, at| {
            all.wrapping_add(weighted(
                offset(lane, at / 4) + at as u32 % 4 * 4,
                planes[own][at / 4][at % 4],
            ))
        })
    });
    let part = |shift: u32| {
        u64::from(sum(each(|own, _| (sums[own] >> shift) as u32 & 0x3f_ffff))) << shift
    };
    mixed(part(0).wrapping_add(part(22)).wrapping_add(part(44)))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A flip adds or takes a fixed amount. Unless its top 31 bits are all equal, that changes those of any sum.
    #[test]
    fn every_flipped_bit_changes_the_checksum() {
        for offset in (0..MAX_TILE_BYTES + 128).step_by(4) {
            for bit in 0..32 {
                let change = mixed(weighted(offset, 1 << bit));
                assert!(change != 0 && change != !OVERFLOWS, "bit {bit} at {offset}");
            }
        }
    }
}
