//! Transposes whose rows are not whole, aligned vectors. A warp passes a tile through shared memory
//! element by element, so that its loads run along the source and its stores along the destination.

use core::{array, mem};

use bytemuck::{Pod, Zeroable};

use super::Transpose;
use crate::WARP_LANES;
use crate::common::divisor::Divisor;
use crate::common::simt::opaque;
use crate::movement::{Segment, Tables, Warp};

/// Elements that a lane loads before it stores the first.
const BATCH: usize = 16;

/// Pairs are for the source's innermost axis, and then for the destination's.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct UnalignedTranspose {
    /// Each of its runs is the first element of a tile. Its first two loops go along the two axes.
    pub common: Transpose,
    /// In elements.
    pub extents: [u32; 2],
    /// In tiles, the last of which may be cut short.
    pub tiles: [Divisor; 2],
    /// The log2 of a tile's sides, which are at most [`MAX_SIDE`](Self::MAX_SIDE).
    pub side_bits: [u32; 2],
    /// The tiles that a warp locates at once, one in each lane.
    pub task_tiles: u32,
    pub unused: u32,
}

impl UnalignedTranspose {
    pub const MAX_SIDE: u32 = WARP_LANES;
    /// In a block.
    pub const WARPS: u32 = 8;

    /// From one row of a tile to the next in shared memory. It is an odd number of banks.
    const fn row_bytes(element_bytes: u32) -> u32 {
        Self::MAX_SIDE * element_bytes + 4
    }

    /// The shared memory of one warp.
    pub const fn tile_bytes(element_bytes: u32) -> u32 {
        Self::MAX_SIDE * Self::row_bytes(element_bytes)
    }

    #[inline(always)]
    pub fn run<const BITS: u32>(&self, warp: &mut impl Warp, tables: &impl Tables) {
        let (copy, (own, warps)) = (&self.common.tiles, warp.place());
        warp.find_collisions(tables, copy);
        warp.init_tile(Self::tile_bytes(BITS / 8));
        let mut first = own * self.task_tiles;
        while first < copy.segments {
            let count = (copy.segments - first).min(self.task_tiles);
            warp.each_lane(|lane| {
                let index = lane.index();
                lane.set_segment(match index < count {
                    true => self.locate(tables, first + index),
                    false => Segment::default(),
                });
            });
            for owner in 0..count {
                warp.each_lane(|lane| self.pass::<BITS>(lane, owner, 0));
                warp.each_lane(|lane| self.pass::<BITS>(lane, owner, 1));
            }
            first += warps * self.task_tiles;
        }
    }

    /// A tile's first element. The shape has a byte for each of its sides, and is 0 for a tile
    /// that must be skipped.
    #[inline(always)]
    fn locate(&self, tables: &impl Tables, tile: u32) -> Segment {
        let (run, _) = self.common.tiles.locate(tables, tile);
        let (rest, across) = self.tiles[0].div_rem(self.common.tiles.first_run + tile);
        let places = [across, self.tiles[1].div_rem(rest).1];
        let [width, height] = [0, 1].map(|axis| {
            let bits = self.side_bits[axis];
            (self.extents[axis] - (places[axis] << bits)).min(1 << bits)
        });
        let shape = if run.bytes == 0 { 0 } else { width | height << 8 };
        Segment { src: run.src, dst: run.dst, shape }
    }

    /// Loads the tile of lane `owner` for `side` 0, and stores it for 1.
    #[inline(always)]
    fn pass<const BITS: u32>(&self, lane: &mut impl Warp, owner: u32, side: usize) {
        let Segment { src, dst, shape } = lane.segment_of(owner);
        let (sides, bits) = ([shape & 0xff, shape >> 8], self.side_bits[side]);
        let (row, column) = (lane.index() >> bits, lane.index() & ((1 << bits) - 1));
        let (step, pitch) = (WARP_LANES >> bits, self.common.pitches[side]);
        let rows = if column < sides[side] { sides[1 - side] } else { 0 };
        // The lane has every `step`th row from its own.
        let count = (rows + step - 1).saturating_sub(row) >> (WARP_LANES.ilog2() - bits);
        let within = pitch.wrapping_mul(row.into()).wrapping_add((column * BITS / 8).into());
        let mut address = [src, dst][side].wrapping_add(within);
        let in_tile = [BITS / 8, Self::row_bytes(BITS / 8)];
        let mut offset = column * in_tile[side] + row * in_tile[1 - side];
        let mut next_address = || {
            // Or else each element of a batch would keep its own address through the loop.
            let next = opaque(address.wrapping_add(pitch.wrapping_mul(step.into())));
            mem::replace(&mut address, next)
        };
        let mut next_offset = || {
            let next = opaque((offset + step * in_tile[1 - side]).into()) as u32;
            mem::replace(&mut offset, next)
        };
        let mut done = 0;
        while done * step < sides[1 - side] {
            let left = count.saturating_sub(done);
            let exists = |at: usize| (at as u32) < left;
            // Each pass waits for the one before to finish with the tile.
            if side == 1 {
                lane.sync();
            }
            let elements: [u32; BATCH] = array::from_fn(|at| match side {
                0 => lane.load::<BITS>(next_address(), exists(at)),
                _ => lane.load_from_tile::<BITS>(next_offset(), exists(at)),
            });
            // Here that also stops ptxas from storing each element before it loads the next.
            if side == 0 {
                lane.sync();
            }
            let _: [(); BATCH] = array::from_fn(|at| match side {
                0 => lane.store_in_tile::<BITS>(next_offset(), elements[at], exists(at)),
                _ => lane.store::<BITS>(next_address(), elements[at], exists(at)),
            });
            done += BATCH as u32;
        }
    }
}
