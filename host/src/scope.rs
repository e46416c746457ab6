//! Safe asynchronous work: a scope does not end before its work has.

use std::marker::PhantomData;

use crate::{Error, Graph, Plan, Result, Route, Stream};

/// Queues work whose memory is borrowed for `'env`. See [`Stream::scope`].
#[derive(Debug)]
pub struct Scope<'stream, 'env> {
    stream: &'stream Stream,
    /// Invariant, so that it cannot shrink to fit memory that dies inside the scope.
    memory: PhantomData<&'env mut &'env ()>,
}

impl Stream {
    /// Lets `body` queue plans on this stream, then waits for the stream, even after a panic.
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
        struct WaitOnUnwind<'a>(&'a Stream);
        impl Drop for WaitOnUnwind<'_> {
            fn drop(&mut self) {
                let _ = self.0.synchronize();
            }
        }

        if self.is_capturing()? {
            return Err(Error::Capturing);
        }
        let guard = WaitOnUnwind(self);
        let result = body(&Scope { stream: self, memory: PhantomData });
        std::mem::forget(guard);
        // This fails only when the context is dead, and then no work is left running.
        self.synchronize()?;
        result
    }
}

impl<'env> Scope<'_, 'env> {
    /// The stream that it queues on.
    pub fn stream(&self) -> &Stream {
        self.stream
    }

    /// Queues `plan`, and returns the route taken.
    pub fn enqueue(&self, plan: &Plan<'env>) -> Result<Route> {
        // SAFETY: the memory is borrowed for `'env`, and the scope waits before that ends.
        unsafe { plan.enqueue(self.stream) }
    }

    /// Queues one replay of `graph`.
    pub fn replay(&self, graph: &Graph<'env>) -> Result<()> {
        // SAFETY: the memory is borrowed for `'env`, and the scope waits before that ends.
        unsafe { graph.enqueue(self.stream) }
    }
}
