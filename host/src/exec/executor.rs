//! What every route offers to a plan, and what it is given for a run.

use std::cell::{Cell, RefCell};
use std::ops::Range;

use kvferry_kernels::common::fault::Fault;

use crate::device::state::Gpu;
use crate::device::streams::{Branch, Owners};
use crate::driver::then_wait;
use crate::{Event, Result, Route, Side, Stream};

/// Work that is ready to be queued.
pub trait Executor: Send + Sync {
    /// Queues the work, and says how.
    ///
    /// # Safety
    /// The memory that was planned for is valid until the work is done.
    unsafe fn enqueue(&self, queue: &Queue) -> Result<Route>;

    /// Does some layers of the work on this thread, if that needs no GPU.
    ///
    /// # Safety
    /// The memory that was planned for is valid.
    unsafe fn run_here(&self, _layers: Range<usize>) -> Option<Option<Fault>> {
        None
    }
}

/// One run of a plan, while it is being queued.
pub struct Submission<'a> {
    pub gpu: Gpu,
    pub is_capturing: bool,
    /// Whether the run is that of [`Plan::layer`](crate::Plan::layer).
    pub is_one_layer: bool,
    /// Where the run reports a fault, or 0 if it can meet none.
    pub fault_address: u64,
    /// There is one for each layer, or none.
    pub layer_events: &'a [Event],
    /// For each side that the host can be on, whether another stream has DMAs queued.
    pub dmas_ahead: [bool; 2],
    /// The host's side, once the run has queued DMAs across the link.
    pub dma_side: Cell<Option<Side>>,
    pub owners: RefCell<Owners>,
}

/// A stream, and the layers of a run that go on it. Work that is not by layer has only layer 0.
#[derive(Clone)]
pub struct Queue<'a> {
    pub stream: &'a Stream,
    pub layers: Range<usize>,
    pub run: &'a Submission<'a>,
}

impl<'a> Queue<'a> {
    pub fn on(&self, stream: &'a Stream) -> Self {
        Self { stream, ..self.clone() }
    }

    /// Holds `owner` until the run is over or, under capture, until the graph has been destroyed.
    pub fn keep(&self, owner: impl Send + 'static) {
        self.run.owners.borrow_mut().push(Box::new(owner));
    }

    /// Says that `layer` is complete once what is now on the stream is.
    pub fn end_layer(&self, layer: usize) -> Result<()> {
        self.run.layer_events.get(layer).map_or(Ok(()), |event| self.stream.record(event))
    }

    /// For a failure that leaves no event to guard some memory. Captured work has not begun.
    pub fn drain(&self) {
        let _ = (!self.run.is_capturing).then(|| self.stream.drain());
    }

    /// Lets `work` queue on `branch` as if that were this queue, which waits for it even if it fails.
    pub fn fork<T>(&self, branch: &'a Branch, work: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        let (Branch { stream, event }, forked) = (branch, self.on(&branch.stream));
        stream.follow(self.stream, event)?;
        then_wait(
            || work(&forked),
            || self.stream.follow(stream, event).inspect_err(|_| forked.drain()),
        )
    }

    /// Lets `work` queue on a stream that takes batches of copies, as the legacy stream does not.
    pub fn for_batches<T>(&self, work: impl FnOnce(&Queue) -> Result<T>) -> Result<T> {
        if !self.stream.is_legacy() {
            return work(self);
        }
        let state = self.stream.state();
        let mut slot = state.batches.lock();
        self.clone().fork(Branch::in_slot(&mut slot, self.stream.context)?, work)
    }
}
