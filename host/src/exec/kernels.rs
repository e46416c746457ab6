//! The kernel route.

use std::sync::Arc;

use super::executor::{Executor, Queue};
use super::program::Program;
use super::tables::Tables;
use crate::device::state::Gpu;
use crate::driver::Function;
use crate::types::launch::Launch;
use crate::{Result, Route};

/// A program, with its functions loaded and its tables in place.
pub struct Kernels {
    launches: Vec<(Function, Launch)>,
    layer_ends: Vec<usize>,
    tables: Tables,
}

impl Kernels {
    pub fn new(gpu: Gpu, mut program: Program) -> Result<Self> {
        let tables = Tables::new(gpu, &mut program)?;
        let load = |launch: Launch| Ok((gpu.function(launch.entry)?, launch));
        let launches = program.launches.into_iter().map(load).collect::<Result<_>>()?;
        Ok(Self { launches, layer_ends: program.layer_ends, tables })
    }

    /// # Safety
    /// As for [`Executor::enqueue`].
    pub unsafe fn launch_all(&self, queue: &Queue) -> Result<()> {
        self.tables.with(queue, |tables| {
            for layer in queue.layers(self.layer_ends.len().max(1)) {
                let first = layer.checked_sub(1).map_or(0, |before| self.layer_ends[before]);
                let end = self.layer_ends.get(layer).copied().unwrap_or(self.launches.len());
                for (function, launch) in &self.launches[first..end] {
                    // SAFETY: the planner made the parameters for this entry, from checked memory.
                    unsafe { queue.stream.launch_planned(*function, launch, tables) }?;
                }
                if layer < self.layer_ends.len() {
                    queue.end_layer(layer, queue.stream)?;
                }
            }
            Ok(())
        })
    }
}

impl Executor for Kernels {
    unsafe fn enqueue(self: Arc<Self>, queue: &Queue) -> Result<Route> {
        // SAFETY: the same contract.
        unsafe { self.launch_all(queue) }.map(|()| Route::Kernel)
    }

    fn has_report(&self) -> bool {
        self.tables.has_report()
    }

    fn check_ids(&self) -> Result<()> {
        self.tables.check_ids()
    }
}
