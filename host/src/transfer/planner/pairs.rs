//! Checks a list of pointer pairs, simplifies it and gives it a route.

use kvferry_kernels::movement::Run;

use super::blocks::Work;
use super::ids::greatest_common_divisor;
use super::overlap;
use super::route::{self, Dma, LONG_RUN_IN_BATCH, Traffic};
use super::staging::{StagedCopy, StagedWork};
use super::strided::{Bases, CopySide, Loop, Stride, StridedCopy};
use crate::error::check_range;
use crate::exec::plan::Summary;
use crate::types::ids::MAX_PAIRS;
use crate::types::launch::Hardware;
use crate::types::memory::Base;
use crate::types::memory_kind::MemoryKinds;
use crate::{Error, Options, Result, Route, Side};

pub fn check_count(pairs: usize) -> Result<()> {
    /// Of the host's memory, with a pair's sorted copies and its tables.
    const BYTES_PER_PAIR: usize = 192;
    check_range("the number of pairs", pairs, 0, MAX_PAIRS)?;
    Error::check_memory("pairs", pairs, BYTES_PER_PAIR)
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

/// Picks the route for checked `runs`. Returns them sorted, with none empty, and how they are staged
/// if they are.
pub fn schedule(
    mut runs: Vec<Run>,
    kinds: [MemoryKinds; 2],
    starts_allocation: impl Fn(u64) -> bool,
    options: &Options,
    hardware: Option<Hardware>,
) -> Result<(Summary, Vec<Run>, Option<StagedWork>)> {
    runs.retain(|run| run.bytes != 0);
    // Writing in address order is faster, and brings adjacent pairs together.
    runs.sort_unstable_by_key(|run| run.dst);

    // A route that is named after a way of copying pairs gets the pairs as they were given.
    let may_merge = matches!(options.route, Route::Auto | Route::CopyEngine | Route::Cpu);
    let merged = may_merge.then(|| merged(&runs, starts_allocation));
    let mut traffic = Traffic {
        kinds,
        bytes: runs.iter().map(|run| run.bytes).sum(),
        runs: merged.as_ref().unwrap_or(&runs).len() as u64,
        ..Traffic::default()
    };
    let may_stage = traffic.may_stage(options)
        && (options.route == Route::Staged
            || traffic.bytes / traffic.runs.max(1) < LONG_RUN_IN_BATCH);
    let host_side = route::host_side(kinds).filter(|_| may_stage);
    let stageable =
        host_side.and_then(|side| in_host_order(&runs, side, options).map(|copy| (side, copy)));
    traffic.staged =
        stageable.as_ref().map(|(_, (_, host_runs))| Dma { runs: *host_runs, rectangles: None });
    let choice = route::choose(options, &traffic, hardware)?;
    if let (Route::Staged, Some((side, (copy, _))), Some(hardware)) =
        (choice.route, stageable, hardware)
    {
        let copies = vec![StagedCopy::new(&copy, side)];
        let work = StagedWork::new(copies, &Work::default(), &traffic, options, hardware)?;
        return Ok((traffic.summary(choice), runs, Some(work)));
    }
    // The kernel is faster on runs of one size than on fewer runs of mixed sizes.
    let spoils_kernel = |merged: &Vec<Run>| {
        choice.route == Route::Kernel
            && common_size(merged).is_none()
            && common_size(&runs).is_some()
    };
    let runs = merged.filter(|merged| !spoils_kernel(merged)).unwrap_or(runs);
    Ok((Summary { runs: runs.len() as u64, ..traffic.summary(choice) }, runs, None))
}

/// The runs in pieces of one size by rising host address, and the DMAs that they then need. There
/// are none if that size is too small or too large to stage.
fn in_host_order(runs: &[Run], host_side: usize, options: &Options) -> Option<(StridedCopy, u64)> {
    /// Each piece costs the host a table entry.
    const MAX_PIECES_PER_RUN: u64 = 32;
    let bytes = runs.iter().fold(0, |bytes, run| greatest_common_divisor(run.bytes, bytes));
    let count: u64 = runs.iter().map(|run| run.bytes / bytes).sum();
    if count == 0
        || bytes > options.staging_buffer_bytes()
        || count > MAX_PIECES_PER_RUN * runs.len() as u64
    {
        return None;
    }
    let mut sorted = Vec::from_iter(runs.iter().map(|run| ([run.src, run.dst], run.bytes)));
    sorted.sort_unstable_by_key(|(starts, _)| starts[host_side]);
    let breaks =
        sorted.windows(2).filter(|pair| pair[0].0[host_side] + pair[0].1 != pair[1].0[host_side]);
    let sides = [0, 1].map(|side| {
        let starts = sorted.iter().flat_map(|(starts, whole)| {
            (starts[side]..starts[side] + whole).step_by(bytes as usize)
        });
        let bases = Vec::from_iter(starts.map(|address| Base { address, kernel_offset: 0 }));
        CopySide { bases: Bases::listed(&bases), ..CopySide::at(Base::default(), u64::MAX) }
    });
    let pieces = Loop { extent: count, strides: [Stride { bases: 1, ..Stride::default() }; 2] };
    Some((StridedCopy::new(vec![pieces], None, bytes, sides).ok()?, 1 + breaks.count() as u64))
}

/// Joins consecutive runs that are adjacent on both sides, unless a new allocation starts there.
fn merged(runs: &[Run], starts_allocation: impl Fn(u64) -> bool) -> Vec<Run> {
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
