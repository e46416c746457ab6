//! The six functions of Dynamo's kvbm kernels, on the GPU of their stream.

use std::ffi::{c_int, c_void};

use kvferry::{Device, Error, Layout, Options, Route, Shape, Sizes, order};

use crate::status::{CAPTURE_UNSUPPORTED, Failure, NOT_SUPPORTED, status};
use crate::{array, cudaStream_t, enqueue};

/// `dtype`: f16.
pub const KVBM_DTYPE_F16: c_int = 0;
/// `dtype`: bf16.
pub const KVBM_DTYPE_BF16: c_int = 1;
/// `dtype`: f32.
pub const KVBM_DTYPE_F32: c_int = 2;
/// `dtype`: f64.
pub const KVBM_DTYPE_F64: c_int = 3;
/// `layout`: a chunk is [token, head, dim].
pub const KVBM_LAYOUT_NHD: c_int = 0;
/// `layout`: a chunk is [head, token, dim]. Unknown values mean this too.
#[allow(dead_code, reason = "only the header names it")]
pub const KVBM_LAYOUT_HND: c_int = 1;
/// `mode`: the driver's batch call where it works, else a loop. Unknown values mean this too.
#[allow(dead_code, reason = "only the header names it")]
pub const KVBM_MEMCPY_BATCH_OR_LOOP: c_int = 0;
/// `mode`: one copy for each pair.
pub const KVBM_MEMCPY_LOOP: c_int = 1;
/// `mode`: the driver's batch call, or an error.
pub const KVBM_MEMCPY_BATCH: c_int = 2;

/// Tables are the source's, then the destination's.
///
/// # Safety
/// As for the two callers.
unsafe fn permute(
    (src, dst): (*const *const c_void, *const *mut c_void),
    to_universal: bool,
    extents: [usize; 6],
    [dtype, layout]: [c_int; 2],
    stream: cudaStream_t,
) -> Result<(), Failure> {
    let element_bytes = match dtype {
        KVBM_DTYPE_F16 | KVBM_DTYPE_BF16 => 2,
        KVBM_DTYPE_F32 => 4,
        KVBM_DTYPE_F64 => 8,
        _ => return Err(Failure::invalid(format!("dtype is {dtype}, but must be from 0 to 3"))),
    };
    if extents.contains(&0) {
        return Ok(());
    }
    check_tables(src, dst)?;
    let [blocks, heads, layers, kv, tokens, dim] = extents;
    let shape = Shape { blocks, layers, kv, tokens, heads, dim, element_bytes };
    let stack = if layout == KVBM_LAYOUT_NHD { order::NHD_STACK } else { order::HND_STACK };
    let stack = Layout::new(shape, stack)?;
    let universal = Layout::new(shape, order::UNIVERSAL_LIST)?;
    let (from, to) = if to_universal { (&stack, &universal) } else { (&universal, &stack) };
    // SAFETY: the caller vouches for the tables, their parts and the stream.
    unsafe {
        let device = Device::of_stream(stream)?;
        let (src, dst) = ((from, src.cast()), (to, dst.cast()));
        enqueue(&device.plan_permute_device_tables(src, dst, &Options::new())?, stream)
    }
}

/// Comes before the device is opened, so that the answer is the same without one.
fn check_tables(src: *const *const c_void, dst: *const *mut c_void) -> Result<(), Failure> {
    match (src.is_null(), dst.is_null()) {
        (true, _) => Err(Failure::null("the table of sources")),
        (_, true) => Err(Failure::null("the table of destinations")),
        _ => Ok(()),
    }
}

/// Gathers block stacks into universal blocks, [nh, nl, no, nt, hd].
///
/// # Safety
/// Both tables lie in device or pinned memory: `num_blocks` universal blocks, and
/// `num_blocks * nl * no` chunks. They and their memory are valid until the work is done.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvbm_kernels_launch_universal_from_block(
    universal_ptrs: *const *mut c_void,
    block_ptrs: *const *const c_void,
    num_blocks: usize,
    nh: usize,
    nl: usize,
    no: usize,
    nt: usize,
    hd: usize,
    dtype: c_int,
    layout: c_int,
    stream: cudaStream_t,
) -> c_int {
    let (tables, extents) = ((block_ptrs, universal_ptrs), [num_blocks, nh, nl, no, nt, hd]);
    // SAFETY: the same contract.
    status(|| unsafe { permute(tables, true, extents, [dtype, layout], stream) })
}

