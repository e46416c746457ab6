//! The kernel route.

use std::sync::Arc;

use bytemuck::{Zeroable, bytes_of};
use kvferry_kernels::movement::{InlineWords, Run};
use parking_lot::Mutex;

use super::gpu::Gpu;
use super::shelf::Lease;
use super::{Executor, Queue};
use crate::driver::Function;
use crate::plan::launch::{Budget, Launch, Program};
use crate::plan::pair_kernel;
use crate::{Result, Route, Stream};

/// A program, with its functions loaded and its tables in place.
pub struct Kernels {
    launches: Vec<(Function, Launch)>,
    tables: Tables,
}

enum Tables {
    None,
    Inline(Box<InlineWords>),
    Leased(Leased),
}

struct Leased {
    lease: Lease,
    /// Copies the words to the device. A kernel, so that it never queues behind a long DMA.
    upload: Option<Box<Kernels>>,
    reads_words_once: bool,
    history: Mutex<History>,
}

#[derive(Default)]
struct History {
    has_run: bool,
    is_uploaded: bool,
}

impl Kernels {
    pub fn new(gpu: Gpu, program: Program, budget: Budget) -> Result<Self> {
        let tables = if program.passes_words_inline() {
            let mut words = Box::new(InlineWords::zeroed());
            words.0[..program.words.len()].copy_from_slice(&program.words);
            Tables::Inline(words)
        } else if program.words.is_empty() && program.scratch_words == 0 {
            Tables::None
        } else {
            Tables::Leased(Leased::new(gpu, &program, budget)?)
        };
        let load = |launch: Launch| Ok((gpu.function(launch.entry)?, launch));
        Ok(Self {
            launches: program.launches.into_iter().map(load).collect::<Result<_>>()?,
            tables,
        })
    }

    /// # Safety
    /// As for [`Executor::enqueue`].
    unsafe fn launch_all(&self, queue: &Queue) -> Result<()> {
        let launch_with = |tables: &[u8]| {
            self.launches.iter().try_for_each(|(function, launch)| {
                // SAFETY: the planner made the parameters for this entry, from checked memory.
                unsafe { queue.stream.launch(*function, launch.grid, [&launch.params, tables]) }
            })
        };
        match &self.tables {
            Tables::None => launch_with(bytes_of(&0u64)),
            Tables::Inline(words) => launch_with(bytes_of(&**words)),
            Tables::Leased(leased) => {
                leased.with_address(queue, |address| launch_with(bytes_of(&address)))
            }
        }
    }
}

impl Leased {
    fn new(gpu: Gpu, program: &Program, budget: Budget) -> Result<Self> {
        let words = &program.words;
        let lease = gpu.shared.shelf.lease((words.len() + program.scratch_words) * 8)?;
        let (src, dst) = (lease.host_address(), lease.device_address());
        // SAFETY: the block is aligned, large enough, and ours alone.
        unsafe { std::ptr::copy_nonoverlapping(words.as_ptr(), src as *mut u64, words.len()) };
        let upload = (!words.is_empty()).then(|| {
            let run = Run { src, dst, bytes: words.len() as u64 * 8 };
            Kernels::new(gpu, pair_kernel::listed(&[run], budget)?, budget).map(Box::new)
        });
        let (upload, reads_words_once) = (upload.transpose()?, program.reads_words_once);
        Ok(Self { lease, upload, reads_words_once, history: Mutex::default() })
    }

    /// Lets `launch` queue work that reads the tables at the address it is given.
    fn with_address(&self, queue: &Queue, launch: impl FnOnce(u64) -> Result<()>) -> Result<()> {
        if queue.is_capturing {
            // The graph holds the lease, and may be replayed before anything else has run.
            return self.upload_then(queue, launch);
        }
        // Each use follows the one before, so that one event stands for them all.
        let mut history = self.history.lock();
        if history.has_run {
            queue.stream.wait(&self.lease.last_use)?;
        }
        let launched = if history.is_uploaded {
            launch(self.lease.device_address())
        } else if self.reads_words_once && !history.has_run {
            launch(self.lease.host_address())
        } else {
            self.upload_then(queue, launch).inspect(|()| history.is_uploaded = true)
        };
        history.has_run = true;
        launched.and(self.mark_use(queue.stream))
    }

    fn upload_then(&self, queue: &Queue, launch: impl FnOnce(u64) -> Result<()>) -> Result<()> {
        if let Some(upload) = &self.upload {
            // SAFETY: both ends are in the block, which is not reused before this has finished.
            unsafe { upload.launch_all(queue) }?;
        }
        launch(self.lease.device_address())
    }

    fn mark_use(&self, stream: &Stream) -> Result<()> {
        // With no event to guard it, the block must be idle before it can go back.
        stream.record(&self.lease.last_use).inspect_err(|_| drop(stream.synchronize()))
    }
}

impl Executor for Kernels {
    unsafe fn enqueue(self: Arc<Self>, queue: &Queue) -> Result<Route> {
        // SAFETY: the same contract.
        unsafe { self.launch_all(queue) }.map(|()| Route::Kernel)
    }
}
