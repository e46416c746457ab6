//! The staged route. Work passes through two buffers in chunks, so that kernels overlap with DMAs
//! or, for short runs of pageable memory, with CPU threads.

use std::ops::Range;
use std::sync::Arc;

use super::cpu;
use super::dma::Dma;
use super::executor::Queue;
use super::kernels::Kernels;
use super::runs::Runs;
use crate::device::location::Location;
use crate::device::staging_buffers::{Buffer, StagingBuffers, Wanted, unless_full};
use crate::device::state::Gpu;
use crate::driver::then_wait;
use crate::tuning::GRAPH_BUFFER_BYTES;
use crate::types::launch::Launch;
use crate::{Result, Route, Side};

/// How some work is staged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Staging {
    /// The side that no kernel touches. Between two GPUs, it is the other GPU's.
    pub host_side: Side,
    pub is_between_gpus: bool,
    /// The most that a chunk may have.
    pub buffer_bytes: u64,
    /// Whether the buffers are pinned memory, with CPU threads in place of the DMAs.
    pub uses_cpu: bool,
    pub stages: Stages,
}

/// Work by layer may be staged several layers at a time, which makes its DMAs longer. Such layers
/// are a *stage*, and arrive together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stages {
    /// The layers before this one are left to the kernel route.
    pub first_layer: usize,
    pub layers_each: usize,
}

impl Stages {
    pub const SINGLE_LAYERS: Self = Self { first_layer: 0, layers_each: 1 };
}

/// What passes through a buffer at once: some steps of one of the work's parts.
pub struct Chunk {
    pub part: usize,
    pub steps: Range<u64>,
}

/// Work that has been cut in two at a buffer.
pub trait Chunks: Send + Sync {
    /// The size of buffer that it can use best if `offered` is on offer, and never too little for a step.
    fn buffer_bytes(&self, offered: u64) -> u64;
    fn of_stage(&self, stage: usize, buffer_bytes: u64) -> Box<dyn Iterator<Item = Chunk> + '_>;
    /// The runs between the host and the buffer at `address`.
    fn runs(&self, chunk: &Chunk, address: u64) -> Runs;
    /// The launches between that buffer and the pool on the device.
    fn launches(&self, chunk: &Chunk, address: u64) -> Vec<Launch>;
}

pub struct Staged {
    pub staging: Staging,
    pub chunks: Box<dyn Chunks>,
    /// The chunks' kernels with their tables, and the GPU that runs them.
    pub gpu: Gpu,
    pub kernels: Kernels,
    pub host: Location,
}

impl Staged {
    /// Queues the queue's layers, which are whole stages, and returns whether it did. If there `is_another_route`, it
    /// does not unless full-sized buffers can be had at once. Otherwise it makes do, or waits.
    ///
    /// # Safety
    /// The memory that was planned for is valid until the work is done.
    pub unsafe fn enqueue(&self, queue: &Queue, is_another_route: bool) -> Result<bool> {
        let (Staging { buffer_bytes, uses_cpu, .. }, gpu) = (self.staging, self.gpu);
        let most = match queue.run.is_capturing {
            true => self.chunks.buffer_bytes(GRAPH_BUFFER_BYTES.min(buffer_bytes)),
            false => buffer_bytes,
        };
        let least = if is_another_route && !uses_cpu { most } else { self.chunks.buffer_bytes(0) };
        let wanted = Wanted { bytes: least..=most, is_pinned: uses_cpu };
        // SAFETY: the same contract.
        let run = |buffers: &StagingBuffers| unsafe {
            if uses_cpu { self.with_cpu(queue, buffers) } else { self.with_dmas(queue, buffers) }
        };
        if queue.run.is_capturing {
            // A replay cannot take turns with the shared buffers' users, so the graph gets its own.
            let own = StagingBuffers::new(gpu.context(), &wanted).map(Arc::new);
            let own = if is_another_route { unless_full(own)? } else { Some(own?) };
            own.iter().for_each(|own| queue.keep(own.clone()));
            return own.map_or(Ok(false), |own| run(&own).map(|()| true));
        } else if uses_cpu {
            // This comes first, so that no other caller waits for this stream's earlier work.
            queue.stream.synchronize()?;
        }
        let turn =
            gpu.shared.staging.take(gpu.context(), queue.stream, &wanted, !is_another_route)?;
        turn.map_or(Ok(false), |buffers| run(&buffers).map(|()| true))
    }

