//! Events.

use std::time::Duration;

use parking_lot::Mutex;

use super::Context;
use super::api::{self, Handle};
use crate::Result;

const DISABLE_TIMING: u32 = 2;
const MAX_SPARE: usize = 1024;

/// Events that wait to be used again, since making one takes a tenth of a small transfer's time.
static SPARE: Mutex<Vec<Event>> = Mutex::new(Vec::new());

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fate {
    Destroyed,
    Reused,
    LeftToItsOwner,
}

/// A point in a stream's work, set by [`Stream::record`](super::Stream::record).
#[derive(Debug)]
pub struct Event {
    pub(crate) context: Context,
    pub(super) raw: Handle,
    is_timed: bool,
    fate: Fate,
}

impl Event {
    pub(crate) fn new(context: Context, is_timed: bool) -> Result<Self> {
        let (mut raw, flags) = (0, if is_timed { 0 } else { DISABLE_TIMING });
        // SAFETY: the pointer is to a local.
        context.with(|| unsafe { api::cuEventCreate(&mut raw, flags) })?;
        Ok(Self { context, raw, is_timed, fate: Fate::Destroyed })
    }

    /// An event that may have been used before, and so means nothing until it is recorded.
    pub(crate) fn reused(context: Context, is_timed: bool) -> Result<Self> {
        let mut spare = SPARE.lock();
        let suits = |event: &Self| (event.context, event.is_timed) == (context, is_timed);
        let found = spare.iter().rposition(suits).map(|index| spare.swap_remove(index));
        drop(spare);
        let mut event = found.map_or_else(|| Self::new(context, is_timed), Ok)?;
        event.fate = Fate::Reused;
        Ok(event)
    }

    pub(crate) fn destroy_spare() {
        drop(std::mem::take(&mut *SPARE.lock()));
    }

    /// # Safety
    /// `raw` is an event of `context` that outlives the result.
    pub(crate) unsafe fn borrowed(context: Context, raw: *mut std::ffi::c_void) -> Self {
        Self { context, raw: raw as Handle, is_timed: false, fate: Fate::LeftToItsOwner }
    }

    /// The `CUevent`, which is also a `cudaEvent_t`.
    pub fn as_raw(&self) -> *mut std::ffi::c_void {
        self.raw as _
    }

    /// Whether the work before it has finished. True if it was never recorded.
    pub fn is_done(&self) -> Result<bool> {
        // SAFETY: the event is alive.
        match self.context.beside_capture(|| unsafe { api::cuEventQuery(self.raw) }) {
            Err(error) if error.driver_code() == Some(api::NOT_READY) => Ok(false),
            result => result.map(|()| true),
        }
    }

    /// Waits for the work before it.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the event is alive.
        self.context.insist(|| unsafe { api::cuEventSynchronize(self.raw) })
    }

    /// Waits for this event, and gives the GPU's time since `start`. Both come from
    /// [`Device::timed_event`](crate::Device::timed_event) on one GPU.
    pub fn since(&self, start: &Self) -> Result<Duration> {
        self.context.check_owns("the start event", start.context.ordinal)?;
        self.synchronize()?;
        let mut milliseconds = 0.0;
        // SAFETY: both events are alive, and the pointer is to a local.
        let measure = || unsafe { api::cuEventElapsedTime(&mut milliseconds, start.raw, self.raw) };
        self.context.with(measure)?;
        Ok(Duration::from_secs_f64(f64::from(milliseconds).max(0.0) / 1e3))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // In a forked child, a thread of the parent's may hold the lock for ever.
        if self.fate == Fate::Reused
            && let Some(mut spare) = SPARE.try_lock().filter(|spare| spare.len() < MAX_SPARE)
        {
            spare.push(Self { fate: Fate::Destroyed, ..*self });
        } else if self.fate != Fate::LeftToItsOwner {
            // SAFETY: this is the only owner, and the driver lets pending waits finish.
            let _ = self.context.insist(|| unsafe { api::cuEventDestroy_v2(self.raw) });
        }
    }
}
