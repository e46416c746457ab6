//! Packed pools.

use std::ffi::{CStr, c_char, c_int, c_void};

use kvferry::{Codec, Element, Memory, PackedLayout, Pool};

use crate::pools::{give, kvferry_pool};
use crate::status::{Failure, status};
use crate::write::element_of;

/// # Safety
/// `codec` is null or a C string.
unsafe fn packing(
    codec: *const c_char,
    element: c_int,
) -> Result<(Codec, Option<Element>), Failure> {
    if codec.is_null() {
        return Err(Failure::null("codec"));
    }
    // SAFETY: the same contract, and it is not null.
    let codec = unsafe { CStr::from_ptr(codec) }.to_string_lossy().parse()?;
    Ok((codec, (element != 0).then(|| element_of("element", element)).transpose()?))
}

/// Gives the room that a block of `model` takes once it is packed.
///
/// `codec` is "lossless", "int8" or "int4", and `element` is the type of all its elements, such as
/// `KVFERRY_BF16`, or 0 to pack each layer as the type that the pool gives it.
///
/// # Safety
/// `codec` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvferry_pool_packed_block_bytes(
    model: Option<&kvferry_pool>,
    codec: *const c_char,
    element: c_int,
    bytes: Option<&mut usize>,
) -> c_int {
    status(|| {
        let model = &model.ok_or_else(|| Failure::null("model"))?.0;
        // SAFETY: the same contract.
        let (codec, element) = unsafe { packing(codec, element) }?;
        *bytes.ok_or_else(|| Failure::null("bytes"))? = match element {
            Some(element) => model.packed_block_bytes(codec, element)?,
            None => PackedLayout::new(model, codec)?.block_bytes(),
        };
        Ok(())
    })
}

/// A pool of `blocks` packed blocks of the shape of `model`, in `buffer`. A transfer to it packs, and
/// one from it unpacks; see `kvferry_pool_check`.
///
/// # Safety
/// `codec` is a C string. `buffer` has `buffer_bytes`, which are valid while any transfer uses them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvferry_pool_create_packed(
    model: Option<&kvferry_pool>,
    codec: *const c_char,
    element: c_int,
    blocks: usize,
    buffer: *mut c_void,
    buffer_bytes: usize,
    pool: *mut *mut kvferry_pool,
) -> c_int {
    // SAFETY: the same contract.
    status(|| unsafe {
        let model = &model.ok_or_else(|| Failure::null("model"))?.0;
        let (codec, element) = packing(codec, element)?;
        let memory = Memory::from_raw(buffer.cast(), buffer_bytes);
        let packed = match element {
            Some(element) => Pool::packed(model, codec, element, blocks, memory),
            None => PackedLayout::new(model, codec)?.pool(blocks, memory),
        };
        give(packed?, pool)
    })
}

/// Gives how many of a block's first bytes hold all of it. It waits for the queued transfers that
/// write a packed block. It checks that block's headers and zeroes any gaps among those bytes, so copy them afterwards.
#[unsafe(no_mangle)]
pub extern "C" fn kvferry_pool_used_bytes(
    pool: Option<&kvferry_pool>,
    block: usize,
    bytes: Option<&mut usize>,
) -> c_int {
    status(|| {
        let pool = pool.ok_or_else(|| Failure::null("pool"))?;
        let bytes = bytes.ok_or_else(|| Failure::null("bytes"))?;
        *bytes = pool.0.used_bytes(block)?;
        Ok(())
    })
}
