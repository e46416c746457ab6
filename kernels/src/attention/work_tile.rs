//! Which rows a work tile has, which keys they see, and where those lie.

use core::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::{Integers, Lengths, Params, View};
use crate::common::divisor::Divisor;
#[cfg(target_arch = "nvptx64")]
use crate::{common::simt::opaque, common::table::Table, cuda::shared};

/// K and V of this size stay in L2 while their heads are worked on.
const L2_GROUP_BYTES: u32 = 16 << 20;

/// Reads a plan's tables.
pub trait Reader: Copy {
    fn read(self, integers: Integers, index: u32) -> u32;
    /// Both halves of an entry, or zeros if it is not `active` or the reader is early.
    fn read_halves(self, integers: Integers, index: u32, active: bool) -> [u32; 2] {
        [if active { self.read(integers, index) } else { 0 }, 0]
    }
    /// An entry of the [`WorkList`](super::WorkList).
    fn listed(self, address: u64) -> [u32; 4];
}

#[cfg(target_arch = "nvptx64")]
#[derive(Clone, Copy)]
pub struct GpuReader {
    own_tables: u64,
    is_early: bool,
    is_opaque: bool,
}

#[cfg(target_arch = "nvptx64")]
impl GpuReader {
    /// # Safety
    /// The launch's own tables lie at this address, and the host has checked its tables' lengths.
    #[inline(always)]
    pub unsafe fn new(own_tables: u64) -> Self {
        Self { own_tables, is_early: false, is_opaque: false }
    }

    /// An early reader may run while an earlier kernel still writes the tables. What it finds is
    /// clamped like any other table's entry, and is only good for a guess.
    #[inline(always)]
    pub fn early(self, is_early: bool) -> Self {
        Self { is_early, ..self }
    }

    /// An opaque reader finds a table's address at each read, so that no register keeps it.
    #[inline(always)]
    pub fn opaque(self, is_opaque: bool) -> Self {
        Self { is_opaque, ..self }
    }

    #[inline(always)]
    fn entry(self, Integers { table, entry_bytes }: Integers, index: u32) -> u64 {
        let table: Table =
            if self.is_opaque { bytemuck::cast(opaque(bytemuck::cast(table))) } else { table };
        table.address(self.own_tables) + u64::from(index) * u64::from(entry_bytes as u32)
    }
}

#[cfg(target_arch = "nvptx64")]
impl Reader for GpuReader {
    #[inline(always)]
    fn read(self, integers: Integers, index: u32) -> u32 {
        let address = self.entry(integers, index);
        // SAFETY: the constructor's contract; indices come from the plan's own extents.
        unsafe {
            match self.is_early {
                true => crate::cuda::memory::load_past_l1(address, true),
                false => crate::cuda::memory::load::<32>(address, true),
            }
        }
    }

    #[inline(always)]
    fn read_halves(self, integers: Integers, index: u32, active: bool) -> [u32; 2] {
        use crate::cuda::memory::{load, load_past_l1};
        let (address, entry_bytes) = (self.entry(integers, index), integers.entry_bytes);
        // SAFETY: as for `read`, and only a wide entry has a high half.
        unsafe {
            let is_late = active & !self.is_early;
            // An early read only warms L2, so nothing waits for its value.
            load_past_l1(address, active & self.is_early);
            [load::<32>(address, is_late), load::<32>(address + 4, is_late & (entry_bytes == 8))]
        }
    }

    #[inline(always)]
    fn listed(self, address: u64) -> [u32; 4] {
        // SAFETY: the constructor's contract, and an earlier kernel has written the list.
        unsafe { crate::cuda::memory::load_vector(address, true) }
    }
}

/// The tile scheduler, with an L2 swizzle: heads go in groups whose K and V fit in L2 together.
/// Within a group the last rows come first, since under a causal mask they take longest.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Schedule {
    pub work_tiles: u32,
    heads: Divisor,
    l2_group_tiles: Divisor,
    l2_group_heads: Divisor,
    whole_l2_groups: u32,
    odd_l2_group_heads: Divisor,
    unused: u32,
}

