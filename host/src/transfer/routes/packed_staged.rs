//! The staged route of a packed pool on the host: only packed bytes cross the link, in long DMAs.

use std::ops::Range;
use std::sync::Arc;

use kvferry_kernels::movement::Run;

use super::copy_engine::Engine;
use super::pipeline::{self, Pipeline};
use super::substitute::Substitute;
use crate::device::location::Location;
use crate::device::staging_buffers::SharedStaging;
use crate::device::state::Gpu;
use crate::exec::executor::{Executor, Queue};
use crate::exec::tables::Tables;
use crate::transfer::planner::packing::{Blocks, Stage, Target, Work};
use crate::types::memory_kind::MemoryKinds;
use crate::{Options, Result, Route, Stream};

/// The link is idle while the first chunk is packed, or the last unpacked, so that chunk is short.
const SHORT_CHUNK_BYTES: u64 = 2 << 20;
/// A kernel is over this many times as fast as the link, so it hides behind a DMA that much shorter.
const GROWTH: usize = 4;

pub struct PackedStaged {
    gpu: Gpu,
    work: Work,
    stages: Vec<Stage>,
    tables: Tables,
    host: Location,
    blocks: Blocks,
    shared: Arc<SharedStaging>,
    substitute: Option<Arc<Substitute>>,
}

impl PackedStaged {
    pub fn new(
        gpu: Gpu,
        work: Work,
        host: Location,
        options: &Options,
        substitute: Option<Arc<Substitute>>,
    ) -> Result<Self> {
        let target = Target::Staged { with_overflows: host.kinds.has(MemoryKinds::PAGEABLE) };
        let (mut program, stages) = work.program(target, options.max_sms);
        for kernel in stages.iter().flat_map(|stage| stage.kernels(0..1, 0)) {
            gpu.function(kernel.entry())?;
        }
        Ok(Self {
            tables: Tables::new(gpu, &mut program)?,
            shared: gpu.shared.staging.get(gpu.context(), options.staging_buffer_bytes())?,
            blocks: Blocks::for_staged_route(options.max_sms, gpu.hardware()),
            gpu,
            work,
            stages,
            host,
            substitute,
        })
    }
}

impl Pipeline for PackedStaged {
    /// With its positions in the lists of ids.
    type Chunk<'a> = (&'a Stage, Range<usize>);

    fn host_side(&self) -> usize {
        self.work.packed_side
    }

    fn layers(&self) -> usize {
        self.stages.len()
    }

    fn tables(&self) -> &Tables {
        &self.tables
    }

    fn buffer_bytes_for(&self, wanted: u64) -> u64 {
        let slot_bytes = self.stages.iter().map(Stage::slot_bytes).max().unwrap_or(0);
        wanted.min(slot_bytes * self.work.pairs as u64).max(slot_bytes)
    }

    fn chunks(&self, layer: usize, buffer_bytes: u64) -> impl Iterator<Item = Self::Chunk<'_>> {
        let stage = &self.stages[layer];
        let blocks_in =
            |bytes: u64| bytes.checked_div(stage.slot_bytes()).map(|blocks| blocks.max(1) as usize);
        let (mut chunks, mut done, all) = (Vec::new(), 0, self.work.pairs);
        if let (Some(mut blocks), Some(most)) =
            (blocks_in(SHORT_CHUNK_BYTES), blocks_in(buffer_bytes))
        {
            while done < all {
                let end = all.min(done + blocks.min(most));
                chunks.push(if self.host_side() == 1 { done..end } else { all - end..all - done });
                (done, blocks) = (end, blocks.min(most) * GROWTH);
            }
        }
        chunks.sort_unstable_by_key(|pairs| pairs.start);
        chunks.into_iter().map(move |pairs| (stage, pairs))
    }

    fn dma(&self, (stage, pairs): &Self::Chunk<'_>, address: u64, follows_others: bool) -> Engine {
        let Work { packed_side, start, block_bytes, ref listed, .. } = self.work;
        let ids = listed[packed_side].as_ref().expect("the planner stages only listed blocks");
        let mut runs = Vec::new();
        for (slot, &id) in (0..).zip(&ids[pairs.clone()]) {
            runs.extend(stage.ranges.iter().map(|range| {
                let mut ends =
                    [address + slot * stage.slot_bytes() + range.start - stage.ranges[0].start; 2];
                ends[packed_side] = start.address + id as u64 * block_bytes + range.start;
                Run { src: ends[0], dst: ends[1], bytes: range.end - range.start }
            }));
        }
        let mut sides = [Location::on_device(), Location::on_device()];
        sides[packed_side] = self.host.clone();
        Engine {
            gpu: self.gpu,
            route: Route::CopyEngine,
            is_named: false,
            follows_others,
            is_one_run: runs.len() == 1,
            runs: Box::new(runs),
            sides,
        }
    }

    unsafe fn launch(
        &self,
        (stage, pairs): &Self::Chunk<'_>,
        stream: &Stream,
        address: u64,
        tables: &[u8],
    ) -> Result<()> {
        stage.launches(pairs.clone(), address, self.blocks).try_for_each(|launch| {
            // SAFETY: the same contract, and the chunk fits the buffer.
            unsafe { stream.launch_planned(self.gpu.function(launch.entry)?, &launch, tables) }
        })
    }
}

impl Executor for PackedStaged {
    unsafe fn enqueue(self: Arc<Self>, queue: &Queue) -> Result<Route> {
        // SAFETY: the same contract.
        unsafe {
            pipeline::enqueue(&*self, self.gpu, &self.shared, self.substitute.as_deref(), queue)
        }
    }

    fn has_report(&self) -> bool {
        self.tables.has_report()
    }

    fn check_ids(&self) -> Result<()> {
        let substitute =
            self.substitute.as_ref().map_or(Ok(()), |substitute| substitute.check_ids());
        self.tables.check_ids().and(substitute)
    }
}
