//! A pool's spill area, which its blocks share for the overflows of tiles that do not shrink.
//!
//! It is a hash table with linear probing. Each entry has an owner, which is 0 if it is free. Entries
//! are found by their owners, so a block's own bytes do not depend on which it got.

use core::array::from_fn;

use bytemuck::{Pod, Zeroable};

use super::global::Global;
use crate::WARP_LANES;
use crate::common::simt::{PerLane, any, each, first, shuffle};
use crate::movement::Tables;

const GOLDEN_RATIO: u32 = 0x9E37_79B9;
/// A lane looks at this many owners in a row.
const GROUP: u32 = 4;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Spill {
    /// 0 if each block has room for all its overflows.
    pub owners: u64,
    pub entries: u64,
    /// A multiple of [`Spill::GROUP`].
    pub count: u32,
    pub entry_bytes: u32,
}

impl Spill {
    pub const GROUP: u32 = GROUP;

    /// The owner of a tile's overflow.
    #[inline(always)]
    pub fn owner(block: u32, block_tiles: u32, tile: u32) -> u32 {
        block * block_tiles + tile + 1
    }

    #[inline(always)]
    pub(super) fn address(&self, entry: u32) -> u64 {
        self.entries + u64::from(entry) * u64::from(self.entry_bytes)
    }

    #[inline(always)]
    fn owner_address(&self, entry: u32) -> u64 {
        self.owners + 4 * u64::from(entry)
    }

    /// Each lane's first entry that `owner` may have, and a bit for each of its entries that `holder` has.
    #[inline(always)]
    fn probe(&self, tables: &impl Tables, owner: u32, holder: u32) -> PerLane<[u32; 2]> {
        let groups = self.count / GROUP;
        let start =
            ((u64::from(owner.wrapping_mul(GOLDEN_RATIO)) * u64::from(groups)) >> 32) as u32;
        each(|_, lane| {
            let (group, exists) = (start + lane, lane < groups);
            let entry = GROUP * if group < groups { group } else { group - groups };
            let found: [_; GROUP as usize] =
                from_fn(|at| tables.read_shared(self.owner_address(entry + at as u32), exists));
            [
                entry,
                (0..GROUP).fold(0, |all, at| {
                    all | u32::from(exists & (found[at as usize] == holder)) << at
                }),
            ]
        })
    }

    #[inline(always)]
    pub(super) fn find(&self, tables: &impl Tables, owner: u32) -> Option<u32> {
        earliest(&self.probe(tables, owner, owner)).map(|(_, entry)| entry)
    }

    /// The entry that `owner` has, or else a free one, which it takes.
    #[inline(always)]
    pub(super) fn claim(&self, tables: &impl Tables, owner: u32) -> Option<u32> {
        if let Some(entry) = self.find(tables, owner) {
            return Some(entry);
        }
        let mut free = self.probe(tables, owner, 0);
        loop {
            let (finder, entry) = earliest(&free)?;
            let is_won = each(|own, lane| {
                free[own][1] &= free[own][1].wrapping_sub((lane == finder).into());
                tables.swap_if(self.owner_address(entry), 0, owner, lane == finder)
            });
            if any(is_won) {
                // The entry's last owner zeroed it, and that must not land after this one's bytes.
                tables.fence();
                return Some(entry);
            }
        }
    }

    /// Zeroes the entry that `owner` has, if there is one, and frees it.
    #[inline(always)]
    pub(super) fn release(&self, memory: &mut impl Global, tables: &impl Tables, owner: u32) {
        let Some(entry) = self.find(tables, owner) else { return };
        zero(memory, self.address(entry), self.entry_bytes);
        tables.fence();
        each(|_, lane| tables.swap_if(self.owner_address(entry), owner, 0, lane == 0));
    }
}

/// The first lane that has found an entry, and that entry.
#[inline(always)]
fn earliest(found: &PerLane<[u32; 2]>) -> Option<(u32, u32)> {
    let lane = first(each(|own, _| found[own][1] != 0));
    let entries = each(|own, _| found[own][0] + found[own][1].trailing_zeros());
    (lane < WARP_LANES).then_some((lane, shuffle(entries, |_| lane)[0]))
}

/// An overflow, which has under 1 KiB.
#[inline(always)]
pub fn zero(memory: &mut impl Global, overflow: u64, bytes: u32) {
    each(|_, lane| {
        [16 * lane, 512 + 16 * lane]
            .map(|at| memory.write_vector(overflow + u64::from(at), [0; 4], at < bytes))
    });
}
