//! Large transfers across the link whose ids lie on the device.
//!
//! A kernel that follows them holds SMs for as long as the link is busy, which can halve a matmul's
//! speed. A DMA needs the ids on the host. So if the stream reaches the transfer almost at once, a
//! run fetches them and is planned again.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kvferry_kernels::movement::Run;

use crate::exec::executor::Queue;
use crate::types::ids::IdList;
use crate::{Error, Event, Plan, Result, Side};

/// Several times what the fetch takes on an idle stream.
const PATIENCE: Duration = Duration::from_micros(200);

pub struct Fetch {
    pub ids: [IdList; 2],
    /// Plans the transfer with other ids.
    pub replan: Box<dyn Fn([IdList; 2]) -> Result<Plan<'static>> + Send + Sync>,
}

impl Fetch {
    pub const REASON: &str = "only a kernel can read ids on the device, unless the stream is idle and they can be fetched";

    /// The same transfer with its ids on the host, if they can be had at once.
    ///
    /// # Safety
    /// The tables of ids are valid until the stream has done what is queued.
    pub unsafe fn plan(&self, queue: &Queue) -> Result<Option<Plan<'static>>> {
        // SAFETY: the same contract.
        let ids = if queue.run.is_capturing { None } else { unsafe { self.ids(queue) }? };
        match ids.map(&self.replan) {
            Some(Err(error @ Error::Driver { .. })) => Err(error),
            // The kernel skips and reports the ids that planning refuses.
            planned => Ok(planned.and_then(Result::ok).filter(|plan| plan.bytes() != 0)),
        }
    }

    /// # Safety
    /// As for [`plan`](Self::plan).
    unsafe fn ids(&self, queue: &Queue) -> Result<Option<[IdList; 2]>> {
        let (room, fetched) = (8 * self.ids[0].len(), Event::reused(queue.stream.context, false)?);
        let block = Arc::new(queue.run.gpu.table_block(2 * room)?);
        let place = |side: Side| block.host_address() + (side as usize * room) as u64;
        queue.keep(block.clone());
        for side in Side::BOTH {
            if let IdList::OnDevice { address, count, id_bytes } = self.ids[side] {
                let bytes = count as u64 * u64::from(id_bytes);
                // SAFETY: the same contract, and the run keeps the block.
                unsafe { queue.stream.copy(Run { src: address, dst: place(side), bytes }) }?;
            }
        }
        queue.stream.record(&fetched)?;
        let start = Instant::now();
        while !fetched.is_done()? {
            if start.elapsed() > PATIENCE {
                return Ok(None);
            }
        }
        // SAFETY: the copies have filled these aligned parts of the block, which is ours alone.
        Ok(Some(Side::BOTH.map(|side| unsafe {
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
        })))
    }
}
