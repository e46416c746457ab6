//! The copy-engine routes: a batch, or a loop of single copies.

use std::ops::Range;
use std::sync::Arc;

use kvferry_kernels::movement::Run;

use super::gpu::Gpu;
use super::regions::Seams;
use super::{Executor, Queue};
use crate::plan::place::Places;
use crate::plan::route::Traffic;
use crate::plan::runs::RunSequence;
use crate::{Error, Result, Route, Stream};

/// Copies in one driver call. The engine starts on a group while the next is being prepared.
const GROUP: usize = 1024;

pub struct Engine {
    pub gpu: Gpu,
    pub route: Route,
    pub traffic: Traffic,
    pub runs: Box<dyn RunSequence>,
    pub seams: Seams,
}

impl Engine {
    fn batch_obstacle(&self, queue: &Queue) -> Option<&'static str> {
        if !self.gpu.hardware().has_batch_copy {
            Some("the driver has no cuMemcpyBatchAsync")
        } else if queue.is_capturing {
            Some("cuMemcpyBatchAsync cannot be captured in a graph")
        } else if queue.stream.is_legacy() && self.route != Route::CopyEngine {
            Some("cuMemcpyBatchAsync does not work on the legacy stream")
        } else {
            None
        }
    }

    fn uses_batch(&self, queue: &Queue) -> Result<bool> {
        match (self.route, self.batch_obstacle(queue)) {
            (Route::Batch, Some(obstacle)) => Err(Error::unavailable(Route::Batch, obstacle)),
            (Route::Loop, _) | (_, Some(_)) => Ok(false),
            (Route::CopyEngine, None) => Ok(self.traffic.runs > 1),
            _ => Ok(true),
        }
    }

    /// # Safety
    /// As for [`Executor::enqueue`].
    unsafe fn submit(&self, stream: &Stream, bytes: Range<u64>, batch: bool) -> Result<()> {
        let (mut group, mut result) = (Vec::new(), Ok(()));
        // SAFETY: the runs are checked and not empty, and the caller vouches for their memory.
        let send = |group: &[Run]| unsafe {
            match batch {
                true => stream.copy_batch(group),
                false => group.iter().try_for_each(|&run| stream.copy(run)),
            }
        };
        self.runs.visit(bytes, &mut |run| {
            self.seams.split(run, |piece| group.push(piece));
            if !batch || group.len() >= GROUP {
                result = result.clone().and_then(|()| send(&group));
                group.clear();
            }
        });
        result.and_then(|()| if group.is_empty() { Ok(()) } else { send(&group) })
    }
}

impl Executor for Engine {
    unsafe fn enqueue(self: Arc<Self>, queue: &Queue) -> Result<Route> {
        let (batch, bytes) = (self.uses_batch(queue)?, 0..self.traffic.bytes);
        // The driver reads a pageable source during the call, ahead of the stream's earlier work.
        if self.traffic.places[0].has(Places::PAGEABLE) && !queue.is_capturing {
            queue.stream.synchronize()?;
        }
        if batch && queue.stream.is_legacy() {
            let (detour, event) = &*self.gpu.shared.detour.lock();
            detour.follow(queue.stream, event)?;
            // SAFETY: the same contract; the caller's stream waits for the detour either way.
            let submitted = unsafe { self.submit(detour, bytes, batch) };
            queue.stream.follow(detour, event).inspect_err(|_| drop(detour.synchronize()))?;
            submitted?;
        } else {
            // SAFETY: the same contract.
            unsafe { self.submit(queue.stream, bytes, batch) }?;
        }
        Ok(if batch { Route::Batch } else { Route::Loop })
    }
}
