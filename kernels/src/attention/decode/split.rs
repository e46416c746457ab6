//! Deals the work out to the blocks by its real lengths, in the manner of Stream-K.
//!
//! A work tile here is one tile of a KV head's packed rows. All their tiles of keys are laid end to
//! end, and each block takes an equal *share*. What it has of one work tile is a *piece*. Only a
//! share's first and last pieces can be partial, so the workspace has two slots for each block.

use core::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::WARP_LANES;
use crate::attention::{Params, Reader, WorkTile};
use crate::common::divisor::Divisor;
use crate::common::simt::{each, first, prefix_sum, shuffle};

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Split {
    /// A header for each block, and then the slots. It is 0 if work tiles stay whole.
    pub partials: u64,
    /// Neighbouring blocks that take one share, each for its own rows or KV head. Those of one head
    /// meet in L2, and those of several read neighbouring memory together.
    pub siblings: Divisor,
    /// The KV heads of all the siblings, and their rows of each.
    pub tile_heads: Divisor,
    pub tile_rows: Divisor,
    pub block_rows: u32,
    pub blocks: u32,
    pub head_tiles: u32,
    /// Longer sequences are left to the prefill kernel.
    pub most_queries: u32,
    /// Keeps positions within 31 bits. A work tile's last position stands for any further tiles.
    pub most_positions: u32,
    pub stages: u32,
    pub stage_bytes: u32,
    /// From a stage's K to its V, which is 0 if V is the start of K.
    pub values_offset: u32,
    /// Whether the rows that a warp copies of a tile always lie in one page.
    pub has_whole_slabs: u32,
    /// Whether only one block reads each key, so that L2 need not keep it.
    pub is_streamed: u32,
    /// Whether warps need not wait for one another, each reading only the keys that it copies.
    pub has_free_warps: u32,
}

impl Split {
    /// What starting and ending a work tile costs, in tiles of keys.
    pub const OVERHEAD: u32 = 2;
    /// A shorter share would cost more to merge than it saves.
    pub const MIN_SHARE: u32 = 2;
    pub const HEADER_BYTES: u64 = 32;

    /// A row of a slot has its f32s, then its base and its sum.
    #[inline(always)]
    pub const fn row_bytes(value_dim: u32) -> u32 {
        4 * value_dim + 16
    }

    #[inline(always)]
    pub fn header(&self, block: u32) -> u64 {
        self.partials + u64::from(block) * Self::HEADER_BYTES
    }

    /// A block's first slot is for the piece that continues a work tile, and its second for the one
    /// that starts another.
    #[inline(always)]
    pub fn slot_row(&self, slot: u32, row: u32, value_dim: u32) -> u64 {
        let rows = u64::from(slot * self.block_rows + row);
        self.header(self.blocks) + rows * u64::from(Self::row_bytes(value_dim))
    }
}

#[derive(Clone, Debug)]
pub struct Piece {
    /// Its `head` is a KV head, and its `first_row` is among the packed rows.
    pub work: WorkTile,
    pub rows: u32,
    pub tiles: Range<u32>,
    /// The pieces of its work tile if it is the first, and else 0.
    pub count: u32,
}

/// One of the packed rows, which go query by query.
#[derive(Clone, Copy)]
pub struct Row {
    pub query: u32,
    pub head: u32,
    pub exists: bool,
}

impl Piece {
    /// A row that does not exist stands in for the last that does.
    #[inline(always)]
    pub fn row(&self, params: &Params, row: u32) -> Row {
        let (query, member) =
            params.group.div_rem(self.work.first_row + row.min(self.rows.saturating_sub(1)));
        Row { query, head: self.work.head * params.group.get() + member, exists: row < self.rows }
    }

    /// The keys whose pages it checks, in tiles of `tile_keys`. The pieces of a work tile check all
    /// of the sequence between them, so its first and last also take what its rows do not see.
    #[inline(always)]
    pub fn keys_to_check(&self, params: &Params, tile_keys: u32) -> Range<u32> {
        let last_row = self.row(params, self.rows).query;
        let end = self.tiles.end * tile_keys;
        let is_last = end >= params.visible(&self.work, last_row).end;
        let start = if self.count != 0 { 0 } else { self.tiles.start * tile_keys };
        start..if is_last || self.count == 1 { u32::MAX } else { end }
    }

    /// Where its result goes, unless it is its whole work tile.
    #[inline(always)]
    pub fn slot(&self, block: u32) -> Option<u32> {
        (self.count != 1).then_some(2 * block + u32::from(self.count != 0))
    }
}

