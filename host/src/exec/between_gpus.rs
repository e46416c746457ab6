//! The staged route from one GPU to another, which needs no peer access. The source gathers a chunk,
//! the driver copies it, and the destination scatters it.

use kvferry_kernels::movement::Run;

use super::executor::Queue;
use super::staged::{Chunk, Staged};
use crate::device::staging_buffers::{StagingBuffers, Wanted};
use crate::device::{peers, pointer_info};
use crate::{Result, Side};

/// The gathers, then the scatters. A packed pool's side has neither, and the copies reach it directly.
pub struct BetweenGpus(pub [Option<Staged>; 2]);

/// One GPU's part in a run.
#[derive(Clone, Copy)]
struct End<'a> {
    staged: &'a Staged,
    staging: &'a StagingBuffers,
    queue: &'a Queue<'a>,
    tables: &'a [u64],
}

impl BetweenGpus {
    /// # Safety
    /// The memory that was planned for is valid until the work is done, and the queue is not under capture.
    pub unsafe fn enqueue(&self, queue: &Queue) -> Result<()> {
        // Buffers are taken in the order of the GPUs, so that opposite transfers cannot deadlock.
        let mut sides = Side::BOTH;
        sides.sort_by_key(|&side| self.0[side].as_ref().map(|own| own.gpu.context().ordinal));
        let mut turns = [None, None];
        for side in sides {
            let Some(Staged { gpu, chunks, staging, .. }) = &self.0[side] else { continue };
            let bytes = chunks.buffer_bytes(0)..=staging.buffer_bytes;
            let wanted = Wanted { bytes, is_pinned: false };
            turns[side] = gpu.shared.staging.take(gpu.context(), queue.stream, &wanted, true)?;
        }
        let [gather, scatter] =
            Side::BOTH.map(|side| self.0[side].as_ref().zip(turns[side].as_deref()));
        let queued = with_end(queue, gather, |gather| {
            // SAFETY: the same contract.
            with_end(queue, scatter, |scatter| unsafe { pipeline(queue, [gather, scatter]) })
        });
        // A chunk that failed halfway left no event to keep the next user out of its buffer.
        queued.inspect_err(|_| queue.drain())
    }
}

/// Lets `work` queue on a branch on the GPU of `own`, if there is one.
fn with_end(
    queue: &Queue,
    own: Option<(&Staged, &StagingBuffers)>,
    work: impl FnOnce(Option<End>) -> Result<()>,
) -> Result<()> {
    let Some((staged, staging)) = own else { return work(None) };
    queue.clone().fork(&staging.kernels, |queue| {
        staged
            .kernels
            .tables
            .with(queue, |tables| work(Some(End { staged, staging, queue, tables })))
    })
}

/// # Safety
/// As for [`BetweenGpus::enqueue`].
unsafe fn pipeline(queue: &Queue, ends @ [gather, scatter]: [Option<End>; 2]) -> Result<()> {
    let [first, last] =
        [gather.or(scatter), scatter.or(gather)].map(|end| end.expect("one side is not packed"));
    let buffer_bytes = [first, last].map(|end| end.staging.buffer_bytes).into_iter();
    let buffer_bytes = buffer_bytes.fold(first.staged.staging.buffer_bytes, u64::min);
    let mut numbers = 0..;
    for layer in queue.layers.clone() {
        for (chunk, number) in first.staged.chunks.of_stage(layer, buffer_bytes).zip(&mut numbers) {
            // SAFETY: the same contract.
            unsafe { pass(&chunk, number % 2, first, ends) }?;
        }
        if !queue.run.layer_events.is_empty() {
            queue.stream.follow(last.queue.stream, &last.staging.kernels.event)?;
            queue.end_layer(layer)?;
        }
    }
    Ok(())
}

/// Moves `chunk` through each GPU's buffer of that number. The copy goes on the branch of `first`.
///
/// # Safety
/// As for [`BetweenGpus::enqueue`].
unsafe fn pass(
    chunk: &Chunk,
    number: usize,
    first: End,
    [gather, scatter]: [Option<End>; 2],
) -> Result<()> {
    let (stream, buffer) = (first.queue.stream, &first.staging.buffers[number]);
    let target = scatter.map(|end| &end.staging.buffers[number]);
    let runs = first.staged.chunks.runs(chunk, buffer.address).sequence;
    // SAFETY: the events give each buffer to one step at a time, and the caller vouches for the rest.
    unsafe {
        // 1. Gather.
        if let Some(End { staged, queue, tables, .. }) = gather {
            stream.wait_for_own(&buffer.drained)?;
            staged.launch(queue, chunk, buffer, tables)?;
        }

        // 2. Copy, from buffer to buffer or between one and the packed pool.
        target.map_or(Ok(()), |target| stream.wait_for_own(&target.drained))?;
        if let Some(target) = gather.and(target) {
            let run = Run { src: buffer.address, dst: target.address, bytes: runs.bytes() };
            peers::copy(stream, run)?;
        } else {
            let (Staged { staging, host, .. }, mut result) = (first.staged, Ok(()));
            let none = Default::default();
            runs.visit(0..runs.bytes(), &mut |run| {
                pointer_info::split(run, staging.host_side.pair(&host.boundaries, &none), |run| {
                    result = result.clone().and_then(|()| peers::copy(stream, run))
                })
            });
            result?;
        }
        gather.map_or(Ok(()), |_| stream.record(&buffer.drained))?;

        // 3. Scatter.
        if let Some((End { staged, queue, tables, .. }, target)) = scatter.zip(target) {
            queue.stream.follow(stream, &buffer.filled)?;
            staged.launch(queue, chunk, target, tables)?;
            queue.stream.record(&target.drained)?;
        }
    }
    Ok(())
}
