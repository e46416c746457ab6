//! Turns errors and panics into a `cudaError_t` and a message.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};

use kvferry::Error;

const INVALID_VALUE: c_int = 1;
const MEMORY_ALLOCATION: c_int = 2;
const INSUFFICIENT_DRIVER: c_int = 35;
const NO_DEVICE: c_int = 100;
const INVALID_DEVICE: c_int = 101;
const NO_KERNEL_IMAGE: c_int = 209;
pub(crate) const NOT_SUPPORTED: c_int = 801;
pub(crate) const CAPTURE_UNSUPPORTED: c_int = 900;
const UNKNOWN: c_int = 999;

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

pub(crate) struct Failure {
    pub code: c_int,
    message: String,
}

impl Failure {
    pub fn invalid(message: String) -> Self {
        Self { code: INVALID_VALUE, message }
    }

    pub fn null(what: &str) -> Self {
        Self::invalid(format!("{what} is null"))
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let code = match error {
            // The runtime's codes are the driver's, under other names.
            Error::Driver { code, .. } => code,
            Error::NoGpu { has_driver: false, .. } | Error::DriverTooOld { .. } => {
                INSUFFICIENT_DRIVER
            }
            Error::NoGpu { .. } => NO_DEVICE,
            Error::UnsupportedGpu { .. } => NO_KERNEL_IMAGE,
            Error::OutOfMemory { .. } => MEMORY_ALLOCATION,
            Error::WrongDevice { .. } => INVALID_DEVICE,
            _ => INVALID_VALUE,
        };
        Self { code, message: error.to_string() }
    }
}

/// The body of every exported function that can fail.
pub(crate) fn status(body: impl FnOnce() -> Result<(), Failure>) -> c_int {
    let outcome = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|_| {
        Err(Failure { code: UNKNOWN, message: "kvferry has a bug; stderr says where".into() })
    });
    let Err(Failure { code, message }) = outcome else { return 0 };
    // A thread that is ending has nowhere to keep it.
    let _ = LAST_ERROR.try_with(|last| last.replace(CString::new(message).unwrap_or_default()));
    code
}

/// Why this thread's last failed call failed, or "". Valid until another of its calls fails.
///
/// Every function that returns `int` returns a `cudaError_t`: 0 for success.
#[unsafe(no_mangle)]
pub extern "C" fn kvferry_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;

    #[test]
    fn a_panic_becomes_a_code_and_a_message() {
        assert_eq!(status(|| panic!("on purpose")), UNKNOWN);
        // SAFETY: it is a C string until the next failure.
        let message = unsafe { CStr::from_ptr(kvferry_last_error()) };
        assert!(message.to_string_lossy().contains("has a bug"));
    }
}
