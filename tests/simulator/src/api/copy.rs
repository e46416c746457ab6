//! The copy engines.

use std::ffi::{CStr, c_char};
use std::slice;

use super::device::FIRST_CONTEXT;
use super::machine;
use crate::codes::*;
use crate::machine::{Handle, Machine};
use crate::memory::{Kind, real, zero};

/// One side of a `CUDA_MEMCPY2D`.
#[repr(C)]
struct RectangleEnd {
    origin: [u64; 2],
    memory_type: u32,
    addresses: [u64; 3],
    pitch: u64,
}

/// A call that names no contexts takes another GPU's mapped ranges only if they are open to this one.
fn copy(machine: &mut Machine, dst: u64, src: u64, bytes: u64, stream: Handle) -> Outcome {
    for start in [src, dst] {
        let is_mapped =
            machine.memory.find(start).is_some_and(|found| found.kind == Kind::Reserved);
        require(!is_mapped || machine.memory.is_open_to(machine.gpu, start), INVALID_VALUE)?;
    }
    copy_any(machine, dst, src, bytes, stream)
}

/// As the driver does, this reads a pageable source at once and waits for a pageable destination.
fn copy_any(machine: &mut Machine, dst: u64, src: u64, bytes: u64, stream: Handle) -> Outcome {
    require(
        machine.memory.suits_dma(src, bytes) && machine.memory.suits_dma(dst, bytes),
        INVALID_VALUE,
    )?;
    let resolved = machine.resolve(stream)?;
    if [src, dst]
        .iter()
        .all(|&start| machine.memory.find(start).is_some_and(|found| found.kind.is_device()))
    {
        machine.count_if_direct(stream)?;
    }
    let is_eager = machine.capture_of(resolved).is_none();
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
    })?;
    if waits { machine.finish(resolved) } else { Ok(()) }
}

export! {
    fn cuMemsetD8Async(start: u64, value: u8, bytes: usize, stream: Handle) {
        let mut machine = machine()?;
        require(value == 0 && machine.memory.suits_dma(start, bytes as u64), INVALID_VALUE)?;
        machine.count_if_direct(stream)?;
        machine.push(stream, move |memory| {
            assert!(memory.suits_dma(start, bytes as u64), "freed under a memset");
            // SAFETY: the range is allocated.
            unsafe { zero(start, bytes) }
        })?
    }

    fn cuMemcpyAsync(dst: u64, src: u64, bytes: u64, stream: Handle) {
        copy(&mut *machine()?, dst, src, bytes, stream)?
    }

    fn cuMemcpyPeerAsync(dst: u64, dst_context: Handle, src: u64, src_context: Handle, bytes: u64, stream: Handle) {
        let machine = &mut *machine()?;
        for (start, context) in [(src, src_context), (dst, dst_context)] {
            let owner = machine.memory.find(start).filter(|found| found.kind.is_device());
            require(owner.is_some_and(|found| FIRST_CONTEXT + found.gpu == context), INVALID_VALUE)?;
        }
        if let Some(graph) = machine.resolve(stream).map(|stream| machine.capture_of(stream))? {
            machine.spoil::<()>(graph, CAPTURE_UNSUPPORTED)?;
        }
        copy_any(machine, dst, src, bytes, stream)?
    }

    fn cuMemcpy2DAsync_v2(rectangle: *const [RectangleEnd; 2], stream: Handle) {
        // SAFETY: a `CUDA_MEMCPY2D` is two ends, then the width and the height.
        let (ends, [width, rows]) = unsafe { (&*rectangle, *rectangle.add(1).cast::<[u64; 2]>()) };
        let mut machine = machine()?;
        let start = |end: &RectangleEnd| end.addresses[end.memory_type as usize - 1];
        for end in ends {
            let is_device = machine.memory.find(start(end)).is_some_and(|found| found.kind.is_device());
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
        let is_wsl = crate::is_wsl();
        // Backwards, since a batch has no order.
        for index in (0..count).rev() {
            *failed = index;
            // SAFETY: the arrays have `count` entries.
            let [dst, src, bytes] = [dsts, srcs, sizes].map(|array| unsafe { *array.add(index) });
            require(bytes != 0, INVALID_VALUE)?;
            let is_registered = |start| machine.memory.find(start).is_some_and(|found| found.kind == Kind::Registered);
            require(!(is_wsl && (is_registered(src) || is_registered(dst))), ILLEGAL_ADDRESS)?;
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
