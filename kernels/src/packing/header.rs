//! The headers of a packed block and of its layers, and how a kernel says what is wrong with a block.

use crate::common::fault::Fault;

/// Of either kind of header.
pub const HEADER_BYTES: u32 = 16;
pub const MAGIC: u32 = u32::from_le_bytes(*b"KVFP");
pub const VERSION: u32 = 2;

/// The four u32s of a block's header and the four of a layer's, and then what can be wrong with a tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Field {
    Magic,
    /// A byte each for the version and the codec.
    Encoding,
    Layers,
    Tiles,
    /// The tokens in the low half, and the number of the joined pool in the high one.
    Tokens,
    /// The heads in the low half, and the dim in the high one.
    Keys,
    Values,
    /// A byte each for the type and the coding of the keys, and then the same of the values.
    Codings,
    Checksum,
    /// The spill area lacks a tile's overflow. What was found is the block's id.
    Overflow,
    /// There was no room for it there. What was found is the block's id.
    Room,
}

impl Field {
    pub const ALL: [Self; 11] = [
        Self::Magic,
        Self::Encoding,
        Self::Layers,
        Self::Tiles,
        Self::Tokens,
        Self::Keys,
        Self::Values,
        Self::Codings,
        Self::Checksum,
        Self::Overflow,
        Self::Room,
    ];

    #[inline(always)]
    pub(super) fn fault([field, found, expected]: [u32; 3], position: u32) -> Fault {
        let value = i64::from(expected) << 32 | i64::from(found);
        Fault { value, position, kind: Fault::FIRST_FIELD + field }
    }

    /// The field, its value and the right one, if the fault is that of a block.
    pub fn of_fault(Fault { value, kind, .. }: Fault) -> Option<(Self, u32, u32)> {
        let field = Self::ALL.get(kind.checked_sub(Fault::FIRST_FIELD)? as usize)?;
        Some((*field, value as u32, (value >> 32) as u32))
    }
}