/// Scatters universal blocks into block stacks.
///
/// # Safety
/// As for `kvbm_kernels_launch_universal_from_block`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvbm_kernels_launch_block_from_universal(
    universal_ptrs: *const *const c_void,
    block_ptrs: *const *mut c_void,
    num_blocks: usize,
    nh: usize,
    nl: usize,
    no: usize,
    nt: usize,
    hd: usize,
    dtype: c_int,
    layout: c_int,
    stream: cudaStream_t,
) -> c_int {
    let (tables, extents) = ((universal_ptrs, block_ptrs), [num_blocks, nh, nl, no, nt, hd]);
    // SAFETY: the same contract.
    status(|| unsafe { permute(tables, false, extents, [dtype, layout], stream) })
}

/// Copies `num_pairs` ranges of `copy_size_bytes` with one kernel.
///
/// # Safety
/// Both tables lie in device or pinned memory, as do their ranges, and all are valid until the
/// work is done. No destination overlaps another range.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvbm_kernels_launch_vectorized_copy(
    src_ptrs: *mut *mut c_void,
    dst_ptrs: *mut *mut c_void,
    copy_size_bytes: usize,
    num_pairs: c_int,
    stream: cudaStream_t,
) -> c_int {
    status(|| {
        if num_pairs == 0 || copy_size_bytes == 0 {
            return Ok(());
        }
        check_tables(src_ptrs.cast(), dst_ptrs)?;
        let count = usize::try_from(num_pairs).map_err(|_| {
            Failure::invalid(format!("num_pairs is {num_pairs}, but must be at least 0"))
        })?;
        // SAFETY: the same contract.
        unsafe {
            let (device, sizes) = (Device::of_stream(stream)?, Sizes::Same(copy_size_bytes));
            let (src, dst) = (src_ptrs.cast(), dst_ptrs.cast());
            let plan = device.plan_copy_device_tables(src, dst, sizes, count, &Options::new())?;
            enqueue(&plan, stream)
        }
    })
}

/// Copies `num_copies` ranges of `size_per_copy` with the copy engines. Overlap is refused.
///
/// # Safety
/// Both tables are host arrays, needed only during the call. Their ranges are valid until the work
/// is done.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvbm_kernels_memcpy_batch(
    src_ptrs: *const *const c_void,
    dst_ptrs: *const *mut c_void,
    size_per_copy: usize,
    num_copies: usize,
    mode: c_int,
    stream: cudaStream_t,
) -> c_int {
    status(|| {
        if num_copies == 0 || size_per_copy == 0 {
            return Ok(());
        }
        let options = Options::new().route(match mode {
            KVBM_MEMCPY_LOOP => Route::Loop,
            KVBM_MEMCPY_BATCH => Route::Batch,
            _ => Route::BatchOrLoop,
        });
        // SAFETY: the same contract.
        unsafe {
            let src = array("the table of sources", src_ptrs.cast(), num_copies)?;
            let dst = array("the table of destinations", dst_ptrs.cast(), num_copies)?;
            let device = Device::of_stream(stream)?;
            let stream = device.borrow_stream(stream)?;
            let plan = device.plan_copy_raw(src, dst, Sizes::Same(size_per_copy), &options);
            plan.and_then(|plan| plan.enqueue(&stream)).map(drop).map_err(|error| {
                let is_refusal = matches!(error, Error::RouteUnavailable { .. });
                let mut failure = Failure::from(error);
                if is_refusal && !Device::has_batch_copy() {
                    failure.code = NOT_SUPPORTED;
                } else if is_refusal && stream.is_capturing() == Ok(true) {
                    failure.code = CAPTURE_UNSUPPORTED;
                }
                failure
            })
        }
    })
}

/// Whether the driver has the batch call.
#[unsafe(no_mangle)]
pub extern "C" fn kvbm_kernels_has_memcpy_batch_async() -> bool {
    Device::has_batch_copy()
}

/// False: these are the real kernels.
#[unsafe(no_mangle)]
pub extern "C" fn kvbm_kernels_is_stub_build() -> bool {
    false
}
