//! Allocations, reserved ranges, and what an address is.

use super::{machine, machine_outside_capture};
use crate::codes::*;
use crate::machine::Handle;
use crate::memory::{DEVICE_BYTES, Kind};

fn allocate(bytes: usize, kind: Kind) -> Outcome<u64> {
    let machine = &mut *machine_outside_capture()?;
    machine.memory.allocate(machine.gpu, bytes, kind).ok_or(OUT_OF_MEMORY)
}

fn release(start: u64, kind: Kind) -> Outcome {
    let machine = &mut *machine_outside_capture()?;
    machine.memory.release(machine.gpu, start, kind);
    Ok(())
}

export! {
    fn cuMemAlloc_v2(start: &mut u64, bytes: usize) { *start = allocate(bytes, Kind::Device)? }
    fn cuMemHostAlloc(start: &mut u64, bytes: usize, _: u32) { *start = allocate(bytes, Kind::Pinned)? }
    fn cuMemAddressReserve(start: &mut u64, bytes: usize) { *start = allocate(bytes, Kind::Reserved)? }

    fn cuMemHostRegister_v2(start: u64, bytes: u64, _: u32) {
        let machine = &mut *machine_outside_capture()?;
        require(machine.memory.register(machine.gpu, start..start + bytes), ALREADY_REGISTERED)?
    }

    fn cuMemFree_v2(start: u64) { release(start, Kind::Device)? }
    fn cuMemFreeHost(start: u64) { release(start, Kind::Pinned)? }
    fn cuMemHostUnregister(start: u64) { release(start, Kind::Registered)? }
    fn cuMemAddressFree(start: u64) { release(start, Kind::Reserved)? }

    // A reservation has its backing already, so physical memory is only a handle.
    fn cuMemCreate(physical: &mut Handle) { *physical = machine()?.create() }
    fn cuMemRelease(physical: Handle) { machine()?.destroy(physical) }

    fn cuMemSetAccess(start: u64, _: u64, access: &[u32; 3]) {
        let mut machine = machine()?;
        let reservation = machine.memory.reservation_at(start).ok_or(INVALID_VALUE)?;
        if reservation.gpu != access[1] as usize {
            require(crate::offers_peer_access(), INVALID_DEVICE)?;
            reservation.shared_mappings.push(start)
        }
    }

    fn cuMemMap(start: u64, bytes: u64) {
        machine()?.memory.reservation_at(start).ok_or(INVALID_VALUE)?.mappings.push(start..start + bytes)
    }

    fn cuMemUnmap(start: u64, bytes: u64) {
        let mut machine = machine()?;
        let reservation = machine.memory.reservation_at(start).ok_or(INVALID_VALUE)?;
        reservation.mappings.retain(|mapping| !(start..start + bytes).contains(&mapping.start));
        reservation.shared_mappings.retain(|shared| !(start..start + bytes).contains(shared))
    }

    fn cuMemGetInfo_v2(free: &mut usize, total: &mut usize) {
        let machine = machine()?;
        (*free, *total) = (machine.memory.free_bytes(machine.gpu), DEVICE_BYTES)
    }

    fn cuPointerGetAttributes(count: u32, names: *const u32, values: *const *mut u64, address: u64) {
        const MEMORY_TYPE: u32 = 2;
        const DEVICE_POINTER: u32 = 3;
        const DEVICE_ORDINAL: u32 = 9;
        const RANGE_START: u32 = 11;
        const RANGE_SIZE: u32 = 12;
        const ACCESS_FLAGS: u32 = 16;
        const MAPPING_SIZE: u32 = 18;
        const MAPPING_START: u32 = 19;
        let machine = machine()?;
        let Some(found) = machine.memory.find(address) else { return Ok(()) };
        let is_open = machine.memory.is_open_to(machine.gpu, address);
        for index in 0..count as usize {
            // SAFETY: both arrays have `count` entries, and each slot has its attribute's width.
            unsafe {
                let slot = *values.add(index);
                match (*names.add(index), found.mapping_at(address)) {
                    (RANGE_START, _) => *slot = found.range.start,
                    (RANGE_SIZE, _) => *slot = found.range.end - found.range.start,
                    (MEMORY_TYPE, Some(_)) => *slot.cast() = 1 + u32::from(found.kind.is_device()),
                    (ACCESS_FLAGS, Some(_)) if is_open => *slot.cast() = 3u32,
                    (DEVICE_POINTER, Some(_)) if is_open => *slot = found.kernel_address(address),
                    (DEVICE_ORDINAL, Some(_)) => *slot.cast() = found.gpu as i32,
                    (DEVICE_ORDINAL, None) => *slot.cast() = -2i32,
                    (MAPPING_SIZE, Some(mapping)) => *slot = mapping.end - mapping.start,
                    (MAPPING_START, Some(mapping)) => *slot = mapping.start,
                    _ => *slot.cast() = 0u32,
                }
            }
        }
    }
}
