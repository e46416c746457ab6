//! The CPU route of a packed pool: threads run the packing kernels' own code.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};

use kvferry_kernels::common::fault::Fault;
use kvferry_kernels::common::table::Table;
use kvferry_kernels::movement::Tables;
use kvferry_kernels::packing::{Global, MAX_TILE_BYTES, Packing};
use parking_lot::Mutex;

use crate::exec::cpu::{Claim, on_threads, threads_for};

/// Runs `kernels`, which read `tables`, and returns the first fault that they meet.
///
/// # Safety
/// Both pools, which cover `spans`, are valid host memory.
pub unsafe fn run(
    kernels: impl Iterator<Item = Packing>,
    tables: &[u64],
    spans: [Range<u64>; 2],
) -> Option<Fault> {
    let _claim = Claim::wait_for_spans(spans);
    let tables = HostTables { tables, fault: Mutex::default() };
    for kernel in kernels {
        let threads = threads_for(u64::from(kernel.tiles) * u64::from(MAX_TILE_BYTES));
        let kernel = Packing { tiles_per_warp: kernel.tiles.div_ceil(threads as u32), ..kernel };
        on_threads(threads, |thread| {
            kernel.run_on_cpu((thread as u32, threads as u32), &mut HostMemory, &tables)
        });
    }
    tables.fault.into_inner()
}

struct HostTables<'a> {
    tables: &'a [u64],
    fault: Mutex<Option<Fault>>,
}

impl HostTables<'_> {
    fn entry<T: bytemuck::Pod>(&self, table: Table, index: u32) -> T {
        let bytes: &[u8] = bytemuck::cast_slice(self.tables);
        let start = table.address(0) as usize + index as usize * size_of::<T>();
        bytemuck::pod_read_unaligned(&bytes[start..start + size_of::<T>()])
    }
}

impl Tables for HostTables<'_> {
    fn read_u64(&self, table: Table, index: u32) -> u64 {
        self.entry(table, index)
    }

    fn read_u64_pair(&self, table: Table, index: u32) -> [u64; 2] {
        self.entry(table, index)
    }

    fn read_u32(&self, table: Table, index: u32) -> u32 {
        self.entry(table, index)
    }

    fn compare_and_swap(&self, address: u64, expected: u32, new: u32) -> u32 {
        // SAFETY: ids on the host need no search, so this is an owner in a spill area. It is valid by the
        // contract of `run` and aligned, and the threads touch it in no other way.
        let owner = unsafe { AtomicU32::from_ptr(address as _) };
        let (Ok(found) | Err(found)) =
            owner.compare_exchange(expected, new, Ordering::AcqRel, Ordering::Acquire);
        found
    }

    fn report(&self, fault: Fault) {
        self.fault.lock().get_or_insert(fault);
    }
}

/// Exists only within [`run`]. There a checked plan gives every address, the threads take
/// different tiles, and the claim keeps other work away.
struct HostMemory;

impl HostMemory {
    #[inline(always)]
    fn copy(src: *const u8, dst: *mut u8, bytes: u32, active: bool) {
        if active {
            // SAFETY: one end is a local, and the other is valid by the type's contract.
            unsafe { dst.copy_from_nonoverlapping(src, bytes as usize) };
        }
    }
}

impl Global for HostMemory {
    fn read_vector(&mut self, address: u64, active: bool) -> [u32; 4] {
        let mut vector = [0; 4];
        Self::copy(address as _, (&raw mut vector).cast(), 16, active);
        vector
    }

    fn write_vector(&mut self, address: u64, vector: [u32; 4], active: bool) {
        Self::copy((&raw const vector).cast(), address as _, 16, active);
    }

    fn read_pair(&mut self, address: u64, active: bool) -> [u32; 2] {
        let mut pair = [0; 2];
        Self::copy(address as _, (&raw mut pair).cast(), 8, active);
        pair
    }

    fn write_pair(&mut self, address: u64, pair: [u32; 2], active: bool) {
        Self::copy((&raw const pair).cast(), address as _, 8, active);
    }

    fn read<const BITS: u32>(&mut self, address: u64, active: bool) -> u32 {
        let mut bytes = [0; 4];
        Self::copy(address as _, bytes.as_mut_ptr(), BITS / 8, active);
        u32::from_le_bytes(bytes)
    }

    fn write<const BITS: u32>(&mut self, address: u64, value: u32, active: bool) {
        Self::copy(value.to_le_bytes().as_ptr(), address as _, BITS / 8, active);
    }
}
