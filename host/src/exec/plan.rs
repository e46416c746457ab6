//! A plan: checked work, bound to a route.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use super::executor::Executor;
use super::faults::{Report, WorkLog, Written};
use crate::error::check_range;
use crate::types::launch::Grid;
use crate::types::memory_kind::{Gpus, MemoryKinds};
use crate::{Codec, Device, Error, Memory, Result, Route, Side};

/// What a plan knows about its work.
#[derive(Default)]
pub struct Summary {
    pub route: Route,
    pub reason: &'static str,
    pub kinds: [MemoryKinds; 2],
    /// Those that are known to hold its memory, if it is a copy.
    pub gpus: Gpus,
    pub bytes: u64,
    pub runs: u64,
    /// The bytes and the runs of each layer, if it goes layer by layer.
    pub layers: Option<Vec<(u64, u64)>>,
    /// The codec and its side, if the work packs or unpacks.
    pub codec: Option<(Codec, Side)>,
    /// What it computes, if it is no copy.
    pub computation: Option<String>,
    /// The last launch's grid and the bytes of the tables, if its route is a kernel.
    pub launch: Option<(Grid, usize)>,
    /// Present if a run can meet a fault.
    pub report: Option<Report>,
    pub written: Option<Written>,
    /// The logs of the pools that it uses.
    pub pools: [Option<Arc<WorkLog>>; 2],
}

/// Work that has been checked and given a route. It is immutable, reusable and printable.
///
/// It borrows its memory for `'a`. The plan itself may be dropped while its work is in flight.
#[derive(Clone)]
#[must_use = "a plan does nothing until it is run"]
pub struct Plan<'a> {
    pub(super) bound: Arc<Bound<dyn Executor>>,
    /// Set if it is one layer of the executor's work.
    pub(super) only_layer: Option<usize>,
    pub(super) is_timed: bool,
    memory: PhantomData<Memory<'a>>,
}

pub(super) struct Bound<E: ?Sized> {
    device: Device,
    pub summary: Summary,
    pub log: WorkLog,
    pub executor: E,
}

impl Plan<'_> {
    pub(crate) fn new(
        device: &Device,
        summary: Summary,
        executor: impl Executor + 'static,
    ) -> Self {
        let bound = Bound { device: device.clone(), summary, log: WorkLog::new(), executor };
        Self { bound: Arc::new(bound), only_layer: None, is_timed: false, memory: PhantomData }
    }

    pub(super) fn unbound(&self) -> Plan<'static> {
        let Self { ref bound, only_layer, is_timed, .. } = *self;
        Plan { bound: bound.clone(), only_layer, is_timed, memory: PhantomData }
    }

    pub(crate) fn executor(&self) -> &dyn Executor {
        &self.bound.executor
    }

    /// The device that does the work.
    pub fn device(&self) -> &Device {
        &self.bound.device
    }

    /// The ordinals of the other GPUs whose memory it reads or writes, as far as the host knows.
    pub fn peers(&self) -> impl Iterator<Item = usize> {
        let own = self.device().info().map(|info| info.ordinal);
        self.bound.summary.gpus.iter().filter(move |&gpu| Some(gpu) != own)
    }

    /// Makes each [`Work`](crate::Work) of this plan take its time, which costs the host about
    /// 1.5 µs a run.
    pub fn timed(self) -> Self {
        Self { is_timed: true, ..self }
    }

    /// The layers that it moves one by one, if it was planned [`by_layer`](crate::Transfer::by_layer).
    pub fn layers(&self) -> Option<usize> {
        self.bound.summary.layers.as_ref().filter(|_| self.only_layer.is_none()).map(Vec::len)
    }

    /// The part of a plan made [`by_layer`](crate::Transfer::by_layer) that moves one layer, counted
    /// from the plan's first. It shares the plan's tables, so nothing is planned again.
    pub fn layer(&self, index: usize) -> Result<Self> {
        let layers = self.layers().ok_or_else(not_by_layer)?;
        check_range("the layer", index as i128, 0, layers as i128 - 1)?;
        Ok(Self { only_layer: Some(index), ..self.clone() })
    }

    pub(super) fn layer_range(&self) -> Range<usize> {
        self.only_layer.map_or(0..self.layers().unwrap_or(1), |layer| layer..layer + 1)
    }

    /// The route that it takes; never [`Route::Auto`].
    ///
    /// Where `Auto` picked it, a run may take a kernel in place of DMAs, or the reverse, to suit
    /// the streams and the free memory at that time. Each run returns the route that it took.
    pub fn route(&self) -> Route {
        self.bound.summary.route
    }

    /// Why it takes that route, for people to read.
    pub fn reason(&self) -> &str {
        self.bound.summary.reason
    }

    /// The bytes that one run moves if no id on the device is skipped. It is 0 if sizes are on the device,
    /// and for a plan that computes.
    pub fn bytes(&self) -> u64 {
        self.size().0
    }

    /// The bytes of the tables that its kernels read, if its route is a kernel.
    #[doc(hidden)]
    pub fn table_bytes(&self) -> usize {
        self.bound.summary.launch.map_or(0, |(_, bytes)| bytes)
    }

    fn size(&self) -> (u64, u64) {
        let Summary { bytes, runs, layers, .. } = &self.bound.summary;
        self.only_layer.zip(layers.as_ref()).map_or((*bytes, *runs), |(layer, sizes)| sizes[layer])
    }

    /// Fails with [`Error::SkippedId`], or another fault, if a run has met one that has not been
    /// reported yet. [`run`](Self::run) and [`Stream::scope`](crate::Stream::scope) check by themselves.
    pub fn check_ids(&self) -> Result<()> {
        self.bound.log.check()
    }
}

pub(super) fn not_by_layer() -> Error {
    Error::invalid("the plan", "in one piece", "planned by_layer")
}

impl fmt::Display for Plan<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Summary { route, kinds: [src, dst], codec, computation, launch, .. } =
            &self.bound.summary;
        let (bytes, runs) = self.size();
        if bytes != 0 {
            write!(f, "{bytes} bytes in ")?;
        }
        let way = format_args!("from {src} to {dst} memory: {route}");
        match (computation, codec) {
            (Some(computation), _) => f.write_str(computation)?,
            (None, Some((codec, Side::Source))) => {
                write!(f, "{runs} tiles unpacked from {codec}, {way}")?
            }
            (None, Some((codec, _))) => write!(f, "{runs} tiles packed as {codec}, {way}")?,
            (None, None) => write!(f, "{runs} piece{} {way}", if runs == 1 { "" } else { "s" })?,
        }
        if let Some((Grid { blocks, threads, .. }, table_bytes)) = launch {
            let build =
                self.device().kernel_build().filter(|_| computation.is_none() && codec.is_none());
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
