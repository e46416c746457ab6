//! The device and its context.

use std::ffi::{CStr, c_char};
use std::sync::atomic::{AtomicBool, Ordering};

use super::{CONTEXTS, MACHINE, current_gpu, machine_outside_capture};
use crate::codes::*;
use crate::machine::Handle;
use crate::{GPUS, architecture, driver_version, is_wsl, offers_peer_access};

const NAME: &CStr = c"Simulated GPU";
pub const FIRST_CONTEXT: Handle = 7;
static IS_ACTIVE: [AtomicBool; GPUS] = [const { AtomicBool::new(false) }; GPUS];

export! {
    fn cuInit(flags: u32) { require(flags == 0, INVALID_VALUE)? }
    fn cuDriverGetVersion(version: &mut i32) { *version = driver_version() }
    fn cuDeviceGetCount(count: &mut i32) { *count = GPUS as i32 }
    fn cuGetErrorName(_: i32, name: &mut *const c_char) { *name = c"a simulated error".as_ptr() }

    fn cuDeviceGet(device: &mut u32, ordinal: u32) {
        *device = require((ordinal as usize) < GPUS, INVALID_DEVICE).map(|()| ordinal)?
    }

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
        const SHARED_BYTES_OF_AN_SM: u32 = 81;
        const HOST_ATOMICS: u32 = 86;
        const CAN_USE_HOST_POINTER: u32 = 91;
        *value = match attribute {
            SMS => 12,
            MEMORY_CLOCK | BUS_WIDTH | L2_BYTES => 4096,
            MAJOR => architecture() / 10,
            MINOR => architecture() % 10,
            SHARED_BYTES_OF_AN_SM => crate::most_shared_bytes() as i32 + 1024,
            HOST_ATOMICS => 0,
            CAN_USE_HOST_POINTER => (!is_wsl()).into(),
            _ if PCI_ADDRESS.contains(&attribute) => 0xEE,
            _ => return Err(INVALID_VALUE),
        }
    }

    fn cuDevicePrimaryCtxRetain(context: &mut Handle, gpu: u32) {
        IS_ACTIVE[gpu as usize].store(true, Ordering::SeqCst);
        *context = FIRST_CONTEXT + gpu as usize
    }

    fn cuDevicePrimaryCtxGetState(gpu: u32, _: &mut u32, is_active: &mut i32) {
        *is_active = IS_ACTIVE[gpu as usize].load(Ordering::SeqCst).into()
    }

    fn cuDeviceCanAccessPeer(can: &mut i32, gpu: u32, peer: u32) { *can = (gpu != peer && offers_peer_access()).into() }

    // It holds in one direction only.
    fn cuCtxEnablePeerAccess(peer: Handle, flags: u32) {
        let machine = &mut *machine_outside_capture()?;
        require(flags == 0, INVALID_VALUE)?;
        require(peer != FIRST_CONTEXT + machine.gpu, INVALID_CONTEXT)?;
        require(offers_peer_access(), PEER_ACCESS_UNSUPPORTED)?;
        let had_access = std::mem::replace(&mut machine.memory.has_peer_access[machine.gpu], true);
        require(!had_access, PEER_ACCESS_ALREADY_ENABLED)?
    }

    fn cuCtxGetDevice(device: &mut i32) { *device = current_gpu()? as i32 }
    fn cuCtxGetCurrent(context: &mut Handle) { *context = current_gpu().map_or(0, |gpu| FIRST_CONTEXT + gpu) }
    fn cuStreamGetCtx(stream: Handle, context: &mut Handle) {
        *context = FIRST_CONTEXT + MACHINE.lock().expect("a panic here aborts").owner(stream)?
    }
    fn cuCtxSynchronize() { machine_outside_capture()?.finish_context()? }

    fn cuCtxPushCurrent_v2(context: Handle) {
        CONTEXTS.with_borrow_mut(|stack| stack.push(context - FIRST_CONTEXT))
    }

    fn cuCtxPopCurrent_v2(context: &mut Handle) {
        *context = FIRST_CONTEXT + CONTEXTS.with_borrow_mut(Vec::pop).ok_or(INVALID_CONTEXT)?
    }
}
