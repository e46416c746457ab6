//! How tiles lie in shared memory and in registers. The tensor-core kernels share it.
//!
//! A tile is cut into *swizzle atoms* of 64 columns of 16 bits. An atom's rows take 128 bytes each, in
//! eight 16-byte *chunks* whose order depends on the row: the tensor maps' 128-byte swizzle.

use bytemuck::{Pod, Zeroable};

pub const ATOM_COLUMNS: u32 = 64;
pub const ROW_BYTES: u32 = 128;
pub const CHUNK_BYTES: u32 = 16;
/// Rows of an accumulator that one warp holds, and that a warpgroup holds.
pub const WARP_ROWS: u32 = 16;
pub const WARPGROUP_ROWS: u32 = 64;
pub const WARPGROUP_THREADS: u32 = 128;
/// Through these a warp turns accumulators into whole rows.
pub const STAGING_BYTES: u32 = WARP_ROWS * ROW_BYTES;

/// A `CUtensorMap`. The build aligns a Hopper kernel's first parameter for it.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct TensorMap(pub [u64; 16]);

pub const TENSOR_MAP_BYTES: u64 = size_of::<TensorMap>() as u64;

/// The offset of a chunk in a tile of `rows` rows. Chunks are numbered across the atoms.
#[inline(always)]
pub const fn swizzled(rows: u32, row: u32, chunk: u32) -> u32 {
    (chunk / 8 * rows + row) * ROW_BYTES + ((chunk ^ row) % 8) * CHUNK_BYTES
}

/// The row and column of a lane's accumulator register, within its warp's 16 rows.
#[inline(always)]
pub const fn accumulator_place(lane: u32, register: u32) -> (u32, u32) {
    (lane / 4 + register / 2 % 2 * 8, register / 4 * 8 + lane % 4 * 2 + register % 2)
}

/// The row and chunk that a lane points `ldmatrix` at, for a 16 × 16 left operand, or for a right
/// operand whose rows are summed over.
#[inline(always)]
pub const fn left_operand_place(lane: u32) -> (u32, u32) {
    (lane % 16, lane / 16)
}

/// The same for a right operand whose columns are summed over.
#[inline(always)]
pub const fn right_operand_place(lane: u32) -> (u32, u32) {
    (lane % 8 + lane / 16 * 8, lane / 8 % 2)
}

/// Tells `wgmma` where an operand lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Descriptor(pub u32);

impl Descriptor {
    pub const LAYOUT: u32 = Self::layout(8 * ROW_BYTES);

    /// The upper u32, for the swizzle of 128 bytes and this distance between groups of eight rows.
    #[inline(always)]
    pub const fn layout(pitch: u32) -> u32 {
        (pitch / CHUNK_BYTES) | 1 << 30
    }

    /// `address` is the first byte of a tile of `rows` rows, or of a later group of eight rows.
    #[inline(always)]
    pub const fn new(address: u32, rows: u32) -> Self {
        // In a cluster, the upper bits of an address are its block's rank.
        Self((address % (1 << 18) / CHUNK_BYTES) | (rows * ROW_BYTES / CHUNK_BYTES) << 16)
    }

    #[inline(always)]
    pub const fn offset(self, bytes: u32) -> Self {
        Self(self.0 + bytes / CHUNK_BYTES)
    }

    /// Columns `16 × step` onwards, in a tile of `rows` rows.
    #[inline(always)]
    pub const fn columns(self, rows: u32, step: u32) -> Self {
        self.offset(swizzled(rows, 0, 2 * step))
    }

    /// Rows `16 × step` onwards.
    #[inline(always)]
    pub const fn rows(self, step: u32) -> Self {
        self.offset(step * 16 * ROW_BYTES)
    }
}

#[cfg(test)]
mod tests {
    extern crate std;
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn the_swizzle_is_the_hardwares_and_fills_the_tile() {
        let mut seen = BTreeSet::new();
        for (row, chunk) in (0..64).flat_map(|row| (0..32).map(move |chunk| (row, chunk))) {
            let plain = (chunk / 8 * 64 + row) * 128 + chunk % 8 * 16;
            assert_eq!(swizzled(64, row, chunk), plain ^ (plain >> 7 & 7) << 4);
            seen.insert(swizzled(64, row, chunk));
        }
        assert!(seen.into_iter().eq((0..64 * 512).step_by(16)));
    }

    #[test]
    fn no_matrix_load_has_a_bank_conflict() {
        for place in [left_operand_place, right_operand_place] {
            for (first_chunk, matrix) in (0..8).flat_map(|step| (0..4).map(move |m| (2 * step, m)))
            {
                let bank = |(row, chunk)| swizzled(64, row, first_chunk + chunk) % 128;
                let banks: BTreeSet<_> =
                    (8 * matrix..8 * matrix + 8).map(place).map(bank).collect();
                assert_eq!(banks.len(), 8);
            }
        }
    }

    /// The row and column of the first of the two elements in a lane's `register` after `ldmatrix`.
    fn loaded(place: fn(u32) -> (u32, u32), lane: u32, register: u32) -> (u32, u32) {
        let (row, chunk) = place(8 * register + lane / 4);
        (row, 8 * chunk + lane % 4 * 2)
    }

    #[test]
    fn fragments_are_those_of_mma() {
        let mut covered = BTreeSet::new();
        for (lane, register) in (0..32).flat_map(|lane| (0..4).map(move |index| (lane, index))) {
            let (group, pair) = (lane / 4, lane % 4 * 2);
            let left = (group + register % 2 * 8, pair + register / 2 * 8);
            assert_eq!(loaded(left_operand_place, lane, register), left);
            let right = (group + register / 2 * 8, pair + register % 2 * 8);
            assert_eq!(loaded(right_operand_place, lane, register), right);
            // So scores become a left operand without leaving their lane.
            assert_eq!(accumulator_place(lane, 2 * register), left);
            covered.extend([0, 1].map(|next| accumulator_place(lane, 2 * register + next)));
        }
        assert_eq!(covered.len(), 16 * 16);
    }

    #[test]
    fn descriptors_step_through_atoms() {
        let first = Descriptor::new(2048, 128);
        assert_eq!(first.0, 128 | 1024 << 16);
        assert_eq!([1, 4, 5].map(|step| first.columns(128, step).0 - first.0), [2, 1024, 1026]);
        assert_eq!(first.rows(3).0 - first.0, 384);
    }

    #[test]
    fn constants_are_those_of_the_ptx_manual() {
        assert_eq!((Descriptor::LAYOUT, STAGING_BYTES), (0x4000_0040, 2048));
    }
}
