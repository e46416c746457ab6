//! The copy engines.

use std::ffi::c_void;
use std::sync::OnceLock;

use kvferry_kernels::movement::Run;

use super::api::{self, Handle};
use super::{Stream, is_switched_on};
use crate::Result;
use crate::types::launch::Rows;

/// The signature of CUDA 12.8. Version 13 dropped an argument, but still serves this one.
type BatchCopy = unsafe extern "C" fn(
    dsts: *const u64,
    srcs: *const u64,
    sizes: *const u64,
    count: usize,
    attributes: *const [u32; 6],
    attribute_starts: *const usize,
    attribute_count: usize,
    failed_index: *mut usize,
    stream: Handle,
) -> i32;

fn batch_copy() -> Option<BatchCopy> {
    static FUNCTION: OnceLock<Option<BatchCopy>> = OnceLock::new();
    *FUNCTION.get_or_init(|| {
        allows_batch_copy().ok().filter(|&is_allowed| is_allowed)?;
        let mut address = std::ptr::null_mut();
        // SAFETY: asking for version 12080 fixes the signature, and null becomes `None`.
        unsafe {
            api::cuGetProcAddress(c"cuMemcpyBatchAsync".as_ptr(), &mut address, 12080, 0).ok()?;
            std::mem::transmute::<*mut c_void, Option<BatchCopy>>(address)
        }
    })
}

/// Some drivers crash in the batch call, so the environment can turn it off.
pub fn allows_batch_copy() -> Result<bool> {
    is_switched_on("KVFERRY_BATCH_COPY")
}

pub fn has_batch_copy() -> bool {
    batch_copy().is_some()
}

/// Half of a `CUDA_MEMCPY2D`.
#[repr(C)]
struct RectangleEnd {
    origin: [u64; 2],
    memory_type: u32,
    host: u64,
    device: u64,
    array: Handle,
    pitch: u64,
}

/// The contract of every method: the ranges are valid until the work is done.
impl Stream {
    pub(crate) unsafe fn copy(&self, run: Run) -> Result<()> {
        // SAFETY: the caller vouches for the ranges.
        self.context
            .with(|| unsafe { api::cuMemcpyAsync(run.dst, run.src, run.bytes as usize, self.raw) })
    }

    /// No run may be empty: the driver would fail after copying those before it.
    pub(crate) unsafe fn copy_batch(&self, runs: &[Run]) -> Result<()> {
        const READ_IN_STREAM_ORDER: [u32; 6] = [1, 0, 0, 0, 0, 0];
        let column = |field: fn(&Run) -> u64| runs.iter().map(field).collect::<Vec<_>>();
        let (dsts, srcs, sizes) = (column(|r| r.dst), column(|r| r.src), column(|r| r.bytes));
        self.context.with(|| {
            // SAFETY: the arrays have the lengths given, and the caller vouches for the ranges.
            let code = batch_copy().map_or(api::NOT_SUPPORTED, |copy| unsafe {
                let (dsts, srcs, sizes) = (dsts.as_ptr(), srcs.as_ptr(), sizes.as_ptr());
                copy(dsts, srcs, sizes, runs.len(), &READ_IN_STREAM_ORDER, &0, 1, &mut 0, self.raw)
            });
            api::check("cuMemcpyBatchAsync", code)
        })
    }

    /// `on_device` is for the source, then the destination.
    pub(crate) unsafe fn copy_rows(&self, rows: Rows, on_device: [bool; 2]) -> Result<()> {
        #[repr(C)]
        struct Copy2D([RectangleEnd; 2], u64, u64);

        let Rows { first, count, pitches } = rows;
        let end = |side: usize, address| RectangleEnd {
            origin: [0; 2],
            memory_type: if on_device[side] { 2 } else { 1 },
            host: address,
            device: address,
            array: 0,
            pitch: pitches[side] as u64,
        };
        let copy = Copy2D([end(0, first.src), end(1, first.dst)], first.bytes, count);
        // SAFETY: the struct has the driver's layout, and the caller vouches for the ranges.
        self.context.with(|| unsafe { api::cuMemcpy2DAsync_v2((&raw const copy).cast(), self.raw) })
    }

    pub(crate) unsafe fn zero(&self, address: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        self.context.with(|| unsafe { api::cuMemsetD8Async(address, 0, bytes, self.raw) })
    }
}
