//! The header before each layer of a packed block, and how a kernel says what is wrong with a block.

use crate::movement::BadId;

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
    /// The lower numbers in a report stand for the sides of a bad id.
    const FIRST_REPORT: u32 = 3;

    #[inline(always)]
    pub(super) fn report(field: u32, position: u32, found: u32, expected: u32) -> BadId {
        let value = i64::from(expected) << 32 | i64::from(found);
        BadId { value, position, side: Self::FIRST_REPORT + field }
    }

    /// The field, its value and the right one, if the report is of a block.
    pub fn of_report(bad: BadId) -> Option<(Self, u32, u32)> {
        let field = Self::ALL.get(bad.side.checked_sub(Self::FIRST_REPORT)? as usize)?;
        Some((*field, bad.value as u32, (bad.value >> 32) as u32))
    }
}