/// Tells of a sequence's starts and lengths. The whole warp asks, each lane about any sequence.
pub trait Sequences: Copy {
    fn sequence(self, params: &Params, batch: u32) -> WorkTile;
}

impl<R: Reader> Sequences for R {
    #[inline(always)]
    fn sequence(self, params: &Params, batch: u32) -> WorkTile {
        params.work_tile_at(batch, 0, 0, self)
    }
}

/// What is left of a block's share. The whole warp calls its functions.
pub struct Share {
    block: u32,
    /// The keys in a tile.
    tile: u32,
    position: u32,
    /// Of every share.
    length: u32,
    end: u32,
    /// A sequence that does not start after `position`, and where it starts.
    cursor: (u32, u32),
}

impl Share {
    /// A sequence's row tiles, and the positions of keys in each.
    #[inline(always)]
    fn extents(&self, params: &Params, work: &WorkTile) -> [u32; 2] {
        let (split, used, [before, after]) = (&params.split, params.used_keys(work), params.window);
        let rows =
            if work.queries <= split.most_queries { work.queries * params.group.get() } else { 0 };
        let in_window = (before + after + split.block_rows) / self.tile + 2;
        let in_sequence = used.end.div_ceil(self.tile).saturating_sub(used.start / self.tile);
        [
            split.tile_rows.div_rem(rows + split.tile_rows.get() - 1).0,
            in_sequence.min(in_window).min(split.most_positions).max(1),
        ]
    }

    #[inline(always)]
    fn positions(&self, params: &Params, batch: u32, sequences: impl Sequences) -> u32 {
        let work = sequences.sequence(params, batch.min(params.batch - 1));
        let [row_tiles, keys] = self.extents(params, &work);
        if batch < params.batch {
            row_tiles * params.split.head_tiles * (keys + Split::OVERHEAD)
        } else {
            0
        }
    }

    #[inline(always)]
    fn is_even(params: &Params) -> bool {
        let has_tables =
            params.queries.integers.table.is_present() | params.keys.integers.table.is_present();
        !has_tables | (params.batch == 1)
    }

    #[inline(always)]
    pub fn new(params: &Params, block: u32, tile: u32, sequences: impl Sequences) -> Self {
        let all = Self { block, tile, position: 0, length: 0, end: 0, cursor: (0, 0) };
        let (siblings, is_even) = (params.split.siblings, Self::is_even(params));
        let (mut sums, mut batch) = (each(|_, _| 0u32), 0);
        while batch < if is_even { 1 } else { params.batch } {
            sums = each(|at, lane| {
                sums[at].wrapping_add(all.positions(params, batch + lane, sequences))
            });
            batch += WARP_LANES;
        }
        let total =
            if is_even { shuffle(sums, |_| 0)[0] * params.batch } else { prefix_sum(sums).1 };
        // Only starts that go backwards can reach this limit.
        let total = total.min(Divisor::MAX);
        let shares = siblings.div_rem(params.split.blocks).0.max(1);
        let length = total.div_ceil(shares).max(Split::MIN_SHARE);
        let position = siblings.div_rem(block).0 * length;
        Self { position, length, end: total.min(position + length), ..all }
    }

    /// The sequence that `position` lies in, and how far into it.
    #[inline(always)]
    fn seek(&mut self, params: &Params, sequences: impl Sequences) -> Option<(u32, u32)> {
        if Self::is_even(params) {
            if params.batch == 1 {
                return Some((0, self.position));
            }
            let each = self.positions(params, 0, sequences).max(1);
            return Some((self.position / each, self.position % each));
        }
        while self.cursor.0 < params.batch {
            let (batch, ahead) = (self.cursor.0, self.position.wrapping_sub(self.cursor.1));
            let own = each(|_, lane| self.positions(params, batch + lane, sequences));
            let (earlier, sum) = prefix_sum(own);
            let found = first(each(|at, _| earlier[at].wrapping_add(own[at]) > ahead));
            let passed = if found < WARP_LANES { shuffle(earlier, |_| found)[0] } else { sum };
            self.cursor = (batch + found, self.cursor.1.wrapping_add(passed));
            if found < WARP_LANES {
                return Some((batch + found, ahead - passed));
            }
        }
        None
    }

