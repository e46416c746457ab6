//! The kernel route.

use kvferry_kernels::manifest::Entry;

use super::executor::{Executor, Queue};
use super::plan::Summary;
use super::program::Program;
use super::tables::Tables;
use crate::device::state::Gpu;
use crate::driver::{Call, Function};
use crate::types::launch::{Grid, Launch};
use crate::{Device, Plan, Result, Route};

/// How kernels get onto a stream that is not under capture.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Launcher {
    /// For a model's own kernels, which run on its stream and may start while the last one ends.
    Direct,
    /// For transfers, which must not slow the model's graphs.
    Node,
}

/// A program, with its functions loaded and its tables in place.
pub struct Kernels {
    /// Each launch's function, with the entry that the planner named for it.
    functions: Vec<(Entry, Function)>,
    launches: Vec<Launch>,
    layer_ends: Vec<usize>,
    table_bytes: usize,
    pub tables: Tables,
    launcher: Launcher,
}

impl Kernels {
    pub fn new(gpu: Gpu, mut program: Program, launcher: Launcher) -> Result<Self> {
        let planned = Vec::from_iter(program.launches.iter().map(|launch| launch.entry));
        let table_bytes = size_of_val(&program.tables[..]);
        let tables = Tables::new(gpu, &mut program, launcher)?;
        let Program { launches, layer_ends, .. } = program;
        let load = |(entry, launch): (_, &Launch)| Ok((entry, gpu.function(launch.entry)?));
        let functions = planned.into_iter().zip(&launches).map(load).collect::<Result<_>>()?;
        Ok(Self { functions, launches, layer_ends, table_bytes, tables, launcher })
    }

    /// The last launch's grid, and the bytes of the tables.
    pub fn size(&self) -> Option<(Grid, usize)> {
        self.launches.last().map(|launch| (launch.grid, self.table_bytes))
    }

    /// Queues the launches of the queue's layers.
    ///
    /// # Safety
    /// As for [`Executor::enqueue`].
    pub unsafe fn launch_all(&self, queue: &Queue) -> Result<()> {
        self.tables.with(queue, |tables| {
            let launch = |index: usize| {
                // SAFETY: the planner made the parameters for this entry, from checked memory.
                unsafe { self.call(queue, self.functions[index].1, &self.launches[index], tables) }
            };
            if self.layer_ends.is_empty() {
                return (0..self.launches.len()).try_for_each(launch);
            }
            for layer in queue.layers.clone() {
                let first = layer.checked_sub(1).map_or(0, |before| self.layer_ends[before]);
                (first..self.layer_ends[layer]).try_for_each(launch)?;
                queue.end_layer(layer)?;
            }
            Ok(())
        })
    }

    /// Queues another launch of one of the program's kernels.
    ///
    /// # Safety
    /// It is sound to run the kernel with the launch's parameters and with `tables`.
    pub unsafe fn launch(&self, queue: &Queue, launch: &Launch, tables: &[u64]) -> Result<()> {
        let found = self.functions.iter().find(|(entry, _)| entry.name == launch.entry.name);
        // SAFETY: the same contract.
        unsafe { self.call(queue, found.expect("the program has the kernel").1, launch, tables) }
    }

    /// # Safety
    /// As for [`launch`](Self::launch).
    unsafe fn call(
        &self,
        queue: &Queue,
        function: Function,
        launch: &Launch,
        tables: &[u64],
    ) -> Result<()> {
        let call = Call { function, launch, tables, fault_address: queue.run.fault_address };
        // SAFETY: the same contract.
        unsafe {
            match self.launcher == Launcher::Direct || queue.run.is_capturing {
                true => queue.stream.launch(&call),
                false => queue.stream.launch_as_node(&call),
            }
        }
    }
}

impl Executor for Kernels {
    unsafe fn enqueue(&self, queue: &Queue) -> Result<Route> {
        // SAFETY: the same contract.
        unsafe { self.launch_all(queue) }.map(|()| Route::Kernel)
    }
}

impl Plan<'_> {
    /// A plan for kernels that belong to a model's forward pass, and so have no route to choose.
    pub(crate) fn computing(
        device: &Device,
        summary: Summary,
        mut program: Program,
    ) -> Result<Self> {
        let gpu = device.gpu()?;
        program.launches.iter_mut().for_each(|launch| launch.uses_pdl &= gpu.has_pdl());
        let kernels = Kernels::new(gpu, program, Launcher::Direct)?;
        let summary = Summary { route: Route::Kernel, launch: kernels.size(), ..summary };
        Ok(Self::new(device, summary, kernels))
    }
}
