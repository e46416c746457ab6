//! Checks the tables that the host could not: those on the device.
//!
//! The kernels clamp what they read, which keeps them in bounds but would give a plausible result.
//! So each work tile checks its sequence, and makes its softmax's sums NaN if that is at fault.

use core::ops::Range;

use super::{Integers, Lengths, Params, Reader, WorkTile};

/// The entries of a table that a check has yet to read. Loads take a microsecond beside a kernel's
/// own, so those of all tables are issued before any is used.
struct Entries {
    integers: Integers,
    /// The same in every thread, since a loop that could diverge slows all that follows it.
    indices: Range<u32>,
    /// This thread's number, and how many there are.
    threads: (u32, u32),
}

impl Entries {
    /// The next `N`, each with its index if it exists.
    #[inline(always)]
    fn load<const N: usize>(&mut self, reader: impl Reader) -> [(Option<u32>, [u32; 2]); N] {
        core::array::from_fn(|_| {
            let index = self.indices.start + self.threads.0;
            let exists = index < self.indices.end;
            self.indices.start += self.threads.1;
            (exists.then_some(index), reader.read_halves(self.integers, index, exists))
        })
    }
}

impl Lengths {
    /// The entries that give sequence `batch`, or all `count` if they must be in order.
    #[inline(always)]
    fn entries(&self, batch: u32, count: Option<u32>, threads: (u32, u32)) -> Entries {
        let all = match count {
            _ if !self.integers.table.is_foreign() => 0..0,
            Some(count) => 0..count,
            None => batch..batch + self.is_cumulative + 1,
        };
        Entries { integers: self.integers, indices: all, threads }
    }

    /// Whether an entry shows that sequence `batch` is not what it was clamped to, which is `length`
    /// tokens from `start`, or that another sequence has the same tokens.
    #[inline(always)]
    fn is_wrong(&self, [batch, start, length]: [u32; 3], entry: (Option<u32>, [u32; 2])) -> bool {
        let (Some(index), [low, high]) = entry else { return false };
        let (last, end) = (batch + self.is_cumulative, start + length);
        let is_own = (index == last) | (index == batch);
        let is_changed = (high != 0) | (low != if index == last { end } else { start });
        let is_inside =
            if index < batch { low as i32 > start as i32 } else { (low as i32) < end as i32 };
        if is_own { is_changed } else { is_inside }
    }
}

impl Params {
    #[inline(always)]
    pub fn has_tables_to_check(&self) -> bool {
        let [queries, keys, pages] =
            [self.queries.integers, self.keys.integers, self.pages.integers];
        queries.table.is_foreign() | keys.table.is_foreign() | pages.table.is_foreign()
    }

    /// Whether the sequence of `work` has a wrong start or length, or a page that does not exist among
    /// the used ones of `keys`. It is so if it holds for any of `threads`, each of which loads `PAGES`
    /// pages at a time.
    #[inline(always)]
    pub fn has_wrong_tables<const PAGES: usize>(
        &self,
        work: &WorkTile,
        keys: Range<u32>,
        threads: (u32, u32),
        reader: impl Reader,
    ) -> bool {
        if !self.has_tables_to_check() {
            return false;
        }
        let (&WorkTile { batch, .. }, used) = (work, self.used_keys(work));
        let keys = keys.start.max(used.start)..keys.end.min(used.end);
        let page = |key: u32| batch * self.pages.per_sequence + self.pages.tokens.div_rem(key).0;
        let pages = match self.is_paged() && keys.start < keys.end {
            true => page(keys.start)..page(keys.end - 1) + 1,
            false => 0..0,
        };
        let mut pages = Entries { integers: self.pages.integers, indices: pages, threads };
        let mut keys = self.keys.entries(batch, None, threads);
        let all_starts = (self.out.is_packed != 0).then_some(self.batch + 1);
        let mut queries = self.queries.entries(batch, all_starts, threads);
        let is_missing = |(index, [low, high]): (Option<u32>, [u32; 2])| {
            index.is_some() & ((low >= self.pages.count) | (high != 0))
        };
        let mut is_wrong = false;
        while !(pages.indices.is_empty() & keys.indices.is_empty() & queries.indices.is_empty()) {
            #[cfg(target_arch = "nvptx64")]
            crate::cuda::arithmetic::no_unroll();
            let (found, [key], [query]) =
                (pages.load::<PAGES>(reader), keys.load(reader), queries.load(reader));
            is_wrong |= self.keys.is_wrong([batch, work.key_start, work.keys], key)
                | self.queries.is_wrong([batch, work.query_start, work.queries], query)
                | (0..PAGES).fold(false, |any, at| any | is_missing(found[at]));
        }
        is_wrong
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;

    use super::*;
    use crate::attention::{Pages, UNBOUNDED};
    use crate::common::divisor::Divisor;
    use crate::common::table::Table;

    const ON_DEVICE: Integers = Integers { table: Table::foreign(8), entry_bytes: 4 };

    fn are_wrong<const N: usize>(params: &Params, table: &[i32]) -> [bool; N] {
        core::array::from_fn(|batch| {
            let work = params.work_tile_at(batch as u32, 0, 0, table);
            (0..2)
                .any(|thread| params.has_wrong_tables::<2>(&work, 0..u32::MAX, (thread, 2), table))
        })
    }

    #[test]
    fn a_length_is_wrong_unless_it_fits() {
        let keys =
            Lengths { integers: ON_DEVICE, is_cumulative: 0, most: 32, capacity: 99, limit: 32 };
        let params = Params { keys, ..Params::zeroed() };
        assert_eq!(are_wrong(&params, &[0, 32, 33, -1]), [false, false, true, true]);
        let params = Params { keys: Lengths { is_cumulative: 1, ..keys }, ..params };
        let expected = [true, false, true, true, true, false, true];
        assert_eq!(are_wrong(&params, &[-1, 3, 35, 68, 10, 90, 99, 100]), expected);
    }

    #[test]
    fn sequences_that_share_rows_of_the_output_are_wrong() {
        let queries =
            Lengths { integers: ON_DEVICE, is_cumulative: 1, most: 9, capacity: 99, limit: 99 };
        let mut params = Params { queries, batch: 6, ..Params::zeroed() };
        params.out.is_packed = 1;
        assert_eq!(are_wrong(&params, &[0, 5, 5, 20, 30, 30, 30]), [false; 6]);
        let expected = [false, true, true, true, true, false];
        assert_eq!(are_wrong(&params, &[0, 5, 30, 10, 15, 30, 40]), expected);
    }

    #[test]
    fn only_a_page_that_is_read_must_exist() {
        let tokens = Divisor::new(16);
        let pages = Pages { integers: ON_DEVICE, tokens, per_sequence: 11, count: 4, box_rows: 0 };
        let mut params = Params { pages, is_bottom_right: 1, ..Params::zeroed() };
        (params.queries.most, params.keys.most) = (1, 145);
        for (before, used) in [(UNBOUNDED, 0..10), (16, 8..10), (17, 7..10)] {
            params.window = [before, 0];
            for (at, page) in (0..11).flat_map(|at| [(at, -1), (at, 4)]) {
                let mut table = [3; 22];
                table[11 + at] = page;
                assert_eq!(are_wrong(&params, &table), [false, used.contains(&at)], "{at}");
            }
        }
    }
}