    #[inline(always)]
    pub fn next(&mut self, params: &Params, sequences: impl Sequences) -> Option<Piece> {
        let (split, group) = (&params.split, params.group);
        while self.position < self.end {
            // 1. Find the work tile, and this share's positions in it.
            let (batch, ahead) = self.seek(params, sequences)?;
            let work = sequences.sequence(params, batch);
            let [row_tiles, keys] = self.extents(params, &work);
            let cost = keys.saturating_add(Split::OVERHEAD);
            let (number, from) = (ahead / cost, ahead % cost);
            let start = self.position - from;
            let is_split = split.partials != 0;
            let to = if is_split { keys.min(self.end - start) } else { keys };
            self.position = start.saturating_add(cost);

            // 2. Take row tiles from both ends in turn, which evens out a causal mask.
            let (head, turn) = (number / row_tiles.max(1), number % row_tiles.max(1));
            let row_tile = if turn % 2 == 0 { turn / 2 } else { row_tiles - 1 - turn / 2 };
            let (share, sibling) = split.siblings.div_rem(self.block);
            let (sibling, own_head) = split.tile_heads.div_rem(sibling);
            let head = head.min(split.head_tiles - 1) * split.tile_heads.get() + own_head;
            let first_row = row_tile * split.tile_rows.get() + sibling * split.block_rows;
            let rows = (work.queries * group.get()).saturating_sub(first_row).min(split.block_rows);
            if (rows == 0) | (from >= if is_split { keys } else { 1 }) {
                continue;
            }

            // 3. Keep to the keys that its rows see.
            let seen = |row: u32| params.visible(&work, group.div_rem(first_row + row).0);
            let (first_tile, end_key) = (seen(0).start / self.tile, seen(rows - 1).end);
            let end_tile = if seen(0).start < end_key { end_key.div_ceil(self.tile) } else { 0 };
            let last_share = (start + keys - 1) / self.length.max(1);
            let last_share = last_share.min(split.siblings.div_rem(split.blocks - 1).0);
            return Some(Piece {
                work: WorkTile { head, first_row, ..work },
                rows,
                tiles: first_tile + from..if to == keys {
                    end_tile
                } else {
                    end_tile.min(first_tile + to)
                },
                count: match (from, is_split) {
                    (0, true) => last_share - share + 1,
                    (0, false) => 1,
                    _ => 0,
                },
            });
        }
        None
    }
}

#[cfg(test)]
mod tests {
    extern crate std;
    use std::collections::BTreeMap;
    use std::vec::Vec;

    use super::*;
    use crate::attention::{Integers, Lengths, UNBOUNDED};
    use crate::common::table::Table;

