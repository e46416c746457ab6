//! A spill area, for the overflows of tiles that do not shrink. A pool's blocks share one, or each
//! ends with its own.
//!
//! It is a hash table with linear probing. Each entry has an owner, and is free unless that is a
//! tile's. Entries are found by their owners, so a block's own bytes do not depend on which it got.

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
    /// What a block's id adds to both, which is 0 if the blocks share the area.
    pub block_stride: u64,
    /// A multiple of [`Spill::GROUP`].
    pub count: u32,
    pub entry_bytes: u32,
    /// The owner of block 0's first tile, and what a block's id adds to it.
    pub first_owner: u32,
    pub owner_stride: u32,
    /// How many tiles may own an entry.
    pub tiles: u32,
    pub padding: u32,
}

impl Spill {
    pub const GROUP: u32 = GROUP;

    /// The area that a block uses, and the owner of its tile's overflow.
    #[inline(always)]
    pub(super) fn of(&self, block: u32, tile: u32) -> (Self, u32) {
        let offset = u64::from(block) * self.block_stride;
        (
            Self { owners: self.owners + offset, entries: self.entries + offset, ..*self },
            self.first_owner + block * self.owner_stride + tile,
        )
    }

    #[inline(always)]
    pub fn is_free(&self, owner: u32) -> bool {
        owner.wrapping_sub(self.first_owner) >= self.tiles
    }

    #[inline(always)]
    fn address(&self, entry: u32) -> u64 {
        self.entries + u64::from(entry) * u64::from(self.entry_bytes)
    }

    #[inline(always)]
    fn owner_address(&self, entry: u32) -> u64 {
        self.owners + 4 * u64::from(entry)
    }

    /// Each lane's first entry that `owner` may have, and a bit for each of its entries that is
    /// free, or else that `owner` has.
    #[inline(always)]
    fn probe(&self, tables: &impl Tables, owner: u32, wants_free: bool) -> PerLane<[u32; 2]> {
        let groups = self.count / GROUP;
        let start =
            ((u64::from(owner.wrapping_mul(GOLDEN_RATIO)) * u64::from(groups)) >> 32) as u32;
        let is_wanted = |found| if wants_free { self.is_free(found) } else { found == owner };
        each(|_, lane| {
            let (group, exists) = (start + lane, lane < groups);
            let entry = GROUP * if group < groups { group } else { group - groups };
            let found: [_; GROUP as usize] =
                from_fn(|at| tables.read_shared(self.owner_address(entry + at as u32), exists));
            [
                entry,
                (0..GROUP).fold(0, |all, at| {
                    all | u32::from(exists & is_wanted(found[at as usize])) << at
                }),
            ]
        })
    }

    #[inline(always)]
    fn entry(&self, tables: &impl Tables, owner: u32) -> Option<u32> {
        earliest(&self.probe(tables, owner, false)).map(|(_, entry)| entry)
    }

    /// The address of the entry that `owner` has.
    #[inline(always)]
    pub(super) fn find(&self, tables: &impl Tables, owner: u32) -> Option<u64> {
        self.entry(tables, owner).map(|entry| self.address(entry))
    }

    /// The same, or else that of a free one, which it takes.
    #[inline(always)]
    pub(super) fn claim(&self, tables: &impl Tables, owner: u32) -> Option<u64> {
        if let Some(address) = self.find(tables, owner) {
            return Some(address);
        }
        let mut free = self.probe(tables, owner, true);
        loop {
            let (finder, entry) = earliest(&free)?;
            let is_won = each(|own, lane| {
                free[own][1] &= free[own][1].wrapping_sub((lane == finder).into());
                let address = self.owner_address(entry);
                let found = tables.read_shared(address, lane == finder);
                tables.swap_if(address, found, owner, (lane == finder) & self.is_free(found))
            });
            if any(is_won) {
                // The entry's last owner zeroed it, and that must not land after this one's bytes.
                tables.fence();
                return Some(self.address(entry));
            }
        }
    }

    /// Zeroes the entry that `owner` has, if there is one, and frees it.
    #[inline(always)]
    pub(super) fn release(&self, memory: &mut impl Global, tables: &impl Tables, owner: u32) {
        let Some(entry) = self.entry(tables, owner) else { return };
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
