//! Tables of addresses, sizes and ids, wherever they lie.

use crate::common::fault::Fault;
use crate::common::table::Table;

/// The sizes in which tables can travel with a launch. Every KiB costs the host a third of a
/// microsecond, and the longer size fills the 4,096 bytes that a launch may have.
pub const INLINE_U64S: [usize; 2] = [128, 432];

/// A launch's own tables, passed by value.
#[repr(C, align(16))]
pub struct InlineTables<const U64S: usize>([u64; U64S]);

/// Reads tables.
pub trait Tables {
    /// Entry `index` of a table of 64-bit values.
    fn read_u64(&self, table: Table, index: u32) -> u64;
    /// Entry `index` of a 16-byte aligned table of pairs of them, in one access.
    fn read_u64_pair(&self, table: Table, index: u32) -> [u64; 2];
    /// Entry `index` of a table of 32-bit values.
    fn read_u32(&self, table: Table, index: u32) -> u32;
    /// [`read_u64`](Self::read_u64) if `active`, else 0. Unlike loads in branches, these overlap.
    fn read_u64_if(&self, table: Table, index: u32, active: bool) -> u64 {
        if active { self.read_u64(table, index) } else { 0 }
    }
    /// The same for [`read_u32`](Self::read_u32).
    fn read_u32_if(&self, table: Table, index: u32, active: bool) -> u32 {
        if active { self.read_u32(table, index) } else { 0 }
    }
    /// Sets the u32 at `address` to `new` if it is `expected`, atomically, and returns what it was.
    fn compare_and_swap(&self, address: u64, expected: u32, new: u32) -> u32;
    /// Whether it is `active`, and [`compare_and_swap`](Self::compare_and_swap) then swapped.
    fn swap_if(&self, address: u64, expected: u32, new: u32, active: bool) -> bool {
        active && self.compare_and_swap(address, expected, new) == expected
    }
    /// A u32 that other warps may be swapping, if `active`, and else 0.
    fn read_shared(&self, address: u64, active: bool) -> u32 {
        if active { self.compare_and_swap(address, 0, 0) } else { 0 }
    }
    /// Orders the warp's accesses around a swap, which on a CPU does that itself. The whole warp calls it.
    fn fence(&self) {}
    /// Tells the host, if it gave the launch an address for that.
    fn report(&self, fault: Fault);
}
