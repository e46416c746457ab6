//! libkvferry.so. Doc comments here become those of kvferry.h.

#![expect(non_camel_case_types, reason = "these are the names in C")]

mod kvbm;
mod packing;
mod pools;
mod status;
mod transfers;
mod work;
mod write;

use std::ffi::c_void;

use kvferry::Plan;

use crate::status::Failure;

type cudaStream_t = *mut c_void;
type cudaEvent_t = *mut c_void;

/// # Safety
/// `stream` is that of the plan's device, and the plan's memory is valid until the work is done.
unsafe fn enqueue(plan: &Plan, stream: cudaStream_t) -> Result<(), Failure> {
    // SAFETY: the same contract.
    unsafe { plan.enqueue(&plan.device().borrow_stream(stream)?) }?;
    Ok(())
}

/// # Safety
/// Unless it is null, `first` points to `count` values that outlive `'a`.
unsafe fn array<'a, T>(what: &str, first: *const T, count: usize) -> Result<&'a [T], Failure> {
    let most = isize::MAX as usize / size_of::<T>();
    match (count, first.is_null()) {
        (0, _) => Ok(&[]),
        (_, true) => Err(Failure::null(what)),
        _ if count > most => {
            Err(Failure::invalid(format!("{what} has {count} entries, but at most {most} fit")))
        }
        // SAFETY: the same contract.
        _ => Ok(unsafe { std::slice::from_raw_parts(first, count) }),
    }
}
