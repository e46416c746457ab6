//! Lossless tiles that do not shrink. Each is stored whole, and runs on from its room into its overflow.

use core::array::from_fn;

use super::global::Global;
use super::header::Field;
use super::locate::{Packing, Tile};
use super::plain::Rows;
use super::spill::{self, Spill};
use super::stored::{Planes, offset};
use super::{element_bytes, lossless, overflow_bytes};
use crate::common::simt::{PerLane, each};
use crate::movement::Tables;

impl Packing {
    #[inline(always)]
    fn spill_area(&self, tile: &Tile) -> (Spill, u32) {
        self.spill.of(tile.of.packed_id, tile.index)
    }

    #[inline(always)]
    pub(super) fn wipe_overflow<const TYPE: u32>(
        &self,
        memory: &mut impl Global,
        tables: &impl Tables,
        tile: &Tile,
    ) {
        let (area, owner) = self.spill_area(tile);
        match self.spill.owners {
            0 => spill::zero(memory, self.overflow::<TYPE>(tile), overflow_bytes(TYPE)),
            _ => area.release(memory, tables, owner),
        }
    }

    /// Writes what lies past the tile's room, and gives all its bytes.
    #[inline(always)]
    pub(super) fn write_overflow<const TYPE: u32>(
        &self,
        memory: &mut impl Global,
        tables: &impl Tables,
        tile: &Tile,
        rows: &PerLane<Rows>,
    ) -> Planes {
        let (area, owner) = self.spill_area(tile);
        let overflow = match self.spill.owners {
            0 => Some(self.overflow::<TYPE>(tile)),
            _ => area.claim(tables, owner),
        };
        if overflow.is_none() {
            tables
                .report(Field::fault([Field::Room as u32, tile.of.packed_id, 0], tile.of.position));
        }
        each(|own, lane| {
            from_fn(|plane| {
                let vector = match (element_bytes(TYPE), plane) {
                    (2, _) => rows[own][plane],
                    (_, 0..2) => from_fn(|word| rows[own][2 * plane + word / 2][word % 2]),
                    _ => [0; 4],
                };
                if let Some((offset, exists)) = in_overflow::<TYPE>(lane, plane) {
                    memory.write_vector(
                        overflow.unwrap_or(0) + offset,
                        vector,
                        exists & overflow.is_some(),
                    );
                }
                vector
            })
        })
    }

    /// Adds the tile's overflow to the `planes` of its room. Also says if there was one.
    #[inline(always)]
    pub(super) fn read_overflow<const TYPE: u32>(
        &self,
        memory: &mut impl Global,
        tables: &impl Tables,
        tile: &Tile,
        planes: &Planes,
    ) -> (Planes, bool) {
        let (area, owner) = self.spill_area(tile);
        let overflow = match self.spill.owners {
            0 => self.overflow::<TYPE>(tile),
            _ => area.find(tables, owner).unwrap_or(0),
        };
        let whole = each(|own, lane| {
            from_fn(|plane| {
                let rest = match in_overflow::<TYPE>(lane, plane) {
                    Some((offset, exists)) => {
                        memory.read_vector(overflow + offset, exists & (overflow != 0))
                    }
                    None => [0; 4],
                };
                from_fn(|at| planes[own][plane][at] | rest[at])
            })
        });
        (whole, overflow != 0)
    }
}

/// The elements of a tile that is stored whole.
#[inline(always)]
pub fn rows_of<const TYPE: u32>(planes: &Planes) -> PerLane<Rows> {
    each(|own, _| match element_bytes(TYPE) {
        2 => planes[own],
        _ => from_fn(|row| {
            from_fn(|at| if at < 2 { planes[own][row / 2][row % 2 * 2 + at] } else { 0 })
        }),
    })
}

/// Where a lane's vector lies in the overflow, and whether it does. None if no lane's does.
#[inline(always)]
fn in_overflow<const TYPE: u32>(lane: u32, plane: usize) -> Option<(u64, bool)> {
    let room = lossless::tile_bytes(TYPE);
    let is_used = offset(0, plane + 1) > room && (plane as u32) < 2 * element_bytes(TYPE);
    is_used.then(|| (offset(lane, plane).saturating_sub(room).into(), offset(lane, plane) >= room))
}
