//! Allocations and the copy engines.

use std::ffi::{CStr, c_char};
use std::slice;

use super::{
    CAPTURE_UNSUPPORTED, INVALID_VALUE, NOT_FOUND, OUT_OF_MEMORY, Outcome, machine, require,
};
use crate::memory::{DEVICE_BYTES, Kind, real, zero};
use crate::streams::{Handle, Machine};

const ALREADY_REGISTERED: i32 = 712;

/// One side of a `CUDA_MEMCPY2D`.
#[repr(C)]
struct RectangleEnd {
    origin: [u64; 2],
    memory_type: u32,
    addresses: [u64; 3],
    pitch: u64,
}

fn release(start: u64, kind: Kind) -> Outcome {
    let mut machine = machine()?;
    machine.finish_all();
    machine.memory.release(start, kind);
    Ok(())
}

/// As the driver does, this reads a pageable source at once and waits for a pageable destination.
fn copy(machine: &mut Machine, dst: u64, src: u64, bytes: u64, stream: Handle) -> Outcome {
    require(
        machine.memory.suits_dma(src, bytes) && machine.memory.suits_dma(dst, bytes),
        INVALID_VALUE,
    )?;
    let is_eager = machine.capture_of(stream).is_none();
    let [early, waits] = [src, dst].map(|start| is_eager && machine.memory.find(start).is_none());
    // SAFETY: the range is an allocation, or pageable memory that the caller vouches for.
    let read = move || unsafe { slice::from_raw_parts(real(src), bytes as usize) };
    let snapshot = early.then(|| read().to_vec());
    machine.push(stream, move |memory| {
        assert!(memory.suits_dma(src, bytes) && memory.suits_dma(dst, bytes), "freed under a copy");
        // SAFETY: as above.
        unsafe {
            real(dst)
                .copy_from(snapshot.as_deref().unwrap_or_else(|| read()).as_ptr(), bytes as usize)
        };
    });
    if waits {
        machine.finish(stream);
    }
    Ok(())
}

export! {
    fn cuMemAlloc_v2(start: &mut u64, bytes: usize) {
        *start = machine()?.memory.allocate(bytes, Kind::Device).ok_or(OUT_OF_MEMORY)?
    }

    fn cuMemHostAlloc(start: &mut u64, bytes: usize, _: u32) {
        *start = machine()?.memory.allocate(bytes, Kind::Pinned).ok_or(OUT_OF_MEMORY)?
    }

    fn cuMemHostRegister_v2(start: u64, bytes: u64, _: u32) {
        require(machine()?.memory.register(start..start + bytes), ALREADY_REGISTERED)?
    }

    fn cuMemFree_v2(start: u64) { release(start, Kind::Device)? }
    fn cuMemFreeHost(start: u64) { release(start, Kind::Pinned)? }
    fn cuMemHostUnregister(start: u64) { release(start, Kind::Registered)? }

    fn cuMemGetInfo_v2(free: &mut usize, total: &mut usize) {
        (*free, *total) = (DEVICE_BYTES - machine()?.memory.device_bytes(), DEVICE_BYTES)
    }

    fn cuPointerGetAttributes(count: u32, names: *const u32, values: *const *mut u64, address: u64) {
        const MEMORY_TYPE: u32 = 2;
        const DEVICE_POINTER: u32 = 3;
        const RANGE_START: u32 = 11;
        const RANGE_SIZE: u32 = 12;
        let Some(found) = machine()?.memory.find(address).cloned() else { return Ok(()) };
        for index in 0..count as usize {
            // SAFETY: both arrays have `count` entries, and each slot has its attribute's width.
            unsafe {
                let slot = *values.add(index);
                match *names.add(index) {
                    MEMORY_TYPE => *slot.cast() = 1 + u32::from(found.kind == Kind::Device),
                    DEVICE_POINTER => *slot = found.kernel_address(address),
                    RANGE_START => *slot = found.range.start,
                    RANGE_SIZE => *slot = found.range.end - found.range.start,
                    _ => *slot.cast() = 0u32,
                }
            }
        }
    }

    fn cuMemsetD8Async(start: u64, value: u8, bytes: usize, stream: Handle) {
        let mut machine = machine()?;
        require(value == 0 && machine.memory.suits_dma(start, bytes as u64), INVALID_VALUE)?;
        // SAFETY: the range was checked, and freeing it would run this first.
        machine.push(stream, move |_| unsafe { zero(start, bytes) })
    }

    fn cuMemcpyAsync(dst: u64, src: u64, bytes: u64, stream: Handle) {
        copy(&mut *machine()?, dst, src, bytes, stream)?
    }

    fn cuMemcpy2DAsync_v2(rectangle: *const [RectangleEnd; 2], stream: Handle) {
        // SAFETY: a `CUDA_MEMCPY2D` is two ends, then the width and the height.
        let (ends, [width, rows]) = unsafe { (&*rectangle, *rectangle.add(1).cast::<[u64; 2]>()) };
        let mut machine = machine()?;
        let start = |end: &RectangleEnd| end.addresses[end.memory_type as usize - 1];
        for end in ends {
            let is_device = machine.memory.find(start(end)).is_some_and(|found| found.kind == Kind::Device);
            require(is_device == (end.memory_type == 2) && end.origin == [0; 2], INVALID_VALUE)?;
            require((width..1 << 31).contains(&end.pitch), INVALID_VALUE)?;
            require(machine.memory.suits_dma(start(end), (rows - 1) * end.pitch + width), INVALID_VALUE)?;
        }
        for row in 0..rows {
            let [src, dst] = ends.each_ref().map(|end| start(end) + row * end.pitch);
            copy(&mut machine, dst, src, width, stream)?;
        }
    }

    fn cuMemcpyBatchAsync(
        dsts: *const u64, srcs: *const u64, sizes: *const u64, count: usize, attributes: &[u32; 6],
        attribute_start: &usize, attribute_count: usize, failed: &mut usize, stream: Handle,
    ) {
        let mut machine = machine()?;
        require(stream > 1 && count != 0, INVALID_VALUE)?;
        require((attributes[0], *attribute_start, attribute_count) == (1, 0, 1), INVALID_VALUE)?;
        require(machine.capture_of(stream).is_none(), CAPTURE_UNSUPPORTED)?;
        for index in 0..count {
            *failed = index;
            // SAFETY: the arrays have `count` entries.
            let [dst, src, bytes] = [dsts, srcs, sizes].map(|array| unsafe { *array.add(index) });
            require(bytes != 0, INVALID_VALUE)?;
            copy(&mut machine, dst, src, bytes, stream)?;
        }
    }

    fn cuGetProcAddress(name: *const c_char, function: &mut *const (), version: i32, _: u64) {
        // SAFETY: the name is a C string.
        require(unsafe { CStr::from_ptr(name) } == c"cuMemcpyBatchAsync", NOT_FOUND)?;
        assert_eq!(version, 12080, "a later version has another signature");
        require(crate::driver_version() >= version, INVALID_VALUE)?;
        *function = cuMemcpyBatchAsync as *const ()
    }
}
