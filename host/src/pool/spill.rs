//! The end of a lossless pool's memory, which its blocks share for the tiles that do not shrink.

use std::ops::Range;

use kvferry_kernels::packing::Spill;
use parking_lot::Mutex;

use crate::error::{check_equal, check_range};
use crate::types::packed::Format;
use crate::{Memory, Pool, Result};

/// Real KV needs next to none. This much takes one bf16 block of random bits in 22, as stale slots may hold.
const PERCENT: usize = 2;
const OWNER_BYTES: usize = 4;

pub struct SpillArea {
    /// In the pool's memory. The entries follow their owners.
    owners: Range<usize>,
    entry_bytes: usize,
    /// The GPU that last planned to pack into the pool, or else the CPU.
    writer: Mutex<Option<usize>>,
}

impl SpillArea {
    /// The blocks that leave room for it in `bytes`.
    pub fn blocks_in(bytes: usize, stride: usize) -> usize {
        (bytes - bytes / 100 * PERCENT) / stride
    }

    /// In what `blocks` leave of `memory`.
    pub fn new(format: &Format, blocks: usize, stride: usize, memory: Memory) -> Result<Self> {
        let what = "the number of tiles in a pool with a spill area";
        check_range(what, blocks.saturating_mul(format.tiles), 0, u32::MAX as usize - 1)?;
        check_equal(
            "the address of a pool with a spill area, modulo 16,",
            memory.address() as usize % 16,
            0,
        )?;
        let entry_bytes = format.parts().map(|part| part.overflow_bytes).max().unwrap_or(0);
        let (start, group) = (blocks * stride, Spill::GROUP as usize);
        let count = (memory.len() - start) / (OWNER_BYTES + entry_bytes) / group * group;
        Ok(Self {
            owners: start..start + OWNER_BYTES * count,
            entry_bytes,
            writer: Mutex::default(),
        })
    }

    /// With addresses that count from the start of the pool.
    pub fn for_kernels(&self) -> Spill {
        Spill {
            owners: self.owners.start as u64,
            entries: self.owners.end as u64,
            count: (self.owners.len() / OWNER_BYTES) as u32,
            entry_bytes: self.entry_bytes as u32,
        }
    }
}

/// How full a pool's spill area is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct SpillBytes {
    /// By the tiles that did not shrink.
    pub used: usize,
    /// Blocks may fail to fit once nine tenths of it are used.
    pub total: usize,
}

impl Pool<'_> {
    fn spill_area(&self) -> Option<&SpillArea> {
        self.inner.packed.as_ref()?.spill.as_ref()
    }

    /// Waits for the queued transfers that write the pool. Both numbers are 0 unless it is a lossless
    /// pool that [`PackedLayout::fill`](crate::PackedLayout::fill) made.
    pub fn spill_bytes(&self) -> Result<SpillBytes> {
        let Some(area) = self.spill_area() else { return Ok(SpillBytes::default()) };
        self.inner.log.wait_for_writers(None)?;
        let (device, memory) = self.packed_memory();
        let owners = device.read(memory.slice(area.owners.clone())?)?;
        let used = owners.chunks(OWNER_BYTES).filter(|owner| *owner != [0; OWNER_BYTES]).count();
        Ok(SpillBytes {
            used: used * area.entry_bytes,
            total: owners.len() / OWNER_BYTES * area.entry_bytes,
        })
    }

    pub(super) fn clear_spill_area(&self) -> Result<()> {
        let (device, memory) = self.packed_memory();
        self.spill_area().map_or(Ok(()), |area| {
            device.write(memory.slice(area.owners.clone())?, &vec![0; area.owners.len()])
        })
    }

    /// A GPU's atomics on host memory hold only among its own threads. So before `gpu`, or else the
    /// CPU, takes the spill area over, the last writer's work must end.
    pub(crate) fn hand_spill_area_to(&self, gpu: Option<usize>) -> Result<()> {
        match self
            .spill_area()
            .is_some_and(|area| std::mem::replace(&mut *area.writer.lock(), gpu) != gpu)
        {
            true => self.inner.log.wait_for_writers(None),
            false => Ok(()),
        }
    }
}
