//! Puts work on the caller's stream.

use kvferry::{Device, Finish, Stream};
use pyo3::prelude::*;

use crate::errors::raise;
use crate::frameworks::STREAM_HANDLE;

/// The stream that was given or, for `None`, the framework's current one on `gpu`.
pub fn stream(
    py: Python,
    gpu: usize,
    given: Option<&Bound<PyAny>>,
    is_cupy: bool,
) -> PyResult<Stream> {
    let handle: usize = STREAM_HANDLE.call(py, (given, gpu, is_cupy))?.extract()?;
    // SAFETY: the caller names a live stream of this GPU, and it is used only during the call.
    Device::open(gpu).and_then(|device| unsafe { device.borrow_stream(handle as _) }).map_err(raise)
}

/// Lets `enqueue` queue work, and keeps `owners` until it is done, even if only a part was queued.
pub fn submit<T>(
    stream: &Stream,
    owners: impl Send + 'static,
    enqueue: impl FnOnce() -> kvferry::Result<T>,
) -> kvferry::Result<Option<Finish>> {
    enqueue().and(stream.keep_alive(owners))
}
