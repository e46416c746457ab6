//! Streams, owned or borrowed.

use std::ffi::c_void;

use super::api::{self, Callback, Handle};
use super::{Context, Event};
use crate::Result;

const NON_BLOCKING: u32 = 1;
/// The handles 0 and 1 both name the legacy stream.
const LEGACY: Handle = 1;

/// A queue of GPU work. Get one from [`Device`](crate::Device).
#[derive(Debug)]
pub struct Stream {
    pub(crate) context: Context,
    pub(super) raw: Handle,
    is_owned: bool,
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
        Ok(Self { context, raw, is_owned: true })
    }

    /// # Safety
    /// `raw` is a stream of `context` that outlives the result.
    pub(crate) unsafe fn borrowed(context: Context, raw: *mut c_void) -> Self {
        Self { context, raw: raw as Handle, is_owned: false }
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

    /// Makes `event` stand for the work queued so far.
    pub fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are alive.
        self.context.with(|| unsafe { api::cuEventRecord(event.raw, self.raw) })
    }

    /// Holds later work back until `event`, as last recorded, is done. The host does not wait.
    pub fn wait(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are alive.
        self.context.with(|| unsafe { api::cuStreamWaitEvent(self.raw, event.raw, 0) })
    }

    /// Holds later work back until what is now on `other` is done.
    pub(crate) fn follow(&self, other: &Self, through: &Event) -> Result<()> {
        other.record(through)?;
        self.wait(through)
    }

    /// Lets `work` queue on `other` as if that were this stream, which waits for it even if it fails.
    pub(crate) fn fork(
        &self,
        other: &Self,
        through: &Event,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        other.follow(self, through)?;
        let queued = work();
        queued.and(self.follow(other, through).inspect_err(|_| drop(other.synchronize())))
    }

    pub(crate) fn is_legacy(&self) -> bool {
        self.raw <= LEGACY
    }

    /// # Safety
    /// `callback` calls no CUDA function, and `data` is valid for it whenever it runs.
    pub(crate) unsafe fn call(&self, callback: Callback, data: *mut c_void) -> Result<()> {
        // SAFETY: the caller vouches for the callback.
        self.context.with(|| unsafe { api::cuLaunchHostFunc(self.raw, callback, data) })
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
