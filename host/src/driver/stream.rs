//! Streams, owned or borrowed.

use std::ffi::c_void;
use std::sync::{Arc, Mutex};

use super::api::{self, Handle};
use super::{Context, Event};
use crate::Result;

const NON_BLOCKING: u32 = 1;
/// The handles 0 and 1 both name the legacy stream.
const LEGACY: Handle = 1;
/// This handle names a different stream on each thread.
pub(super) const PER_THREAD: Handle = 2;

/// A queue of GPU work. Get one from [`Device`](crate::Device).
#[derive(Debug)]
pub struct Stream {
    pub(crate) context: Context,
    pub(super) raw: Handle,
    is_owned: bool,
    /// Held by [`wait`](Self::wait), the one safe call that can draw the stream into a capture.
    joining: Mutex<()>,
}

impl Stream {
    pub(crate) fn new(context: Context) -> Result<Self> {
        Self::with_priority(context, 0)
    }

    /// A stream whose blocks take the first SMs that other kernels leave.
    pub(crate) fn urgent(context: Context) -> Result<Self> {
        // The driver clamps this to its highest priority.
        Self::with_priority(context, -100)
    }

    fn with_priority(context: Context, priority: i32) -> Result<Self> {
        let mut raw = 0;
        // SAFETY: the pointer is to a local.
        context.with(|| unsafe {
            api::cuStreamCreateWithPriority(&mut raw, NON_BLOCKING, priority)
        })?;
        Ok(Self { context, raw, is_owned: true, joining: Mutex::new(()) })
    }

    /// # Safety
    /// `raw` is a stream of `context` that outlives the result.
    pub(crate) unsafe fn borrowed(context: Context, raw: *mut c_void) -> Self {
        Self { context, raw: raw as Handle, is_owned: false, joining: Mutex::new(()) }
    }

    /// The `CUstream`, which is also a `cudaStream_t`.
    pub fn as_raw(&self) -> *mut c_void {
        self.raw as *mut c_void
    }

    /// Waits for all work queued so far.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        self.context.insist(|| unsafe { api::cuStreamSynchronize(self.raw) })
    }

    /// Makes `event`, which belongs to the same GPU, stand for the work queued so far.
    pub fn record(&self, event: &Event) -> Result<()> {
        self.context.check_owns("the event", event.context.ordinal)?;
        // SAFETY: both handles are alive.
        self.context.with(|| unsafe { api::cuEventRecord(event.raw, self.raw) })
    }

    /// Holds later work back until `event`, as last recorded, is done. The host does not wait.
    ///
    /// The event may belong to another GPU. If it was recorded under capture, this stream joins
    /// that capture.
    pub fn wait(&self, event: &Event) -> Result<()> {
        let _joining = self.hold_joins();
        self.wait_for_own(event)
    }

    /// Holds later work back until what is now on `other`, which may be another GPU's, is done. The
    /// host does not wait.
    pub fn wait_stream(&self, other: &Self) -> Result<()> {
        let event = Event::new(other.context, false)?;
        other.record(&event).and_then(|()| self.wait(&event))
    }

    /// [`wait`](Self::wait), for an event that only this library records.
    pub(crate) fn wait_for_own(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are alive.
        self.context.with(|| unsafe { api::cuStreamWaitEvent(self.raw, event.raw, 0) })
    }

    /// While the result lives, safe code cannot draw the stream into a capture.
    pub(crate) fn hold_joins(&self) -> impl Sized {
        self.joining.lock()
    }

    /// Holds later work back until what is now on `other` is done.
    pub(crate) fn follow(&self, other: &Self, through: &Event) -> Result<()> {
        // A stream can record only an event of its own GPU.
        let is_foreign = through.context != other.context;
        let own = is_foreign.then(|| Event::reused(other.context, false)).transpose()?;
        let through = own.as_ref().unwrap_or(through);
        other.record(through)?;
        self.wait_for_own(through)
    }

    /// Tells it from every other live stream of its GPU, which its handle alone may not.
    pub(crate) fn key(&self) -> usize {
        thread_local!(static OF_THREAD: u8 = const { 0 });
        match self.raw {
            PER_THREAD => OF_THREAD.with(|own| std::ptr::from_ref(own).addr()),
            raw => raw.max(LEGACY),
        }
    }

    pub(crate) fn is_legacy(&self) -> bool {
        self.raw <= LEGACY
    }

    /// Queues `work` to run on a thread of the driver's, or adds it to the graph being captured.
    ///
    /// # Safety
    /// Neither `work` nor its drop calls CUDA.
    pub(crate) unsafe fn call(
        &self,
        is_capturing: bool,
        work: impl Fn() + Send + Sync + 'static,
    ) -> Result<()> {
        type HostFunction = (Context, Box<dyn Fn() + Send + Sync>);
        unsafe extern "C" fn run(function: *mut c_void) {
            // SAFETY: the graph or `run_once` keeps it alive.
            let (context, work) = unsafe { &*function.cast::<HostFunction>() };
            context.unless_lost(work);
        }
        unsafe extern "C" fn run_once(function: *mut c_void) {
            // SAFETY: this runs once, and gives up the count that was forgotten for it.
            unsafe {
                run(function);
                Arc::decrement_strong_count(function.cast::<HostFunction>());
            }
        }

        let function: Arc<HostFunction> = Arc::new((self.context, Box::new(work)));
        let data = Arc::as_ptr(&function).cast_mut().cast();
        // SAFETY: the callback calls no CUDA function, and both arms keep its data alive.
        let launch = |callback| unsafe { api::cuLaunchHostFunc(self.raw, callback, data) };
        self.context.with(|| match is_capturing {
            true => self.give_to_graph(function).and_then(|()| launch(run)),
            false => launch(run_once).map(|()| std::mem::forget(function)),
        })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.is_owned {
            // SAFETY: this is the only owner, and the driver lets queued work finish.
            let _ = self.context.insist(|| unsafe { api::cuStreamDestroy_v2(self.raw) });
        }
    }
}
