//! `kvferry.Plan`.

use std::ops::Range;
use std::sync::Arc;

use kvferry::WorkLog;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::Object;
use crate::errors::{integer, raise};
use crate::held::Held;
use crate::owner::Owner;
use crate::producers::Producers;
use crate::queue::{Queue, boxed, enqueue};
use crate::work::Work;

/// A compiled write gives no `Work`, and makes a pool of its own for each call. So the next call on
/// any pool raises its fault.
pub static COMPILED_WRITES: WorkLog = WorkLog::new();

/// A transfer that has been checked and given a route, to be run any number of times.
///
/// It keeps its pools and ids. Ids on the GPU are read at each run. Printing it says which route it
/// takes, and why.
#[pyclass(frozen, module = "kvferry")]
pub struct Plan {
    pub plan: kvferry::Plan<'static>,
    pub read: Vec<Arc<Owner>>,
    pub written: Vec<Arc<Owner>>,
    pub producers: Producers,
    /// The destination's first layer.
    pub first_layer: usize,
    /// A run between two pools on the host waits, unless it is given a stream.
    pub is_on_host: bool,
    pub stream: Option<Held>,
}

#[pymethods]
impl Plan {
    /// The route that it takes; never "auto".
    #[getter]
    fn route(&self) -> String {
        self.plan.route().to_string()
    }

    /// The bytes that one run moves.
    #[getter]
    fn nbytes(&self) -> u64 {
        self.plan.bytes()
    }

    /// Queues it as `transfer` would: on `stream`, else on the one it was planned with, else on the
    /// current one.
    #[pyo3(signature = (stream=None))]
    fn run<'py>(&self, py: Python<'py>, stream: Option<Object<'_, 'py>>) -> PyResult<Work> {
        self.owners().try_for_each(|owner| owner.check(py))?;
        self.submit(py, stream)
    }

    /// Queues just `layer` of the destination, for a plan made with `by_layer=True`. It suits an
    /// engine that asks for each layer in turn and records its own events, so it gives no `Work`.
    #[pyo3(signature = (layer, stream=None))]
    fn run_layer<'py>(
        &self,
        layer: Object<'_, 'py>,
        stream: Option<Object<'_, 'py>>,
    ) -> PyResult<()> {
        let py = layer.py();
        let part = self.plan.layer(index_of_layer(self.layers(), layer)?).map_err(raise)?;
        self.owners().try_for_each(|owner| owner.check(py))?;
        let stream = stream.or(self.stream.as_ref().map(|stream| stream.bind(py)));
        match self.queue(py, stream)? {
            Some(queue) => {
                // Without a stream of the caller's, nothing could wait for the host's copy.
                let waits = self.is_on_host && stream.is_none() && !queue.is_capturing;
                let held = self.held(py, &queue)?;
                queue.submit(py, &self.producers, |stream| {
                    // SAFETY: each owner is held until the work is done, or PyTorch knows of the stream.
                    unsafe { enqueue(&part, stream, held) }?;
                    if waits { stream.synchronize() } else { Ok(()) }
                })?
            }
            None => drop(py.detach(|| part.run()).map_err(raise)?),
        }
        self.written.iter().try_for_each(|owner| owner.mark_written(py))
    }

    /// Raises a fault that a run has met and that has not been reported yet: `IndexError` for an id
    /// on the GPU that was skipped, and `ValueError` for ids that collide or a damaged packed block.
    fn check_ids(&self) -> PyResult<()> {
        self.plan.check_ids().map_err(raise)
    }

    fn __repr__(&self) -> String {
        self.plan.to_string()
    }
}

impl Plan {
    pub fn new(
        plan: kvferry::Plan<'static>,
        read: Vec<Arc<Owner>>,
        written: Vec<Arc<Owner>>,
    ) -> Self {
        let producers = read.iter().chain(&written).map(|owner| &owner.producers).collect();
        Self { plan, read, written, producers, first_layer: 0, is_on_host: false, stream: None }
    }

    /// The owners have just been checked.
    pub fn submit<'py>(&self, py: Python<'py>, stream: Option<Object<'_, 'py>>) -> PyResult<Work> {
        let plan = &self.plan;
        let stream = stream.or(self.stream.as_ref().map(|stream| stream.bind(py)));
        let queue = self.queue(py, stream)?;
        let work = match &queue {
            Some(queue) => {
                COMPILED_WRITES.check_unwatched().map_err(raise)?;
                let held = self.held(py, queue)?;
                // SAFETY: each owner is held until the work is done, or PyTorch knows of the stream.
                queue.submit(py, &self.producers, |stream| unsafe {
                    plan.submit(stream, &[], held)
                })?
            }
            None => py.detach(|| plan.complete()).map_err(raise)?,
        };
        self.written.iter().try_for_each(|owner| owner.mark_written(py))?;
        let producers = Producers { others: Vec::new(), ..self.producers };
        let work = Work {
            work,
            layers: self.layers(),
            gpu: queue.as_ref().map(|queue| queue.gpu),
            peers: plan.peers().collect(),
            producers,
        };
        if self.is_on_host && stream.is_none() && queue.is_some_and(|queue| !queue.is_capturing) {
            work.wait(py)?;
        }
        Ok(work)
    }

    fn owners(&self) -> impl Iterator<Item = &Arc<Owner>> {
        self.read.iter().chain(&self.written)
    }

    /// The destination's layers, if it goes layer by layer.
    fn layers(&self) -> Option<Range<usize>> {
        self.plan.layers().map(|count| self.first_layer..self.first_layer + count)
    }

    /// Where a run goes. The CPU's own follows a GPU's stream if it is given one or may have work there.
    fn queue<'a, 'py>(
        &self,
        py: Python<'py>,
        stream: Option<Object<'a, 'py>>,
    ) -> PyResult<Option<Queue<'a, 'py>>> {
        let gpu = match self.plan.device().info() {
            Some(info) => Some(info.ordinal),
            None if stream.is_some() => Some(crate::transfer::gpu_for(py, stream)?),
            None => self.owners().find_map(|owner| owner.used_by()),
        };
        let (peers, producers) = (self.plan.peers(), &self.producers);
        gpu.map(|gpu| Queue::new(py, gpu, stream, producers)?.with_peers(py, peers, producers))
            .transpose()
    }

    /// The owners that must be held until work on `queue` is done. PyTorch is told of the others.
    fn held<'py>(
        &self,
        py: Python<'py>,
        queue: &Queue<'_, 'py>,
    ) -> PyResult<Option<Box<dyn Send>>> {
        let mut held = Vec::new();
        for owner in self.owners() {
            held.extend(owner.prepare(py, queue)?.then(|| owner.clone()));
        }
        Ok(boxed(held))
    }
}

/// Where the destination's `layer` stands among those that a transfer moves one by one.
pub fn index_of_layer(layers: Option<Range<usize>>, layer: Object) -> PyResult<usize> {
    let Range { start, end } = layers.ok_or_else(|| {
        PyRuntimeError::new_err("it does not go layer by layer; transfer with by_layer=True")
    })?;
    Ok(integer("layer", layer, start as i64, end as i64 - 1)? as usize - start)
}
