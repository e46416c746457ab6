//! The work tiles of packed queries, listed from lengths that only the GPU knows.

use bytemuck::{Pod, Zeroable};

use super::{Params, Reader, Schedule};
use crate::WARP_LANES;
use crate::common::divisor::Divisor;
use crate::common::simt::{each, first, prefix_sum, shuffle};

/// Entries of four u32s. The first has the blocks' counter and the number of work tiles, and each
/// other one has a sequence, a head and a row tile.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct WorkList {
    /// 0 if there is none.
    pub address: u64,
    pub rows: Divisor,
    /// Sequences of up to this many queries are left to the decode kernel.
    pub short_queries: u32,
    pub sms: u32,
    pub unused: u32,
}

impl WorkList {
    pub const ENTRY_BYTES: u64 = 16;

    #[inline(always)]
    pub fn entry(&self, number: u32) -> u64 {
        self.address + Self::ENTRY_BYTES * (1 + u64::from(number))
    }
}

impl Params {
    /// Writes the entries of the sequences that fall to the warp at `place` in the grid, in the
    /// order of a [`Schedule`]. Starts that go backwards can ask for more than the list holds.
    #[inline(always)]
    pub fn list_work(
        &self,
        (warp, warps): (u32, u32),
        reader: impl Reader,
        mut write: impl FnMut(u64, [u32; 4]),
    ) {
        let (list, heads, room) = (&self.list, self.schedule.heads(), self.schedule.work_tiles);
        let (mut first_batch, mut listed) = (0, 0u32);
        while first_batch < self.batch {
            let own = each(|_, lane| {
                let work =
                    self.work_tile_at((first_batch + lane).min(self.batch - 1), 0, 0, reader);
                let is_listed =
                    (first_batch + lane < self.batch) & (work.queries > list.short_queries);
                let tiles = list.rows.div_rem(work.queries + list.rows.get() - 1).0;
                [if is_listed { tiles } else { 0 }, work.keys]
            });
            let (earlier, sum) = prefix_sum(each(|at, _| own[at][0] * heads));
            let mut is_left =
                each(|at, lane| (own[at][0] != 0) & ((first_batch + lane) % warps.max(1) == warp));
            while let from @ 0..WARP_LANES = first(is_left) {
                is_left = each(|at, lane| is_left[at] & (lane != from));
                let [tiles, keys] =
                    [0, 1].map(|field| shuffle(each(|at, _| own[at][field]), |_| from)[0]);
                let start = listed.wrapping_add(shuffle(earlier, |_| from)[0]).min(room);
                let group = Schedule::l2_group_heads(self, keys, tiles, list.sms).min(heads);
                each(|_, mut number| {
                    while number < (tiles * heads).min(room - start) {
                        let [head, tile] =
                            locate(tiles * heads - 1 - number, [heads, group, tiles]);
                        write(list.entry(start + number), [first_batch + from, head, tile, 0]);
                        number += WARP_LANES;
                    }
                });
            }
            (first_batch, listed) = (first_batch + WARP_LANES, listed.wrapping_add(sum));
        }
        each(|_, lane| {
            if (warp | lane) == 0 {
                write(list.address, [0, listed.min(room), 0, 0]);
            }
        });
    }
}

/// The head and the row tile of the work tile that is `back` from its sequence's last.
#[inline(always)]
fn locate(back: u32, [heads, group, tiles]: [u32; 3]) -> [u32; 2] {
    let first_head = back / (group * tiles).max(1) * group;
    let (within, size) = (back - first_head * tiles, group.min(heads - first_head).max(1));
    [first_head + within % size, within / size]
}

#[cfg(test)]
mod tests {
    extern crate std;
    use std::collections::BTreeSet;
    use std::vec::Vec;

    use super::*;
    use crate::attention::{Integers, Lengths};
    use crate::common::table::Table;

    fn listed(starts: &[i32], room: u32) -> Vec<[u32; 4]> {
        let integers = Integers { table: Table::own(0), entry_bytes: 4 };
        let params = Params {
            queries: Lengths { integers, is_cumulative: 1, most: 1, capacity: 9999, limit: 9999 },
            keys: Lengths { most: 1 << 20, ..Zeroable::zeroed() },
            list: WorkList {
                rows: Divisor::new(64),
                short_queries: 8,
                sms: 4,
                ..Zeroable::zeroed()
            },
            schedule: Schedule::new(1, 5, room, 1),
            batch: starts.len() as u32 - 1,
            group: Divisor::new(1),
            dim: 64,
            ..Zeroable::zeroed()
        };
        let mut list = std::vec![None; 1 + 5 * room as usize];
        for warp in 0..3 {
            params.list_work((warp, 3), starts, |address, entry| {
                assert!(list[address as usize / 16].replace(entry).is_none());
            });
        }
        list[1..][..list[0].unwrap()[1] as usize].iter().map(|entry| entry.unwrap()).collect()
    }

    #[test]
    fn each_tile_of_each_long_sequence_is_listed_once() {
        let lengths = Vec::from_iter((0..70).map(|batch| [0, 8, 9, 64, 65, 1, 300][batch % 7]));
        let starts = Vec::from_iter((0..=70).map(|batch| lengths[..batch].iter().sum::<i32>()));
        let mut expected = BTreeSet::new();
        for (batch, &length) in (0..).zip(&lengths).filter(|(_, length)| **length > 8) {
            let tiles = 0..(length as u32).div_ceil(64);
            expected.extend(tiles.flat_map(|tile| (0..5).map(move |head| [batch, head, tile, 0])));
        }
        let found = listed(&starts, 200);
        assert_eq!((found.len(), BTreeSet::from_iter(found)), (expected.len(), expected));
    }

    #[test]
    fn the_last_rows_come_first_and_bad_starts_stay_inside_the_list() {
        assert_eq!(listed(&[0, 256], 4)[..2], [[0, 4, 3, 0], [0, 4, 2, 0]]);
        assert_eq!(listed(&[0, 640, 0, 640, 0, 640], 12).len(), 60);
    }
}