    /// Gives each chunk of the queue's layers to `pass` with its number, and says when a stage ends.
    fn for_each_chunk(
        &self,
        queue: &Queue,
        buffer_bytes: u64,
        mut pass: impl FnMut(Option<(usize, Chunk)>) -> Result<()>,
    ) -> Result<()> {
        let (Stages { first_layer, layers_each }, mut numbers) = (self.staging.stages, 0..);
        for first in queue.layers.clone().step_by(layers_each) {
            let stage = (first - first_layer) / layers_each;
            let chunks = self.chunks.of_stage(stage, buffer_bytes.min(self.staging.buffer_bytes));
            chunks.zip(&mut numbers).try_for_each(|(chunk, number)| pass(Some((number, chunk))))?;
            pass(None)?;
            (first..first + layers_each).try_for_each(|layer| queue.end_layer(layer))?;
        }
        Ok(())
    }

    /// # Safety
    /// The buffer is the chunk's alone, and the pool's memory is valid, until the kernels are done.
    pub(super) unsafe fn launch(
        &self,
        queue: &Queue,
        chunk: &Chunk,
        buffer: &Buffer,
        tables: &[u64],
    ) -> Result<()> {
        let launches = self.chunks.launches(chunk, buffer.address);
        // SAFETY: the same contract, and the chunk fits the buffer.
        launches.iter().try_for_each(|launch| unsafe { self.kernels.launch(queue, launch, tables) })
    }

    /// DMAs go on the caller's stream and kernels on a branch. Events hand the buffers over.
    ///
    /// # Safety
    /// As for [`enqueue`](Self::enqueue).
    unsafe fn with_dmas(&self, queue: &Queue, staging: &StagingBuffers) -> Result<()> {
        let (host_side, on_device) = (self.staging.host_side, Location::on_device());
        let sides = host_side.pair(&self.host, &on_device);
        let pipeline = |dmas: &Queue, kernels: &Queue, tables: &[u64]| {
            let [filler, drainer] = host_side.pair(dmas.stream, kernels.stream);
            self.for_each_chunk(&dmas.on(drainer), staging.buffer_bytes, |chunk| {
                let Some((number, chunk)) = chunk else { return Ok(()) };
                let buffer = &staging.buffers[number % 2];
                let dma = Dma { route: Route::CopyEngine, sides, follows_others: number != 0 };
                // SAFETY: the events give the buffer to one step at a time, and the caller vouches
                // for the rest.
                let step = |side: Side| unsafe {
                    match side == host_side {
                        true => {
                            dma.submit(dmas, &self.chunks.runs(&chunk, buffer.address)).map(drop)
                        }
                        false => self.launch(kernels, &chunk, buffer, tables),
                    }
                };
                // A graph's own buffers have no earlier user.
                if !queue.run.is_capturing || number >= 2 {
                    filler.wait_for_own(&buffer.drained)?;
                }
                step(Side::Source)?;
                drainer.follow(filler, &buffer.filled)?;
                step(Side::Destination)?;
                drainer.record(&buffer.drained)
            })
        };
        // To leave the legacy stream once is quicker than to leave it for each chunk.
        let queued = queue.for_batches(|dmas| {
            dmas.clone().fork(&staging.kernels, |kernels| {
                self.kernels.tables.with(kernels, |tables| pipeline(dmas, kernels, tables))
            })
        });
        // A chunk that failed halfway left no event to keep the next user out of its buffer.
        queued.inspect_err(|_| queue.drain())
    }

    /// The CPU works on one buffer while a kernel works on the other. It returns when all is done.
    ///
    /// # Safety
    /// As for [`enqueue`](Self::enqueue), and the buffers are idle.
    unsafe fn with_cpu(&self, queue: &Queue, staging: &StagingBuffers) -> Result<()> {
        let is_load = self.staging.host_side == Side::Source;
        let on_cpu = |(number, chunk): &(usize, Chunk)| {
            let buffer = &staging.buffers[number % 2];
            buffer.drained.synchronize()?;
            // SAFETY: the same contract, and the buffer's last kernel is done.
            unsafe { cpu::copy(&self.chunks.runs(chunk, buffer.address).sequence, None) };
            Ok(())
        };
        let pipeline = |tables: &[u64]| {
            let mut gathered = None;
            self.for_each_chunk(queue, staging.buffer_bytes, |next| {
                if let Some(next @ (number, chunk)) = &next {
                    let buffer = &staging.buffers[number % 2];
                    if is_load {
                        on_cpu(next)?;
                    }
                    // SAFETY: the same contract, and the CPU has finished with this buffer.
                    unsafe { self.launch(queue, chunk, buffer, tables) }?;
                    queue.stream.record(&buffer.drained)?;
                }
                let earlier = std::mem::replace(&mut gathered, next.filter(|_| !is_load));
                earlier.as_ref().map_or(Ok(()), on_cpu)
            })
        };
        then_wait(|| self.kernels.tables.with(queue, pipeline), || queue.stream.drain())
    }
}
