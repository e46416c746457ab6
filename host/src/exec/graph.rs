//! Plans captured in a CUDA graph.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use super::faults::WorkLog;
use super::submit::Handle;
use crate::driver::Executable;
use crate::{Device, Memory, Plan, Result, Stream};

/// Plans, one after another, that replay with a single launch. It borrows their memory.
///
/// To put plans in a graph of your own, call [`Plan::enqueue`] on the stream being captured.
pub struct Graph<'a> {
    executable: Executable,
    pub(super) log: Arc<WorkLog>,
    memory: PhantomData<Memory<'a>>,
}

impl<'a> Graph<'a> {
    /// Captures `plans` without running them.
    pub fn capture<'p>(
        device: &Device,
        plans: impl IntoIterator<Item = &'p Plan<'a>>,
    ) -> Result<Self>
    where
        'a: 'p,
    {
        let log = Arc::new(WorkLog::new());
        let executable = Executable::capture(device.gpu()?.context(), |stream| {
            for plan in plans {
                // SAFETY: nothing runs now, and the graph borrows the memory for its replays.
                unsafe { plan.start(stream, &[], Vec::new(), Handle::Unwanted) }?.add_to(&log);
            }
            Ok(())
        })?;
        Ok(Self { executable, log, memory: PhantomData })
    }

    /// Fails if a replay has met a fault since the last check.
    pub fn check_ids(&self) -> Result<()> {
        self.log.check()
    }

    /// Queues one replay on `stream`. [`Scope::replay`](crate::Scope::replay) is the safe way.
    ///
    /// # Safety
    /// As for [`Plan::enqueue`].
    pub unsafe fn enqueue(&self, stream: &Stream) -> Result<()> {
        self.executable.context.check_owns("the stream", stream.context.ordinal)?;
        // SAFETY: the same contract.
        unsafe { self.executable.launch(stream) }
    }
}

impl fmt::Debug for Graph<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Graph(on GPU {})", self.executable.context.ordinal)
    }
}
