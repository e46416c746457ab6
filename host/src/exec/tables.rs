//! Gets a program's tables to its kernels, and keeps them until those have run.

use std::sync::Arc;

use bytemuck::{Zeroable, bytes_of};
use kvferry_kernels::movement::{BadId, InlineTables, Run};
use parking_lot::Mutex;

use super::executor::Queue;
use super::kernels::Kernels;
use super::program::{Program, Report};
use crate::Result;
use crate::device::state::Gpu;
use crate::device::table_pool::TableHandle;

pub struct Tables {
    /// The tables, if they travel in each launch.
    inline: Option<Vec<u64>>,
    /// For other tables, for scratch, and for a report.
    pooled: Option<Pooled>,
}

struct Pooled {
    handle: Arc<TableHandle>,
    /// Copies the tables to the device. A kernel, so that it never queues behind a long DMA.
    upload: Option<Box<Kernels>>,
    has_scratch: bool,
    reads_tables_once: bool,
    report: Option<Report>,
    history: Mutex<History>,
}

/// Of the runs that the handle's event stands for.
#[derive(Default)]
struct History {
    last_stream: Option<usize>,
    is_uploaded: bool,
}

impl Tables {
    pub fn new(gpu: Gpu, program: &mut Program) -> Result<Self> {
        let is_inline = program.passes_tables_inline();
        let has_own_block = !is_inline && program.tables.len() + program.scratch_u64s != 0;
        let needs_block = has_own_block || program.report.is_some();
        let pooled = needs_block.then(|| Pooled::new(gpu, program)).transpose()?;
        Ok(Self { inline: is_inline.then(|| std::mem::take(&mut program.tables)), pooled })
    }

    /// Lets `launch` queue kernels on the queue's stream, and gives it their second parameter.
    pub fn with(&self, queue: &Queue, launch: impl FnOnce(&[u8]) -> Result<()>) -> Result<()> {
        let launch = |address: u64| match &self.inline {
            None => launch(bytes_of(&address)),
            Some(own) => {
                let mut tables = InlineTables::zeroed();
                tables.0[..own.len()].copy_from_slice(own);
                launch(bytes_of(&tables))
            }
        };
        match &self.pooled {
            None => launch(0),
            Some(pooled) => pooled.with_address(queue, launch),
        }
    }

    pub fn has_report(&self) -> bool {
        matches!(self.pooled, Some(Pooled { report: Some(_), .. }))
    }

    /// Fails if a kernel has skipped an id since the last call.
    pub fn check_ids(&self) -> Result<()> {
        let Some(Pooled { handle, report: Some(report), history, .. }) = &self.pooled else {
            return Ok(());
        };
        let _only_reader = history.lock();
        let slot = (handle.host_address() + Report::BAD_ID_OFFSET) as *mut BadId;
        // SAFETY: the slot is aligned and inside the block, and any bytes are a `BadId`.
        let bad = unsafe { slot.read_volatile() };
        // SAFETY: as above.
        report.check(bad).inspect_err(|_| unsafe { slot.write_volatile(BadId::zeroed()) })
    }
}

impl Pooled {
    /// Puts the block's own addresses in the program's tables.
    fn new(gpu: Gpu, program: &mut Program) -> Result<Self> {
        let bytes = size_of_val(&program.tables[..]);
        let cells = bytes + program.scratch_u64s * 8;
        let cell_bytes = program.collisions.map_or(0, |collisions| 4 << collisions.cell_bits);
        let handle = gpu.shared.table_pool.acquire(cells + cell_bytes)?;
        let (src, dst) = (handle.host_address(), handle.device_address());
        if program.report.is_some() {
            program.tables[..2].copy_from_slice(&[src + Report::BAD_ID_OFFSET, dst + cells as u64]);
        }
        if let Some(index) = program.scratch_address {
            program.tables[index] = (dst + bytes as u64).next_multiple_of(256);
        }
        // SAFETY: the block is aligned, large enough, and ours alone.
        unsafe { (src as *mut u64).copy_from_nonoverlapping(program.tables.as_ptr(), bytes / 8) };
        let stays_on_host = program.passes_tables_inline() || program.has_only_a_report();
        let upload = (bytes != 0 && !stays_on_host).then(|| {
            let run = Run { src, dst, bytes: bytes as u64 };
            Kernels::new(gpu, Program::upload(run, program.max_sms)).map(Box::new)
        });
        Ok(Self {
            handle: Arc::new(handle),
            upload: upload.transpose()?,
            has_scratch: program.scratch_u64s != 0,
            // Each warp that looks for collisions reads one entry, and across PCIe they would queue.
            reads_tables_once: program.reads_tables_once && program.collisions.is_none(),
            report: program.report,
            history: Mutex::default(),
        })
    }

    fn with_address(&self, queue: &Queue, launch: impl FnOnce(u64) -> Result<()>) -> Result<()> {
        if queue.is_capturing {
            // The graph holds the block, and may be replayed before anything else has run.
            return self.upload_then(queue, launch);
        }
        let (mut history, stream) = (self.history.lock(), queue.stream.as_raw() as usize);
        if let Some(last_stream) = history.last_stream {
            // Runs that only read need not take turns. Another upload writes the same bytes.
            if last_stream != stream && !self.has_scratch && !self.handle.last_use.is_done()? {
                drop(history);
                let launched = self.upload_then(queue, launch);
                return launched.and(queue.stream.keep_until_done(self.handle.clone()).map(drop));
            }
            // Each other use follows the one before, so that one event stands for them all.
            queue.stream.wait_for_own(&self.handle.last_use)?;
        }
        let launched = if history.is_uploaded {
            launch(self.address())
        } else if self.reads_tables_once && history.last_stream.is_none() {
            launch(self.handle.host_address())
        } else {
            self.upload_then(queue, launch).inspect(|()| history.is_uploaded = true)
        };
        history.last_stream = Some(stream);
        launched.and(queue.stream.record_or_drain(&self.handle.last_use))
    }

    fn address(&self) -> u64 {
        let is_on_device = self.upload.is_some() || self.has_scratch;
        if is_on_device { self.handle.device_address() } else { self.handle.host_address() }
    }

    fn upload_then(&self, queue: &Queue, launch: impl FnOnce(u64) -> Result<()>) -> Result<()> {
        if let Some(upload) = &self.upload {
            // SAFETY: both ends are in the block, which is not reused before this has finished.
            unsafe { upload.launch_all(&Queue { only_layer: None, ..*queue }) }?;
        }
        launch(self.address())
    }
}
