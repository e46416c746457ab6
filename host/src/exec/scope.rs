//! Safe asynchronous work: a scope does not end before its work has.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use super::faults::WorkLog;
use super::submit::Handle;
use crate::driver::then_wait;
use crate::{Error, Event, Graph, Plan, Result, Route, Stream, Work};

/// Queues work whose memory is borrowed for `'env`. See [`Stream::scope`].
pub struct Scope<'stream, 'env> {
    stream: &'stream Stream,
    /// Recorded after its work. Once a stream has joined a capture, only such an event can be
    /// waited for.
    marker: Event,
    /// While no other code can reach the stream, it cannot join a capture and needs no marker.
    is_private: AtomicBool,
    /// The runs whose faults nobody else can ask for.
    works: Mutex<Vec<Work>>,
    /// The log of its own runs, and then those of the graphs that it has replayed.
    logs: Mutex<Vec<Arc<WorkLog>>>,
    /// Invariant, so that it cannot shrink to fit memory that dies inside the scope.
    memory: PhantomData<&'env mut &'env ()>,
}

impl Stream {
    /// Lets `body` queue plans on this stream, then waits for the stream, even after a panic.
    ///
    /// Fails with any fault of its work that has not been reported, such as [`Error::SkippedId`], and with
    /// [`Error::Capturing`] if the stream is under capture or joins one. Whatever the result, the
    /// work is over when it returns. If the driver will neither wait for the work nor report that
    /// the context has ended, the process is aborted.
    ///
    /// Nest scopes to use several streams at once. Memory must outlive the scope:
    ///
    /// ```compile_fail,E0597
    /// # use kvferry::*;
    /// # fn offload(device: &Device, stream: &Stream, cache: &DeviceBuffer) -> Result<Route> {
    /// stream.scope(|scope| {
    ///     let mut host = [0u8; 64];
    ///     let pair = (cache.memory(), Memory::new_mut(&mut host));
    ///     scope.enqueue(&device.plan_copy([pair], &Options::new())?)
    /// })
    /// # }
    /// ```
    pub fn scope<'env, T>(&self, body: impl FnOnce(&Scope<'_, 'env>) -> Result<T>) -> Result<T> {
        self.open_scope(false, body)
    }

    /// A [`scope`](Self::scope) that records no event between timed plans.
    ///
    /// # Safety
    /// `body` reaches the stream only through the scope, or else draws it into no capture.
    pub(crate) unsafe fn private_scope<'env, T>(
        &self,
        body: impl FnOnce(&Scope<'_, 'env>) -> Result<T>,
    ) -> Result<T> {
        self.open_scope(true, body)
    }

    fn open_scope<'env, T>(
        &self,
        is_private: bool,
        body: impl FnOnce(&Scope<'_, 'env>) -> Result<T>,
    ) -> Result<T> {
        if self.is_capturing()? {
            return Err(Error::Capturing);
        }
        let scope = Scope {
            stream: self,
            marker: Event::new(self.context, false)?,
            is_private: is_private.into(),
            works: Mutex::default(),
            logs: Mutex::new(vec![Arc::default()]),
            memory: PhantomData,
        };
        then_wait(|| body(&scope), || scope.close())
    }
}

impl<'env> Scope<'_, 'env> {
    /// The stream that it queues on.
    pub fn stream(&self) -> &Stream {
        if self.is_private.load(Ordering::Relaxed) {
            let _only_queuer = self.stream.hold_joins();
            self.is_private.store(false, Ordering::Relaxed);
            // A failure leaves nothing to wait for.
            let _ = self.stream.record_or_drain(&self.marker);
        }
        self.stream
    }

    /// Queues `plan`, and returns the route taken.
    pub fn enqueue(&self, plan: &Plan<'env>) -> Result<Route> {
        self.start(plan, &[])
    }

    /// Queues a plan between two GPUs as if it were on `other`, a stream of the other GPU, too. It follows
    /// the work so far on both streams, and both streams' later work follows it.
    pub fn enqueue_between(&self, plan: &Plan<'env>, other: &Stream) -> Result<Route> {
        if other.is_capturing()? {
            return Err(Error::Capturing);
        }
        self.stream().wait_stream(other)?;
        then_wait(|| self.enqueue(plan), || other.wait_stream(self.stream))
    }

    /// Queues `plan`, and gives its [`Work`].
    pub fn submit(&self, plan: &Plan<'env>) -> Result<Work> {
        // SAFETY: the memory is borrowed for `'env`, and the scope waits before that ends.
        let work = self.queue(|| unsafe { plan.submit(self.stream, &[], None) })?;
        work.watch();
        work.add_to(&self.logs.lock()[0]);
        Ok(work)
    }

    /// Queues a plan made [`by_layer`](crate::Transfer::by_layer), and records each of `events`
    /// when its layer has arrived.
    pub fn enqueue_layers(&self, plan: &Plan<'env>, events: &[Event]) -> Result<Route> {
        plan.check_events(self.stream, events)?;
        self.start(plan, events)
    }

    fn start(&self, plan: &Plan<'env>, events: &[Event]) -> Result<Route> {
        // SAFETY: the memory is borrowed for `'env`, and the scope waits before that ends.
        let work = self
            .queue(|| unsafe { plan.start(self.stream, events, Vec::new(), Handle::Unwanted) })?;
        let taken = work.taken;
        if work.outcome.is_some() {
            work.watch();
            work.add_to(&self.logs.lock()[0]);
            self.works.lock().push(work);
        }
        Ok(taken)
    }

    /// Marks even work that fails, since a part of it may have been queued. A graph would outlive
    /// the scope's borrows, so none may capture the work.
    fn queue<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let _only_queuer = self.stream.hold_joins();
        if self.stream.is_capturing()? {
            return Err(Error::Capturing);
        }
        then_wait(work, || match self.is_private.load(Ordering::Relaxed) {
            true => Ok(()),
            false => self.stream.record_or_drain(&self.marker),
        })
    }

    fn close(&self) -> Result<()> {
        match self.is_private.load(Ordering::Relaxed) {
            true => self.stream.drain()?,
            // Marking again takes in what the caller has queued on the stream directly.
            false => self.queue(|| Ok(())).and(self.marker.drain())?,
        }
        self.logs.lock().iter().map(|log| log.check()).fold(Ok(()), Result::and)
    }

    /// Queues one replay of `graph`.
    pub fn replay(&self, graph: &Graph<'env>) -> Result<()> {
        let mut logs = self.logs.lock();
        if !logs.iter().any(|log| Arc::ptr_eq(log, &graph.log)) {
            logs.push(graph.log.clone());
        }
        drop(logs);
        // SAFETY: the memory is borrowed for `'env`, and the scope waits before that ends.
        self.queue(|| unsafe { graph.enqueue(self.stream) })
    }
}

impl fmt::Debug for Scope<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Scope({:?})", self.stream)
    }
}
