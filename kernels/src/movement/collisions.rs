//! Finds ids on the device that are written twice, or both read and written.
//!
//! The ids go into a hash table with linear probing, whose cells hold their places in the lists.
//! It is never cleared, so it needs no launch of its own: what a cell holds is looked up in the
//! lists, and counts only if that id belongs near this cell. A cell that counts is never changed.

use bytemuck::{Pod, Zeroable};

use super::Tables;
use crate::common::fault::Fault;
use crate::common::table::Table;

/// An id lies within this many cells of its hash. With three cells in four free, about one id in
/// a billion finds no room there, and is compared with all others instead.
const PROBES: u32 = 32;
const GOLDEN_RATIO: u32 = 0x9E37_79B9;
/// Stands for an id whose pair is skipped.
const SKIPPED: u32 = u32::MAX;

/// Arrays of two hold the source, then the destination.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Collisions {
    pub ids: [Table; 2],
    /// Holds the address of the cells.
    pub cells: Table,
    pub id_bytes: [u32; 2],
    pub limits: [u32; 2],
    pub pairs: u32,
    /// The ids to look at: none, the destinations, or those and then the sources.
    pub entries: u32,
    pub padding_id: i32,
    /// The log2 of the number of cells.
    pub cell_bits: u32,
}

impl Collisions {
    pub const fn cell_bits_for(entries: u32) -> u32 {
        (4 * entries as u64 + PROBES as u64).next_power_of_two().ilog2()
    }

    /// Looks at the share of thread `thread` out of `threads`.
    #[inline(always)]
    pub fn find(&self, tables: &impl Tables, (mut entry, threads): (u32, u32)) {
        while entry < self.entries {
            core::hint::cold_path();
            let (cells, id) = (tables.read_u64(self.cells, 0), self.id(tables, entry));
            if id != SKIPPED {
                self.insert(tables, cells, entry, id);
            }
            entry += threads;
        }
    }

    /// `entry` may be any number, as a cell may hold.
    #[inline(always)]
    fn id(&self, tables: &impl Tables, entry: u32) -> u32 {
        let (exists, is_source) = (entry < self.entries, entry >= self.pairs);
        let position = if is_source { entry.wrapping_sub(self.pairs) } else { entry };
        let [src, dst] = [0, 1].map(|side| {
            let (table, is_wide) = (self.ids[side], self.id_bytes[side] == 8);
            let first = position << u32::from(is_wide);
            let low = tables.read_u32_if(table, first, exists);
            let high = tables.read_u32_if(table, first | 1, exists & is_wide);
            if (low < self.limits[side]) & (high == 0) { low } else { SKIPPED }
        });
        let moves = exists & (src != SKIPPED) & (dst != SKIPPED) & (dst != self.padding_id as u32);
        match (moves, is_source) {
            (false, _) => SKIPPED,
            (true, true) => src,
            (true, false) => dst,
        }
    }

    #[inline(always)]
    fn hash(&self, id: u32) -> u32 {
        ((u64::from(id.wrapping_mul(GOLDEN_RATIO)) << self.cell_bits) >> 32) as u32
    }

    /// Entries with one id probe the same cells, and so all stop at the one that the first took.
    #[inline(always)]
    fn insert(&self, tables: &impl Tables, cells: u64, entry: u32, id: u32) {
        let mask = u32::MAX >> (32 - self.cell_bits);
        let (mut probe, mut expected) = (0, entry);
        while probe < PROBES {
            let cell = self.hash(id).wrapping_add(probe) & mask;
            // Else memory that holds one value throughout would fill an id's cells with it.
            let salt = !cell.wrapping_mul(GOLDEN_RATIO);
            let address = cells + 4 * u64::from(cell);
            let found = tables.compare_and_swap(address, expected ^ salt, entry ^ salt) ^ salt;
            if found == expected || found == entry {
                return;
            }
            let other = self.id(tables, found);
            if other == id {
                return self.report(tables, [entry, found], id);
            }
            let is_taken = other != SKIPPED && cell.wrapping_sub(self.hash(other)) & mask < PROBES;
            (probe, expected) = if is_taken { (probe + 1, entry) } else { (probe, found) };
        }
        let mut other = 0;
        while other < self.entries {
            if other != entry && self.id(tables, other) == id {
                self.report(tables, [entry, other], id);
            }
            other += 1;
        }
    }

