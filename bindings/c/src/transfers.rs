//! Transfers between pools.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int};

use kvferry::{Device, Ids, Memory, Options, Plan, Pool, Transfer};

use crate::pools::kvferry_pool;
use crate::status::{Failure, status};
use crate::work::kvferry_work;
use crate::{array, cudaEvent_t, cudaStream_t};

thread_local! {
    static LAST_ROUTE: RefCell<CString> = RefCell::default();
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
    /// `sizeof(kvferry_options)`, so that a program built with another header is refused.
    pub size: usize,
    /// "auto", "kernel", "copy_engine", "staged", "cpu", ...
    pub route: *const c_char,
    /// Keeps kernels to this many SMs.
    pub max_sms: u32,
    pub src_layers: *const kvferry_range,
    pub dst_layers: *const kvferry_range,
    pub src_heads: *const kvferry_range,
    pub dst_heads: *const kvferry_range,
    /// Pairs with this destination are skipped.
    pub padding_id: *const i64,
    /// An event for each layer that is moved, recorded when that layer has arrived.
    pub layer_events: *const cudaEvent_t,
    pub layer_event_count: usize,
    /// Not 0 to move within one pool as if every source were read before any write.
    pub in_place: u32,
    /// Not 0 if those ids lie in device or pinned memory, to be read when the work runs. One that
    /// is out of range is then skipped. `kvferry_pool_check` reports that, and ids that collide.
    pub src_ids_on_device: u32,
    pub dst_ids_on_device: u32,
}

/// Queues the move of block `src_blocks[i]` to block `dst_blocks[i]`, for every `i` below `count`.
/// `options` may be null. The stream may be under capture.
///
/// # Safety
/// Ids on the host are needed only during the call, and others until the work is done. `stream`
/// and any events belong to the pools' GPU or, if they lie on two, to either.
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
    // SAFETY: the same contract.
    status(|| unsafe {
        run(kvferry::transfer, [src, dst], [src_blocks, dst_blocks], count, options, stream, false)
            .map(drop)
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
    // SAFETY: the same contract.
    status(|| unsafe {
        run(
            kvferry::transfer_tokens,
            [src, dst],
            [src_slots, dst_slots],
            count,
            options,
            stream,
            false,
        )
        .map(drop)
    })
}

/// `kvferry_transfer` or, if `are_slots`, `kvferry_transfer_tokens`, with a handle to the work. Pass
/// that to `kvferry_work_destroy` once you have no more use for it.
///
/// # Safety
/// As for `kvferry_transfer`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvferry_submit(
    src: Option<&kvferry_pool>,
    dst: Option<&kvferry_pool>,
    src_ids: *const i64,
    dst_ids: *const i64,
    count: usize,
    are_slots: bool,
    options: *const kvferry_options,
    stream: cudaStream_t,
    work: Option<&mut *mut kvferry_work>,
) -> c_int {
    status(|| {
        let handle = work.ok_or_else(|| Failure::null("work"))?;
        let describe = if are_slots { kvferry::transfer_tokens } else { kvferry::transfer };
        // SAFETY: the same contract.
        let work =
            unsafe { run(describe, [src, dst], [src_ids, dst_ids], count, options, stream, true) }?;
        *handle = Box::into_raw(Box::new(work));
        Ok(())
    })
}

/// `kvferry_submit` from one GPU to another, as if on a stream of each. It follows the work so far on
/// both streams, and the later work on both follows it. `work` may be null.
///
/// # Safety
/// As for `kvferry_transfer`. Each stream belongs to its pool's GPU, and any events to the destination's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvferry_submit_between(
    src: Option<&kvferry_pool>,
    dst: Option<&kvferry_pool>,
    src_ids: *const i64,
    dst_ids: *const i64,
    count: usize,
    are_slots: bool,
    options: *const kvferry_options,
    src_stream: cudaStream_t,
    dst_stream: cudaStream_t,
    work: Option<&mut *mut kvferry_work>,
) -> c_int {
    status(|| {
        let describe = if are_slots { kvferry::transfer_tokens } else { kvferry::transfer };
        let [src, dst] = both([src, dst])?;
        // SAFETY: the same contract.
        let (theirs, ours, queued) = unsafe {
            let theirs = src.device().borrow_stream(src_stream)?;
            let ours = dst.device().borrow_stream(dst_stream)?;
            let given = kvferry_options::read(options)?;
            let moved = given.describe(describe, [src, dst], [src_ids, dst_ids], count)?;
            let plan = given.plan(moved.on(dst.device()), work.is_some())?;
            ours.wait_stream(&theirs)?;
            (theirs, ours, given.submit(&plan, dst_stream))
        };
        // A run that failed may have queued a part of its work.
        theirs.wait_stream(&ours)?;
        let queued = queued?;
        work.into_iter().zip([queued]).for_each(|(to, own)| *to = Box::into_raw(Box::new(own)));
        Ok(())
    })
}

