//! Memory that kvferry owns.

use std::ops::{Deref, DerefMut};

use crate::driver::{DeviceMemory, Executable, HostMemory};
use crate::error::check_range;
use crate::{Device, Error, Memory, Result};

/// Bytes on a GPU, from [`Device::alloc`].
#[derive(Debug)]
pub struct DeviceBuffer {
    allocation: DeviceMemory,
    len: usize,
    gpu: usize,
}

impl DeviceBuffer {
    /// All of it, as a source or a destination. Rust code never holds a reference into device
    /// memory, so a shared borrow is enough.
    pub fn memory(&self) -> Memory<'_> {
        Memory::at(self.allocation.address, self.len, true, Some(self.gpu))
    }
}

/// Page-locked host bytes, which kernels and copy engines reach directly. It derefs to `[u8]`.
#[derive(Debug)]
pub struct PinnedBuffer {
    // Declared first, so that it is unregistered before `_owned` is freed.
    locked: HostMemory,
    len: usize,
    _owned: Vec<u8>,
}

impl PinnedBuffer {
    /// All of it, as a source or a destination.
    pub fn memory(&mut self) -> Memory<'_> {
        Memory::new_mut(self)
    }
}

impl Deref for PinnedBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: every constructor leaves `len` initialised bytes that only this buffer uses.
        unsafe { std::slice::from_raw_parts(self.locked.address as *const u8, self.len) }
    }
}

impl DerefMut for PinnedBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.locked.address as *mut u8, self.len) }
    }
}

impl<'a> From<&'a DeviceBuffer> for Memory<'a> {
    fn from(buffer: &'a DeviceBuffer) -> Self {
        buffer.memory()
    }
}

impl<'a> From<&'a PinnedBuffer> for Memory<'a> {
    fn from(buffer: &'a PinnedBuffer) -> Self {
        Memory::new(buffer)
    }
}

impl<'a> From<&'a mut PinnedBuffer> for Memory<'a> {
    fn from(buffer: &'a mut PinnedBuffer) -> Self {
        buffer.memory()
    }
}

impl Device {
    /// Allocates `len` zeroed bytes on the GPU.
    pub fn alloc(&self, len: usize) -> Result<DeviceBuffer> {
        let gpu = self.gpu()?;
        let allocation = DeviceMemory::new(gpu.context(), len)?;
        // SAFETY: the allocation holds `len` bytes and at least one, and this waits for them to be written.
        gpu.run_to_end(|stream| unsafe {
            Executable::run_once(stream, |stream| stream.zero(allocation.address, len.max(1)))
        })?;
        Ok(DeviceBuffer { allocation, len, gpu: gpu.context().ordinal })
    }

    /// Allocates `len` zeroed bytes of page-locked host memory.
    pub fn alloc_pinned(&self, len: usize) -> Result<PinnedBuffer> {
        let locked = HostMemory::new(self.gpu()?.context(), len)?;
        // SAFETY: the allocation holds `len` bytes, and nothing else knows of it.
        unsafe { std::ptr::write_bytes(locked.address as *mut u8, 0, len) };
        Ok(PinnedBuffer { locked, len, _owned: Vec::new() })
    }

    /// Page-locks a vector, which must not be empty, where it lies.
    pub fn register(&self, mut bytes: Vec<u8>) -> Result<PinnedBuffer> {
        // SAFETY: the buffer keeps the vector, whose bytes do not move with it, and never uses it.
        let mut buffer = unsafe { self.register_raw(bytes.as_mut_ptr(), bytes.len()) }?;
        buffer._owned = bytes;
        Ok(buffer)
    }

    /// Page-locks foreign host memory, such as a shared mapping, until the result is dropped.
    ///
    /// # Safety
    /// Until then the range stays allocated and initialised, and nothing else uses it while a
    /// reference from the buffer is alive.
    pub unsafe fn register_raw(&self, start: *mut u8, len: usize) -> Result<PinnedBuffer> {
        if start.is_null() {
            return Err(Error::Null { what: "the memory to register".into() });
        }
        check_range("the number of bytes to register", len, 1, isize::MAX as usize)?;
        // SAFETY: the same contract.
        let locked = unsafe { HostMemory::register(self.gpu()?.context(), start, len) }?;
        Ok(PinnedBuffer { locked, len, _owned: Vec::new() })
    }
}
