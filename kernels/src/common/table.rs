//! Where a kernel finds a table.

use bytemuck::{Pod, Zeroable};

/// Where a table starts: in the launch's own tables, or at an address of the caller's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Table(u64);

impl Table {
    const OWN: u64 = 1 << 63;

    /// The table that starts at this index of the launch's own tables.
    pub const fn own(first_u64: usize) -> Self {
        Self(Self::OWN | (first_u64 as u64 * 8))
    }

    /// The table at a device address.
    pub const fn foreign(address: u64) -> Self {
        Self(address)
    }

    /// False for a zeroed one, which stands for no table.
    #[inline(always)]
    pub const fn is_present(self) -> bool {
        self.0 != 0
    }

    /// Whether it is present, and the caller's.
    #[inline(always)]
    pub const fn is_foreign(self) -> bool {
        self.0 as i64 > 0
    }

    /// The table's address, given that of the launch's own tables.
    #[inline(always)]
    pub const fn address(self, own_tables: u64) -> u64 {
        if self.0 & Self::OWN == 0 { self.0 } else { own_tables + (self.0 ^ Self::OWN) }
    }
}