/// The route that this thread's last transfer took, or "". Valid until its next transfer.
#[unsafe(no_mangle)]
pub extern "C" fn kvferry_last_route() -> *const c_char {
    LAST_ROUTE.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

type Describe = fn(&Pool<'static>, &Pool<'static>, Ids<'static>, Ids<'static>) -> Transfer<'static>;

fn both([src, dst]: [Option<&kvferry_pool>; 2]) -> Result<[&Pool<'static>; 2], Failure> {
    let src = &src.ok_or_else(|| Failure::null("the source pool"))?.0;
    Ok([src, &dst.ok_or_else(|| Failure::null("the destination pool"))?.0])
}

/// # Safety
/// As for [`kvferry_transfer`].
unsafe fn run(
    describe: Describe,
    pools: [Option<&kvferry_pool>; 2],
    ids: [*const i64; 2],
    count: usize,
    options: *const kvferry_options,
    stream: cudaStream_t,
    is_timed: bool,
) -> Result<kvferry_work, Failure> {
    let pools = both(pools)?;
    let gpu = |pool: &Pool| Some(pool.device().info().filter(|_| pool.is_on_device())?.ordinal);
    // SAFETY: the same contract.
    unsafe {
        let given = kvferry_options::read(options)?;
        let mut transfer = given.describe(describe, pools, ids, count)?;
        if matches!(pools.map(gpu), [Some(src), Some(dst)] if src != dst) {
            transfer = transfer.on(&Device::of_stream(stream)?);
        }
        given.submit(&given.plan(transfer, is_timed)?, stream)
    }
}

impl kvferry_options {
    /// # Safety
    /// `given` is null, or has the size that it states.
    unsafe fn read(given: *const Self) -> Result<Self, Failure> {
        // SAFETY: every field may be zero. The size is read alone, before the rest is trusted to
        // be there.
        unsafe {
            match (given.cast::<usize>().as_ref(), size_of::<Self>()) {
                (None, _) => Ok(std::mem::zeroed()),
                (Some(&size), expected) if size == expected => Ok(given.read()),
                (Some(size), expected) => {
                    Err(Failure::invalid(format!("options.size is {size}, but must be {expected}")))
                }
            }
        }
    }

    /// # Safety
    /// As for [`kvferry_transfer`].
    unsafe fn describe(
        &self,
        describe: Describe,
        [src, dst]: [&Pool<'static>; 2],
        [from, to]: [*const i64; 2],
        count: usize,
    ) -> Result<Transfer<'static>, Failure> {
        // SAFETY: the same contract.
        let ids = |what, first: *const i64, is_on_device: u32| unsafe {
            match is_on_device {
                0 => array(what, first, count).map(Ids::from),
                _ => Ok(Ids::on_device_i64(Memory::from_raw(
                    first.cast_mut().cast(),
                    count.saturating_mul(8),
                ))),
            }
        };
        let from = ids("the list of source ids", from, self.src_ids_on_device)?;
        let to = ids("the list of destination ids", to, self.dst_ids_on_device)?;
        Ok(describe(src, dst, from, to))
    }

    /// # Safety
    /// As for [`kvferry_transfer`].
    unsafe fn submit(&self, plan: &Plan, stream: cudaStream_t) -> Result<kvferry_work, Failure> {
        let (device, mut events) = (plan.device(), Vec::new());
        let work = match device.info() {
            None => plan.complete()?,
            // SAFETY: the same contract.
            Some(_) => unsafe {
                for &event in array("layer_events", self.layer_events, self.layer_event_count)? {
                    if event.is_null() {
                        return Err(Failure::null(&format!("layer event {}", events.len())));
                    }
                    events.push(device.borrow_event(event)?);
                }
                plan.submit(&device.borrow_stream(stream)?, &events, None)?
            },
        };
        let route = CString::new(work.route().to_string()).unwrap_or_default();
        let _ = LAST_ROUTE.try_with(|last| last.replace(route));
        Ok(kvferry_work(work, device.clone()))
    }

    /// # Safety
    /// Its pointers are null or valid.
    unsafe fn plan(
        &self,
        mut transfer: Transfer<'static>,
        is_timed: bool,
    ) -> Result<Plan<'static>, Failure> {
        let mut options = Options::new();
        if self.max_sms != 0 {
            options = options.max_sms(self.max_sms);
        }
        let ranges = [self.src_layers, self.dst_layers, self.src_heads, self.dst_heads];
        let setters =
            [Transfer::src_layers, Transfer::dst_layers, Transfer::src_heads, Transfer::dst_heads];
        // SAFETY: the same contract.
        unsafe {
            if !self.route.is_null() {
                options = options.route(CStr::from_ptr(self.route).to_string_lossy().parse()?);
            }
            for (range, set) in ranges.into_iter().zip(setters) {
                if let Some(range) = range.as_ref() {
                    transfer = set(transfer, range.start..range.end);
                }
            }
            if let Some(&id) = self.padding_id.as_ref() {
                transfer = transfer.padding_id(id);
            }
        }
        transfer = if self.in_place != 0 { transfer.in_place() } else { transfer };
        transfer = if self.layer_event_count != 0 { transfer.by_layer() } else { transfer };
        let plan = transfer.plan(&options)?;
        Ok(if is_timed { plan.timed() } else { plan })
    }
}
