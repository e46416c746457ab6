//! Gets a program's tables to its kernels.

use std::sync::Arc;

use kvferry_kernels::movement::{INLINE_U64S, Run};
use parking_lot::Mutex;

use super::executor::Queue;
use super::kernels::{Kernels, Launcher};
use super::program::Program;
use crate::device::state::Gpu;
use crate::device::table_pool::Block;
use crate::{Event, Result};

pub enum Tables {
    None,
    /// They travel in each launch, padded to the size that its entry takes. The block has the cells
    /// of a search for collisions.
    Inline(Vec<u64>, Option<Arc<Block>>),
    Pooled(Pooled),
}

pub struct Pooled {
    block: Arc<Block>,
    /// Copies the tables to the device. It is a kernel, so that it never queues behind a long DMA.
    upload: Option<Box<Kernels>>,
    has_scratch: bool,
    history: Mutex<History>,
}

enum History {
    /// One run may read the tables where they lie on the host.
    Fresh,
    NotUploaded,
    /// The key of a stream that has uploaded them, and the end of its latest run.
    Uploaded(usize, Event),
}

impl Tables {
    /// Gives the program's launches the entries that suit its tables.
    pub fn new(gpu: Gpu, program: &mut Program, launcher: Launcher) -> Result<Self> {
        let (u64s, has_scratch) = (program.tables.len(), program.scratch_u64s != 0);
        if u64s == 0 && !has_scratch {
            return Ok(Self::None);
        }
        let is_inline = !has_scratch
            && program.launches.iter().all(|launch| launch.entry.inline(u64s).is_some());
        let cells_offset = if is_inline { 0 } else { 8 * (u64s + program.scratch_u64s) };
        let bytes = cells_offset + program.collisions.map_or(0, |search| 4 << search.cell_bits);
        let block = (bytes != 0).then(|| gpu.table_block(bytes).map(Arc::new)).transpose()?;
        let dst = block.as_ref().map_or(0, |block| block.device_address());
        if let Some(search) = program.collisions {
            program.tables[search.cells.address(0) as usize / 8] = dst + cells_offset as u64;
        }
        if let Some(index) = program.scratch_address {
            program.tables[index] = (dst + 8 * u64s as u64).next_multiple_of(256);
        }

        let Some(block) = block.clone().filter(|_| !is_inline) else {
            for launch in &mut program.launches {
                launch.entry = launch.entry.inline(u64s).unwrap_or(launch.entry);
            }
            let mut tables = std::mem::take(&mut program.tables);
            tables.resize(INLINE_U64S[usize::from(u64s > INLINE_U64S[0])], 0);
            return Ok(Self::Inline(tables, block));
        };
        let run = Run { src: block.host_address(), dst, bytes: 8 * u64s as u64 };
        // SAFETY: the block is aligned, large enough, and ours alone.
        unsafe { (run.src as *mut u64).copy_from_nonoverlapping(program.tables.as_ptr(), u64s) };
        let upload =
            (u64s != 0).then(|| Kernels::new(gpu, Program::upload(run, program.max_sms), launcher));
        // Each warp that looks for collisions reads one entry, and across PCIe they would queue.
        let may_stay = program.reads_tables_once && program.collisions.is_none();
        let history = Mutex::new(if may_stay { History::Fresh } else { History::NotUploaded });
        Ok(Self::Pooled(Pooled {
            block,
            upload: upload.transpose()?.map(Box::new),
            has_scratch,
            history,
        }))
    }

    /// Lets `launch` queue kernels on the queue's stream, and gives it their second parameter.
    pub fn with(&self, queue: &Queue, launch: impl FnOnce(&[u64]) -> Result<()>) -> Result<()> {
        match self {
            Self::None => launch(&[0]),
            Self::Inline(tables, cells) => {
                cells.iter().for_each(|cells| queue.keep(cells.clone()));
                launch(tables)
            }
            Self::Pooled(pooled) => pooled.with_address(queue, |address| launch(&[address])),
        }
    }
}

impl Pooled {
    fn with_address(&self, queue: &Queue, launch: impl FnOnce(u64) -> Result<()>) -> Result<()> {
        queue.keep(self.block.clone());
        let (address, key) = (self.block.device_address(), queue.stream.key());
        if queue.run.is_capturing {
            // The graph may be replayed before anything else has run.
            return self.upload(queue).and_then(|()| launch(address));
        }
        let mut history = self.history.lock();
        match &*history {
            History::Fresh => {
                *history = History::NotUploaded;
                return launch(self.block.host_address());
            }
            History::NotUploaded => {
                let end = Event::reused(queue.stream.context, false)?;
                self.upload(queue)?;
                *history = History::Uploaded(key, end);
            }
            // Runs that only read need not take turns. Another upload writes the same bytes.
            History::Uploaded(last, end)
                if *last != key && !self.has_scratch && !end.is_done()? =>
            {
                drop(history);
                return self.upload(queue).and_then(|()| launch(address));
            }
            History::Uploaded(_, end) => queue.stream.wait_for_own(end)?,
        }
        let History::Uploaded(last, end) = &mut *history else {
            unreachable!("it has just been set")
        };
        *last = key;
        launch(address).and(queue.stream.record_or_drain(end))
    }

    fn upload(&self, queue: &Queue) -> Result<()> {
        let Some(upload) = &self.upload else { return Ok(()) };
        // SAFETY: both ends are in the block, which the run keeps.
        unsafe { upload.launch_all(queue) }
    }
}
