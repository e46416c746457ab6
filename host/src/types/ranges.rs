//! Ranges of addresses.

use std::ops::Range;

/// The smallest range that covers `ranges`.
pub fn hull(ranges: impl Iterator<Item = Range<u64>>) -> Range<u64> {
    ranges.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or(0..0)
}

pub fn intersect<T: Ord>(a: &Range<T>, b: &Range<T>) -> bool {
    (&a.start).max(&b.start) < (&a.end).min(&b.end)
}

/// Joins those of the sorted `ranges` that touch or overlap.
pub fn join_sorted(ranges: &mut Vec<Range<u64>>) {
    ranges.dedup_by(|next, joined| {
        let touches = next.start <= joined.end;
        joined.end = if touches { next.end.max(joined.end) } else { joined.end };
        touches
    });
}
