//! A GPU's primary context, made current only for the length of a call.

use std::cell::Cell;

use super::api::{self, Handle};
use super::forward::through_cust;
use super::info::DeviceInfo;
use super::stream::PER_THREAD;
use crate::error::check_range;
use crate::{Error, Result};

const NO_DEVICE: i32 = 100;
const STUB_LIBRARY: i32 = 34;
const RELAXED_CAPTURE: u32 = 2;

thread_local! {
    /// The context that a call further up this thread's stack has made current, or 0.
    static ENTERED: Cell<Handle> = const { Cell::new(0) };
    /// Whether such a call has switched to the relaxed capture mode.
    static IS_RELAXED: Cell<bool> = const { Cell::new(false) };
}

/// Runs its closure when it is dropped, even by a panic.
struct Finally<F: FnMut()>(F);

impl<F: FnMut()> Drop for Finally<F> {
    fn drop(&mut self) {
        self.0();
    }
}

/// Retained until the process ends, as the CUDA runtime does, so it outlives every handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Context {
    pub(super) raw: Handle,
    pub ordinal: usize,
}

impl Context {
    pub fn gpu_count() -> Result<usize> {
        api::api()?;
        let no_gpu = || Error::NoGpu {
            reason: "the NVIDIA driver finds no device".into(),
            has_driver: true,
        };
        through_cust("cuInit", || cust::init(cust::CudaFlags::empty())).map_err(|error| {
            if matches!(error.driver_code(), Some(NO_DEVICE | STUB_LIBRARY)) {
                no_gpu()
            } else {
                error
            }
        })?;
        match through_cust("cuDeviceGetCount", cust::device::Device::num_devices)? {
            0 => Err(no_gpu()),
            count => Ok(count as usize),
        }
    }

    pub fn retain(ordinal: usize) -> Result<(Self, DeviceInfo)> {
        check_range("the GPU's ordinal", ordinal, 0, Self::gpu_count()? - 1)?;
        let device =
            through_cust("cuDeviceGet", || cust::device::Device::get_device(ordinal as u32))?;
        let info = DeviceInfo::query(device, ordinal)?;
        let mut raw = 0;
        // SAFETY: the pointer is to a local.
        unsafe { api::cuDevicePrimaryCtxRetain(&mut raw, device.as_raw()) }?;
        Ok((Self { raw, ordinal }, info))
    }

    /// The thread's current context, which need not be a primary one.
    pub fn current() -> Result<Option<Self>> {
        let (mut raw, mut device) = (0, 0);
        // SAFETY: the pointer is to a local.
        match unsafe { api::cuCtxGetCurrent(&mut raw) } {
            Err(error) if error.driver_code() != Some(api::NOT_INITIALIZED) => return Err(error),
            _ if raw == 0 => return Ok(None),
            // SAFETY: the pointer is to a local.
            _ => unsafe { api::cuCtxGetDevice(&mut device) }?,
        }
        Ok(Some(Self { raw, ordinal: device as usize }))
    }

    /// The context of `stream`, or the thread's current one for a default stream.
    ///
    /// # Safety
    /// `stream` is alive.
    pub unsafe fn of_stream(stream: Handle) -> Result<Option<Self>> {
        if stream <= PER_THREAD {
            return Self::current();
        }
        let mut raw = 0;
        // SAFETY: the same contract, and the pointer is to a local.
        unsafe { api::cuStreamGetCtx(stream, &mut raw) }?;
        Self { raw, ordinal: 0 }.with(Self::current)
    }

    /// Runs `call` in this context, then puts the thread's own back.
    pub fn with<T>(self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        if ENTERED.get() == self.raw {
            return call();
        }
        let mut current = 0;
        // SAFETY: the pointer is to a local.
        unsafe { api::cuCtxGetCurrent(&mut current) }?;
        if current != self.raw {
            // SAFETY: the context is never released.
            unsafe { api::cuCtxPushCurrent_v2(self.raw) }?;
        }
        let outer = ENTERED.replace(self.raw);
        let _leave = Finally(|| {
            ENTERED.set(outer);
            // SAFETY: the pointer is to a temporary, and this undoes the push above.
            let _ = (current != self.raw).then(|| unsafe { api::cuCtxPopCurrent_v2(&mut 0) });
        });
        call()
    }

    /// As [`with`](Self::with), for calls that would otherwise break a capture under way on any
    /// thread: allocating, freeing, loading, and waiting for work outside the capture.
    pub fn beside_capture<T>(self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        in_relaxed_mode(|| self.with(call))?
    }

    /// As [`beside_capture`](Self::beside_capture), for a call that waits or gives something back.
    /// Skipping that would be unsound or a leak, so a failure to get there earns a second try.
    pub fn insist(self, call: impl Fn() -> Result<()>) -> Result<()> {
        let has_run = Cell::new(false);
        let attempt = || {
            self.beside_capture(|| {
                has_run.set(true);
                call()
            })
        };
        attempt().inspect_err(|_| drop((!has_run.get()).then(attempt)))
    }

    /// Fails unless `what`, which is on GPU `ordinal`, is on this one.
    pub fn check_owns(self, what: impl std::fmt::Display, ordinal: usize) -> Result<()> {
        if ordinal == self.ordinal {
            return Ok(());
        }
        let [found, expected] = [ordinal, self.ordinal].map(|ordinal| format!("GPU {ordinal}"));
        Err(Error::WrongDevice { what: what.to_string(), found, expected })
    }
}

/// In this mode, a call that frees or waits does not break a capture under way.
pub fn in_relaxed_mode<T>(call: impl FnOnce() -> T) -> Result<T> {
    if IS_RELAXED.get() {
        return Ok(call());
    }
    let mut mode = RELAXED_CAPTURE;
    // SAFETY: the pointer is to a local.
    let mut exchange = || unsafe { api::cuThreadExchangeStreamCaptureMode(&mut mode) };
    exchange()?;
    IS_RELAXED.set(true);
    let _leave = Finally(|| {
        IS_RELAXED.set(false);
        // Failing here would lose what `call` has made.
        let _ = exchange();
    });
    Ok(call())
}

/// Their callers cannot tell when `owners` go, and one that frees memory would break a capture.
pub fn drop_beside_capture<T>(owners: Vec<T>) {
    if !owners.is_empty() {
        // An owner's drop is foreign code, which may change the current context.
        let outer = ENTERED.replace(0);
        let _leave = Finally(|| ENTERED.set(outer));
        let _ = in_relaxed_mode(|| drop(owners));
    }
}
