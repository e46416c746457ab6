//! A borrowed range of memory of any kind.

use std::fmt::Display;
use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use bytemuck::Pod;

use crate::error::check_range;
use crate::{Error, Result};

/// Bytes in device, pinned or ordinary host memory, borrowed for `'a`.
///
/// Like a `&Cell`, it can be copied and sliced freely even when it is writable. While the borrow
/// lasts, reach the bytes with [`Device::read`](crate::Device::read) and
/// [`Device::write`](crate::Device::write).
#[derive(Clone, Copy, Debug)]
pub struct Memory<'a> {
    address: u64,
    len: usize,
    is_writable: bool,
    /// Set if it is known to be on a GPU, so that the CPU must never be handed it.
    gpu: Option<usize>,
    borrow: PhantomData<&'a [u8]>,
}

impl<'a> Memory<'a> {
    /// Host memory, as a source.
    pub fn new<T: Pod>(values: &'a [T]) -> Self {
        Self::at(values.as_ptr() as u64, size_of_val(values), false, None)
    }

    /// Host memory, as a source or a destination.
    pub fn new_mut<T: Pod>(values: &'a mut [T]) -> Self {
        Self::at(values.as_mut_ptr() as u64, size_of_val(values), true, None)
    }

    /// Foreign memory of any kind, as a source or a destination.
    ///
    /// # Safety
    /// For `'a`, the range is valid, stays the same kind of memory, and is not used in a way that
    /// conflicts with a running plan. Device memory is never given to
    /// [`Device::cpu`](crate::Device::cpu).
    pub unsafe fn from_raw(start: *mut u8, len: usize) -> Self {
        Self::at(start as u64, len, true, None)
    }

    /// Foreign memory on the GPU with this ordinal. Unlike [`from_raw`](Self::from_raw), it also
    /// serves for memory that a graph under capture has allocated, which the driver cannot place.
    ///
    /// # Safety
    /// As for [`from_raw`](Self::from_raw), and it is on that GPU.
    pub unsafe fn from_raw_on_gpu(start: *mut u8, len: usize, gpu: usize) -> Self {
        Self::at(start as u64, len, true, Some(gpu))
    }

    pub(crate) fn gpu(self) -> Option<usize> {
        self.gpu
    }

    pub(crate) fn at(address: u64, len: usize, is_writable: bool, gpu: Option<usize>) -> Self {
        Self { address, len, is_writable, gpu, borrow: PhantomData }
    }

    /// The same memory, as a source only.
    #[must_use]
    pub fn read_only(self) -> Self {
        Self { is_writable: false, ..self }
    }

    /// A range of its bytes.
    pub fn slice(self, bytes: impl RangeBounds<usize>) -> Result<Self> {
        let start = match bytes.start_bound() {
            Bound::Included(&start) => start as u128,
            Bound::Excluded(&start) => start as u128 + 1,
            Bound::Unbounded => 0,
        };
        let end = match bytes.end_bound() {
            Bound::Included(&end) => end as u128 + 1,
            Bound::Excluded(&end) => end as u128,
            Bound::Unbounded => self.len as u128,
        };
        check_range("the end of the slice", end, 0, self.len as u128)?;
        check_range("the start of the slice", start, 0, end)?;
        Ok(Self {
            address: self.address.wrapping_add(start as u64),
            len: (end - start) as usize,
            ..self
        })
    }

    /// Its length in bytes.
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// Its first byte, which the host may not be able to reach.
    pub fn as_ptr(self) -> *mut u8 {
        self.address as *mut u8
    }

    /// Forgets the borrow, for a struct that keeps the memory's owner beside it.
    pub(crate) fn unbound(self) -> Memory<'static> {
        Memory::at(self.address, self.len, self.is_writable, self.gpu)
    }

    pub(crate) fn address(self) -> u64 {
        self.address
    }

    pub(crate) fn is_writable(self) -> bool {
        self.is_writable
    }

    pub(crate) fn check_writable(self, what: impl Display) -> Result<()> {
        if self.is_writable { Ok(()) } else { Err(Error::ReadOnly { what: what.to_string() }) }
    }

    pub(crate) fn check_reachable(self, what: impl Display, has_gpu: bool) -> Result<()> {
        match (self.gpu, has_gpu) {
            (Some(gpu), false) => {
                let (found, expected) = (format!("GPU {gpu}"), "the host".to_owned());
                Err(Error::WrongDevice { what: what.to_string(), found, expected })
            }
            _ => Ok(()),
        }
    }
}

/// Where a part of a pool starts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Base {
    pub address: u64,
    /// What to add, wrapping, to get the address that a kernel must use.
    pub kernel_offset: u64,
}

impl Base {
    pub fn for_kernels(&self) -> u64 {
        self.address.wrapping_add(self.kernel_offset)
    }
}

/// Where each part of a pool starts, listed on the host, on the device or on both.
#[derive(Clone, Debug)]
pub struct Bases {
    pub on_host: Option<Arc<[Base]>>,
    /// A table of the addresses that kernels use.
    pub on_device: Option<u64>,
    /// Every bit that is set in an address on the host.
    pub address_bits: u64,
}

impl Bases {
    pub fn listed(bases: &[Base]) -> Self {
        let address_bits = bases.iter().fold(0, |bits, base| bits | base.address);
        Self { on_host: Some(bases.into()), on_device: None, address_bits }
    }

    pub fn on_device(table: u64) -> Self {
        Self { on_host: None, on_device: Some(table), address_bits: 0 }
    }
}
