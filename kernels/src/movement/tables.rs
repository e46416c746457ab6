//! Tables of addresses, sizes and ids, wherever they lie.

use bytemuck::{Pod, Zeroable};

use super::BadId;
use crate::common::table::Table;

/// The u64s of tables that fit beside the other parameters in the 4,096 bytes of a launch.
pub const INLINE_U64S: usize = 432;

/// A launch's own tables, passed by value.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C, align(16))]
pub struct InlineTables(pub [u64; INLINE_U64S]);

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
    /// Writes `bad` to the address that the launch was given for it.
    fn report(&self, address: u64, bad: BadId);
}
