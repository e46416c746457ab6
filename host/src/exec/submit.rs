//! The one way from a plan to a stream.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::Instant;

use kvferry_kernels::common::fault::Fault;

use super::executor::{Queue, Submission};
use super::faults::{Outcome, Running};
use super::plan::not_by_layer;
use super::work::Progress;
use crate::device::state::Gpu;
use crate::device::streams::{Branch, Owners};
use crate::error::check_equal;
use crate::types::memory_kind::MemoryKinds;
use crate::{Event, Plan, Result, Route, Stream, Work};

/// Whether the caller gets the run's [`Work`], which then needs events of its own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Handle {
    Wanted,
    Unwanted,
}

impl Plan<'_> {
    /// Does the work and waits for it. It is not ordered after work on any stream; for that, use
    /// [`Stream::scope`].
    ///
    /// Returns the route taken, which for the copy engines is [`Route::Batch`],
    /// [`Route::Pitched`] or [`Route::Loop`].
    pub fn run(&self) -> Result<Route> {
        self.complete().map(|work| work.taken)
    }

    /// As [`run`](Self::run), but gives the finished [`Work`].
    pub fn complete(&self) -> Result<Work> {
        self.check_pools()?;
        let start = Instant::now();
        // SAFETY: the plan borrows its memory, and this returns only when the work is done.
        let mut work = match unsafe { self.bound.executor.run_here(self.layer_range()) } {
            Some(fault) => {
                let report = self.bound.summary.report.zip(fault);
                report.map_or(Ok(()), |(report, fault)| report.check(fault))?;
                self.work(self.route(), None)
            }
            None => self.device().gpu()?.run_to_end(|stream| {
                // SAFETY: as above.
                unsafe { self.start(stream, &[], Vec::new(), Handle::Unwanted) }
                    .inspect(Work::watch)
            })?,
        };
        work.progress = Progress::Done(start.elapsed());
        work.check_ids().map(|()| work)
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
        unsafe { self.start(stream, &[], Vec::new(), Handle::Unwanted) }.map(|work| work.taken)
    }

    /// As [`enqueue`](Self::enqueue), and records each of `events` when its layer has arrived.
    ///
    /// # Safety
    /// As for [`enqueue`](Self::enqueue).
    pub unsafe fn enqueue_layers(&self, stream: &Stream, events: &[Event]) -> Result<Route> {
        self.check_events(stream, events)?;
        // SAFETY: the same contract.
        unsafe { self.start(stream, events, Vec::new(), Handle::Unwanted) }.map(|work| work.taken)
    }

    /// As [`enqueue`](Self::enqueue), but gives the run's [`Work`], and keeps `owner` as
    /// [`Stream::keep_alive`] does. A plan by layer records `layer_events` or, if there are none,
    /// events of its own for [`Work::wait_layer`].
    ///
    /// # Safety
    /// As for [`enqueue`](Self::enqueue).
    pub unsafe fn submit(
        &self,
        stream: &Stream,
        layer_events: &[Event],
        owner: Option<Box<dyn Send>>,
    ) -> Result<Work> {
        if !layer_events.is_empty() {
            self.check_events(stream, layer_events)?;
        }
        // SAFETY: the same contract.
        unsafe { self.start(stream, layer_events, Vec::from_iter(owner), Handle::Wanted) }
    }

    pub(super) fn check_events(&self, stream: &Stream, events: &[Event]) -> Result<()> {
        check_equal("the number of events", events.len(), self.layers().ok_or_else(not_by_layer)?)?;
        events
            .iter()
            .try_for_each(|event| stream.context.check_owns("an event", event.context.ordinal))
    }

    /// Later layers go on, so that a bad id does not leave the other ids half loaded.
    fn check_pools(&self) -> Result<()> {
        let pools = self.bound.summary.pools.iter().flatten();
        pools.filter(|_| self.layer_range().start == 0).try_for_each(|log| log.check_unwatched())
    }

    fn work(&self, taken: Route, outcome: Option<Arc<Outcome>>) -> Work {
        let (plan, progress) = (self.unbound(), Progress::Unmarked);
        Work { plan, taken, progress, layer_events: Vec::new(), outcome }
    }

    /// # Safety
    /// As for [`enqueue`](Self::enqueue).
    pub(super) unsafe fn start(
        &self,
        stream: &Stream,
        layer_events: &[Event],
        mut owners: Owners,
        handle: Handle,
    ) -> Result<Work> {
        let (summary, context) = (&self.bound.summary, stream.context);
        // A plan for the CPU can follow a stream of any GPU.
        let gpu = self.device().gpu().or_else(|_| Gpu::open(context.ordinal, false))?;
        gpu.context().check_owns("the stream", context.ordinal)?;
        self.check_pools()?;
        context.with(|| {
            // 1. Get what the run needs. Nothing has been queued yet.
            let is_capturing = stream.is_capturing()?;
            let of_graph = is_capturing.then(|| stream.owners_of_graph()).transpose()?;
            let is_marked = handle == Handle::Wanted && !is_capturing;
            let mut work = self.work(self.route(), self.new_outcome(gpu, is_capturing)?);
            if let Some(outcome) = &work.outcome {
                owners.push(Box::new(Running(outcome.clone())));
            }
            if handle == Handle::Wanted && layer_events.is_empty() {
                let events = (0..self.layers().unwrap_or(0)).map(|_| Event::reused(context, false));
                work.layer_events = events.collect::<Result<_>>()?;
            }
            let is_timed = is_marked && self.is_timed;
            let start = is_timed.then(|| Event::reused(context, true)).transpose()?;
            let may_queue_behind = !is_capturing && (is_timed || summary.computation.is_none());
            let run = Submission {
                gpu,
                is_capturing,
                is_one_layer: self.only_layer.is_some(),
                fault_address: work.outcome.as_ref().map_or(0, |outcome| outcome.fault_address()),
                layer_events: if layer_events.is_empty() {
                    &work.layer_events
                } else {
                    layer_events
                },
                dmas_ahead: match may_queue_behind {
                    true => gpu.shared.queued_dmas.are_ahead_of(stream)?,
                    false => [false; 2],
                },
                dma_side: Cell::default(),
                owners: RefCell::new(owners),
            };

            // 2. Queue it.
            let queue = Queue { stream, layers: self.layer_range(), run: &run };
            let started = start.as_ref().map_or(Ok(()), |start| record_start(&queue, start));
            // SAFETY: the same contract.
            let taken = started.and_then(|()| unsafe { self.bound.executor.enqueue(&queue) });

            // 3. Mark its end, and keep what it uses until then, even if only a part was queued.
            let (owners, dma_side) = (run.owners.into_inner(), run.dma_side.get());
            let mut end = Ok(None);
            if let Some(of_graph) = of_graph {
                *of_graph.lock() = owners;
            } else if is_marked || !owners.is_empty() || dma_side.is_some() {
                end = stream.keep_until_done(owners, is_timed).map(Some);
            }
            work.taken = taken?;
            if let Some(end) = end? {
                dma_side
                    .into_iter()
                    .for_each(|side| gpu.shared.queued_dmas.add(stream, side, end.clone()));
                work.outcome.iter().for_each(|outcome| drop(outcome.end.set(end.clone())));
                work.progress = Progress::Queued { start, end };
            }
            let pools = summary.pools.iter().flatten().map(|log| &**log);
            pools.chain([&self.bound.log]).for_each(|log| work.add_to(log));

            // 4. The driver waits for some copies of pageable memory. Waiting for all makes it a rule.
            let kinds = summary.kinds[0].and(summary.kinds[1]);
            if kinds.has(MemoryKinds::PAGEABLE) && kinds.has(MemoryKinds::DEVICE) && !is_capturing {
                stream.synchronize()?;
            }
            Ok(work)
        })
    }

    fn new_outcome(&self, gpu: Gpu, is_capturing: bool) -> Result<Option<Arc<Outcome>>> {
        let (report, written) = (self.bound.summary.report, &self.bound.summary.written);
        if report.is_none() && written.is_none() {
            return Ok(None);
        }
        let slot = report.map(|report| Result::Ok((gpu.table_block(size_of::<Fault>())?, report)));
        Ok(Some(Arc::new(Outcome::new(slot.transpose()?, written.clone(), is_capturing))))
    }
}

/// A timed event is recorded by the engine that did the stream's last work. If that was a DMA, the
/// event would wait for other streams' DMAs and hold the stream back, so a branch takes the time.
fn record_start(queue: &Queue, start: &Event) -> Result<()> {
    if queue.run.dmas_ahead == [false; 2] {
        return queue.stream.record(start);
    }
    let state = queue.stream.state();
    let mut slot = state.clock.lock();
    queue
        .clone()
        .fork(Branch::in_slot(&mut slot, start.context)?, |clock| clock.stream.record(start))
}
