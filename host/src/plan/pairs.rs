//! Checks and simplifies a list of pointer pairs.

use kvferry_kernels::movement::Run;

use super::overlap;
use crate::error::check_range;
use crate::{Error, Result, Side};

pub const MAX_PAIRS: usize = 1 << 28;

pub fn check_count(pairs: usize) -> Result<()> {
    check_range("the number of pairs", pairs, 0, MAX_PAIRS)
}

/// Refuses null, overflowing and overlapping pairs. Empty ones may hold any address.
pub fn check(pairs: &[Run]) -> Result<()> {
    check_count(pairs.len())?;
    let name = |side: Side, index: usize| {
        let Run { src, dst, bytes } = pairs[index];
        format!("the {side} of pair {index} ({bytes} bytes at {:#x})", [src, dst][side as usize])
    };
    for (index, pair) in pairs.iter().enumerate().filter(|(_, pair)| pair.bytes != 0) {
        for (side, address) in Side::BOTH.into_iter().zip([pair.src, pair.dst]) {
            if address == 0 {
                return Err(Error::Null { what: format!("the {side} of pair {index}") });
            }
            if address.checked_add(pair.bytes).is_none() {
                return Err(Error::overflow(format_args!("the end of {}", name(side, index))));
            }
        }
    }
    overlap::find(pairs).map_or(Ok(()), |collision| {
        let first = name(Side::Destination, collision.writer);
        Err(Error::Overlap { first, second: name(collision.other_side, collision.other) })
    })
}

/// Joins consecutive runs that are adjacent on both sides, unless a new allocation starts there.
pub fn merged(runs: &[Run], starts_allocation: impl Fn(u64) -> bool) -> Vec<Run> {
    let mut merged: Vec<Run> = Vec::with_capacity(runs.len());
    for &run in runs {
        match merged.last_mut() {
            Some(last)
                if (last.src + last.bytes, last.dst + last.bytes) == (run.src, run.dst)
                    && !starts_allocation(run.src)
                    && !starts_allocation(run.dst) =>
            {
                last.bytes += run.bytes;
            }
            _ => merged.push(run),
        }
    }
    merged
}

/// The size of the runs, if they have just one.
pub fn common_size(runs: &[Run]) -> Option<u64> {
    let bytes = runs.first()?.bytes;
    runs.iter().all(|run| run.bytes == bytes).then_some(bytes)
}
