//! The handle to one run of a plan.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::faults::{Outcome, WorkLog};
use super::plan::not_by_layer;
use crate::error::check_range;
use crate::{Error, Event, Plan, Result, Route, Stream};

/// A run of a plan that has been queued. Dropping it neither waits for the run nor ends it.
///
/// A fault that the run meets, such as a bad id on the device or a damaged block, is this run's own.
/// If nobody asks for it, the next call on one of its pools fails with [`Error::Unchecked`].
pub struct Work {
    /// It is never run again, so it may outlive its memory.
    pub(super) plan: Plan<'static>,
    pub(super) taken: Route,
    pub(super) progress: Progress,
    pub(super) layer_events: Vec<Event>,
    /// Absent if the run can meet no fault and writes no packed pool.
    pub(super) outcome: Option<Arc<Outcome>>,
}

pub(super) enum Progress {
    Done(Duration),
    Queued {
        start: Option<Event>,
        end: Arc<Event>,
    },
    /// The run was captured, or nobody asked for a handle.
    Unmarked,
}

impl Work {
    /// The plan's route, or the one that this run took instead to suit what was on the streams.
    pub fn route(&self) -> Route {
        match (self.taken, self.plan.route()) {
            (Route::Batch | Route::Loop | Route::Pitched, Route::Kernel | Route::Staged) => {
                Route::CopyEngine
            }
            (Route::Batch | Route::Loop | Route::Pitched, planned) => planned,
            (taken, _) => taken,
        }
    }

    /// The bytes that it moves, as [`Plan::bytes`] counts them.
    pub fn bytes(&self) -> u64 {
        self.plan.bytes()
    }

    /// Says without waiting whether it is done. Once it is, this fails with its fault if it met one.
    pub fn is_done(&self) -> Result<bool> {
        let is_done = self.end()?.map_or(Ok(true), Event::is_done)?;
        self.watch();
        if is_done { self.check_ids().map(|()| true) } else { Ok(false) }
    }

    /// Waits until it is done, and fails with its fault if it met one.
    pub fn wait(&self) -> Result<()> {
        self.watch();
        self.end()?.map_or(Ok(()), Event::drain).and_then(|()| self.check_ids())
    }

    /// Waits, and gives the time from when its stream reached it. The plan must be [`timed`](Plan::timed).
    pub fn elapsed(&self) -> Result<Duration> {
        self.wait()?;
        match &self.progress {
            Progress::Done(elapsed) => Ok(*elapsed),
            Progress::Queued { start: Some(start), end } => end.since(start),
            _ => Err(Error::invalid("the plan", "not timed", "timed (in Python, pass timed=True)")),
        }
    }

    /// Holds `stream` back until it is done. The host does not wait.
    pub fn block_stream(&self, stream: &Stream) -> Result<()> {
        self.end()?.map_or(Ok(()), |end| stream.wait(end))
    }

    /// Holds `stream` back until a layer, counted from the plan's first, has arrived. The host does
    /// not wait. The plan must be [`by_layer`](crate::Transfer::by_layer).
    pub fn wait_layer(&self, index: usize, stream: &Stream) -> Result<()> {
        let layers = self.plan.layers().ok_or_else(not_by_layer)?;
        check_range("the layer", index as i128, 0, layers as i128 - 1)?;
        self.layer_events
            .get(index)
            .map_or_else(|| self.block_stream(stream), |end| stream.wait(end))
    }

    /// Fails if it has met a fault so far or, if it was captured, if a replay has since the last check.
    pub fn check_ids(&self) -> Result<()> {
        self.outcome.as_ref().map_or(Ok(()), |outcome| outcome.check())
    }

    /// Has `log` report its fault too.
    pub fn add_to(&self, log: &WorkLog) {
        self.outcome.iter().for_each(|outcome| log.push(outcome));
    }

    /// Whoever has asked once will ask again, so other calls leave the fault alone.
    pub(super) fn watch(&self) {
        self.outcome.iter().for_each(|outcome| outcome.is_watched.store(true, Ordering::Relaxed));
    }

    fn end(&self) -> Result<Option<&Event>> {
        match &self.progress {
            Progress::Done(_) => Ok(None),
            Progress::Queued { end, .. } => Ok(Some(end)),
            Progress::Unmarked => Err(Error::Captured),
        }
    }
}

impl Drop for Work {
    fn drop(&mut self) {
        self.outcome.iter().for_each(|outcome| outcome.is_watched.store(false, Ordering::Relaxed));
    }
}

impl fmt::Display for Work {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.plan)?;
        if self.route() != self.plan.route() {
            write!(f, "; this run took {}, to suit the streams and the free memory", self.route())?;
        }
        Ok(())
    }
}

impl fmt::Debug for Work {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Work({self})")
    }
}
