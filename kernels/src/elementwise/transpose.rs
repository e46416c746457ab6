//! Copies whose two sides have different innermost axes, such as token and dim.

use core::array;

use bytemuck::{Pod, Zeroable};

use crate::movement::{StridedCopy, Tables, Warp};

/// A thread loads a square tile whose rows are one vector each, and stores its columns.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Transpose {
    /// Each of its runs is the first row of a tile.
    pub tiles: StridedCopy,
    /// From one row of a tile to the next, in the source and in the destination.
    pub pitches: [u64; 2],
}

impl Transpose {
    /// `SIDE` elements fill a vector. Unless the SMs are `CAPPED`, there is a thread for each tile.
    #[inline(always)]
    pub fn run<const SIDE: usize, const CAPPED: bool>(
        &self,
        warp: &mut impl Warp,
        tables: &impl Tables,
    ) {
        warp.find_collisions(tables, &self.tiles);
        warp.each_item::<CAPPED>(self.tiles.segments, |lane, tile| {
            let (first, _) = self.tiles.locate(tables, tile);
            if first.bytes == 0 {
                return;
            }
            let mut addresses = [first.src, first.dst];
            let mut next = |side: usize| {
                let address = addresses[side];
                addresses[side] = address.wrapping_add(self.pitches[side]);
                address
            };
            let rows: [_; SIDE] = array::from_fn(|_| lane.load_vector(next(0), true));
            for index in 0..SIDE {
                lane.store_vector(next(1), column(&rows, index), true);
            }
        });
    }
}

#[inline(always)]
fn column<const SIDE: usize>(rows: &[[u32; 4]; SIDE], index: usize) -> [u32; 4] {
    if SIDE == 2 {
        return array::from_fn(|part| rows[part / 2][2 * index + part % 2]);
    }
    let (per_u32, bits) = (SIDE / 4, 128 / SIDE);
    let element = |row: usize| {
        rows[row][index / per_u32] >> (index % per_u32 * bits) & u32::MAX >> (32 - bits)
    };
    array::from_fn(|part| {
        (0..per_u32).fold(0, |packed, at| packed | element(part * per_u32 + at) << (at * bits))
    })
}
