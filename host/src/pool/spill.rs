//! Where a lossless pool keeps the tiles that do not shrink: at the end of its memory, or of each block.

use std::ops::Range;

use kvferry_kernels::packing::Spill;
use parking_lot::Mutex;

use crate::error::{check_equal, check_range};
use crate::types::packed::{BLOCK_ALIGNMENT, Format};
use crate::{Memory, Pool, Result};

/// Real KV needs next to none. This much takes one bf16 block of random bits in 22, as stale slots may hold.
const PERCENT: usize = 2;
const OWNER_BYTES: usize = 4;
const GROUP: usize = Spill::GROUP as usize;
/// In a block's own area. Other bytes seldom look like its owners, so such an area is never cleared.
const FIRST_OWN_OWNER: u32 = 0xB700_0000;

pub struct SpillArea {
    /// With addresses that count from the start of the pool.
    pub table: Spill,
    /// The GPU that last planned to pack into the pool, or else the CPU.
    writer: Mutex<Option<usize>>,
}

fn entry_bytes(format: &Format) -> usize {
    format.parts().map(|part| part.overflow_bytes).max().unwrap_or(0)
}

impl SpillArea {
    /// The blocks that leave room for a shared one in `bytes`.
    pub fn blocks_in(bytes: usize, stride: usize) -> usize {
        (bytes - bytes / 100 * PERCENT) / stride
    }

    /// In what `blocks` leave of `memory`.
    pub fn shared(format: &Format, blocks: usize, stride: usize, memory: Memory) -> Result<Self> {
        let what = "the number of tiles in a pool with a spill area";
        check_range(what, blocks.saturating_mul(format.tiles), 0, u32::MAX as usize - 1)?;
        let mut area = Self::new(format, blocks * stride..memory.len(), memory.address())?;
        let [owner_stride, tiles] = [1, blocks].map(|blocks| (blocks * format.tiles) as u32);
        area.table = Spill { first_owner: 1, owner_stride, tiles, ..area.table };
        Ok(area)
    }

    /// The room for a block whose own area takes this `share` of its lossless tiles.
    pub fn block_bytes(format: &Format, share: f64) -> usize {
        let lossless = format.parts().filter(|part| part.overflow_bytes != 0);
        let tiles = lossless.map(|part| part.tiles.len()).sum::<usize>();
        let count = ((tiles as f64 * share).ceil() as usize).next_multiple_of(GROUP);
        (format.length + count * (OWNER_BYTES + entry_bytes(format)))
            .next_multiple_of(BLOCK_ALIGNMENT)
    }

    /// In what each block's tiles leave of its `block_bytes`.
    pub fn own(format: &Format, block_bytes: usize, stride: usize, memory: Memory) -> Result<Self> {
        let starts = memory.address() | stride as u64;
        let mut area = Self::new(format, format.length..block_bytes, starts)?;
        let (block_stride, tiles) = (stride as u64, format.tiles as u32);
        area.table = Spill { block_stride, first_owner: FIRST_OWN_OWNER, tiles, ..area.table };
        Ok(area)
    }

    /// `starts` has the bits of the addresses of all blocks.
    fn new(format: &Format, room: Range<usize>, starts: u64) -> Result<Self> {
        let what = "the address of a block in a pool with a spill area, modulo 16,";
        check_equal(what, starts as usize % 16, 0)?;
        let entry_bytes = entry_bytes(format);
        let count = room.len() / (OWNER_BYTES + entry_bytes) / GROUP * GROUP;
        let table = Spill {
            owners: room.start as u64,
            entries: (room.start + OWNER_BYTES * count) as u64,
            count: count as u32,
            entry_bytes: entry_bytes as u32,
            ..bytemuck::Zeroable::zeroed()
        };
        Ok(Self { table, writer: Mutex::default() })
    }

    /// Those of the area that `block` uses, in the pool's memory.
    fn owners(&self, block: usize) -> Range<usize> {
        let offset = block * self.table.block_stride as usize;
        offset + self.table.owners as usize..offset + self.table.entries as usize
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

    /// Waits for the queued transfers that write the pool. Both numbers are 0 if it has no spill area,
    /// and they are sums if each block has its own.
    pub fn spill_bytes(&self) -> Result<SpillBytes> {
        let Some(area @ SpillArea { table, .. }) = self.spill_area() else {
            return Ok(SpillBytes::default());
        };
        self.inner.log.wait_for_writers(None)?;
        let (device, memory) = self.packed_memory();
        let (areas, mut used) = (if table.block_stride == 0 { 1 } else { self.shape().blocks }, 0);
        for block in 0..areas {
            let owners = device.read(memory.slice(area.owners(block))?)?;
            let owners = owners.as_chunks().0.iter().map(|&owner| u32::from_le_bytes(owner));
            used += owners.filter(|&owner| !table.is_free(owner)).count();
        }
        let bytes = |entries: usize| entries * table.entry_bytes as usize;
        Ok(SpillBytes { used: bytes(used), total: bytes(areas * table.count as usize) })
    }

    pub(super) fn clear_spill_area(&self) -> Result<()> {
        let (device, memory) = self.packed_memory();
        self.spill_area().map_or(Ok(()), |area| {
            device.write(memory.slice(area.owners(0))?, &vec![0; area.owners(0).len()])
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