impl Schedule {
    /// All are at least 1, and there are at most [`Divisor::MAX`] work tiles.
    pub fn new(batch: u32, heads: u32, row_tiles: u32, l2_group_heads: u32) -> Self {
        let all_heads = batch * heads;
        let l2_group_heads = l2_group_heads.min(all_heads);
        Self {
            work_tiles: all_heads * row_tiles,
            heads: Divisor::new(heads),
            l2_group_tiles: Divisor::new(l2_group_heads * row_tiles),
            l2_group_heads: Divisor::new(l2_group_heads),
            whole_l2_groups: all_heads / l2_group_heads,
            odd_l2_group_heads: Divisor::new((all_heads % l2_group_heads).max(1)),
            unused: 0,
        }
    }

    /// The heads of a group: as many as have their K and V in L2 together, or as fill the GPU twice.
    #[inline(always)]
    pub fn l2_group_heads(params: &Params, keys: u32, row_tiles: u32, sms: u32) -> u32 {
        let keys_in_l2 = L2_GROUP_BYTES / (2 * (params.dim + params.value_dim)).max(1);
        let in_l2 = (keys_in_l2 / keys.max(1)).max(1).saturating_mul(params.group.get());
        in_l2.max((2 * sms).div_ceil(row_tiles.max(1)))
    }

    #[inline(always)]
    pub fn heads(&self) -> u32 {
        self.heads.get()
    }

