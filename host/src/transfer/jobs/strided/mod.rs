//! Work that is a few strided copies: transfers between plain pools, permutes and pitched copies.

pub mod copy;
pub mod dma;
mod in_place;
mod kernel;
mod pairing;
mod pools;
pub mod staging;
mod transpose;
pub mod walk;

use std::borrow::Cow;
use std::sync::Arc;

use kvferry_kernels::common::fault::Fault;

use self::copy::{CopySide, StridedCopy};
use self::staging::{StagedCopy, StridedChunks};
use self::walk::Slice;
use super::Job;
use crate::exec::cpu;
use crate::exec::faults::Report;
use crate::exec::program::Program;
use crate::exec::runs::Runs;
use crate::exec::staged::{Chunks, Stages, Staging};
use crate::transfer::budget::Budget;
use crate::transfer::collisions::Search;
use crate::transfer::ids::IdTable;
use crate::transfer::overlap;
use crate::transfer::route::{DEVICE_TABLES, DmaCost, IN_PLACE, NOT_STAGED, Traffic};
use crate::tuning::{LONG_RUN_IN_BATCH, MIN_TOTAL_TO_FETCH_IDS};
use crate::types::ids::Unit;
use crate::types::launch::Hardware;
use crate::types::memory_kind::{Link, MemoryKinds};
use crate::{Options, Result, Route, Side};

#[derive(Default)]
pub struct Strided {
    /// Each moves at least one byte.
    pub copies: Vec<StridedCopy>,
    kinds: [MemoryKinds; 2],
    /// The number of layers, if the work goes layer by layer.
    layers: Option<usize>,
    has_device_tables: bool,
    /// Present if the kernel has to check some ids.
    report: Option<Report>,
    collisions: Option<Search>,
    /// The destination that the kernel must skip.
    padding_id: Option<i32>,
    /// Set to the number of ids if all their sources must be read before any is overwritten.
    /// Each copy's innermost loop then runs over them.
    in_place: Option<u64>,
    /// All the copies staged together, if between them they fill a range of each host block.
    whole_blocks: Option<Box<StagedCopy>>,
}

impl Strided {
    pub fn new(copies: Vec<StridedCopy>, kinds: [MemoryKinds; 2]) -> Self {
        Self { copies, kinds, ..Self::default() }.ordered()
    }

    /// The link is fastest in the host's order, and device memory in the order in which it is written.
    fn ordered(mut self) -> Self {
        let side = self.host_side().unwrap_or(Side::Destination);
        for copy in &mut self.copies {
            match self.in_place {
                Some(ids) => in_place::narrow_runs(copy, ids),
                None => copy.order_for(side),
            }
        }
        self
    }

    fn host_side(&self) -> Option<Side> {
        Link::between(self.kinds).host_side()
    }

    /// Refuses overlap by listing every run. `layers_at` gives the destination's layers at an address.
    pub fn check_every_run(&self, layers_at: impl Fn(u64) -> Vec<usize>) -> Result<()> {
        let runs =
            self.copies.iter().flat_map(|copy| (0..copy.runs()).map(|number| copy.run(number)));
        overlap::check_all(self.copies.iter().map(StridedCopy::runs).sum(), runs, layers_at)
    }

    /// Whether its ids on the device would send it to a kernel that it is long enough to be worth
    /// avoiding, and might avoid if the host had them.
    pub fn gains_from_host_ids(&self, options: &Options) -> bool {
        let (Some(side), Some(Report { unit, .. })) = (self.host_side(), self.report) else {
            return false;
        };
        (options.route, options.max_sms, self.layers) == (Route::Auto, None, None)
            && self.traffic().direct.bytes >= MIN_TOTAL_TO_FETCH_IDS
            && match &self.copies[..] {
                // Slots may turn out to fill blocks, and several copies to fill one.
                [only] if unit == Unit::Block || is_known(&only.sides[side]) => {
                    StagedCopy::dma_of(only, side).run_bytes >= LONG_RUN_IN_BATCH
                }
                _ => true,
            }
    }

    fn staged_copies(&self, Staging { host_side, stages, .. }: Staging) -> Cow<'_, [StridedCopy]> {
        if stages == Stages::SINGLE_LAYERS {
            return Cow::Borrowed(&self.copies);
        }
        self.copies
            .iter()
            .filter_map(|copy| Some(copy.in_stages(stages)?.ordered_for(host_side)))
            .collect()
    }

    fn whole_blocks(&self, staging: Staging) -> Option<&StagedCopy> {
        self.whole_blocks.as_deref().filter(|staged| staged.step_bytes <= staging.buffer_bytes)
    }
}

/// Whether the host can list the addresses on `side`, with no pair to skip.
fn is_known(side: &CopySide) -> bool {
    side.ids.as_ref().is_none_or(|ids| match &ids.table {
        IdTable::Listed(ids) => ids.iter().all(|&id| id >= 0),
        IdTable::OnDevice { .. } => false,
    })
}

