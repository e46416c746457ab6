//! Defines the driver symbols that cust calls, so that nothing links against libcuda.
//!
//! They are hidden, so no shared library exports them, and weak, so another definition wins. A
//! program that links libcuda itself may end up calling them, and gets the driver's own results.

use std::cell::Cell;
use std::ffi::{c_char, c_void};

use cust::error::CudaResult;

use super::api::{self, Handle};
use crate::Result;

/// A code that cust's closed enum is sure to contain.
const UNKNOWN: i32 = 999;

thread_local! {
    /// While this thread is in [`through_cust`], the driver's latest failure or 0.
    static FAILURE: Cell<Option<i32>> = const { Cell::new(None) };
}

/// Runs a cust function, and reports a failure of `call` with the driver's real code.
pub fn through_cust<T>(call: &'static str, run: impl FnOnce() -> CudaResult<T>) -> Result<T> {
    unsafe extern "C" {
        fn cuInit(flags: u32) -> i32;
    }
    // cust comes after this crate on the link line, too late to pull the definitions in.
    std::hint::black_box(cuInit as unsafe extern "C" fn(u32) -> i32);

    FAILURE.set(Some(0));
    let result = run();
    let code = FAILURE.take().filter(|&code| code != 0).unwrap_or(UNKNOWN);
    result.map_err(|_| api::check(call, code).expect_err("the code is not 0"))
}

fn report(code: i32) -> i32 {
    if code == 0 || FAILURE.get().is_none() {
        return code;
    }
    FAILURE.set(Some(code));
    UNKNOWN
}

#[cfg(target_arch = "x86_64")]
macro_rules! jump {
    () => {
        "jmp {}"
    };
}
#[cfg(target_arch = "aarch64")]
macro_rules! jump {
    () => {
        "b {}"
    };
}

macro_rules! forwarders {
    ($($symbol:ident as $forwarder:ident($($argument:ident: $type:ty),*);)*) => {$(
        unsafe extern "C" fn $forwarder($($argument: $type),*) -> i32 {
            let function = api::api().ok().and_then(|api| api.$symbol);
            // SAFETY: the caller's arguments reach the function that it meant to call.
            report(function.map_or(api::NOT_INITIALIZED, |call| unsafe { call($($argument),*) }))
        }

        std::arch::global_asm!(
            concat!(".pushsection .text.", stringify!($symbol), ",\"ax\",%progbits"),
            ".p2align 2",
            concat!(".weak ", stringify!($symbol)),
            concat!(".hidden ", stringify!($symbol)),
            concat!(".type ", stringify!($symbol), ",%function"),
            concat!(stringify!($symbol), ":"),
            jump!(),
            ".popsection",
            sym $forwarder,
        );
    )*};
}

forwarders! {
    cuInit as init(flags: u32);
    cuDeviceGetCount as device_count(count: *mut i32);
    cuDeviceGet as device(device: *mut i32, ordinal: i32);
    cuDeviceGetName as device_name(name: *mut c_char, capacity: i32, device: i32);
    cuDeviceGetAttribute as device_attribute(value: *mut i32, attribute: u32, device: i32);
    cuMemAlloc_v2 as allocate(address: *mut u64, bytes: usize);
    cuMemFree_v2 as free(address: u64);
    cuModuleLoadDataEx as load_module(
        module: *mut Handle, image: *const c_void, count: u32, options: *mut c_void,
        values: *mut c_void
    );
    cuModuleGetFunction as function(function: *mut Handle, module: Handle, name: *const c_char);
    cuModuleUnload as unload_module(module: Handle);
}