    /// Two sources may share an id.
    #[inline(always)]
    fn report(&self, tables: &impl Tables, [a, b]: [u32; 2], id: u32) {
        let (writer, other) = (a.min(b), a.max(b));
        if writer < self.pairs {
            let is_read = other >= self.pairs;
            let other = if is_read { other - self.pairs } else { other };
            let value = i64::from(other) << 32 | i64::from(id);
            let kind = if is_read { Fault::READ_AND_WRITTEN } else { Fault::WRITTEN_TWICE };
            tables.report(Fault { value, position: writer, kind });
        }
    }
}

#[cfg(test)]
mod tests {
    extern crate std;
    use core::cell::{Cell, RefCell};
    use std::vec::Vec;

    use super::*;

    struct Lists {
        ids: [Vec<u32>; 2],
        cells: RefCell<Vec<u32>>,
        reported: Cell<bool>,
        swaps: Cell<u32>,
    }

    impl Tables for Lists {
        fn read_u64(&self, _: Table, _: u32) -> u64 {
            0
        }

        fn read_u64_pair(&self, _: Table, _: u32) -> [u64; 2] {
            unreachable!()
        }

        fn read_u32(&self, table: Table, index: u32) -> u32 {
            self.ids[table.address(0) as usize][index as usize]
        }

        fn compare_and_swap(&self, address: u64, expected: u32, new: u32) -> u32 {
            self.swaps.update(|swaps| swaps + 1);
            let cell = &mut self.cells.borrow_mut()[address as usize / 4];
            core::mem::replace(cell, if *cell == expected { new } else { *cell })
        }

        fn report(&self, _: Fault) {
            self.reported.set(true);
        }
    }

    /// With 2^5 cells, most ids find no room. Each run starts on the cells that the last one left.
    #[test]
    fn agrees_with_comparing_every_two_ids_whatever_the_cells_hold() {
        const PAIRS: u32 = 40;
        const LIMIT: u32 = 2000;
        for cell_bits in [5, 6, Collisions::cell_bits_for(2 * PAIRS)] {
            let (mut cells, mut state, mut collided) = (std::vec![0; 1 << cell_bits], 1u32, 0);
            for run in 0..1000 {
                let mut random = |_| {
                    state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
                    (state >> 8) % (LIMIT + 100)
                };
                let ids = [(); 2].map(|()| Vec::from_iter((0..PAIRS).map(&mut random)));
                let (padding_id, reads) = (ids[1][0], run % 2 == 1);
                let moves =
                    |&(&src, &dst): &(&u32, &u32)| src.max(dst) < LIMIT && dst != padding_id;
                let pairs = Vec::from_iter(ids[0].iter().zip(&ids[1]).filter(moves));
                let expected = pairs.iter().any(|(_, written)| {
                    pairs.iter().filter(|(_, dst)| dst == written).count() > 1
                        || reads && pairs.iter().any(|(src, _)| src == written)
                });
                let lists =
                    Lists { ids, cells: cells.into(), reported: false.into(), swaps: 0.into() };
                let collisions = Collisions {
                    ids: [0, 1].map(Table::foreign),
                    cells: Table::own(0),
                    id_bytes: [4; 2],
                    limits: [LIMIT; 2],
                    pairs: PAIRS,
                    entries: PAIRS << u32::from(reads),
                    padding_id: padding_id as i32,
                    cell_bits,
                };
                (0..7).for_each(|thread| collisions.find(&lists, ((thread + run) % 7, 7)));
                assert_eq!(lists.reported.get(), expected, "run {run} on 2^{cell_bits} cells");
                let has_room = cell_bits == Collisions::cell_bits_for(2 * PAIRS);
                assert!(
                    !has_room || lists.swaps.get() <= 3 * collisions.entries,
                    "run {run}: {:?}",
                    lists.swaps
                );
                (cells, collided) = (lists.cells.into_inner(), collided + u32::from(expected));
            }
            assert!((200..800).contains(&collided), "{collided}");
        }
    }
}
