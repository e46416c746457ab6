//! Checks the tables that the host could not: those on the device.
//!
//! The kernels clamp what they read, which keeps them in bounds but would give a plausible result.
//! So each work tile checks its sequence, and makes its softmax's sums NaN if that is at fault.

use core::ops::Range;

use super::{Integers, Lengths, Params, Reader, WorkTile};

/// A thread has this many loads in flight.
const LOADS: u32 = 4;

impl Integers {
    /// Whether `is_wrong` holds for the index and the value of any of `entries`, of which thread
    /// `thread` out of `threads` takes its share.
    #[inline(always)]
    fn any(
        self,
        entries: Range<u32>,
        (thread, threads): (u32, u32),
        reader: impl Reader,
        is_wrong: impl Fn(u32, u32) -> bool,
    ) -> bool {
        let (mut first, mut found) = (entries.start + thread, false);
        while first < entries.end {
            let indices: [_; LOADS as usize] =
                core::array::from_fn(|at| (first + at as u32 * threads).min(entries.end - 1));
            let values = indices.map(|index| reader.read_saturating(self, index));
            found |=
                (0..indices.len()).fold(false, |any, at| any | is_wrong(indices[at], values[at]));
            first += LOADS * threads;
        }
        found
    }
}

impl Lengths {
    /// Whether sequence `batch` is not what it was clamped to, which is `length` tokens from `start`.
    /// The entries of `others` must not put another sequence on the same tokens.
    #[inline(always)]
    fn is_wrong(
        &self,
        [batch, start, length]: [u32; 3],
        others: Range<u32>,
        threads: (u32, u32),
        reader: impl Reader,
    ) -> bool {
        if !self.integers.table.is_foreign() {
            return false;
        }
        let (last, end) = (batch + self.is_cumulative, start + length);
        let entries = if self.is_cumulative != 0 { others } else { batch..batch + 1 };
        self.integers.any(entries, threads, reader, |index, value| match () {
            _ if index == last => value != end,
            _ if index == batch => value != start,
            _ if index < batch => value as i32 > start as i32,
            _ => (value as i32) < end as i32,
        })
    }
}

impl Params {
    /// Whether the queries of sequence `batch` lie outside their tensors, or on another sequence's.
    /// It is so if it holds for any of `threads`.
    #[inline(always)]
    pub fn has_wrong_queries(
        &self,
        sequence @ [batch, ..]: [u32; 3],
        threads: (u32, u32),
        reader: impl Reader,
    ) -> bool {
        let others = if self.out.is_packed != 0 { 0..self.batch + 1 } else { batch..batch + 2 };
        self.queries.is_wrong(sequence, others, threads, reader)
    }

    /// Whether the sequence of `work` has a wrong length, or a page that does not exist among the
    /// used ones of `keys`. It is so if it holds for any of `threads`.
    #[inline(always)]
    pub fn has_wrong_tables(
        &self,
        work: &WorkTile,
        keys: Range<u32>,
        threads: (u32, u32),
        reader: impl Reader,
    ) -> bool {
        let has_table = |lengths: &Lengths| lengths.integers.table.is_foreign();
        if !(has_table(&self.queries)
            | has_table(&self.keys)
            | self.pages.integers.table.is_foreign())
        {
            return false;
        }
        let (&WorkTile { batch, .. }, pages, used) = (work, &self.pages, self.used_keys(work));
        let keys = keys.start.max(used.start)..keys.end.min(used.end);
        let entry = |key: u32| batch * pages.per_sequence + pages.tokens.div_rem(key).0;
        let entries = match self.is_paged() && keys.start < keys.end {
            true => entry(keys.start)..entry(keys.end - 1) + 1,
            false => 0..0,
        };
        pages.integers.any(entries, threads, reader, |_, page| page >= pages.count)
            | self.keys.is_wrong(
                [batch, work.key_start, work.keys],
                batch..batch + 2,
                threads,
                reader,
            )
            | self.has_wrong_queries([batch, work.query_start, work.queries], threads, reader)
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
            (0..2).any(|thread| params.has_wrong_tables(&work, 0..u32::MAX, (thread, 2), table))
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
