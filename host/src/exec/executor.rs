//! What every route offers to a plan.

use std::ops::Range;
use std::sync::Arc;

use crate::driver::then_wait;
use crate::{Event, Result, Route, Stream};

/// Where work is being queued.
#[derive(Clone, Copy)]
pub struct Queue<'a> {
    pub stream: &'a Stream,
    pub is_capturing: bool,
    /// One for each layer, or none.
    pub layer_events: &'a [Event],
    /// Set to leave out all other layers.
    pub only_layer: Option<usize>,
}

impl<'a> Queue<'a> {
    /// For a stream that is not under capture.
    pub fn eager(stream: &'a Stream) -> Self {
        Self { stream, is_capturing: false, layer_events: &[], only_layer: None }
    }

    /// Those to move, of work that has `count`.
    pub fn layers(&self, count: usize) -> Range<usize> {
        layers(self.only_layer, count)
    }

    /// Says that `layer` is complete once what is now on `stream` is.
    pub fn end_layer(&self, layer: usize, stream: &Stream) -> Result<()> {
        self.layer_events.get(layer).map_or(Ok(()), |event| stream.record(event))
    }

    /// After a failure that leaves no event to guard some memory. Captured work has not begun.
    pub fn drain(&self, stream: &Stream) {
        let _ = (!self.is_capturing).then(|| stream.drain());
    }

    /// Lets `work` queue on `side` as if that were this queue, which waits for it even if it fails.
    pub fn fork(
        &self,
        side: &Stream,
        through: &Event,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        side.follow(self.stream, through)?;
        then_wait(work, || self.stream.follow(side, through).inspect_err(|_| self.drain(side)))
    }
}

fn layers(only: Option<usize>, count: usize) -> Range<usize> {
    only.map_or(0..count, |layer| layer..layer + 1)
}

/// A route, bound to some work. A captured graph keeps it alive.
pub trait Executor: Send + Sync {
    /// Queues the work, and says how.
    ///
    /// # Safety
    /// The memory that was planned for is valid until the work is done.
    unsafe fn enqueue(self: Arc<Self>, queue: &Queue) -> Result<Route>;

    /// Does the work, or one layer of it, on this thread, if that needs no GPU.
    ///
    /// # Safety
    /// The memory that was planned for is valid.
    unsafe fn run_here(&self, _only_layer: Option<usize>) -> Option<Route> {
        None
    }

    /// Whether its kernels check ids.
    fn has_report(&self) -> bool {
        false
    }

    /// Fails if one of them has skipped an id since the last call.
    fn check_ids(&self) -> Result<()> {
        Ok(())
    }
}

/// Takes the report of each of `executors`, and fails with the first bad id.
pub fn check_ids<'a>(executors: impl IntoIterator<Item = &'a Arc<dyn Executor>>) -> Result<()> {
    let checked: Vec<_> = executors.into_iter().map(|executor| executor.check_ids()).collect();
    checked.into_iter().collect()
}

/// Steps on one route, layer after layer. With no steps, it is empty work.
pub struct Steps {
    pub route: Route,
    pub layers: Vec<Vec<Arc<dyn Executor>>>,
}

impl Executor for Steps {
    unsafe fn enqueue(self: Arc<Self>, queue: &Queue) -> Result<Route> {
        let mut first_taken = None;
        for layer in queue.layers(self.layers.len()) {
            for step in &self.layers[layer] {
                // SAFETY: the same contract.
                first_taken.get_or_insert(unsafe { step.clone().enqueue(queue) }?);
            }
            queue.end_layer(layer, queue.stream)?;
        }
        Ok(first_taken.unwrap_or(self.route))
    }

    unsafe fn run_here(&self, only_layer: Option<usize>) -> Option<Route> {
        let mut steps = self.layers[layers(only_layer, self.layers.len())].iter().flatten();
        // SAFETY: the same contract. The steps share a route, so all run here or none does.
        steps.try_fold(self.route, |_, step| unsafe { step.run_here(None) })
    }
}
