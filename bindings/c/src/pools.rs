//! Pools.

use std::ffi::{CStr, c_char, c_int, c_void};

use kvferry::{Device, Element, Layout, Memory, Options, Pool, Shape};

use crate::array;
use crate::status::{Failure, status};
use crate::write::{KVFERRY_INTEGER, element_of};

/// `device`: no GPU. Transfers between such pools are done when the call returns.
pub const KVFERRY_CPU: c_int = -1;

/// The version of the order of bytes in a block of `kvferry_pool_create_like`.
pub const KVFERRY_BLOCK_FORMAT: u32 = 1;
const _: () = assert!(KVFERRY_BLOCK_FORMAT == kvferry::BLOCK_FORMAT);

/// A KV cache's memory, described once. Any thread may use it.
pub struct kvferry_pool(pub(crate) Pool<'static>);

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

/// Describes a cache, such as one with the `order` "layer | block token head kv dim".
///
/// `device` is the GPU that holds it or, for host memory, that does its transfers to other host
/// memory. There is a part of `part_bytes` for each combination of the axes before the `|`. `strides` is null for packed
/// elements, or has `stride_count` strides in bytes, one for each other name. An axis that is
/// named twice is split in two, as in "block head=2 layer kv token head dim".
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
            give(Pool::new(&open(device)?, layout, parts)?, pool)
        }
    })
}

/// The pool `model` with elements of a known type, from `KVFERRY_F16` to `KVFERRY_INTEGER`. A transfer
/// converts nothing, so it refuses two different types unless one is `KVFERRY_INTEGER`.
///
/// # Safety
/// The parts of `model` are valid while any transfer uses the result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvferry_pool_with_element(
    model: Option<&kvferry_pool>,
    element: c_int,
    pool: *mut *mut kvferry_pool,
) -> c_int {
    status(|| {
        let model = &model.ok_or_else(|| Failure::null("model"))?.0;
        let element = match element {
            KVFERRY_INTEGER => Element::Integer(model.shape().element_bytes as u8),
            _ => element_of("element", element)?,
        };
        // SAFETY: the same contract.
        unsafe { give(model.with_element(element)?, pool) }
    })
}

/// Fails if work on `pool` has met a bad packed block, or a bad id on the device, that has not been
/// reported. Call it once you have waited for the stream, before you use what was moved. Otherwise the
/// next transfer on the pool fails with that fault, and moves nothing.
#[unsafe(no_mangle)]
pub extern "C" fn kvferry_pool_check(pool: Option<&kvferry_pool>) -> c_int {
    status(|| Ok(pool.ok_or_else(|| Failure::null("pool"))?.0.check()?))
}

/// Allocates all the staging memory of a GPU, which transfers would otherwise do as they need it.
#[unsafe(no_mangle)]
pub extern "C" fn kvferry_reserve_staging(device: c_int) -> c_int {
    status(|| Ok(open(device)?.reserve_staging(&Options::new())?))
}

/// One pool of several, one after another along `axis`, which is "layer" or "kv". They may differ
/// in heads, dim, element size and layout, and may be destroyed afterwards.
///
/// # Safety
/// `pools` has `count` pools, whose parts are valid while any transfer uses the result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvferry_pool_concat(
    axis: *const c_char,
    pools: *const *const kvferry_pool,
    count: usize,
    pool: *mut *mut kvferry_pool,
) -> c_int {
    // SAFETY: the same contract, and no pointer that is followed is null.
    status(|| unsafe {
        if axis.is_null() {
            return Err(Failure::null("axis"));
        }
        let axis = CStr::from_ptr(axis).to_string_lossy().parse()?;
        give(Pool::concat(axis, &listed(pools, count)?)?, pool)
    })
}

/// One pool of several that share block ids. A transfer moves each to its counterpart in another
/// joined pool, and layer i of the result is layer i of each that has one.
///
/// # Safety
/// As for `kvferry_pool_concat`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvferry_pool_join(
    pools: *const *const kvferry_pool,
    count: usize,
    pool: *mut *mut kvferry_pool,
) -> c_int {
    // SAFETY: the same contract.
    status(|| unsafe { give(Pool::join(&listed(pools, count)?)?, pool) })
}

/// The bytes of one block with all its layers, or 0 for null.
#[unsafe(no_mangle)]
pub extern "C" fn kvferry_pool_block_bytes(pool: Option<&kvferry_pool>) -> usize {
    pool.map_or(0, |pool| pool.0.block_bytes())
}

/// The pool that suits offloading `model`: `blocks` contiguous blocks of its shape in `buffer`.
///
/// # Safety
/// `buffer` has `buffer_bytes`, which are valid while any transfer uses them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvferry_pool_create_like(
    model: Option<&kvferry_pool>,
    blocks: usize,
    buffer: *mut c_void,
    buffer_bytes: usize,
    pool: *mut *mut kvferry_pool,
) -> c_int {
    // SAFETY: the same contract.
    status(|| unsafe {
        let model = &model.ok_or_else(|| Failure::null("model"))?.0;
        give(Pool::like(model, blocks, Memory::from_raw(buffer.cast(), buffer_bytes))?, pool)
    })
}

/// # Safety
/// `pools` has `count` entries, each null or a live pool.
unsafe fn listed(
    pools: *const *const kvferry_pool,
    count: usize,
) -> Result<Vec<Pool<'static>>, Failure> {
    // SAFETY: the same contract.
    let pools = unsafe { array("pools", pools.cast::<Option<&kvferry_pool>>(), count) }?;
    let pool = |(index, pool): (usize, &Option<&kvferry_pool>)| {
        pool.map(|pool| pool.0.clone()).ok_or_else(|| Failure::null(&format!("pool {index}")))
    };
    pools.iter().enumerate().map(pool).collect()
}

/// # Safety
/// `to` is null or can be written.
pub(crate) unsafe fn give(
    created: Pool<'static>,
    to: *mut *mut kvferry_pool,
) -> Result<(), Failure> {
    if to.is_null() {
        return Err(Failure::null("pool"));
    }
    // SAFETY: the same contract.
    unsafe { to.write(Box::into_raw(Box::new(kvferry_pool(created)))) };
    Ok(())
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
/// `pool` was made by this library, and is not used again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvferry_pool_destroy(pool: *mut kvferry_pool) {
    status(|| {
        // SAFETY: the same contract.
        drop((!pool.is_null()).then(|| unsafe { Box::from_raw(pool) }));
        Ok(())
    });
}
