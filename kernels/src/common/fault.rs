//! How a kernel tells the host of something that only it could find.

use bytemuck::{Pod, Zeroable};

/// One store writes all of it, so two faults never mix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C, align(16))]
pub struct Fault {
    pub value: i64,
    /// The place in the lists of ids.
    pub position: u32,
    pub kind: u32,
}

impl Fault {
    pub const NONE: u32 = 0;
    /// The value is an id that is out of range.
    pub const SOURCE_ID: u32 = 1;
    pub const DESTINATION_ID: u32 = 2;
    /// The value has an id in its low half, and that id's other position in its high half.
    pub const WRITTEN_TWICE: u32 = 3;
    pub const READ_AND_WRITTEN: u32 = 4;
    /// A damaged block has this kind plus the number of the field that is wrong. The value has what
    /// was found in its low half, and what was expected in its high half.
    pub const FIRST_FIELD: u32 = 5;
}