impl Job for Strided {
    fn traffic(&self) -> Traffic {
        Traffic {
            layers: self.layers,
            has_device_tables: self.has_device_tables,
            is_in_place: self.in_place.is_some(),
            ..Traffic::new(self.kinds, dma::least_cost(&self.copies))
        }
    }

    fn staged_cost(&self, staging: Staging) -> Result<DmaCost, &'static str> {
        let (side, copies) = (staging.host_side, self.staged_copies(staging));
        // A DMA cannot skip a pair, so one that writes to the host needs the sources' ids too.
        let are_known =
            |copy: &StridedCopy| is_known(&copy.sides[side]) && is_known(&copy.sides[Side::Source]);
        let is_pinned = !self.kinds[side].has(MemoryKinds::PAGEABLE);
        let step_bytes = copies.iter().map(|copy| copy.run_bytes).max().unwrap_or(0);
        if self.has_device_tables && !(is_pinned && copies.iter().all(are_known)) {
            return Err(DEVICE_TABLES);
        } else if self.in_place.is_some() {
            return Err(IN_PLACE);
        } else if !(1..=staging.buffer_bytes).contains(&step_bytes) {
            return Err(NOT_STAGED);
        } else if let Some(StagedCopy { dma, step_bytes, .. }) = self.whole_blocks(staging) {
            return Ok(DmaCost { step_bytes: *step_bytes, ..dma::cost(std::slice::from_ref(dma)) });
        }
        let dmas = Vec::from_iter(copies.iter().map(|copy| StagedCopy::dma_of(copy, side)));
        let mut cost = DmaCost { step_bytes, ..dma::cost(&dmas) };
        // With both lists on the host, consecutive slots have already become blocks.
        if self.has_device_tables {
            cost.runs = dmas.iter().map(|dma| dma::joined_runs(dma, side)).sum();
        }
        Ok(cost)
    }

    fn layer_sizes(&self) -> Option<Vec<(u64, u64)>> {
        let size = |layer| {
            self.copies.iter().fold((0, 0), |(bytes, runs), copy| {
                let own = copy.runs_of_layer(layer);
                (bytes + (own.end - own.start) * copy.run_bytes, runs + own.end - own.start)
            })
        };
        self.layers.map(|layers| (0..layers).map(size).collect())
    }

    fn report(&self) -> Option<Report> {
        self.report
    }

    fn kernels(&self, hardware: Hardware, max_sms: Option<u32>) -> Result<Program> {
        let budget = Budget::new(hardware, max_sms, self.kinds);
        match self.in_place {
            Some(ids) => in_place::program(self, ids, budget),
            None => kernel::program(self, budget),
        }
    }

    fn chunks(
        &self,
        staging: Staging,
        hardware: Hardware,
        max_sms: Option<u32>,
    ) -> Result<(Box<dyn Chunks>, Program)> {
        let side = staging.host_side;
        let alone = |copy| match staging.is_between_gpus {
            true => StagedCopy::between_gpus(copy, side),
            false => StagedCopy::new(&dma::with_rising_ids(copy, side), side),
        };
        let copies = self.staged_copies(staging);
        let copies = match self.whole_blocks(staging) {
            Some(all) => vec![all.clone()],
            None => copies.iter().map(alone).collect(),
        };
        let buffers = if staging.uses_cpu { MemoryKinds::PINNED } else { MemoryKinds::DEVICE };
        // A short burst on all SMs costs the model less than a long one on a few: a matmul that
        // finds one SM taken waits for it.
        let budget = Budget::new(hardware, max_sms, side.pair(buffers, MemoryKinds::DEVICE));
        let mut program = kernel::empty_program(self, budget);
        let chunks = StridedChunks::new(copies, staging, budget, self, &mut program)?;
        Ok((Box::new(chunks), program))
    }

    fn runs(&self, route: Route, layer: usize) -> Vec<Runs> {
        let runs = |copy: &StridedCopy| {
            let in_rows = matches!(route, Route::Pitched | Route::CopyEngine)
                .then(|| dma::with_most_rows(copy));
            let in_rows =
                in_rows.filter(|copy| route == Route::Pitched || dma::prefers_rectangles(copy));
            let are_rows = in_rows.is_some();
            let copy = Arc::new(in_rows.unwrap_or_else(|| copy.clone()));
            Runs::new(Slice::of_runs(&copy, copy.runs_of_layer(layer)), are_rows)
        };
        self.copies.iter().filter(|copy| !copy.runs_of_layer(layer).is_empty()).map(runs).collect()
    }

    unsafe fn run_on_cpu(&self, layer: usize) -> Option<Fault> {
        for copy in self.copies.iter().filter(|copy| !copy.runs_of_layer(layer).is_empty()) {
            let runs = Arc::new(Slice::of_runs(&Arc::new(copy.clone()), copy.runs_of_layer(layer)));
            // SAFETY: the same contract. Runs overlap only in place, among those of one place in a block.
            unsafe { cpu::copy(&(runs as _), self.in_place.map(|ids| ids * copy.run_bytes)) };
        }
        None
    }
}
