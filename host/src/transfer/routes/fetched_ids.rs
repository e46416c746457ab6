//! Large transfers across the link whose ids lie on the device.
//!
//! A kernel that follows them holds SMs for as long as the link is busy, which can halve a matmul's
//! speed. A DMA needs the ids on the host. So if the stream reaches the transfer almost at once, a
//! run fetches them and is planned again.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kvferry_kernels::movement::Run;

use crate::device::state::Gpu;
use crate::exec::executor::{Executor, Queue};
use crate::types::ids::IdList;
use crate::{Error, Plan, Result, Route};

pub const REASON: &str =
    "only a kernel can read ids on the device, unless the stream is idle and they can be fetched";
/// Several times what the fetch takes on an idle stream.
const PATIENCE: Duration = Duration::from_micros(200);

pub struct FetchedIds {
    pub gpu: Gpu,
    pub kernel: Arc<dyn Executor>,
    pub ids: [IdList; 2],
    /// Plans the transfer with other ids.
    pub replan: Box<dyn Fn([IdList; 2]) -> Result<Plan<'static>> + Send + Sync>,
}

impl FetchedIds {
    /// # Safety
    /// The tables of ids are valid until the stream has done what is queued.
    unsafe fn fetch(&self, queue: &Queue) -> Result<Option<[IdList; 2]>> {
        let room = 8 * self.ids[0].len();
        let block = self.gpu.shared.table_pool.acquire(2 * room)?;
        let place = |side: usize| block.host_address() + (side * room) as u64;
        let queued = (0..2).try_for_each(|side| match self.ids[side] {
            // SAFETY: the same contract, and the block is not reused before its event.
            IdList::OnDevice { address, count, id_bytes } => unsafe {
                queue.stream.copy(Run {
                    src: address,
                    dst: place(side),
                    bytes: count as u64 * u64::from(id_bytes),
                })
            },
            _ => Ok(()),
        });
        queued.and(queue.stream.record_or_drain(&block.last_use))?;
        let start = Instant::now();
        while !block.last_use.is_done()? {
            if start.elapsed() > PATIENCE {
                return Ok(None);
            }
        }
        // SAFETY: the copies have filled these aligned parts of the block, which is ours alone.
        let read = |side: usize| unsafe {
            use std::slice::from_raw_parts as slice;
            match &self.ids[side] {
                &IdList::OnDevice { count, id_bytes: 4, .. } => {
                    IdList::listed(slice(place(side) as *const i32, count))
                }
                &IdList::OnDevice { count, .. } => {
                    IdList::listed(slice(place(side) as *const i64, count))
                }
                on_host => on_host.clone(),
            }
        };
        Ok(Some([read(0), read(1)]))
    }
}

impl Executor for FetchedIds {
    unsafe fn enqueue(self: Arc<Self>, queue: &Queue) -> Result<Route> {
        // SAFETY: the same contract, and the new plan moves the same memory.
        unsafe {
            let ids = if queue.is_capturing { None } else { self.fetch(queue)? };
            match ids.map(&self.replan) {
                Some(Ok(plan)) if plan.bytes() != 0 => plan.enqueue(queue.stream),
                Some(Err(error @ Error::Driver { .. })) => Err(error),
                // The kernel skips and reports the ids that planning refuses.
                _ => self.kernel.clone().enqueue(queue),
            }
        }
    }

    fn has_report(&self) -> bool {
        self.kernel.has_report()
    }

    fn check_ids(&self) -> Result<()> {
        self.kernel.check_ids()
    }
}
