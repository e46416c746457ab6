//! Copies between pairs of addresses.

pub mod kernel;
pub mod table;

use std::sync::{Arc, OnceLock};

use kvferry_kernels::common::fault::Fault;
use kvferry_kernels::movement::Run;

use super::Job;
use super::strided::Strided;
use super::strided::copy::{CopySide, Loop, Stride, StridedCopy};
use crate::device::pointer_info::PointerInfo;
use crate::error::check_range;
use crate::exec::cpu;
use crate::exec::program::Program;
use crate::exec::runs::{RunSequence, Runs};
use crate::exec::staged::{Chunks, Staging};
use crate::transfer::budget::Budget;
use crate::transfer::ids::greatest_common_divisor;
use crate::transfer::overlap;
use crate::transfer::route::{DmaCost, NOT_STAGED, Traffic};
use crate::tuning::LONG_RUN_IN_BATCH;
use crate::types::ids::MAX_PAIRS;
use crate::types::launch::Hardware;
use crate::types::memory::{Base, Bases};
use crate::types::memory_kind::{Link, MemoryKinds};
use crate::{Error, Result, Route, Side, Sizes};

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
        format!("the {side} of pair {index} ({bytes} bytes at {:#x})", [src, dst][side])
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

/// Pairs that the host knows.
pub struct Listed {
    /// They are sorted by destination, and each has at least one byte.
    given: Arc<Vec<Run>>,
    /// The same, joined where they are adjacent unless the route forbids that.
    merged: Arc<Vec<Run>>,
    kinds: [MemoryKinds; 2],
    pointers: PointerInfo,
    route: Route,
    /// The same work in the host's order, with its number of DMAs.
    as_strided: OnceLock<Option<(Strided, u64)>>,
}

impl Listed {
    /// `runs` have been checked and added to `pointers`. `route` is the one that was asked for.
    pub fn new(
        mut runs: Vec<Run>,
        kinds: [MemoryKinds; 2],
        pointers: PointerInfo,
        route: Route,
    ) -> Self {
        runs.retain(|run| run.bytes != 0);
        // Writing in address order is faster, and brings adjacent pairs together.
        runs.sort_unstable_by_key(|run| run.dst);
        let given = Arc::new(runs);
        // A route that is named after a way of copying pairs gets the pairs as they were given.
        let merged = match route {
            Route::Auto | Route::CopyEngine | Route::Cpu => {
                Arc::new(merged(&given, |address| pointers.is_boundary(address)))
            }
            _ => given.clone(),
        };
        Self { given, merged, kinds, pointers, route, as_strided: OnceLock::new() }
    }

    fn as_strided(&self, host_side: Side) -> Option<&(Strided, u64)> {
        let make = || {
            in_host_order(&self.given, host_side)
                .map(|(copy, dmas)| (Strided::new(vec![copy], self.kinds), dmas))
        };
        self.as_strided.get_or_init(make).as_ref()
    }
}

impl Job for Listed {
    fn traffic(&self) -> Traffic {
        let (bytes, runs) = (self.merged.bytes(), self.merged.count());
        Traffic::new(self.kinds, DmaCost { bytes, runs, ..DmaCost::default() })
    }

    fn staged_cost(&self, staging: Staging) -> Result<DmaCost, &'static str> {
        // To sort long runs again would gain nothing.
        if self.route == Route::Auto
            && self.merged.bytes() / self.merged.count() >= LONG_RUN_IN_BATCH
        {
            return Err(NOT_STAGED);
        }
        let (job, runs) = self.as_strided(staging.host_side).ok_or(NOT_STAGED)?;
        Ok(DmaCost { runs: *runs, rectangles: None, ..job.staged_cost(staging)? })
    }

    fn kernels(&self, hardware: Hardware, max_sms: Option<u32>) -> Result<Program> {
        // The kernel is faster on runs of one size than on fewer runs of mixed sizes.
        let is_spoilt = common_size(&self.merged).is_none() && common_size(&self.given).is_some();
        let runs = self.pointers.as_kernels_see(if is_spoilt { &self.given } else { &self.merged });
        kernel::listed(
            &runs,
            Budget::new(hardware, max_sms, self.kinds),
            Link::between(self.kinds).host_side(),
        )
    }

    fn chunks(
        &self,
        staging: Staging,
        hardware: Hardware,
        max_sms: Option<u32>,
    ) -> Result<(Box<dyn Chunks>, Program)> {
        self.as_strided(staging.host_side)
            .expect("it has a staged cost")
            .0
            .chunks(staging, hardware, max_sms)
    }

    fn runs(&self, _: Route, _: usize) -> Vec<Runs> {
        vec![Runs { sequence: self.merged.clone(), are_rows: false }]
    }

    unsafe fn run_on_cpu(&self, _: usize) -> Option<Fault> {
        // SAFETY: the same contract, and overlap has been refused.
        unsafe { cpu::copy(&(self.merged.clone() as _), None) };
        None
    }
}

/// Pairs whose tables lie on the device, so that only the kernel route can serve.
pub struct OnDevice {
    /// The tables of sources and of destinations.
    pub tables: [u64; 2],
    pub sizes: Sizes<u64>,
    pub count: usize,
}

impl Job for OnDevice {
    fn traffic(&self) -> Traffic {
        let bytes = if let Sizes::Same(bytes) = self.sizes { self.count * bytes } else { 0 };
        let direct = DmaCost { bytes: bytes as u64, runs: self.count as u64, ..DmaCost::default() };
        Traffic { has_device_tables: true, ..Traffic::new(Default::default(), direct) }
    }

    fn kernels(&self, hardware: Hardware, max_sms: Option<u32>) -> Result<Program> {
        let budget = Budget::new(hardware, max_sms, Default::default());
        let [src, dst] = self.tables;
        match self.sizes {
            Sizes::Same(bytes) => kernel::on_device(self.tables, self.count, bytes as u64, budget),
            Sizes::Each(sizes) => {
                Ok(kernel::on_device_ragged([src, dst, sizes], self.count, budget))
            }
        }
    }
}

/// The runs in pieces of one size by rising host address, and the DMAs that they then need. There
/// are none if that size is too small to stage.
fn in_host_order(runs: &[Run], host_side: Side) -> Option<(StridedCopy, u64)> {
    /// Each piece costs the host a table entry.
    const MAX_PIECES_PER_RUN: u64 = 32;
    let bytes = runs.iter().fold(0, |bytes, run| greatest_common_divisor(run.bytes, bytes));
    let count: u64 = runs.iter().map(|run| run.bytes / bytes).sum();
    if count == 0 || count > MAX_PIECES_PER_RUN * runs.len() as u64 {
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
