//! The ways to pack a block.

use std::fmt;
use std::str::FromStr;

use kvferry_kernels::packing::{INT4, INT8, LOSSLESS};

use crate::{Error, Result};

/// How a [packed pool](crate::Pool::packed) holds its blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Codec {
    /// Keeps every bit of bf16, f16 and FP8.
    Lossless,
    /// Rounds bf16 and f16 to 8 bits an element, with all its scales and checksums.
    Int8,
    /// Rounds bf16, f16 and FP8 to about 5 bits an element.
    Int4,
}

impl Codec {
    pub(crate) const ALL: [Self; 3] = [Self::Lossless, Self::Int8, Self::Int4];

    /// What stands for it in a header.
    pub(crate) fn number(self) -> u32 {
        match self {
            Self::Lossless => LOSSLESS,
            Self::Int8 => INT8,
            Self::Int4 => INT4,
        }
    }
}

impl fmt::Display for Codec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Lossless => "lossless",
            Self::Int8 => "int8",
            Self::Int4 => "int4",
        })
    }
}

impl FromStr for Codec {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|codec| codec.to_string() == name).ok_or_else(|| {
            Error::invalid("the codec", format_args!("`{name}`"), "lossless, int8 or int4")
        })
    }
}
