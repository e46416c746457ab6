//! Masks as bits in accumulator order.
//!
//! Of each eight keys, a lane holds the scores of two: `2 × (lane % 4)` and the next. Its u32 for a
//! row has a bit for each of its scores in 128 keys.

use core::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::WorkTile;
use crate::common::divisor::Divisor;

/// A tile of a packed mask.
pub const MASK_KEYS: u32 = 128;
pub const MASK_ROWS: u32 = 64;

/// A dense mask in the workspace, with the window and the lengths folded in.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct PackedMask {
    /// Four u32s for each [batch, head, key tile, row].
    pub bits: u64,
    /// A byte for each [batch, head, key tile, row tile]: whether anything in it is visible.
    pub flags: u64,
    pub key_tiles: Divisor,
    /// Padded to whole work tiles.
    pub row_tiles: Divisor,
    /// 1 if all heads share the mask.
    pub heads: Divisor,
    pub unused: u32,
}

impl PackedMask {
    #[inline(always)]
    fn row_index(&self, work: &WorkTile, key_tile: u32, row: u32) -> u64 {
        let rows = self.row_tiles.get() * MASK_ROWS;
        let head = work.batch * self.heads.get() + work.head.min(self.heads.get() - 1);
        u64::from(head * self.key_tiles.get() + key_tile) * u64::from(rows) + u64::from(row)
    }

    #[inline(always)]
    pub fn bits_at(&self, work: &WorkTile, key_tile: u32, row: u32) -> u64 {
        self.bits + self.row_index(work, key_tile, row) * u64::from(MASK_KEYS / 8)
    }

    #[inline(always)]
    pub fn flag_at(&self, work: &WorkTile, key_tile: u32, row: u32) -> u64 {
        self.flags + self.row_index(work, key_tile, row) / u64::from(MASK_ROWS)
    }

    /// Whether any of the work tile's `rows` sees a key of this tile.
    ///
    /// # Safety
    /// The mask has been packed, and has this tile.
    #[cfg(target_arch = "nvptx64")]
    #[inline(always)]
    pub unsafe fn is_visible(&self, work: &WorkTile, rows: u32, key_tile: u32) -> bool {
        let first = self.flag_at(work, key_tile, work.first_row);
        // SAFETY: the same contract.
        let flag = |tile| unsafe { crate::cuda::memory::load::<8>(first + u64::from(tile), true) };
        (0..rows / MASK_ROWS).fold(0, |any, tile| any | flag(tile)) != 0
    }
}

/// The low `count` bits, or all of them.
#[inline(always)]
pub(super) fn ones(count: u32) -> u32 {
    !u32::MAX.unbounded_shl(count)
}

/// A lane's u32 for a row that sees `visible`, in the 128 keys from `first_key`.
#[inline(always)]
pub fn range_bits(lane: u32, first_key: u32, visible: Range<u32>) -> u32 {
    let scores_before = |key: u32| {
        let column = key.saturating_sub(first_key);
        column / 8 * 2 + (column % 8).saturating_sub(lane % 4 * 2).min(2)
    };
    ones(scores_before(visible.end)) & !ones(scores_before(visible.start))
}

/// Deals a bit for each of 32 keys out into a byte for each lane of a row.
#[inline(always)]
pub fn bits_by_lane(keys: u32) -> [u32; 4] {
    // The product gathers the low two bits of each byte in the top byte.
    [0, 1, 2, 3].map(|lane| (keys >> (2 * lane) & 0x0303_0303).wrapping_mul(0x0104_1040) >> 24)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::common::tile::accumulator_place;

    /// The key that a bit stands for.
    fn key_of(lane: u32, bit: u32) -> u32 {
        accumulator_place(lane, bit / 2 * 4 + bit % 2).1
    }

    #[test]
    fn range_bits_follow_the_accumulators() {
        for (start, end, lane) in (0..150 * 150 * 4).map(|n| (n % 150, n / 150 % 150, n / 22_500)) {
            let bit = |bit| u32::from((start..end).contains(&(10 + key_of(lane, bit)))) << bit;
            assert_eq!(range_bits(lane, 10, start..end), (0..32).map(bit).sum());
        }
    }

    #[test]
    fn dealt_bits_follow_the_accumulators() {
        for keys in (0..10_000u32).map(|n| n.wrapping_mul(0x9E37_79B9)).chain([u32::MAX]) {
            let byte = |lane| (0..8).map(|bit| (keys >> key_of(lane, bit) & 1) << bit).sum::<u32>();
            assert_eq!(bits_by_lane(keys), [0, 1, 2, 3].map(byte));
        }
    }

    #[test]
    fn the_packed_mask_has_rows_within_key_tiles_within_heads_within_sequences() {
        let [heads, key_tiles, row_tiles] = [2, 5, 3].map(Divisor::new);
        let mask = PackedMask { bits: 7, flags: 1 << 40, key_tiles, row_tiles, heads, unused: 0 };
        let shared = PackedMask { heads: Divisor::new(1), ..mask };
        for index in 0..4 * 2 * 5 * 192 {
            let [batch, head, tile, row] =
                [index / 1920, index / 960 % 2, index / 192 % 5, index % 192];
            let work = WorkTile { batch, head, ..WorkTile::default() };
            assert_eq!(mask.bits_at(&work, tile, row), 7 + 16 * u64::from(index));
            assert_eq!(mask.flag_at(&work, tile, row), (1 << 40) + u64::from(index) / 64);
            let in_shared = batch * 960 + index % 960;
            assert_eq!(shared.bits_at(&work, tile, row), 7 + 16 * u64::from(in_shared));
        }
    }
}
