//! Runs plans: one executor for each route, and the resources that they share.

pub mod cpu;
pub mod engine;
pub mod gpu;
pub mod kernel;
pub mod regions;
mod shelf;

use std::sync::Arc;

use crate::{Result, Route, Stream};

/// Where work is being queued.
pub struct Queue<'a> {
    pub stream: &'a Stream,
    pub is_capturing: bool,
}

/// A route, bound to some work. A captured graph keeps it alive.
pub trait Executor: Send + Sync {
    /// Queues the work, and says how.
    ///
    /// # Safety
    /// The memory that was planned for is valid until the work is done.
    unsafe fn enqueue(self: Arc<Self>, queue: &Queue) -> Result<Route>;

    /// Does the work on this thread, if that needs no GPU.
    ///
    /// # Safety
    /// The memory that was planned for is valid.
    unsafe fn run_here(&self) -> Option<Route> {
        None
    }
}

/// Empty work.
pub struct Nothing(pub Route);

impl Executor for Nothing {
    unsafe fn enqueue(self: Arc<Self>, _: &Queue) -> Result<Route> {
        Ok(self.0)
    }

    unsafe fn run_here(&self) -> Option<Route> {
        Some(self.0)
    }
}
