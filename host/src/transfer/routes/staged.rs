//! The staged route: long DMAs to or from a device buffer, and a kernel between that and the pool.

use std::sync::Arc;

use super::chunks::{Chunk, Chunks};
use super::copy_engine::Engine;
use super::pageable;
use super::pipeline::{self, Pipeline};
use super::substitute::Substitute;
use crate::device::location::Location;
use crate::device::staging_buffers::SharedStaging;
use crate::device::state::Gpu;
use crate::exec::executor::{Executor, Queue};
use crate::exec::tables::Tables;
use crate::transfer::planner::staging::StagedWork;
use crate::{Result, Route, Stream};

pub struct Staged {
    gpu: Gpu,
    chunks: Chunks,
    host: Location,
    /// None if CPU threads take the DMAs' place.
    shared: Option<Arc<SharedStaging>>,
    /// For a run that cannot have its buffers. Without it, a run waits for them.
    substitute: Option<Arc<Substitute>>,
}

impl Staged {
    pub fn new(
        gpu: Gpu,
        work: StagedWork,
        host: Location,
        substitute: Option<Arc<Substitute>>,
    ) -> Result<Self> {
        let chunks = Chunks::new(gpu, work)?;
        let StagedWork { uses_cpu, buffer_bytes, .. } = chunks.work;
        let shared = (!uses_cpu).then(|| gpu.shared.staging.get(gpu.context(), buffer_bytes));
        Ok(Self { gpu, chunks, host, shared: shared.transpose()?, substitute })
    }
}

impl Pipeline for Staged {
    type Chunk<'a> = Chunk<'a>;

    fn host_side(&self) -> usize {
        self.chunks.work.host_side
    }

    fn layers(&self) -> usize {
        self.chunks.work.layers
    }

    fn tables(&self) -> &Tables {
        &self.chunks.tables
    }

    fn buffer_bytes_for(&self, wanted: u64) -> u64 {
        self.chunks.work.buffer_bytes_for(wanted)
    }

    fn chunks(&self, layer: usize, buffer_bytes: u64) -> impl Iterator<Item = Chunk<'_>> {
        self.chunks.of_layer(layer, buffer_bytes)
    }

    fn dma(&self, chunk: &Chunk, address: u64, follows_others: bool) -> Engine {
        let (runs, mut sides) =
            (chunk.host_runs(address), [Location::on_device(), Location::on_device()]);
        sides[self.chunks.work.host_side] = self.host.clone();
        let run_bytes = runs.copy.run_bytes;
        Engine {
            gpu: self.gpu,
            route: chunk.staged().dma_route(),
            is_named: false,
            follows_others,
            is_one_run: runs.bytes.start / run_bytes == (runs.bytes.end - 1) / run_bytes,
            runs: Box::new(runs),
            sides,
        }
    }

    unsafe fn launch(
        &self,
        chunk: &Chunk,
        stream: &Stream,
        address: u64,
        tables: &[u8],
    ) -> Result<()> {
        // SAFETY: the same contract.
        unsafe { chunk.launch(stream, address, tables) }
    }
}

impl Executor for Staged {
    unsafe fn enqueue(self: Arc<Self>, queue: &Queue) -> Result<Route> {
        // SAFETY: the same contract.
        unsafe {
            match (&self.shared, self.substitute.as_deref()) {
                (Some(shared), substitute) => {
                    pipeline::enqueue(&*self, self.gpu, shared, substitute, queue)
                }
                (None, Some(substitute)) if queue.is_capturing => substitute.get()?.enqueue(queue),
                (None, _) => pageable::run(self.gpu, &self.chunks, queue).map(|()| Route::Staged),
            }
        }
    }

    fn has_report(&self) -> bool {
        self.chunks.tables.has_report()
    }

    fn check_ids(&self) -> Result<()> {
        let substitute =
            self.substitute.as_ref().map_or(Ok(()), |substitute| substitute.check_ids());
        self.chunks.tables.check_ids().and(substitute)
    }
}