    /// The query starts, then the key lengths.
    #[derive(Clone, Copy)]
    struct Tables<'a>([&'a [u32]; 2]);

    impl Reader for Tables<'_> {
        fn read(self, integers: Integers, index: u32) -> u32 {
            self.0[usize::from(integers.table == Table::own(1))][index as usize]
        }

        fn listed(self, _: u64) -> [u32; 4] {
            unreachable!()
        }
    }

    fn params(batch: usize, group: u32, [blocks, row_siblings, tile_heads]: [u32; 3]) -> Params {
        let siblings = row_siblings * tile_heads;
        let lengths = |table, is_cumulative| Lengths {
            integers: Integers { table: Table::own(table), entry_bytes: 4 },
            is_cumulative,
            most: 1,
            capacity: 1 << 20,
            limit: 1 << 20,
        };
        let split = Split {
            partials: 64,
            siblings: Divisor::new(siblings),
            tile_rows: Divisor::new(16 * row_siblings),
            block_rows: 16,
            blocks: blocks * siblings,
            tile_heads: Divisor::new(tile_heads),
            head_tiles: 2 / tile_heads,
            most_queries: u32::MAX,
            most_positions: u32::MAX,
            ..Zeroable::zeroed()
        };
        Params {
            queries: lengths(0, 1),
            keys: lengths(1, 0),
            split,
            batch: batch as u32,
            group: Divisor::new(group),
            window: [UNBOUNDED; 2],
            ..Zeroable::zeroed()
        }
    }

    fn pieces(params: &Params, tables: Tables) -> Vec<Vec<Piece>> {
        let of_block = |block| {
            let mut share = Share::new(params, block, 16, tables);
            Vec::from_iter(core::iter::from_fn(|| share.next(params, tables)))
        };
        (0..params.split.blocks).map(of_block).collect()
    }

    /// Follows the slots as the merge does, and returns the tiles that each row of the output gets.
    fn merged(params: &Params, blocks: &[Vec<Piece>]) -> BTreeMap<[u32; 3], Vec<u32>> {
        let mut slots = BTreeMap::new();
        let all = || {
            (0..).zip(blocks).flat_map(|(block, own)| own.iter().map(move |piece| (block, piece)))
        };
        for (slot, piece) in all().filter_map(|(block, piece)| Some((piece.slot(block)?, piece))) {
            assert!(slots.insert(slot, piece).is_none(), "slot {slot} is written twice");
        }
        let mut rows = BTreeMap::new();
        for (block, piece) in all().filter(|(_, piece)| piece.count != 0) {
            let mut tiles = Vec::from_iter(piece.tiles.clone());
            for further in 1..piece.count {
                let other = slots[&(2 * (block + further * params.split.siblings.get()))];
                let place = |Piece { work, rows, .. }: &Piece| {
                    [work.batch, work.head, work.first_row, *rows]
                };
                assert_eq!(place(other), place(piece));
                tiles.extend(other.tiles.clone());
            }
            for Row { query, head, .. } in (0..piece.rows).map(|row| piece.row(params, row)) {
                assert!(rows.insert([piece.work.batch, head, query], tiles.clone()).is_none());
            }
        }
        rows
    }

    #[test]
    fn every_row_gets_each_tile_that_it_sees_once() {
        for seed in 0..400 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (batch, group) =
                (rng.choice([1, 3, 70]).unwrap(), rng.choice([1, 3, 8, 20]).unwrap());
            let mut params = params(batch, group, [rng.u32(1..40), rng.u32(1..3), rng.u32(1..3)]);
            let mut starts = std::vec![0];
            (0..batch)
                .for_each(|at| starts.push(starts[at] + rng.choice([0, 1, 1, 2, 8, 21]).unwrap()));
            let keys = Vec::from_iter((0..batch).map(|_| rng.u32(0..900) >> rng.u32(0..8)));
            params.window = rng.choice([[UNBOUNDED; 2], [UNBOUNDED, 0], [40, 3]]).unwrap();
            params.is_bottom_right = rng.u32(0..2);
            params.split.partials *= rng.u64(0..4);
            params.split.most_queries = rng.choice([8, 99]).unwrap();
            params.split.most_positions = rng.choice([3, 99, 99]).unwrap();
            if seed % 4 == 0 {
                [params.queries, params.keys] =
                    [starts[1], keys[0]].map(|most| Lengths { most, ..Zeroable::zeroed() });
            }

            let tables = Tables([&starts, &keys]);
            let mut rows = merged(&params, &pieces(&params, tables));
            for work in (0..params.batch).map(|batch| params.work_tile_at(batch, 0, 0, tables)) {
                let queries =
                    if work.queries <= params.split.most_queries { work.queries } else { 0 };
                for (head, query) in
                    (0..queries).flat_map(|query| (0..2 * group).map(move |head| (head, query)))
                {
                    let tiles = rows.remove(&[work.batch, head, query]).expect("a row is missing");
                    assert!(tiles.is_sorted_by(|a, b| a < b), "seed {seed}");
                    assert!(tiles.last().is_none_or(|last| last * 16 < work.keys), "seed {seed}");
                    let has = |key: u32| tiles.binary_search(&(key / 16)).is_ok();
                    assert!(params.visible(&work, query).all(has), "seed {seed}");
                }
            }
            assert!(rows.is_empty(), "seed {seed}");
        }
    }

    #[test]
    fn one_long_sequence_among_short_ones_is_spread_evenly() {
        let (starts, mut keys) = (Vec::from_iter(0..=256), [40; 256]);
        keys[100] = 100_000;
        let costs =
            pieces(&params(256, 4, [64, 1, 1]), Tables([&starts, &keys])).into_iter().map(|own| {
                own.iter().map(|piece| piece.tiles.len() as u32 + Split::OVERHEAD).sum::<u32>()
            });
        let costs = Vec::from_iter(costs);
        assert!(64 * costs.iter().max().unwrap() < costs.iter().sum::<u32>() * 103 / 100);
    }

    #[test]
    fn slots_follow_the_headers_and_one_another() {
        let split = params(1, 1, [5, 1, 1]).split;
        assert_eq!([split.header(2), split.slot_row(0, 0, 8)], [64 + 64, 64 + 160]);
        assert_eq!(split.slot_row(3, 2, 8), 64 + 160 + 50 * 48);
    }
}
