//! `kvferry.Plan` and `kvferry.Work`: a transfer before and after it is queued.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvferry::{Event, Route, Stream};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::Object;
use crate::errors::{integer, raise};
use crate::held::Held;
use crate::owner::Owner;
use crate::producers::Producers;
use crate::queue::Queue;
use crate::timer::Timer;

/// How long a wait goes without looking for Ctrl-C.
const SIGNAL_PERIOD: Duration = Duration::from_millis(50);

/// A transfer that has been checked and given a route, to be run any number of times.
///
/// It keeps its pools and ids. Ids on the GPU are read at each run. Printing it says which route it
/// takes, and why.
#[pyclass(frozen, module = "kvferry")]
pub struct Plan {
    pub plan: kvferry::Plan<'static>,
    /// `None` if the CPU does it alone.
    pub gpu: Option<usize>,
    pub read: Vec<Arc<Owner>>,
    pub written: Vec<Arc<Owner>>,
    /// The destination's first layer.
    pub first_layer: usize,
    /// Such a run waits, unless it is given a stream.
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
        let part =
            self.plan.layer(index_of_layer(self.layers().as_ref(), layer)?).map_err(raise)?;
        self.owners().try_for_each(|owner| owner.check(py))?;
        let stream = self.stream_or_own(py, stream);
        match self.gpu_for(py, stream)? {
            Some(gpu) => {
                let queue = Queue::new(py, gpu, stream, &self.producers())?;
                // Without a stream of the caller's, nothing could wait for the host's copy.
                let waits = self.is_on_host && stream.is_none() && !queue.is_capturing;
                self.enqueue(py, &queue, |stream| {
                    // SAFETY: `enqueue` keeps the memory until the work is done.
                    unsafe { part.enqueue(stream) }?;
                    if waits { stream.synchronize() } else { Ok(()) }
                })?
            }
            None => drop(py.detach(|| part.run()).map_err(raise)?),
        }
        self.written.iter().try_for_each(|owner| owner.mark_written(py))
    }

    /// Raises `IndexError` if a finished run has skipped an id that lay on the GPU, and `ValueError`
    /// if it has met a packed block that it cannot unpack.
    fn check_ids(&self) -> PyResult<()> {
        self.plan.check_ids().map_err(raise)
    }

    fn __repr__(&self) -> String {
        self.plan.to_string()
    }
}

impl Plan {
    /// For work that is queued on the stream that it is given, and has no layers.
    pub fn new(plan: kvferry::Plan<'static>, gpu: Option<usize>, read: Vec<Arc<Owner>>) -> Self {
        Self {
            plan,
            gpu,
            read,
            written: Vec::new(),
            first_layer: 0,
            is_on_host: false,
            stream: None,
        }
    }

    /// The owners have just been checked.
    pub fn submit<'py>(&self, py: Python<'py>, stream: Option<Object<'_, 'py>>) -> PyResult<Work> {
        let stream = self.stream_or_own(py, stream);
        let (gpu, layers) = (self.gpu_for(py, stream)?, self.layers());
        let (progress, layer_events, taken) = match gpu {
            Some(gpu) => {
                self.enqueue_timed(py, &Queue::new(py, gpu, stream, &self.producers())?)?
            }
            None => {
                let start = Instant::now();
                let taken = py.detach(|| self.plan.run()).map_err(raise)?;
                (Progress::Done(start.elapsed()), Vec::new(), taken)
            }
        };
        self.written.iter().try_for_each(|owner| owner.mark_written(py))?;
        let work = Work {
            route: self.plan.route_of_run(taken),
            plan: self.plan.clone(),
            progress,
            layers,
            layer_events,
            gpu,
            producers: Producers { others: Vec::new(), ..self.producers() },
        };
        if let (Progress::Queued(timer), true) =
            (&work.progress, self.is_on_host && stream.is_none())
        {
            wait_for(py, &timer.events()[1])?;
        }
        Ok(work)
    }

    fn owners(&self) -> impl Iterator<Item = &Arc<Owner>> {
        self.read.iter().chain(&self.written)
    }

    fn producers(&self) -> Producers {
        self.owners().map(|owner| &owner.producers).collect()
    }

    /// The destination's layers, if it goes layer by layer.
    fn layers(&self) -> Option<Range<usize>> {
        self.plan.layers().map(|count| self.first_layer..self.first_layer + count)
    }

    fn stream_or_own<'a, 'py>(
        &'a self,
        py: Python<'py>,
        stream: Option<Object<'a, 'py>>,
    ) -> Option<Object<'a, 'py>> {
        stream.or(self.stream.as_ref().map(|stream| stream.bind(py)))
    }

    /// The GPU whose stream a run must follow.
    fn gpu_for(&self, py: Python, stream: Option<Object>) -> PyResult<Option<usize>> {
        match self.gpu {
            None if stream.is_some() => crate::transfer::gpu_for(py, stream).map(Some),
            gpu => Ok(gpu.or_else(|| self.owners().find_map(|owner| owner.used_by()))),
        }
    }

    /// Lets `work` queue. Each owner is held until that is done, or PyTorch is told of the stream.
    fn enqueue<T: Send>(
        &self,
        py: Python,
        queue: &Queue,
        work: impl FnOnce(&Stream) -> kvferry::Result<T> + Send,
    ) -> PyResult<T> {
        let mut held = Vec::new();
        for owner in self.owners() {
            held.extend(owner.prepare(py, queue)?.then(|| owner.clone()));
        }
        queue.submit(py, &self.producers(), held, work)
    }

    fn enqueue_timed(&self, py: Python, queue: &Queue) -> PyResult<(Progress, Vec<Event>, Route)> {
        let (plan, &Queue { ref device, gpu, is_capturing, .. }) = (&self.plan, queue);
        self.enqueue(py, queue, |stream| {
            let layer_events = (0..plan.layers().unwrap_or(0)).map(|_| device.event());
            let layer_events = layer_events.collect::<Result<Vec<_>, _>>()?;
            let timer = (!is_capturing).then(|| Timer::new(device, gpu)).transpose()?;
            timer.iter().try_for_each(|timer| stream.record(&timer.events()[0]))?;
            // SAFETY: `enqueue` keeps the memory until the work is done.
            let taken = unsafe {
                match plan.layers() {
                    Some(_) => plan.enqueue_layers(stream, &layer_events)?,
                    None => plan.enqueue(stream)?,
                }
            };
            timer.iter().try_for_each(|timer| stream.record(&timer.events()[1]))?;
            Ok((timer.map_or(Progress::Captured, Progress::Queued), layer_events, taken))
        })
    }
}

