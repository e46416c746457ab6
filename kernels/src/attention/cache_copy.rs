//! A copy of K and V in the workspace, in 16 bits and with no pages, which TMA can load.
//!
//! A long prefill reads each key many times, so it pays to gather and widen them just once. The
//! sequences take the room in order, and the kernel that gathers reads from the cache what did not fit.

use bytemuck::{Pod, Zeroable};

use super::{MASK_KEYS, Params, Reader, WorkTile};
use crate::WARP_LANES;
use crate::common::divisor::Divisor;
use crate::common::simt::{each, first, prefix_sum, shuffle};

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct CacheCopy {
    /// For each sequence, what turns a key into its row, and where its copied keys end. It is 0 if
    /// there is no copy.
    pub spans: u64,
    /// Of K and V, each as [KV head, row, dim].
    pub addresses: [u64; 2],
    /// Twice the KV heads.
    pub parts: Divisor,
    /// The chunks in a row of K, and of V.
    pub chunks: [Divisor; 2],
    /// The room, in tiles.
    pub tiles: u32,
    /// Shorter sequences are not copied.
    pub least_queries: u32,
    pub unused: u32,
}

/// What a warp copies at once: a row for each lane, of one KV head's K or V.
pub struct Slab {
    /// Its `head` is a KV head.
    pub work: WorkTile,
    pub is_values: bool,
    pub first_key: u32,
    pub first_row: u32,
}

impl CacheCopy {
    /// Whole tiles are copied, with zeros for the keys that are not used. No kernel's are larger.
    pub const TILE_KEYS: u32 = MASK_KEYS;
    pub const SPAN_BYTES: u64 = 8;

    #[inline(always)]
    pub fn span_at(&self, batch: u32) -> u64 {
        self.spans + Self::SPAN_BYTES * u64::from(batch)
    }

    #[inline(always)]
    pub fn slabs_in(&self, tiles: u32) -> u32 {
        tiles * (Self::TILE_KEYS / WARP_LANES) * self.parts.get()
    }
}

impl Params {
    /// The first tile that a sequence wants copied, and how many.
    #[inline(always)]
    fn tiles_to_copy(&self, batch: u32, reader: impl Reader) -> [u32; 2] {
        let work = self.work_tile_at(batch.min(self.batch - 1), 0, 0, reader);
        let used = self.used_keys(&work);
        let is_wanted =
            (batch < self.batch) & (work.queries >= self.copy.least_queries) & !used.is_empty();
        let first = used.start / CacheCopy::TILE_KEYS;
        let count = used.end.div_ceil(CacheCopy::TILE_KEYS).wrapping_sub(first);
        [first, if is_wanted { count.min(self.copy.tiles) } else { 0 }]
    }

    /// Writes the spans, and copies the slabs, that fall to the warp at `place` in the grid.
    #[inline(always)]
    pub fn copy_cache(
        &self,
        (warp, warps): (u32, u32),
        reader: impl Reader,
        mut write_span: impl FnMut(u64, [u32; 2]),
        mut copy: impl FnMut(Slab),
    ) {
        let (room, mut first_batch, mut taken, mut slab) = (self.copy.tiles, 0, 0, warp);
        while first_batch < self.batch {
            // 1. Give room to the next sequences, one for each lane.
            let wanted = each(|_, lane| self.tiles_to_copy(first_batch + lane, reader));
            let (earlier, sum) = prefix_sum(each(|at, _| wanted[at][1]));
            let ends = each(|at, _| (taken + earlier[at] + wanted[at][1]).min(room));
            let shifts = each(|at, lane| {
                let ([first, _], start) = (wanted[at], (taken + earlier[at]).min(room));
                let end = if ends[at] > start { first + ends[at] - start } else { 0 };
                let span = [start.wrapping_sub(first), end]
                    .map(|tiles| tiles.wrapping_mul(CacheCopy::TILE_KEYS));
                if (warp == 0) & (first_batch + lane < self.batch) {
                    write_span(self.copy.span_at(first_batch + lane), span);
                }
                span[0]
            });
            taken = (taken + sum).min(room);

            // 2. Copy this warp's share of them. Neighbouring warps read the same pages.
            while slab < self.copy.slabs_in(taken) {
                let (band, part) = self.copy.parts.div_rem(slab);
                let first_row = band * WARP_LANES;
                let owner = first(each(|at, _| ends[at] * CacheCopy::TILE_KEYS > first_row));
                copy(Slab {
                    work: self.work_tile_at(first_batch + owner, part / 2, 0, reader),
                    is_values: part % 2 != 0,
                    first_key: first_row.wrapping_sub(shuffle(shifts, |_| owner)[0]),
                    first_row,
                });
                slab += warps;
            }
            first_batch += WARP_LANES;
        }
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

    #[test]
    fn each_row_is_copied_once_and_is_where_its_span_says() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (batch, room) = (rng.choice([1, 3, 70]).unwrap(), rng.u32(1..60));
            // One table gives each sequence as many queries as keys, unless all have 200.
            let table = Vec::from_iter((0..batch).map(|_| rng.i32(0..900) >> rng.u32(0..4)));
            let integers = Integers { table: Table::own(0), entry_bytes: 4 };
            let keys = Lengths { integers, is_cumulative: 0, most: 1, capacity: 999, limit: 999 };
            let params = Params {
                queries: if rng.bool() {
                    keys
                } else {
                    Lengths { most: 200, ..Zeroable::zeroed() }
                },
                keys,
                batch,
                window: rng.choice([[UNBOUNDED, 0], [40, 3]]).unwrap(),
                is_bottom_right: 1,
                copy: CacheCopy {
                    parts: Divisor::new(4),
                    tiles: room,
                    least_queries: 129,
                    ..Zeroable::zeroed()
                },
                ..Zeroable::zeroed()
            };

            let (mut spans, mut slabs, warps) = (Vec::new(), BTreeMap::new(), rng.u32(1..50));
            for warp in 0..warps {
                let write_span = |address, span| spans.push((address / 8, span));
                params.copy_cache((warp, warps), &table[..], write_span, |slab| {
                    let place = (slab.first_row, slab.work.head, slab.is_values);
                    assert!(slabs.insert(place, (slab.work.batch, slab.first_key)).is_none());
                });
            }
            assert!(spans.iter().map(|&(batch, _)| batch).eq(0..batch.into()));
            let mut left = room * 128;
            for (batch, (_, [shift, end])) in (0..).zip(spans) {
                let work = params.work_tile_at(batch, 0, 0, &table[..]);
                let used = if work.queries > 128 { params.used_keys(&work) } else { 0..0 };
                let first = used.start / 128 * 128;
                let count = (used.end.next_multiple_of(128) - first).min(left);
                assert_eq!(end, if count == 0 { 0 } else { first + count }, "seed {seed}");
                left -= count;
                for (key, part) in
                    (first..end).step_by(32).flat_map(|k| (0..4).map(move |p| (k, p)))
                {
                    let place = (key.wrapping_add(shift), part / 2, part % 2 == 1);
                    assert!(place.0 < room * 128);
                    assert_eq!(slabs.remove(&place), Some((batch, key)), "seed {seed}");
                }
            }
            assert!(slabs.is_empty(), "seed {seed}");
        }
    }
}
