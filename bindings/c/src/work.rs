//! The handle to queued work.

use std::ffi::c_int;

use kvferry::{Device, Work};

use crate::cudaStream_t;
use crate::status::{Failure, status};

/// The last of the handles that name a default stream.
const PER_THREAD_STREAM: usize = 2;

/// One transfer that `kvferry_submit` has queued. Any thread may use it.
pub struct kvferry_work(pub(crate) Work, pub(crate) Device);

fn given(work: Option<&kvferry_work>) -> Result<&kvferry_work, Failure> {
    work.ok_or_else(|| Failure::null("work"))
}

/// Says without waiting whether it is done. Once it is, this fails with any fault that it met.
#[unsafe(no_mangle)]
pub extern "C" fn kvferry_work_done(
    work: Option<&kvferry_work>,
    is_done: Option<&mut bool>,
) -> c_int {
    status(|| {
        let is_done = is_done.ok_or_else(|| Failure::null("is_done"))?;
        *is_done = given(work)?.0.is_done()?;
        Ok(())
    })
}

/// Waits until it is done, and fails with any fault that it met. Unless `seconds` is null, it gets
/// the time from when the stream reached the work.
#[unsafe(no_mangle)]
pub extern "C" fn kvferry_work_wait(
    work: Option<&kvferry_work>,
    seconds: Option<&mut f64>,
) -> c_int {
    status(|| {
        let elapsed = given(work)?.0.elapsed()?;
        seconds.into_iter().for_each(|seconds| *seconds = elapsed.as_secs_f64());
        Ok(())
    })
}

/// Holds `stream` back until it is done. The host does not wait.
///
/// # Safety
/// `stream` is alive. A default stream is that of the work's GPU, and any other may be any GPU's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvferry_work_block_stream(
    work: Option<&kvferry_work>,
    stream: cudaStream_t,
) -> c_int {
    status(|| match given(work)? {
        kvferry_work(_, device) if device.info().is_none() => Ok(()),
        kvferry_work(work, device) => {
            // SAFETY: the same contract.
            let stream = unsafe {
                let is_default = stream as usize <= PER_THREAD_STREAM;
                if is_default { device.clone() } else { Device::of_stream(stream)? }
                    .borrow_stream(stream)
            }?;
            Ok(work.block_stream(&stream)?)
        }
    })
}

/// Forgets the handle. The work goes on, and null is ignored.
///
/// # Safety
/// `work` was made by this library, and is not used again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvferry_work_destroy(work: *mut kvferry_work) {
    status(|| {
        // SAFETY: the same contract.
        drop((!work.is_null()).then(|| unsafe { Box::from_raw(work) }));
        Ok(())
    });
}
