//! Packed pools.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use kvferry::{Codec, Element, Error, Memory, Plan, Pool, Stream};

use crate::pools::{give, kvferry_pool};
use crate::status::{Failure, status};
use crate::write::{KVFERRY_BF16, KVFERRY_F16};

/// The transfers from a packed pool, which learn of a bad block only as they run.
#[derive(Default)]
pub(crate) struct Unpacks(Mutex<Unchecked>);

#[derive(Default)]
struct Unchecked {
    /// Each with a token that its stream or its graph holds for as long as it may run.
    plans: Vec<(Plan<'static>, Weak<()>)>,
    first_error: Option<Error>,
}

impl Unpacks {
    pub(crate) fn add(&self, plan: &Plan<'static>, stream: &Stream) -> Result<(), Error> {
        let token = Arc::new(());
        self.collect().plans.push((plan.clone(), Arc::downgrade(&token)));
        stream.keep_alive(token).map(drop)
    }

    fn collect(&self) -> MutexGuard<'_, Unchecked> {
        let mut unchecked = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let Unchecked { plans, first_error } = &mut *unchecked;
        plans.retain(|(plan, token)| {
            let may_run = token.strong_count() != 0;
            *first_error = first_error.take().or(plan.check_ids().err());
            may_run
        });
        unchecked
    }
}

/// # Safety
/// `codec` is null or a C string.
unsafe fn packing(codec: *const c_char, element: c_int) -> Result<(Codec, Element), Failure> {
    let element = match element {
        _ if codec.is_null() => return Err(Failure::null("codec")),
        KVFERRY_F16 => Element::F16,
        KVFERRY_BF16 => Element::Bf16,
        _ => return Err(Failure::invalid(format!("element is {element}, but must be 1 or 2"))),
    };
    // SAFETY: the same contract, and it is not null.
    Ok((unsafe { CStr::from_ptr(codec) }.to_string_lossy().parse()?, element))
}

/// Gives the room that a block of `model` takes once it is packed.
///
/// `codec` is "lossless", "int8" or "int4", and `element` is `KVFERRY_BF16` or `KVFERRY_F16`.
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
        *bytes.ok_or_else(|| Failure::null("bytes"))? = model.packed_block_bytes(codec, element)?;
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
        let (model, (codec, element)) =
            (&model.ok_or_else(|| Failure::null("model"))?.0, packing(codec, element)?);
        let memory = Memory::from_raw(buffer.cast(), buffer_bytes);
        give(Pool::packed(model, codec, element, blocks, memory)?, pool)
    })
}

/// Gives how many of a block's first bytes hold all of it. The transfers that wrote it must be done.
/// It checks a packed block's headers and zeroes any gaps among those bytes, so copy them afterwards.
#[unsafe(no_mangle)]
pub extern "C" fn kvferry_pool_used_bytes(
    pool: Option<&kvferry_pool>,
    block: usize,
    bytes: Option<&mut usize>,
) -> c_int {
    status(|| {
        let (pool, bytes) = (
            pool.ok_or_else(|| Failure::null("pool"))?,
            bytes.ok_or_else(|| Failure::null("bytes"))?,
        );
        *bytes = pool.0.used_bytes(block)?;
        Ok(())
    })
}

/// Fails if a finished transfer from `pool` has met a bad packed block, or a bad id on the device,
/// since the last call. Call it once you have waited for the stream, before you use what was moved.
#[unsafe(no_mangle)]
pub extern "C" fn kvferry_pool_check(pool: Option<&kvferry_pool>) -> c_int {
    status(|| {
        let error = pool.ok_or_else(|| Failure::null("pool"))?.1.collect().first_error.take();
        error.map_or(Ok(()), |error| Err(error.into()))
    })
}
