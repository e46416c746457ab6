//! Staging for short runs of pageable memory: a kernel moves them between the device and a pinned
//! buffer, and CPU threads between that and the host.

use super::chunks::{Chunk, Chunks};
use super::cpu::CpuCopy;
use crate::Result;
use crate::device::staging_buffers::PinnedStaging;
use crate::device::state::Gpu;
use crate::driver::then_wait;
use crate::exec::executor::Queue;

/// Does all the work before it returns. The queue is not under capture.
///
/// # Safety
/// The memory that was planned for is valid.
pub unsafe fn run(gpu: Gpu, chunks: &Chunks, queue: &Queue) -> Result<()> {
    // First, so that no other caller waits for this stream's earlier work.
    queue.stream.synchronize()?;
    let staging = gpu.shared.staging.pinned(gpu.context())?;
    // SAFETY: the same contract, and the buffers are ours until the stream has been waited for.
    let pipeline = |tables: &[u8]| unsafe { pipeline(chunks, queue, &staging, tables) };
    then_wait(|| chunks.tables.with(queue, pipeline), || queue.stream.drain())
}

/// The CPU works on one buffer while a kernel works on the other.
///
/// # Safety
/// The memory that was planned for is valid, and the buffers are idle.
unsafe fn pipeline(
    chunks: &Chunks,
    queue: &Queue,
    staging: &PinnedStaging,
    tables: &[u8],
) -> Result<()> {
    let address =
        |buffer: usize| staging.memory.address + buffer as u64 * PinnedStaging::BUFFER_BYTES;
    let on_cpu = |(chunk, buffer): (&Chunk, usize)| {
        staging.events[buffer].synchronize()?;
        // SAFETY: the same contract, and the buffer's last kernel is done.
        unsafe { CpuCopy::new(Box::new(chunk.host_runs(address(buffer))), None).copy() };
        Ok(())
    };
    let mut buffers = [0, 1].into_iter().cycle();
    for layer in queue.layers(chunks.work.layers) {
        let mut gathered = None;
        for (chunk, buffer) in chunks.of_layer(layer, chunks.work.buffer_bytes).zip(&mut buffers) {
            if chunks.work.host_side == 0 {
                on_cpu((&chunk, buffer))?;
            }
            // SAFETY: the same contract, and the CPU has finished with this buffer.
            unsafe { chunk.launch(queue.stream, address(buffer), tables) }?;
            queue.stream.record(&staging.events[buffer])?;
            if chunks.work.host_side == 1 {
                gathered
                    .replace((chunk, buffer))
                    .map_or(Ok(()), |(chunk, buffer)| on_cpu((&chunk, buffer)))?;
            }
        }
        gathered.map_or(Ok(()), |(chunk, buffer)| on_cpu((&chunk, buffer)))?;
        queue.end_layer(layer, queue.stream)?;
    }
    Ok(())
}
