//! A plan: checked work, bound to a route.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use super::executor::{Executor, Queue, Steps};
use super::kernels::Kernels;
use super::program::Program;
use crate::device::table_pool::TableHandle;
use crate::error::{check_equal, check_range};
use crate::types::launch::Grid;
use crate::types::memory_kind::MemoryKinds;
use crate::{Device, Error, Event, Memory, Result, Route, Stream};

/// What a plan says about itself.
#[derive(Clone, Debug, Default)]
pub struct Summary {
    pub route: Route,
    pub reason: &'static str,
    /// Of the sources, then of the destinations.
    pub kinds: [MemoryKinds; 2],
    pub bytes: u64,
    pub runs: u64,
    /// The bytes and the runs of each layer, if it goes layer by layer.
    pub layers: Option<Arc<[(u64, u64)]>>,
    /// What it computes, if it is no copy.
    pub computation: Option<String>,
}

/// Work that has been checked and given a route. It is immutable, reusable and printable.
///
/// It borrows its memory for `'a`. The plan itself may be dropped while its work is in flight.
#[derive(Clone)]
#[must_use = "a plan does nothing until it is run"]
pub struct Plan<'a> {
    device: Device,
    summary: Summary,
    /// The last launch's grid, and the bytes of the plan's own tables.
    launch: Option<(Grid, usize)>,
    /// The pools' tables of addresses. A run on any route may turn to a kernel, which reads them.
    pool_tables: Vec<Arc<TableHandle>>,
    pub(crate) executor: Arc<dyn Executor>,
    /// Set if it is one layer of the executor's work.
    only_layer: Option<usize>,
    memory: PhantomData<Memory<'a>>,
}

