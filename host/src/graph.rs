//! Plans captured in a CUDA graph.

use std::marker::PhantomData;

use crate::driver::Executable;
use crate::{Device, Memory, Plan, Result, Stream};

/// Plans, one after another, that replay with a single launch. It borrows their memory.
///
/// To put plans in a graph of your own, call [`Plan::enqueue`] on the stream being captured.
#[derive(Debug)]
pub struct Graph<'a> {
    executable: Executable,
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
        let plans: Vec<_> = plans.into_iter().collect();
        let executable = Executable::capture(device.gpu()?.context(), |stream| {
            // SAFETY: nothing runs now, and the graph borrows the memory for its replays.
            plans.iter().try_for_each(|plan| unsafe { plan.enqueue(stream) }.map(drop))
        })?;
        Ok(Self { executable, memory: PhantomData })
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
