//! The handle from which everything else is made.

pub mod buffer;
mod link;
pub mod location;
mod modules;
pub mod peers;
pub mod pointer_info;
pub mod staging_buffers;
pub mod state;
pub mod streams;
pub mod table_pool;

use std::ffi::c_void;
use std::fmt;

use self::state::Gpu;
use crate::driver::{self, Context};
use crate::types::launch::Hardware;
use crate::{DeviceInfo, Error, Event, Options, Result, Stream};

/// Choices for [`Device::open_with`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct DeviceOptions {
    portable_kernels: bool,
}

impl DeviceOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Uses the sm_80 kernels even where a faster build exists.
    pub fn portable_kernels(mut self, portable: bool) -> Self {
        self.portable_kernels = portable;
        self
    }
}

/// A GPU, or the CPU alone. Cheap to clone, and usable from any thread.
///
/// It works in the GPU's primary context, as the CUDA runtime and PyTorch do, and leaves the
/// calling thread's current context as it was.
#[derive(Clone)]
pub struct Device {
    gpu: Option<Gpu>,
}

impl Device {
    /// Opens the GPU with this ordinal. Fails with [`Error::NoGpu`] if the machine has none.
    pub fn open(ordinal: usize) -> Result<Self> {
        Self::open_with(ordinal, &DeviceOptions::new())
    }

    /// [`open`](Self::open), with options.
    pub fn open_with(ordinal: usize, options: &DeviceOptions) -> Result<Self> {
        Ok(Self { gpu: Some(Gpu::open(ordinal, options.portable_kernels)?) })
    }

    /// Opens the GPU that the CUDA runtime would use on this thread: that of the current context,
    /// which must be a primary one, or GPU 0 if there is none.
    pub fn current() -> Result<Self> {
        Self::of_context(Context::current()?)
    }

    /// Opens the GPU of a `CUstream` or `cudaStream_t`. For a default stream, that is the
    /// [`current`](Self::current) one.
    ///
    /// # Safety
    /// The stream is alive.
    pub unsafe fn of_stream(raw: *mut c_void) -> Result<Self> {
        // SAFETY: the same contract.
        Self::of_context(unsafe { Context::of_stream(raw as usize) }?)
    }

    fn of_context(context: Option<Context>) -> Result<Self> {
        let Some(current) = context else { return Self::open(0) };
        let device = Self::open(current.ordinal)?;
        if device.gpu()?.context() != current {
            return Err(Error::invalid("the current context", "a private one", "a primary one"));
        }
        Ok(device)
    }

    /// Whether the driver has `cuMemcpyBatchAsync`, and `KVFERRY_BATCH_COPY=0` has not turned it
    /// off. It opens no GPU, and is false with no driver.
    pub fn has_batch_copy() -> bool {
        driver::has_batch_copy()
    }

    /// A device that moves host memory only, and never loads the driver.
    pub fn cpu() -> Self {
        Self { gpu: None }
    }

    /// The number of GPUs. Fails with [`Error::NoGpu`], which says why, rather than return 0.
    pub fn count() -> Result<usize> {
        Context::gpu_count()
    }

    /// Facts about the GPU; `None` for the CPU.
    pub fn info(&self) -> Option<&DeviceInfo> {
        self.gpu.map(|gpu| &gpu.shared.info)
    }

    /// The newest architecture that the kernels in use were built for; `None` for the CPU.
    #[doc(hidden)]
    pub fn kernel_build(&self) -> Option<&'static str> {
        self.hardware().map(Hardware::kernel_build)
    }

    /// The device memory that is free now.
    pub fn free_bytes(&self) -> Result<usize> {
        self.gpu()?.context().free_bytes()
    }

    /// Allocates all the staging memory that plans with these options share, which transfers would
    /// otherwise do as they need it. An engine calls this before it gives the rest to its cache.
    pub fn reserve_staging(&self, options: &Options) -> Result<()> {
        options.check()?;
        let Some(gpu) = self.gpu else { return Ok(()) };
        gpu.shared.staging.reserve(gpu.context(), options.staging_buffer_bytes())
    }

    /// Frees the shared staging memory, once its work is done, and the table memory that no plan,
    /// graph or unfinished work holds.
    pub fn release_scratch(&self) -> Result<()> {
        let freed = self.gpu.map_or(Ok(()), |gpu| gpu.shared.staging.clear());
        streams::sweep(true);
        if let Some(Gpu { shared, .. }) = self.gpu {
            shared.queued_dmas.clear();
            shared.table_pool.clear();
        }
        Event::destroy_spare();
        freed
    }

    /// Loads the kernels that move blocks and tokens, which the first plan to need each would do.
    ///
    /// Loading a kernel waits for every stream of the GPU, so an engine calls this as it starts.
    /// To load a codec's kernels, plan a transfer to a packed pool and one from it.
    pub fn load_kernels(&self) -> Result<()> {
        use kvferry_kernels::movement::{INLINE_U64S, PAIRS, STRIDED, STRIDED_BY_LINES};
        // Tables are uploaded as a pair.
        let inline =
            [STRIDED.inline(INLINE_U64S[0]), STRIDED.inline(INLINE_U64S[1]), PAIRS.inline(2)];
        let mut entries = inline.into_iter().flatten().chain([STRIDED, STRIDED_BY_LINES]);
        self.gpu.map_or(Ok(()), |gpu| entries.try_for_each(|entry| gpu.function(entry).map(drop)))
    }

    /// A new stream, which does not synchronise with the legacy one.
    pub fn stream(&self) -> Result<Stream> {
        Stream::new(self.gpu()?.context())
    }

    /// The legacy default stream, handle 0.
    pub fn legacy_stream(&self) -> Result<Stream> {
        // SAFETY: every context has this stream for as long as it lives.
        unsafe { self.borrow_stream(std::ptr::null_mut()) }
    }

    /// Wraps a `CUstream` or `cudaStream_t` without taking it over.
    ///
    /// # Safety
    /// It belongs to this GPU's primary context and outlives the result. No capture begins on it
    /// while a [`Scope`](crate::Scope) is queueing work.
    pub unsafe fn borrow_stream(&self, raw: *mut c_void) -> Result<Stream> {
        // SAFETY: the same contract.
        Ok(unsafe { Stream::borrowed(self.gpu()?.context(), raw) })
    }

    /// Wraps a `CUevent` or `cudaEvent_t` without taking it over.
    ///
    /// # Safety
    /// It belongs to this GPU's primary context and outlives the result.
    pub unsafe fn borrow_event(&self, raw: *mut c_void) -> Result<Event> {
        // SAFETY: the same contract.
        Ok(unsafe { Event::borrowed(self.gpu()?.context(), raw) })
    }

    /// An event for ordering work.
    pub fn event(&self) -> Result<Event> {
        Event::new(self.gpu()?.context(), false)
    }

    /// An event that also takes the time, which makes it slower to record.
    pub fn timed_event(&self) -> Result<Event> {
        Event::new(self.gpu()?.context(), true)
    }

    pub(crate) fn gpu(&self) -> Result<Gpu> {
        self.gpu.ok_or_else(|| Error::NoGpu {
            reason: "the device is the CPU".into(),
            has_driver: true,
        })
    }

    pub(crate) fn hardware(&self) -> Option<Hardware> {
        self.gpu.map(Gpu::hardware)
    }

    pub(crate) fn context(&self) -> Option<Context> {
        self.gpu.map(Gpu::context)
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.info().map_or("CPU", |info| &info.name))
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({self})")
    }
}
