//! The device and its context.

use std::ffi::{CStr, c_char};

use super::{CONTEXTS, INVALID_CONTEXT, INVALID_VALUE, require};
use crate::streams::Handle;
use crate::{architecture, driver_version};

const NAME: &CStr = c"Simulated GPU";
const PRIMARY_CONTEXT: Handle = 7;

export! {
    fn cuInit(flags: u32) { require(flags == 0, INVALID_VALUE)? }
    fn cuDriverGetVersion(version: &mut i32) { *version = driver_version() }
    fn cuDeviceGetCount(count: &mut i32) { *count = 1 }
    fn cuDeviceGet(device: &mut i32, ordinal: i32) { *device = ordinal }
    fn cuGetErrorName(_: i32, name: &mut *const c_char) { *name = c"a simulated error".as_ptr() }

    fn cuDeviceGetName(name: *mut c_char, capacity: i32, _: i32) {
        require(capacity as usize > NAME.count_bytes(), INVALID_VALUE)?;
        // SAFETY: the caller's buffer is large enough.
        unsafe { name.copy_from(NAME.as_ptr(), NAME.count_bytes() + 1) }
    }

    fn cuDeviceGetAttribute(value: &mut i32, attribute: u32, _: i32) {
        const SMS: u32 = 16;
        const MEMORY_CLOCK: u32 = 36;
        const BUS_WIDTH: u32 = 37;
        const L2_BYTES: u32 = 38;
        const PCI_ADDRESS: [u32; 3] = [50, 33, 34];
        const MAJOR: u32 = 75;
        const MINOR: u32 = 76;
        *value = match attribute {
            SMS => 12,
            MEMORY_CLOCK | BUS_WIDTH | L2_BYTES => 4096,
            MAJOR => architecture() / 10,
            MINOR => architecture() % 10,
            _ if PCI_ADDRESS.contains(&attribute) => 0xEE,
            _ => return Err(INVALID_VALUE),
        }
    }

    fn cuDevicePrimaryCtxRetain(context: &mut Handle, _: i32) { *context = PRIMARY_CONTEXT }
    fn cuCtxGetDevice(device: &mut i32) { *device = 0 }
    fn cuCtxPushCurrent_v2(context: Handle) { CONTEXTS.with_borrow_mut(|stack| stack.push(context)) }

    fn cuCtxPopCurrent_v2(context: &mut Handle) {
        *context = CONTEXTS.with_borrow_mut(Vec::pop).ok_or(INVALID_CONTEXT)?
    }

    fn cuCtxGetCurrent(context: &mut Handle) {
        *context = CONTEXTS.with_borrow(|stack| stack.last().copied().unwrap_or(0))
    }
}
