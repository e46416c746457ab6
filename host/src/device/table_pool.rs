//! Memory for tables that do not fit in a launch's parameters, and for reports of faults.
//!
//! A block is pinned memory with a twin on the device. Work that uses one keeps it, so it comes back
//! only once that work has finished. Taking one never waits and never frees, since either would wait
//! for other streams.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::streams;
use crate::Result;
use crate::driver::{Context, DeviceMemory, HostMemory};

/// Small blocks are allocated together, since an allocation takes far longer than planning.
const MIN_SLAB_BYTES: usize = 1 << 20;
const MIN_BLOCK_BYTES: usize = 1 << 10;

struct Slab {
    host: HostMemory,
    device: DeviceMemory,
}

/// The slab and the offset of each.
type FreeBlocks = Vec<(Arc<Slab>, u64)>;

/// The blocks that no launch is using, by size.
#[derive(Default)]
pub struct TablePool(Mutex<BTreeMap<usize, FreeBlocks>>);

pub struct Block {
    pool: &'static TablePool,
    slab: Arc<Slab>,
    offset: u64,
    bytes: usize,
}

impl TablePool {
    /// A block of at least `bytes` that no launch is using.
    pub fn acquire(&'static self, context: Context, bytes: usize) -> Result<Block> {
        // Sizes are few, so that few slabs are allocated.
        let bytes = match bytes {
            ..=MIN_BLOCK_BYTES => MIN_BLOCK_BYTES,
            _ => bytes.next_power_of_two().max(16 * MIN_BLOCK_BYTES),
        };
        let take = || self.0.lock().get_mut(&bytes).and_then(Vec::pop);
        let free = take().or_else(|| {
            streams::release_finished();
            take()
        });
        if let Some((slab, offset)) = free {
            return Ok(Block { pool: self, slab, offset, bytes });
        }
        let slab_bytes = bytes.max(MIN_SLAB_BYTES);
        let host = HostMemory::new(context, slab_bytes)?;
        let slab = Arc::new(Slab { host, device: DeviceMemory::new(context, slab_bytes)? });
        let spare = (bytes..slab_bytes).step_by(bytes).map(|offset| (slab.clone(), offset as u64));
        self.0.lock().entry(bytes).or_default().extend(spare);
        Ok(Block { pool: self, slab, offset: 0, bytes })
    }

    /// Frees every slab of which no block is in use.
    pub fn clear(&self) {
        drop(std::mem::take(&mut *self.0.lock()));
    }
}

impl Block {
    pub fn host_address(&self) -> u64 {
        self.slab.host.address + self.offset
    }

    pub fn device_address(&self) -> u64 {
        self.slab.device.address + self.offset
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.pool.0.lock().entry(self.bytes).or_default().push((self.slab.clone(), self.offset));
    }
}
