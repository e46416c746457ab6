//! Passes work through two staging buffers, so that DMAs and kernels overlap.

use std::sync::Arc;

use super::copy_engine::Engine;
use super::substitute::Substitute;
use crate::device::staging_buffers::{SharedStaging, StagingBuffers};
use crate::device::state::Gpu;
use crate::exec::executor::Queue;
use crate::exec::tables::Tables;
use crate::{Result, Route, Stream};

/// Each graph has buffers of its own, so they are smaller.
const GRAPH_BUFFER_BYTES: u64 = 16 << 20;

/// Staged work, in chunks that each fit a buffer.
pub trait Pipeline {
    type Chunk<'a>
    where
        Self: 'a;

    fn host_side(&self) -> usize;
    fn layers(&self) -> usize;
    fn tables(&self) -> &Tables;
    /// The size of buffer that it can use best, if `wanted` is on offer.
    fn buffer_bytes_for(&self, wanted: u64) -> u64;
    fn chunks(&self, layer: usize, buffer_bytes: u64) -> impl Iterator<Item = Self::Chunk<'_>>;
    /// Between the host and the buffer at `address`.
    fn dma(&self, chunk: &Self::Chunk<'_>, address: u64, follows_others: bool) -> Engine;

    /// Queues the kernels between that buffer and the pool on the device.
    ///
    /// # Safety
    /// The buffer is the chunk's alone, and the pool's memory is valid, until the kernels are done.
    unsafe fn launch(
        &self,
        chunk: &Self::Chunk<'_>,
        stream: &Stream,
        address: u64,
        tables: &[u8],
    ) -> Result<()>;
}

/// `substitute` is for a run that cannot have its buffers. Without one, the run waits for them.
///
/// # Safety
/// The memory that was planned for is valid until the work is done.
pub unsafe fn enqueue(
    work: &impl Pipeline,
    gpu: Gpu,
    shared: &SharedStaging,
    substitute: Option<&Substitute>,
    queue: &Queue,
) -> Result<Route> {
    // SAFETY: the same contract.
    let through = |staging: &StagingBuffers| unsafe { enqueue_through(work, gpu, queue, staging) };
    if queue.is_capturing {
        // A replay cannot take turns with the shared buffers' users, so the graph gets its own.
        let buffer_bytes = work.buffer_bytes_for(GRAPH_BUFFER_BYTES);
        let staging = Arc::new(StagingBuffers::new(gpu.context(), buffer_bytes)?);
        queue.stream.keep_in_graph(staging.clone())?;
        return through(&staging);
    }
    match (shared.take(queue.stream)?, substitute) {
        (Some(staging), _) => through(&staging),
        (None, None) => through(&*shared.queue_for(queue.stream)?),
        // SAFETY: the same contract.
        (None, Some(substitute)) => unsafe { substitute.get()?.enqueue(queue) },
    }
}

/// # Safety
/// As for [`enqueue`].
unsafe fn enqueue_through(
    work: &impl Pipeline,
    gpu: Gpu,
    queue: &Queue,
    staging: &StagingBuffers,
) -> Result<Route> {
    let enqueue_on = |queue: &Queue| {
        queue.fork(&staging.kernels, &staging.fork_event, || {
            // SAFETY: the same contract.
            work.tables().with(&Queue { stream: &staging.kernels, ..*queue }, |tables| unsafe {
                enqueue_chunks(work, queue, staging, tables)
            })
        })
    };
    // The legacy stream takes no batch, and to leave it once is quicker than for each chunk.
    let queued = if queue.stream.is_legacy() {
        let (stream, event) = &*gpu.shared.side_stream.lock();
        queue.fork(stream, event, || enqueue_on(&Queue { stream, ..*queue }))
    } else {
        enqueue_on(queue)
    };
    // A chunk that failed halfway left no event to keep the next user out of its buffer.
    queued.map(|()| Route::Staged).inspect_err(|_| queue.drain(queue.stream))
}

/// DMAs go on the caller's stream and kernels on a side stream; events hand the buffers over.
///
/// # Safety
/// As for [`enqueue`].
unsafe fn enqueue_chunks(
    work: &impl Pipeline,
    queue: &Queue,
    staging: &StagingBuffers,
    tables: &[u8],
) -> Result<()> {
    let mut streams: [&Stream; 2] = [&staging.kernels; 2];
    streams[work.host_side()] = queue.stream;
    let [filler, drainer] = streams;
    let mut buffers = staging.buffers.iter().cycle().enumerate();
    for layer in queue.layers(work.layers()) {
        for (chunk, (number, buffer)) in work.chunks(layer, staging.buffer_bytes).zip(&mut buffers)
        {
            // SAFETY: the events give the buffer to one step at a time, and the caller vouches
            // for the rest.
            let step = |side: usize| unsafe {
                match side == work.host_side() {
                    true => work.dma(&chunk, buffer.address, number != 0).submit(queue).map(drop),
                    false => work.launch(&chunk, &staging.kernels, buffer.address, tables),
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
