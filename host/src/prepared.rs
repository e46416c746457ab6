//! A plan: checked work, bound to a route.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use crate::plan::launch::{Budget, Grid, Program};
use crate::plan::route::{Choice, Traffic};
use crate::runtime::kernel::Kernels;
use crate::runtime::{Executor, Nothing, Queue};
use crate::{Device, Memory, Result, Route, Stream};

/// Work that has been checked and given a route. It is immutable, reusable and printable.
///
/// It borrows its memory for `'a`. The plan itself may be dropped while its work is in flight.
#[derive(Clone)]
#[must_use = "a plan does nothing until it is run"]
pub struct Plan<'a> {
    device: Device,
    choice: Choice,
    traffic: Traffic,
    grid: Option<Grid>,
    executor: Arc<dyn Executor>,
    memory: PhantomData<Memory<'a>>,
}

impl Plan<'_> {
    pub(crate) fn new(
        device: &Device,
        choice: Choice,
        traffic: Traffic,
        executor: Arc<dyn Executor>,
    ) -> Self {
        Self { device: device.clone(), choice, traffic, grid: None, executor, memory: PhantomData }
    }

    pub(crate) fn empty(device: &Device, choice: Choice) -> Self {
        Self::new(device, choice, Traffic::default(), Arc::new(Nothing(choice.route)))
    }

    pub(crate) fn with_kernels(
        device: &Device,
        choice: Choice,
        traffic: Traffic,
        program: Program,
        budget: Budget,
    ) -> Result<Self> {
        let grid = program.launches.last().map(|launch| launch.grid);
        let kernels = Kernels::new(device.gpu()?, program, budget)?;
        Ok(Self { grid, ..Self::new(device, choice, traffic, Arc::new(kernels)) })
    }

    /// The route that it takes; never [`Route::Auto`].
    pub fn route(&self) -> Route {
        self.choice.route
    }

    /// Why it takes that route, for people to read.
    pub fn reason(&self) -> &str {
        self.choice.reason
    }

    /// The bytes that one run moves, or 0 if only the device knows.
    pub fn bytes(&self) -> u64 {
        self.traffic.bytes
    }

    /// Does the work and waits for it. It is not ordered after work on any stream; for that, use
    /// [`Stream::scope`].
    ///
    /// Returns the route taken, which for the copy engines is [`Route::Batch`] or [`Route::Loop`].
    pub fn run(&self) -> Result<Route> {
        // SAFETY: the plan borrows its memory, and this returns only when the work is done.
        unsafe {
            match self.executor.run_here() {
                Some(route) => Ok(route),
                None => self.device.gpu()?.run_to_end(|stream| self.enqueue(stream)),
            }
        }
    }

    /// Queues the work on `stream`, which may be under capture, and returns the route taken.
    ///
    /// It does not wait for the GPU, unless the work touches pageable memory.
    ///
    /// # Safety
    /// The plan's memory stays valid, and is not used in a conflicting way, until the work is
    /// done. Under capture, that goes for every replay.
    pub unsafe fn enqueue(&self, stream: &Stream) -> Result<Route> {
        if let Ok(gpu) = self.device.gpu() {
            gpu.context().check_owns("the stream", stream.context.ordinal)?;
        }
        stream.context.with(|| {
            let is_capturing = stream.is_capturing()?;
            if is_capturing {
                stream.keep_in_graph(self.executor.clone())?;
            }
            // SAFETY: the same contract.
            unsafe { self.executor.clone().enqueue(&Queue { stream, is_capturing }) }
        })
    }
}

impl fmt::Display for Plan<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Traffic { places: [src, dst], bytes, runs, .. } = self.traffic;
        if bytes != 0 {
            write!(f, "{bytes} bytes in ")?;
        }
        let noun = if runs == 1 { "run" } else { "runs" };
        write!(f, "{runs} {noun} from {src} to {dst} memory: {}", self.route())?;
        if let Some(Grid { blocks, threads, .. }) = self.grid {
            write!(
                f,
                " ({}, {blocks} x {threads} threads)",
                self.device.kernel_build().unwrap_or_default()
            )?;
        }
        write!(f, ", because {}", self.reason())
    }
}

impl fmt::Debug for Plan<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Plan({self})")
    }
}
