//! The staged route: long DMAs to or from a device buffer, and a kernel between that and the pool.

use std::sync::Arc;

use super::chunks::{Chunk, Chunks};
use super::copy_engine::Engine;
use super::pageable;
use super::substitute::Substitute;
use crate::device::location::Location;
use crate::device::staging_buffers::{SharedStaging, StagingBuffers};
use crate::device::state::Gpu;
use crate::exec::executor::{Executor, Queue};
use crate::transfer::planner::staging::StagedWork;
use crate::{Result, Route, Stream};

/// Each graph has buffers of its own, so they are smaller.
const GRAPH_BUFFER_BYTES: u64 = 16 << 20;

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

    /// DMAs go on the caller's stream and kernels on a side stream; events hand the buffers over.
    ///
    /// # Safety
    /// As for [`Executor::enqueue`].
    unsafe fn pipeline(
        &self,
        queue: &Queue,
        staging: &StagingBuffers,
        tables: &[u8],
    ) -> Result<()> {
        let StagedWork { host_side, layers, .. } = self.chunks.work;
        let mut streams: [&Stream; 2] = [&staging.kernels; 2];
        streams[host_side] = queue.stream;
        let [filler, drainer] = streams;
        let mut buffers = staging.buffers.iter().cycle().enumerate();
        for layer in queue.layers(layers) {
            for (chunk, (number, buffer)) in
                self.chunks.of_layer(layer, staging.buffer_bytes).zip(&mut buffers)
            {
                // SAFETY: the events give the buffer to one step at a time, and the caller vouches
                // for the rest.
                let step = |side: usize| unsafe {
                    match side == host_side {
                        true => {
                            self.dma(&chunk, buffer.address, number != 0).submit(queue).map(drop)
                        }
                        false => chunk.launch(&staging.kernels, buffer.address, tables),
                    }
                };
                // A graph's own staging buffers have no earlier user.
                if !queue.is_capturing || number >= staging.buffers.len() {
                    filler.wait_for_own(&buffer.drained)?;
                }
                step(0)?;
                drainer.follow(filler, &buffer.filled)?;
                step(1)?;
                drainer.record(&buffer.drained)?;
            }
            queue.end_layer(layer, drainer)?;
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Executor::enqueue`].
    unsafe fn enqueue_through(&self, queue: &Queue, staging: &StagingBuffers) -> Result<Route> {
        let queued = queue.fork(&staging.kernels, &staging.fork_event, || {
            // SAFETY: the same contract.
            self.chunks
                .tables
                .with(&Queue { stream: &staging.kernels, ..*queue }, |tables| unsafe {
                    self.pipeline(queue, staging, tables)
                })
        });
        // A chunk that failed halfway left no event to keep the next user out of its buffer.
        queued.map(|()| Route::Staged).inspect_err(|_| queue.drain(queue.stream))
    }
}

impl Executor for Staged {
    unsafe fn enqueue(self: Arc<Self>, queue: &Queue) -> Result<Route> {
        let turn = match &self.shared {
            None if !queue.is_capturing => {
                // SAFETY: the same contract.
                return unsafe { pageable::run(self.gpu, &self.chunks, queue) }
                    .map(|()| Route::Staged);
            }
            None => None,
            Some(_) if queue.is_capturing => {
                // A replay cannot take turns with the shared buffers' users, so the graph gets its own.
                let buffer_bytes = self.chunks.work.buffer_bytes_for(GRAPH_BUFFER_BYTES);
                let staging = Arc::new(StagingBuffers::new(self.gpu.context(), buffer_bytes)?);
                queue.stream.keep_in_graph(staging.clone())?;
                // SAFETY: the same contract.
                return unsafe { self.enqueue_through(queue, &staging) };
            }
            Some(shared) => match shared.take(queue.stream)? {
                None if self.substitute.is_none() => Some(shared.queue_for(queue.stream)?),
                turn => turn,
            },
        };
        // SAFETY: the same contract.
        unsafe {
            match (turn, &self.substitute) {
                (Some(staging), _) => self.enqueue_through(queue, &staging),
                (None, Some(substitute)) => substitute.get()?.enqueue(queue),
                (None, None) => unreachable!("work for the CPU has a substitute"),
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
