//! Gives checked strided copies a route, and puts them in the form that it takes.

use std::mem::take;
use std::sync::Arc;

use super::blocks::Work;
use super::launch::Budget;
use super::route::{self, Traffic};
use super::staging::{StagedCopy, StagedWork};
use super::strided::{CopySide, IdTable, StridedCopy};
use super::strided_kernel;
use super::{dma, in_place};
use crate::exec::plan::Summary;
use crate::exec::program::Program;
use crate::types::ids::Unit;
use crate::types::launch::Hardware;
use crate::types::memory_kind::MemoryKinds;
use crate::{Options, Result, Route};

pub enum Schedule {
    Kernel(Program),
    Staged(StagedWork),
    /// The host walks each strided copy, for the CPU or for one way of calling the copy engines.
    Walked(Vec<(StridedCopy, Route)>),
    /// The CPU moves each strided copy in place. Its innermost loop runs over this many ids.
    InPlace(Vec<StridedCopy>, u64),
}

/// `has_device_tables` says that only a kernel can find the work's addresses. Unless it is in
/// place, the work stays in `work`, for another route to take this one's place.
pub fn schedule(
    work: &mut Work,
    kinds: [MemoryKinds; 2],
    has_device_tables: bool,
    options: &Options,
    hardware: Option<Hardware>,
) -> Result<(Summary, Schedule)> {
    if let Some(ids) = work.in_place {
        return schedule_in_place(take(work), ids, kinds, has_device_tables, options, hardware);
    }
    let host_side = route::host_side(kinds);
    // The link is fastest in the host's order, and device memory in the order it is written.
    work.copies.iter_mut().for_each(|copy| copy.order_for(host_side.unwrap_or(1)));
    let mut traffic = Traffic::of(&work.copies, kinds);
    traffic.rectangles = dma::least_count(&work.copies).rectangles;

    let fits = |bytes| bytes <= options.staging_buffer_bytes();
    let staged_side = host_side.filter(|&side| {
        let suits = |copy: &StridedCopy| {
            // A DMA cannot skip a pair, so one that writes to the host needs the sources' ids too.
            fits(copy.run_bytes)
                && (!has_device_tables || is_known(&copy.sides[side]) && is_known(&copy.sides[0]))
        };
        traffic.may_stage(options) && work.copies.iter().all(suits)
    });
    let whole_blocks = work.whole_blocks.take().filter(|staged| fits(staged.step_bytes));
    traffic.staged = staged_side.map(|side| match &whole_blocks {
        Some(staged) => dma::count([&staged.dma].into_iter()),
        None => {
            let dmas =
                Vec::from_iter(work.copies.iter().map(|copy| StagedCopy::dma_of(copy, side)));
            let count = dma::count(dmas.iter());
            // With both lists on the host, consecutive slots have already become blocks.
            let joined = || dmas.iter().map(|dma| dma::joined_runs(dma, side)).sum();
            route::Dma { runs: if has_device_tables { joined() } else { count.runs }, ..count }
        }
    });

    let choice = match has_device_tables {
        true => route::choose_for_device_tables(options, &traffic, hardware)?,
        false => route::choose(options, &traffic, hardware)?,
    };
    let summary = Summary { layers: layer_sizes(work), ..traffic.summary(choice) };
    let schedule = match (choice.route, hardware, staged_side) {
        _ if work.copies.is_empty() => Schedule::Walked(Vec::new()),
        (Route::Kernel, Some(hardware), _) => {
            let budget = Budget::new(hardware, options.max_sms, kinds);
            Schedule::Kernel(strided_kernel::program(work, budget, host_side)?)
        }
        (Route::Staged, Some(hardware), Some(side)) => {
            let alone = |copy| StagedCopy::new(&dma::with_rising_ids(copy, side), side);
            let copies = whole_blocks
                .map_or_else(|| work.copies.iter().map(alone).collect(), |all| vec![all]);
            Schedule::Staged(StagedWork::new(copies, work, &traffic, options, hardware)?)
        }
        (route, ..) => {
            let walk = |copy| match (route, dma::with_most_rows(copy)) {
                (Route::Pitched, in_rows) => (in_rows, route),
                (Route::CopyEngine, in_rows) if dma::prefers_rectangles(&in_rows) => {
                    (in_rows, Route::Pitched)
                }
                _ => (copy.clone(), route),
            };
            Schedule::Walked(work.copies.iter().map(walk).collect())
        }
    };
    Ok((summary, schedule))
}

fn layer_sizes(work: &Work) -> Option<Arc<[(u64, u64)]>> {
    let size = |layer| {
        work.copies.iter().fold((0, 0), |(bytes, runs), copy| {
            let own = copy.runs_of_layer(layer);
            (bytes + (own.end - own.start) * copy.run_bytes, runs + own.end - own.start)
        })
    };
    work.layers.map(|layers| (0..layers).map(size).collect())
}

/// Whether the host can list the addresses on `side`, with no pair to skip.
fn is_known(side: &CopySide) -> bool {
    side.ids.as_ref().is_none_or(|ids| match &ids.table {
        IdTable::Listed(ids) => ids.iter().all(|&id| id >= 0),
        IdTable::OnDevice { .. } => false,
    })
}

/// Whether `work`, whose ids on the device would send it to a kernel, might do without one if the
/// host had them.
pub fn gains_from_host_ids(work: &Work, kinds: [MemoryKinds; 2], options: &Options) -> bool {
    let (Some(side), Some(unit)) = (route::host_side(kinds), work.unchecked_ids) else {
        return false;
    };
    let has_long_runs = |copy: &StridedCopy| {
        StagedCopy::dma_of(&copy.clone().ordered_for(side), side).run_bytes
            >= route::LONG_RUN_IN_BATCH
    };
    Traffic::of(&work.copies, kinds).is_worth_fetching_ids(options)
        && work.layers.is_none()
        && match &work.copies[..] {
            // Slots may turn out to fill blocks, and several copies to fill one.
            [only] if unit == Unit::Block || is_known(&only.sides[side]) => has_long_runs(only),
            _ => true,
        }
}

fn schedule_in_place(
    mut work: Work,
    ids: u64,
    kinds: [MemoryKinds; 2],
    has_device_tables: bool,
    options: &Options,
    hardware: Option<Hardware>,
) -> Result<(Summary, Schedule)> {
    work.copies =
        work.copies.into_iter().map(|copy| in_place::with_narrow_runs(copy, ids)).collect();
    let traffic = Traffic::of(&work.copies, kinds);
    let choice = match has_device_tables {
        true => route::choose_for_device_tables(options, &traffic, hardware)?,
        false => route::choose_in_place(options, &traffic, hardware)?,
    };
    let summary = Summary { layers: layer_sizes(&work), ..traffic.summary(choice) };
    match hardware.filter(|_| choice.route == Route::Kernel) {
        Some(hardware) => {
            let budget = Budget::new(hardware, options.max_sms, kinds);
            Ok((summary, Schedule::Kernel(in_place::program(&work, ids, budget)?)))
        }
        None => Ok((summary, Schedule::InPlace(work.copies, ids))),
    }
}

impl Traffic {
    fn of(copies: &[StridedCopy], kinds: [MemoryKinds; 2]) -> Self {
        let total =
            |each: fn(&StridedCopy) -> u64| copies.iter().map(each).fold(0, u64::saturating_add);
        Self {
            kinds,
            bytes: total(StridedCopy::bytes),
            runs: total(StridedCopy::runs),
            ..Self::default()
        }
    }
}
