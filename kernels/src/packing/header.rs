//! The header before each layer of a packed block, and how a kernel says what is wrong with a block.

use crate::common::fault::Fault;

pub const HEADER_BYTES: u32 = 32;
pub const MAGIC: u32 = u32::from_le_bytes(*b"KVFP");
pub const VERSION: u32 = 1;

/// The eight u32s of a header, and then what can be wrong within a tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Field {
    Magic,
    /// A byte each for the version, the codec and the element's type.
    Encoding,
    Length,
    Tokens,
    /// The heads in the low half, and the dim in the high one.
    Keys,
    Values,
    /// Its number in the low half, and how many there are in the high one.
    Layer,
    JoinedPool,
    Window,
    Escapes,
}

impl Field {
    const ALL: [Self; 10] = [
        Self::Magic,
        Self::Encoding,
        Self::Length,
        Self::Tokens,
        Self::Keys,
        Self::Values,
        Self::Layer,
        Self::JoinedPool,
        Self::Window,
        Self::Escapes,
    ];

    #[inline(always)]
    pub(super) fn fault(field: u32, position: u32, found: u32, expected: u32) -> Fault {
        let value = i64::from(expected) << 32 | i64::from(found);
        Fault { value, position, kind: Fault::FIRST_FIELD + field }
    }

    /// The field, its value and the right one, if the fault is that of a block.
    pub fn of_fault(Fault { value, kind, .. }: Fault) -> Option<(Self, u32, u32)> {
        let field = Self::ALL.get(kind.checked_sub(Fault::FIRST_FIELD)? as usize)?;
        Some((*field, value as u32, (value >> 32) as u32))
    }
}
