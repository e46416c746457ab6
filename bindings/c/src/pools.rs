//! Pools and transfers.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int, c_void};

use kvferry::{Device, Layout, Memory, Options, Pool, Shape, Transfer};

use crate::status::{Failure, status};
use crate::{array, cudaStream_t, submit};

/// `device`: no GPU. Transfers between such pools are done when the call returns.
pub const KVFERRY_CPU: c_int = -1;

thread_local! {
    static LAST_ROUTE: RefCell<CString> = RefCell::default();
}

/// A KV cache's memory, described once. Any thread may use it.
pub struct kvferry_pool(Pool<'static>);

/// The extent of each axis, and the size of an element: 1, 2, 4 or 8.
#[repr(C)]
pub struct kvferry_shape {
    pub blocks: usize,
    pub layers: usize,
    pub kv: usize,
    pub tokens: usize,
    pub heads: usize,
    pub dim: usize,
    pub element_bytes: usize,
}

/// From `start` up to, but not including, `end`.
#[repr(C)]
pub struct kvferry_range {
    pub start: usize,
    pub end: usize,
}

/// Choices for a transfer. Zero it and set `size`; a field that stays zero has its default.
#[repr(C)]
pub struct kvferry_options {
    /// `sizeof(kvferry_options)`, so that later versions can add fields.
    pub size: usize,
    /// "auto", "kernel", "copy_engine", "staged", "cpu", ...
    pub route: *const c_char,
    /// Keeps kernels to this many SMs.
    pub max_sms: u32,
    pub src_layers: *const kvferry_range,
    pub dst_layers: *const kvferry_range,
    pub src_heads: *const kvferry_range,
    pub dst_heads: *const kvferry_range,
}

/// Describes a cache, such as one with the `order` "layer | kv block token head dim".
///
/// `device` is the GPU that will do the transfers, also for a pool in host memory. There is a part
/// of `part_bytes` for each combination of the axes before the `|`. `strides` is null for packed
/// elements, or has `stride_count` strides in bytes, one for each other axis.
///
/// # Safety
/// The arrays have their stated lengths. The parts are valid while any transfer uses them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvferry_pool_create(
    device: c_int,
    shape: Option<&kvferry_shape>,
    order: *const c_char,
    strides: *const isize,
    stride_count: usize,
    parts: *const *mut c_void,
    part_count: usize,
    part_bytes: usize,
    pool: *mut *mut kvferry_pool,
) -> c_int {
    status(|| {
        let &kvferry_shape { blocks, layers, kv, tokens, heads, dim, element_bytes } =
            shape.ok_or_else(|| Failure::null("shape"))?;
        let shape = Shape { blocks, layers, kv, tokens, heads, dim, element_bytes };
        if pool.is_null() || order.is_null() {
            return Err(Failure::null(if pool.is_null() { "pool" } else { "order" }));
        }
        // SAFETY: the same contract, and no pointer that is followed is null.
        unsafe {
            let order = CStr::from_ptr(order).to_string_lossy();
            let layout = match strides.is_null() {
                true => Layout::new(shape, &order)?,
                false => Layout::strided(shape, &order, array("strides", strides, stride_count)?)?,
            };
            let parts = array("parts", parts, part_count)?;
            let parts = parts.iter().map(|part| Memory::from_raw(part.cast(), part_bytes));
            let created = Pool::new(&open(device)?, layout, parts)?;
            pool.write(Box::into_raw(Box::new(kvferry_pool(created))));
        }
        Ok(())
    })
}

fn open(device: c_int) -> Result<Device, Failure> {
    match usize::try_from(device) {
        Ok(ordinal) => Ok(Device::open(ordinal)?),
        Err(_) if device == KVFERRY_CPU => Ok(Device::cpu()),
        Err(_) => Err(Failure::invalid(format!("device is {device}, but must be at least -1"))),
    }
}

/// Forgets a pool, whose transfers may still be in flight. Null is ignored.
///
/// # Safety
/// `pool` came from `kvferry_pool_create`, and is not used again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvferry_pool_destroy(pool: *mut kvferry_pool) {
    status(|| {
        // SAFETY: the same contract.
        drop((!pool.is_null()).then(|| unsafe { Box::from_raw(pool) }));
        Ok(())
    });
}

