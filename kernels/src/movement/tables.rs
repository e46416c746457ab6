//! Tables of addresses, sizes and ids, wherever they lie.

use bytemuck::{Pod, Zeroable};

use super::BadId;

/// Words of tables that fit beside the other parameters in the 4,096 bytes of a launch.
pub const INLINE_WORDS: usize = 440;

/// A launch's own tables, passed by value.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C, align(16))]
pub struct InlineWords(pub [u64; INLINE_WORDS]);

/// Where a table starts: in the launch's own words, or at an address of the caller's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Table(u64);

impl Table {
    const OWN: u64 = 1 << 63;

    /// The table that starts at this index of the launch's own words.
    pub const fn own(first_word: usize) -> Self {
        Self(Self::OWN | (first_word as u64 * 8))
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

    /// The table's address, given that of the launch's own words.
    #[inline(always)]
    pub const fn address(self, own_words: u64) -> u64 {
        if self.0 & Self::OWN == 0 { self.0 } else { own_words + (self.0 ^ Self::OWN) }
    }
}

/// Reads tables.
pub trait Tables {
    /// Entry `index` of a table of 64-bit values.
    fn word(&self, table: Table, index: u32) -> u64;
    /// Entry `index` of a 16-byte aligned table of pairs of them, in one access.
    fn word_pair(&self, table: Table, index: u32) -> [u64; 2];
    /// Entry `index` of a table of 32-bit values.
    fn half_word(&self, table: Table, index: u32) -> u32;
    /// [`word`](Self::word) if `active`, else 0. Unlike loads in branches, these overlap.
    fn word_if(&self, table: Table, index: u32, active: bool) -> u64 {
        if active { self.word(table, index) } else { 0 }
    }
    /// The same for [`half_word`](Self::half_word).
    fn half_word_if(&self, table: Table, index: u32, active: bool) -> u32 {
        if active { self.half_word(table, index) } else { 0 }
    }
    /// Writes `bad` to the address that the launch was given for it.
    fn report(&self, address: u64, bad: BadId);
}