/// Where the destination's `layer` stands among those that a transfer moves one by one.
fn index_of_layer(layers: Option<&Range<usize>>, layer: Object) -> PyResult<usize> {
    let Range { start, end } = *layers.ok_or_else(|| {
        PyRuntimeError::new_err("it does not go layer by layer; transfer with by_layer=True")
    })?;
    Ok(integer("layer", layer, start as i64, end as i64 - 1)? as usize - start)
}

/// Polls, since the driver's own wait would be deaf to Ctrl-C.
fn wait_for(py: Python, event: &Event) -> PyResult<()> {
    let poll = || {
        let start = Instant::now();
        while !event.is_done()? {
            if start.elapsed() > SIGNAL_PERIOD {
                return Ok(false);
            }
            std::thread::yield_now();
        }
        Ok(true)
    };
    while !py.detach(poll).map_err(raise)? {
        py.check_signals()?;
    }
    Ok(())
}

/// A transfer that has been queued. Printing it says which route it takes, and why.
#[pyclass(frozen, module = "kvferry")]
pub struct Work {
    /// Never run again, so it may outlive its memory.
    plan: kvferry::Plan<'static>,
    route: Route,
    progress: Progress,
    /// The destination's layers, if it goes layer by layer.
    layers: Option<Range<usize>>,
    layer_events: Vec<Event>,
    gpu: Option<usize>,
    producers: Producers,
}

enum Progress {
    Done(Duration),
    Queued(Timer),
    Captured,
}

fn captured() -> PyErr {
    PyRuntimeError::new_err("it was captured; wait for the graph's replay")
}

#[pymethods]
impl Work {
    /// The route that it took; never "auto".
    #[getter]
    fn route(&self) -> String {
        self.route.to_string()
    }

    /// The bytes that it moves.
    #[getter]
    fn nbytes(&self) -> u64 {
        self.plan.bytes()
    }

    /// Waits until it is done, then calls `check_ids`.
    fn wait(&self, py: Python) -> PyResult<()> {
        self.elapsed(py).and_then(|_| self.check_ids())
    }

    /// Whether it is done. It does not wait.
    fn done(&self) -> PyResult<bool> {
        match &self.progress {
            Progress::Done(_) => Ok(true),
            Progress::Queued(timer) => timer.events()[1].is_done().map_err(raise),
            Progress::Captured => Err(captured()),
        }
    }

    /// Waits until it is done, and gives the seconds from when its stream reached it.
    fn elapsed(&self, py: Python) -> PyResult<f64> {
        let elapsed = match &self.progress {
            Progress::Done(elapsed) => *elapsed,
            Progress::Queued(timer) => {
                let [start, end] = timer.events();
                wait_for(py, end).and_then(|()| end.since(start).map_err(raise))?
            }
            Progress::Captured => return Err(captured()),
        };
        Ok(elapsed.as_secs_f64())
    }

    /// Holds `stream`, by default the current one, back until `layer` of the destination has
    /// arrived. The host does not wait. The transfer must have been made with `by_layer=True`.
    #[pyo3(signature = (layer, stream=None))]
    fn wait_layer<'py>(
        &self,
        layer: Object<'_, 'py>,
        stream: Option<Object<'_, 'py>>,
    ) -> PyResult<()> {
        let index = index_of_layer(self.layers.as_ref(), layer)?;
        self.layer_events
            .get(index)
            .map_or(Ok(()), |event| self.hold_back(layer.py(), stream, event))
    }

    /// Holds `stream`, by default the current one, back until it is done. The host does not wait.
    #[pyo3(signature = (stream=None))]
    fn block_stream<'py>(&self, py: Python<'py>, stream: Option<Object<'_, 'py>>) -> PyResult<()> {
        match &self.progress {
            Progress::Done(_) => Ok(()),
            Progress::Queued(timer) => self.hold_back(py, stream, &timer.events()[1]),
            Progress::Captured => Err(captured()),
        }
    }

    /// Raises `IndexError` if a finished run or replay has skipped an id that lay on the GPU.
    fn check_ids(&self) -> PyResult<()> {
        self.plan.check_ids().map_err(raise)
    }

    fn __repr__(&self) -> String {
        match self.route == self.plan.route() {
            true => self.plan.to_string(),
            false => format!(
                "{}; this run took {}, to suit what was on the streams",
                self.plan, self.route
            ),
        }
    }
}

impl Work {
    fn hold_back<'py>(
        &self,
        py: Python<'py>,
        stream: Option<Object<'_, 'py>>,
        event: &Event,
    ) -> PyResult<()> {
        let Some(gpu) = self.gpu else { return Ok(()) };
        let queue = Queue::new(py, gpu, stream, &self.producers)?;
        let others = queue.beside.iter().filter(|_| stream.is_none());
        others.chain([&queue.stream]).try_for_each(|stream| stream.wait(event)).map_err(raise)
    }
}
