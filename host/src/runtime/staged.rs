//! The staged route: long DMAs to or from a device buffer, and a kernel between that and the pool.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::bytes_of;
use kvferry_kernels::movement::NEST;

use super::engine::Engine;
use super::gpu::Gpu;
use super::regions::Residence;
use super::ring::{Ring, SharedRing};
use super::tables::Tables;
use super::{Executor, Queue};
use crate::driver::Function;
use crate::plan::dma::{self, Legs};
use crate::plan::launch::Budget;
use crate::plan::nest_kernel::Template;
use crate::plan::place::Places;
use crate::plan::program::Program;
use crate::plan::walk::Slice;
use crate::{Options, Result, Route, Stream};

/// Far ahead of the link, yet slow enough not to starve a memory-bound neighbour.
const DEFAULT_SMS: u32 = 16;

pub struct Staged {
    gpu: Gpu,
    host_side: usize,
    host: Residence,
    nests: Vec<(Legs, Template)>,
    function: Function,
    tables: Tables,
    buffer_bytes: u64,
    shared: Arc<SharedRing>,
}

impl Staged {
    /// There is at least one nest, and the runs of each fit a buffer.
    pub fn new(
        gpu: Gpu,
        nests: Vec<Legs>,
        host_side: usize,
        host: Residence,
        options: &Options,
    ) -> Result<Self> {
        let (buffer_bytes, mut program) = (options.staging_buffer_bytes(), Program::default());
        let budget =
            Budget::new(gpu.hardware(), options.max_sms.or(Some(DEFAULT_SMS)), [Places::DEVICE; 2]);
        let with_template = |legs: Legs| {
            Template::new(&legs.device, legs.chunk_runs(buffer_bytes), budget, &mut program)
                .map(|template| (legs, template))
        };
        let nests = nests.into_iter().map(with_template).collect::<Result<_>>()?;
        let (function, tables) =
            (gpu.function(program.entry(NEST))?, Tables::new(gpu, &program, budget)?);
        let shared = gpu.shared.rings.get(gpu.context(), host_side, buffer_bytes)?;
        Ok(Self { gpu, host_side, host, nests, function, tables, buffer_bytes, shared })
    }

    /// The DMA for the bytes of a chunk, where byte 0 of the work would lie at `origin`.
    fn link(&self, legs: &Legs, bytes: Range<u64>, origin: u64) -> Engine {
        let (mut nest, mut sides) =
            (legs.link.clone(), [Residence::on_device(), Residence::on_device()]);
        (nest.ends[1 - self.host_side].offset, sides[self.host_side]) =
            (origin as i64, self.host.clone());
        let route = if dma::prefers_rectangles(&nest) { Route::Pitched } else { Route::CopyEngine };
        let is_one_run = bytes.start / nest.run_bytes == (bytes.end - 1) / nest.run_bytes;
        Engine {
            gpu: self.gpu,
            route,
            runs: Box::new(Slice { nest: Arc::new(nest), bytes }),
            is_one_run,
            sides,
        }
    }

    /// DMAs go on the caller's stream and kernels on the ring's; events hand the buffers over.
    ///
    /// # Safety
    /// As for [`Executor::enqueue`].
    unsafe fn pipeline(&self, queue: &Queue, ring: &Ring, tables: &[u8]) -> Result<()> {
        let mut streams: [&Stream; 2] = [&ring.kernels; 2];
        streams[self.host_side] = queue.stream;
        let [filler, drainer] = streams;
        let mut buffers = ring.buffers.iter().cycle().enumerate();
        for layer in 0..self.nests[0].0.device.outer.extent as usize {
            for (legs, template) in &self.nests {
                for (runs, (chunk, buffer)) in
                    legs.chunks(layer, self.buffer_bytes).zip(&mut buffers)
                {
                    let bytes =
                        runs.start * legs.device.run_bytes..runs.end * legs.device.run_bytes;
                    let origin = buffer.address.wrapping_sub(bytes.start);
                    let (mut params, grid) = template.for_runs(runs);
                    params.ends[self.host_side].offset = origin;
                    // SAFETY: the chunk fits the buffer, which the events give to one leg at a
                    // time, and the caller vouches for the rest.
                    let leg = |side: usize| unsafe {
                        match side == self.host_side {
                            true => self.link(legs, bytes.clone(), origin).submit(queue).map(drop),
                            false => ring.kernels.launch(
                                self.function,
                                grid,
                                [bytes_of(&params), tables],
                            ),
                        }
                    };
                    // A graph's own ring has no earlier user.
                    if !queue.is_capturing || chunk >= ring.buffers.len() {
                        filler.wait(&buffer.drained)?;
                    }
                    leg(0)?;
                    drainer.follow(filler, &buffer.filled)?;
                    leg(1)?;
                    drainer.record(&buffer.drained)?;
                }
            }
            queue.end_layer(layer, drainer)?;
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Executor::enqueue`].
    unsafe fn enqueue_through(&self, queue: &Queue, ring: &Ring) -> Result<()> {
        let queued = queue.stream.fork(&ring.kernels, &ring.junction, || {
            // SAFETY: the same contract.
            self.tables.with(&Queue { stream: &ring.kernels, ..*queue }, |tables| unsafe {
                self.pipeline(queue, ring, tables)
            })
        });
        // A chunk that failed halfway left no event to keep the next user out of its buffer.
        queued.inspect_err(|_| drop((!queue.is_capturing).then(|| queue.stream.synchronize())))
    }
}

impl Executor for Staged {
    unsafe fn enqueue(self: Arc<Self>, queue: &Queue) -> Result<Route> {
        if queue.is_capturing {
            // A replay cannot take turns with the shared ring's users, so the graph gets its own.
            let chunk_bytes =
                |(legs, _): &(Legs, _)| legs.chunk_runs(self.buffer_bytes) * legs.device.run_bytes;
            let largest = self.nests.iter().map(chunk_bytes).max().unwrap_or(0);
            let ring = Arc::new(Ring::new(self.gpu.context(), largest)?);
            queue.stream.keep_in_graph(ring.clone())?;
            // SAFETY: the same contract.
            unsafe { self.enqueue_through(queue, &ring) }?;
        } else {
            // SAFETY: the same contract.
            unsafe { self.enqueue_through(queue, &self.shared.ring.lock()) }?;
        }
        Ok(Route::Staged)
    }
}