    /// The sequence, head and row tile of a work tile. Counting backwards puts the odd group first,
    /// and leaves a whole one to even out the blocks at the end.
    #[inline(always)]
    pub fn locate(&self, number: u32) -> [u32; 3] {
        let (l2_group, within) = self.l2_group_tiles.div_rem(self.work_tiles - 1 - number);
        let (whole, odd) =
            (self.l2_group_heads.div_rem(within), self.odd_l2_group_heads.div_rem(within));
        let (tile, head) = if l2_group < self.whole_l2_groups { whole } else { odd };
        let (batch, head) = self.heads.div_rem(l2_group * self.l2_group_heads.get() + head);
        [batch, head, tile]
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct WorkTile {
    pub batch: u32,
    pub head: u32,
    pub first_row: u32,
    /// The sequence's first token in a packed tensor, and its length.
    pub query_start: u32,
    pub queries: u32,
    pub key_start: u32,
    pub keys: u32,
}

/// Where the accumulators need nearly all the registers, a work tile waits in shared memory.
impl WorkTile {
    pub const SPILLED_BYTES: u32 = 32;

    /// `beside` is any u32 that the kernel wants back.
    ///
    /// # Safety
    /// `address` has [`SPILLED_BYTES`](Self::SPILLED_BYTES), which nothing reads before a barrier.
    #[cfg(target_arch = "nvptx64")]
    #[inline(always)]
    pub unsafe fn spill(&self, address: u32, beside: u32) {
        let Self { batch, head, first_row, query_start, queries, key_start, keys } = *self;
        // SAFETY: the same contract.
        unsafe {
            shared::store_chunk(address, [batch, head, key_start, keys]);
            shared::store_chunk(address + 16, [first_row, queries, query_start, beside]);
        }
    }

    /// # Safety
    /// A work tile has been spilled to `address`.
    #[cfg(target_arch = "nvptx64")]
    #[inline(always)]
    pub unsafe fn spilled(address: u32) -> Self {
        // SAFETY: the same contract.
        let [[batch, head, key_start, keys], [first_row, queries, query_start, _]] =
            [0, 16].map(|offset| unsafe { shared::load_chunk(address + offset) });
        Self { batch, head, first_row, query_start, queries, key_start, keys }
    }

    /// # Safety
    /// As for [`spilled`](Self::spilled).
    #[cfg(target_arch = "nvptx64")]
    #[inline(always)]
    pub unsafe fn spilled_beside(address: u32) -> u32 {
        // SAFETY: the same contract.
        unsafe { shared::load_u32(address + Self::SPILLED_BYTES - 4) }
    }
}

impl Lengths {
    #[inline(always)]
    pub(super) fn of(&self, batch: u32, reader: impl Reader) -> (u32, u32) {
        if !self.integers.table.is_present() {
            return (0, self.most);
        }
        let entry = |index| (reader.read(self.integers, index) as i32).max(0) as u32;
        let (first, end) = (entry(batch), entry(batch + self.is_cumulative));
        let start = (first * self.is_cumulative).min(self.capacity);
        (start, end.min(self.capacity).saturating_sub(start).min(self.limit))
    }
}

impl View {
    /// The coordinates, outer and token, of a sequence's token. `start` is where it is packed.
    #[inline(always)]
    pub fn coordinates(&self, batch: u32, start: u32, token: u32) -> (u32, u32) {
        if self.is_packed != 0 { (0, start + token) } else { (batch, token) }
    }

    #[inline(always)]
    pub fn at(&self, head: u32, (outer, token): (u32, u32)) -> u64 {
        self.address
            + u64::from(outer) * self.outer
            + u64::from(head) * self.head
            + u64::from(token) * self.token
    }
}

impl Params {
    /// Whether [`work_tiles`](Self::work_tiles) and [`work_tile`](Self::work_tile) read memory.
    #[inline(always)]
    pub fn work_tiles_read_tables(&self) -> bool {
        let has_table = |lengths: &Lengths| lengths.integers.table.is_present();
        (self.list.address != 0) | has_table(&self.queries) | has_table(&self.keys)
    }

    #[inline(always)]
    pub fn work_tiles(&self, reader: impl Reader) -> u32 {
        match self.list.address {
            0 => self.schedule.work_tiles,
            header => reader.listed(header)[1],
        }
    }

    #[inline(always)]
    pub fn work_tile(&self, number: u32, rows: u32, reader: impl Reader) -> WorkTile {
        let [batch, head, tile] = match self.list.address {
            0 => self.schedule.locate(number),
            _ => {
                let [batch, head, tile, _] = reader.listed(self.list.entry(number));
                [batch, head, tile]
            }
        };
        self.work_tile_at(batch, head, tile * rows, reader)
    }

    #[inline(always)]
    pub fn work_tile_at(
        &self,
        batch: u32,
        head: u32,
        first_row: u32,
        reader: impl Reader,
    ) -> WorkTile {
        let (query_start, queries) = self.queries.of(batch, reader);
        let (key_start, keys) = self.keys.of(batch, reader);
        WorkTile { batch, head, first_row, query_start, queries, key_start, keys }
    }

    #[inline(always)]
    pub fn log_sum_exp_at(&self, batch: u32, head: u32, row: u32) -> u64 {
        let head = u64::from(batch * self.schedule.heads() + head);
        self.log_sum_exp + 4 * (head * u64::from(self.queries.most) + u64::from(row))
    }

    #[inline(always)]
    pub fn is_paged(&self) -> bool {
        self.pages.integers.table.is_present()
    }

    #[inline(always)]
    pub fn is_dense(&self) -> bool {
        self.dense.address != 0
    }

    #[inline(always)]
    pub fn kv_head(&self, work: &WorkTile) -> u32 {
        self.group.div_rem(work.head).0
    }

    /// The page and token of the first of `count` paged keys. If none of them is used, the page is
    /// out of range. The sequence has a key.
    #[inline(always)]
    pub fn page_of(
        &self,
        work: &WorkTile,
        key: u32,
        count: u32,
        reader: impl Reader,
    ) -> (u32, u32) {
        let (index, token) = self.pages.tokens.div_rem(key.min(work.keys - 1));
        let page = reader.read(self.pages.integers, work.batch * self.pages.per_sequence + index);
        let used = self.used_keys(work);
        let is_used = (key + count > used.start) & (key < used.end);
        (if is_used { page.min(self.pages.count) } else { self.pages.count }, token)
    }

    /// The block table's entry for a key, unchecked, or 0 if there is no table. Nothing waits for
    /// the load here. The sequence has a key.
    #[inline(always)]
    pub fn listed_page(&self, work: &WorkTile, key: u32, reader: impl Reader) -> u32 {
        if !self.is_paged() {
            return 0;
        }
        let index = self.pages.tokens.div_rem(key.min(work.keys - 1)).0;
        reader.read(self.pages.integers, work.batch * self.pages.per_sequence + index)
    }

    /// The address of a row of K or V in its [listed](Self::listed_page) page, or 0 if it must be
    /// read as zeros.
    #[inline(always)]
    pub fn row_at(&self, view: &View, work: &WorkTile, kv_head: u32, key: u32, page: u32) -> u64 {
        let exists = self.used_keys(work).contains(&key) & self.has_page(page);
        let place = match self.is_paged() {
            true => (page, self.pages.tokens.div_rem(key).1),
            false => view.coordinates(work.batch, work.key_start, key),
        };
        if exists { view.at(kv_head, place) } else { 0 }
    }

    /// Whether a [listed](Self::listed_page) page may be read.
    #[inline(always)]
    pub fn has_page(&self, page: u32) -> bool {
        !self.is_paged() | (page < self.pages.count)
    }

    /// The keys that any query of the sequence sees. The others may hold NaN, which a weight of 0
    /// does not hide, so they must be read as zeros.
    #[inline(always)]
    pub fn used_keys(&self, work: &WorkTile) -> Range<u32> {
        self.visible(work, 0).start..self.visible(work, work.queries.wrapping_sub(1)).end
    }

    /// The keys that `row` sees, but for a dense mask. Neither end ever falls as `row` rises.
    #[inline(always)]
    pub fn visible(&self, work: &WorkTile, row: u32) -> Range<u32> {
        let shift =
            if self.is_bottom_right != 0 { work.keys as i32 - work.queries as i32 } else { 0 };
        let (diagonal, [before, after]) = (row as i32 + shift, self.window);
        let clamp = |key: i32| (key.max(0) as u32).min(work.keys);
        clamp(diagonal - before as i32)..clamp(diagonal + after as i32 + 1)
    }

    /// The tiles of `keys` keys in which any of the work tile's `rows` sees something.
    #[inline(always)]
    pub fn key_tiles(&self, work: &WorkTile, rows: u32, keys: u32) -> Range<u32> {
        let end_row = work.queries.min(work.first_row + rows);
        let start = self.visible(work, work.first_row).start;
        let end = self.visible(work, end_row.wrapping_sub(1)).end;
        if work.first_row < end_row && start < end {
            start / keys..end.div_ceil(keys)
        } else {
            0..0
        }
    }

    /// The keys that all of `rows` see, so that a tile within them needs no mask.
    #[inline(always)]
    pub fn clear_keys(&self, work: &WorkTile, rows: Range<u32>) -> Range<u32> {
        let end = if self.is_dense() { 0 } else { self.visible(work, rows.start).end };
        self.visible(work, rows.end - 1).start..end
    }
}

#[cfg(test)]
mod tests {
    extern crate std;
    use std::collections::BTreeSet;

    use super::*;
    use crate::attention::{Pages, UNBOUNDED};
    use crate::common::table::Table;

    impl Reader for &[i32] {
        fn read(self, _: Integers, index: u32) -> u32 {
            self[index as usize] as u32
        }

        fn listed(self, address: u64) -> [u32; 4] {
            core::array::from_fn(|at| self[address as usize / 4 + at] as u32)
        }
    }

    #[test]
    fn the_schedule_has_every_work_tile_once() {
        for l2_group_heads in 1..20 {
            let schedule = Schedule::new(3, 5, 4, l2_group_heads);
            let work_tiles: BTreeSet<_> =
                (0..schedule.work_tiles).map(|number| schedule.locate(number)).collect();
            assert_eq!(work_tiles.len(), 60);
            assert!(
                work_tiles.iter().all(|&[batch, head, tile]| batch < 3 && head < 5 && tile < 4)
            );
        }
    }

    #[test]
    fn bad_starts_on_the_device_stay_inside_the_tensor() {
        let lengths =
            Lengths { integers: PRESENT, is_cumulative: 1, most: 2, capacity: 20, limit: 8 };
        let starts: &[i32] = &[-5, 3, 2, 15, i32::MAX, 0];
        let found = [0, 1, 2, 3, 4].map(|batch| lengths.of(batch, starts));
        assert_eq!(found, [(0, 3), (3, 0), (2, 8), (15, 5), (20, 0)]);
    }

    fn work_tile(first_row: u32, queries: u32, keys: u32) -> WorkTile {
        WorkTile { batch: 0, head: 0, first_row, query_start: 0, queries, key_start: 0, keys }
    }

    #[test]
    fn tiles_that_are_skipped_are_hidden_and_clear_keys_are_visible() {
        let windows = [[UNBOUNDED; 2], [UNBOUNDED, 0], [0, 0], [5, 2]];
        for (window, is_bottom_right) in
            windows.into_iter().flat_map(|window| [(window, 0), (window, 1)])
        {
            for (queries, keys, first_row) in
                (0..20 * 20 * 5).map(|n| (n % 20, n / 20 % 20, n / 400 * 4))
            {
                let params = Params { window, is_bottom_right, ..Params::zeroed() };
                let work = work_tile(first_row, queries, keys);
                let tiles = params.key_tiles(&work, 4, 8);
                let clear = params.clear_keys(&work, first_row..first_row + 4);
                for (row, key) in (first_row..queries.min(first_row + 4))
                    .flat_map(|r| (0..24).map(move |k| (r, k)))
                {
                    let shift = i64::from(is_bottom_right) * (i64::from(keys) - i64::from(queries));
                    let ahead = i64::from(key) - i64::from(row) - shift;
                    let sees =
                        key < keys && (-i64::from(window[0])..=window[1].into()).contains(&ahead);
                    assert_eq!(params.visible(&work, row).contains(&key), sees);
                    assert!(if sees { tiles.contains(&(key / 8)) } else { !clear.contains(&key) });
                }
            }
        }
    }

    const PRESENT: Integers = Integers { table: Table::own(0), entry_bytes: 4 };

    #[test]
    fn a_work_tile_finds_its_sequence_its_head_and_its_tokens() {
        let lengths = |is_cumulative| Lengths {
            integers: PRESENT,
            is_cumulative,
            most: 99,
            capacity: 99,
            limit: 99,
        };
        let params = Params {
            schedule: Schedule::new(2, 6, 4, 12),
            group: Divisor::new(3),
            queries: lengths(1),
            keys: lengths(0),
            ..Params::zeroed()
        };
        let work = params.work_tile(0, 64, &[0, 7, 30][..]);
        let WorkTile { batch, head, first_row, query_start, queries, key_start, keys } = work;
        assert_eq!(
            [batch, head, first_row, query_start, queries, key_start, keys],
            [1, 5, 192, 7, 23, 0, 7]
        );
        assert_eq!([0, 5].map(|head| params.kv_head(&WorkTile { head, ..work })), [0, 1]);
        assert_eq!(params.schedule.heads(), 6);

        let padded = View { address: 5, outer: 1 << 33, head: 1000, token: 16, is_packed: 0 };
        assert_eq!(padded.at(3, padded.coordinates(2, 7, 4)), 5 + (2 << 33) + 3000 + 64);
        assert_eq!(View { is_packed: 1, ..padded }.coordinates(2, 7, 4), (0, 11));
    }

    #[test]
    fn keys_past_the_end_and_missing_pages_are_out_of_range() {
        let pages = Pages {
            integers: PRESENT,
            tokens: Divisor::new(16),
            per_sequence: 3,
            count: 10,
            box_rows: 0,
        };
        let (params, table) = (
            Params { pages, window: [UNBOUNDED; 2], ..Params::zeroed() },
            &[0, 0, 0, 0, 0, 0, 4, -1, 9][..],
        );
        let work = WorkTile {
            batch: 2,
            head: 0,
            first_row: 0,
            query_start: 0,
            queries: 1,
            key_start: 0,
            keys: 48,
        };
        let found = [5, 20, 47, 48, 200].map(|key| params.page_of(&work, key, 1, table));
        assert_eq!(found, [(4, 5), (10, 4), (9, 15), (10, 15), (10, 15)]);
        let windowed = Params { window: [15, 0], is_bottom_right: 1, ..params };
        let found =
            [(0, 16), (31, 1), (32, 1)].map(|(key, n)| windowed.page_of(&work, key, n, table));
        assert_eq!(found, [(10, 0), (10, 15), (9, 0)]);
        assert_eq!(Params { window: [32, 0], ..windowed }.page_of(&work, 0, 16, table), (4, 0));
        assert!(params.is_paged() && !Params::zeroed().is_paged());
    }

    #[test]
    fn no_more_is_loaded_or_masked_than_must_be() {
        let mut params = Params { window: [10, 0], is_bottom_right: 1, ..Params::zeroed() };
        assert_eq!(params.key_tiles(&work_tile(20, 40, 40), 4, 8), 1..3);
        assert_eq!(params.clear_keys(&work_tile(20, 40, 40), 20..24), 13..21);
        for idle in [work_tile(0, 40, 20), work_tile(12, 12, 30)] {
            assert_eq!(params.key_tiles(&idle, 4, 8), 0..0);
        }
        params.dense.address = 1;
        assert!(params.clear_keys(&work_tile(20, 40, 40), 20..24).is_empty());
    }
}