impl Plan<'_> {
    pub(crate) fn new(device: &Device, summary: Summary, executor: Arc<dyn Executor>) -> Self {
        Self {
            device: device.clone(),
            summary,
            launch: None,
            pool_tables: Vec::new(),
            executor,
            only_layer: None,
            memory: PhantomData,
        }
    }

    pub(crate) fn empty(device: &Device, summary: Summary) -> Self {
        let layers = vec![Vec::new(); summary.layers.as_ref().map_or(0, |layers| layers.len())];
        let steps = Steps { route: summary.route, layers };
        Self::new(device, summary, Arc::new(steps))
    }

    pub(crate) fn with_kernels(
        device: &Device,
        summary: Summary,
        program: Program,
    ) -> Result<Self> {
        let launch =
            program.launches.last().map(|launch| (launch.grid, size_of_val(&program.tables[..])));
        let kernels = Kernels::new(device.gpu()?, program)?;
        Ok(Self { launch, ..Self::new(device, summary, Arc::new(kernels)) })
    }

    pub(crate) fn keeping(self, pool_tables: Vec<Arc<TableHandle>>) -> Self {
        Self { pool_tables, ..self }
    }

    pub(crate) fn with_executor(
        mut self,
        reason: &'static str,
        executor: Arc<dyn Executor>,
    ) -> Self {
        self.summary.reason = reason;
        Self { executor, ..self }
    }

    pub(crate) fn table_bytes(&self) -> usize {
        self.launch.map_or(0, |(_, bytes)| bytes)
    }

    /// The layers that it moves one by one, if it was planned [`by_layer`](crate::Transfer::by_layer).
    pub fn layers(&self) -> Option<usize> {
        self.summary.layers.as_ref().map(|layers| layers.len())
    }

    /// The part of a plan made [`by_layer`](crate::Transfer::by_layer) that moves one layer, counted
    /// from the plan's first. It shares the plan's route and tables, so nothing is planned again.
    pub fn layer(&self, index: usize) -> Result<Self> {
        let layers = self.summary.layers.as_ref().ok_or_else(not_by_layer)?;
        check_range("the layer", index as i128, 0, layers.len() as i128 - 1)?;
        let (bytes, runs) = layers[index];
        let summary = Summary { bytes, runs, layers: None, ..self.summary.clone() };
        Ok(Self { summary, only_layer: Some(index), ..self.clone() })
    }

    /// The route that it takes; never [`Route::Auto`].
    ///
    /// Where `Auto` picked it, a run may take a kernel in place of DMAs, or the reverse, to suit
    /// what is on the streams at that time. Each run returns the route that it took.
    pub fn route(&self) -> Route {
        self.summary.route
    }

    /// Why it takes that route, for people to read.
    pub fn reason(&self) -> &str {
        self.summary.reason
    }

    /// `taken`, which a run returned, in the terms of [`route`](Self::route): that does not say which
    /// call of the driver's served the copy engines.
    #[doc(hidden)]
    pub fn route_of_run(&self, taken: Route) -> Route {
        match (taken, self.route()) {
            (Route::Batch | Route::Loop | Route::Pitched, Route::Kernel | Route::Staged) => {
                Route::CopyEngine
            }
            (Route::Batch | Route::Loop | Route::Pitched, planned) => planned,
            _ => taken,
        }
    }

    /// The bytes that one run moves if no id on the device is skipped. It is 0 if sizes are on the device,
    /// and for a plan that computes.
    pub fn bytes(&self) -> u64 {
        self.summary.bytes
    }

    /// Does the work and waits for it. It is not ordered after work on any stream; for that, use
    /// [`Stream::scope`].
    ///
    /// Returns the route taken, which for the copy engines is [`Route::Batch`],
    /// [`Route::Pitched`] or [`Route::Loop`].
    pub fn run(&self) -> Result<Route> {
        // SAFETY: the plan borrows its memory, and this returns only when the work is done.
        let route = unsafe {
            match self.executor.run_here(self.only_layer) {
                Some(route) => route,
                None => self.device.gpu()?.run_to_end(|stream| self.enqueue(stream))?,
            }
        };
        self.check_ids().map(|()| route)
    }

    /// Fails with [`Error::SkippedId`] if a finished run has skipped an id on the device since the
    /// last check. [`run`](Self::run) and [`Stream::scope`] check by themselves.
    pub fn check_ids(&self) -> Result<()> {
        self.executor.check_ids()
    }

    /// Queues the work on `stream`, which may be under capture, and returns the route taken.
    ///
    /// It does not wait for the GPU, unless the work is between the GPU and pageable memory.
    ///
    /// # Safety
    /// The plan's memory stays valid, and is not used in a conflicting way, until the work is
    /// done. Under capture, that goes for every replay.
    pub unsafe fn enqueue(&self, stream: &Stream) -> Result<Route> {
        // SAFETY: the same contract.
        unsafe { self.submit(stream, &[]) }
    }

    /// As [`enqueue`](Self::enqueue), and records each of `events` when its layer has arrived.
    ///
    /// # Safety
    /// As for [`enqueue`](Self::enqueue).
    pub unsafe fn enqueue_layers(&self, stream: &Stream, events: &[Event]) -> Result<Route> {
        let layers = self.layers().ok_or_else(not_by_layer)?;
        check_equal("the number of events", events.len(), layers)?;
        events
            .iter()
            .try_for_each(|event| stream.context.check_owns("an event", event.context.ordinal))?;
        // SAFETY: the same contract.
        unsafe { self.submit(stream, events) }
    }

    /// # Safety
    /// As for [`enqueue`](Self::enqueue).
    unsafe fn submit(&self, stream: &Stream, layer_events: &[Event]) -> Result<Route> {
        if let Ok(gpu) = self.device.gpu() {
            gpu.context().check_owns("the stream", stream.context.ordinal)?;
        }
        stream.context.with(|| {
            let is_capturing = stream.is_capturing()?;
            if is_capturing {
                stream.keep_in_graph((self.executor.clone(), self.pool_tables.clone()))?;
            }
            // SAFETY: the same contract.
            let route = unsafe {
                let only_layer = self.only_layer;
                self.executor.clone().enqueue(&Queue {
                    stream,
                    is_capturing,
                    layer_events,
                    only_layer,
                })
            };
            // The pools may be dropped with the work in flight, even with just a part of it.
            let needs_tables = !is_capturing && !self.pool_tables.is_empty();
            let kept = needs_tables.then(|| stream.keep_until_done(self.pool_tables.clone()));
            let route = route.and_then(|route| kept.transpose().map(|_| route))?;
            // The driver waits for some copies of pageable memory. Waiting for all makes it a rule.
            let kinds = self.summary.kinds[0].and(self.summary.kinds[1]);
            if kinds.has(MemoryKinds::PAGEABLE) && kinds.has(MemoryKinds::DEVICE) && !is_capturing {
                stream.synchronize()?;
            }
            Ok(route)
        })
    }
}

fn not_by_layer() -> Error {
    Error::invalid("the plan", "in one piece", "planned by_layer")
}

impl fmt::Display for Plan<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Summary { kinds: [src, dst], bytes, runs, ref computation, .. } = self.summary;
        if bytes != 0 {
            write!(f, "{bytes} bytes in ")?;
        }
        let noun = if runs == 1 { "piece" } else { "pieces" };
        match computation {
            Some(computation) => f.write_str(computation)?,
            None => write!(f, "{runs} {noun} from {src} to {dst} memory: {}", self.route())?,
        }
        if let Some((Grid { blocks, threads, .. }, table_bytes)) = self.launch {
            let build = self.device.kernel_build().filter(|_| computation.is_none());
            let build = build.map_or(String::new(), |build| format!("{build}, "));
            write!(f, " ({build}{blocks} x {threads} threads, {table_bytes} bytes of tables)")?;
        }
        if let Some(layers) = self.layers() {
            write!(f, " in {layers} layers")?;
        }
        write!(f, ", because {}", self.reason())
    }
}

impl fmt::Debug for Plan<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Plan({self})")
    }
}