/// Queues the move of block `src_blocks[i]` to block `dst_blocks[i]`, for every `i` below `count`.
/// `options` may be null. The stream may be under capture.
///
/// # Safety
/// The ids are host arrays, needed only during the call. `stream` belongs to the pools' GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvferry_transfer(
    src: Option<&kvferry_pool>,
    dst: Option<&kvferry_pool>,
    src_blocks: *const i64,
    dst_blocks: *const i64,
    count: usize,
    options: *const kvferry_options,
    stream: cudaStream_t,
) -> c_int {
    let describe =
        |src: &_, dst: &_, from: &[i64], to: &[i64]| kvferry::transfer(src, dst, from, to);
    // SAFETY: the same contract.
    status(|| unsafe {
        run(describe, [src, dst], [src_blocks, dst_blocks], count, options, stream)
    })
}

/// `kvferry_transfer` for single tokens, by slot: block * tokens in a block + token. -1 is skipped.
///
/// # Safety
/// As for `kvferry_transfer`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvferry_transfer_tokens(
    src: Option<&kvferry_pool>,
    dst: Option<&kvferry_pool>,
    src_slots: *const i64,
    dst_slots: *const i64,
    count: usize,
    options: *const kvferry_options,
    stream: cudaStream_t,
) -> c_int {
    let describe =
        |src: &_, dst: &_, from: &[i64], to: &[i64]| kvferry::transfer_tokens(src, dst, from, to);
    // SAFETY: the same contract.
    status(|| unsafe { run(describe, [src, dst], [src_slots, dst_slots], count, options, stream) })
}

/// The route that this thread's last transfer took, or "". Valid until its next transfer.
#[unsafe(no_mangle)]
pub extern "C" fn kvferry_last_route() -> *const c_char {
    LAST_ROUTE.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// # Safety
/// As for [`kvferry_transfer`].
unsafe fn run(
    describe: impl Fn(&Pool<'static>, &Pool<'static>, &[i64], &[i64]) -> Transfer<'static>,
    [src, dst]: [Option<&kvferry_pool>; 2],
    [from, to]: [*const i64; 2],
    count: usize,
    options: *const kvferry_options,
    stream: cudaStream_t,
) -> Result<(), Failure> {
    let src = &src.ok_or_else(|| Failure::null("the source pool"))?.0;
    let dst = &dst.ok_or_else(|| Failure::null("the destination pool"))?.0;
    // SAFETY: the same contract.
    let plan = unsafe {
        let from = array("the list of source ids", from, count)?;
        let to = array("the list of destination ids", to, count)?;
        let (transfer, options) = apply(options, describe(src, dst, from, to))?;
        transfer.plan(&options)?
    };
    // SAFETY: the same contract.
    unsafe { submit(src.device(), &plan, stream) }?;
    let route = CString::new(plan.route().to_string()).unwrap_or_default();
    let _ = LAST_ROUTE.try_with(|last| last.replace(route));
    Ok(())
}

/// # Safety
/// `given` is null, or has the size that it states; its pointers are null or valid.
unsafe fn apply(
    given: *const kvferry_options,
    mut transfer: Transfer<'static>,
) -> Result<(Transfer<'static>, Options), Failure> {
    let (mut options, expected) = (Options::new(), size_of::<kvferry_options>());
    // SAFETY: the same contract. The size is read alone, before the rest is trusted to be there.
    unsafe {
        let given = match given.cast::<usize>().as_ref() {
            None => return Ok((transfer, options)),
            Some(&size) if size == expected => &*given,
            Some(size) => {
                return Err(Failure::invalid(format!(
                    "options.size is {size}, but must be {expected}"
                )));
            }
        };
        if !given.route.is_null() {
            options = options.route(CStr::from_ptr(given.route).to_string_lossy().parse()?);
        }
        if given.max_sms != 0 {
            options = options.max_sms(given.max_sms);
        }
        let ranges = [given.src_layers, given.dst_layers, given.src_heads, given.dst_heads];
        let setters =
            [Transfer::src_layers, Transfer::dst_layers, Transfer::src_heads, Transfer::dst_heads];
        for (range, set) in ranges.into_iter().zip(setters) {
            if let Some(range) = range.as_ref() {
                transfer = set(transfer, range.start..range.end);
            }
        }
    }
    Ok((transfer, options))
}
