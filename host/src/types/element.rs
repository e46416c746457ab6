//! The types of elements.

use std::fmt;

use kvferry_kernels::common::element::{BF16, E4M3, E5M2, F16, F32};

use crate::{Error, Result};

/// The type of the elements of a pool or a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Element {
    /// IEEE half precision.
    F16,
    /// bfloat16.
    Bf16,
    /// IEEE single precision.
    F32,
    /// An 8-bit float.
    Fp8(Fp8),
    /// An integer of this many bytes. A transfer lets it carry the bits of any other type.
    Integer(u8),
    /// A type that kvferry can only move, with its name and its size in bytes.
    Other(&'static str, u8),
}

/// An FP8 format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Fp8 {
    /// PyTorch's `float8_e4m3fn`, whose largest value is 448.
    E4M3,
    /// PyTorch's `float8_e5m2`, whose largest finite value is 57,344.
    E5M2,
}

impl Element {
    /// The bytes in one element.
    pub const fn bytes(self) -> usize {
        match self {
            Self::Fp8(_) => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::F32 => 4,
            Self::Integer(bytes) | Self::Other(_, bytes) => bytes as usize,
        }
    }

    /// The number by which kernels know the type, or 0 if none computes with it.
    pub(crate) fn code(self) -> u32 {
        match self {
            Self::F16 => F16,
            Self::Bf16 => BF16,
            Self::F32 => F32,
            Self::Fp8(Fp8::E4M3) => E4M3,
            Self::Fp8(Fp8::E5M2) => E5M2,
            Self::Integer(_) | Self::Other(..) => 0,
        }
    }

    pub(crate) fn check_is_half(self, what: &str) -> Result<()> {
        match self {
            Self::F16 | Self::Bf16 => Ok(()),
            _ => Err(Error::invalid(what, self, "f16 or bf16")),
        }
    }

    pub(crate) fn check_is_half_or_f32(self, what: impl fmt::Display) -> Result<()> {
        match self {
            Self::F16 | Self::Bf16 | Self::F32 => Ok(()),
            _ => Err(Error::invalid(&what.to_string(), self, "f16, bf16 or f32")),
        }
    }
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::F16 => f.pad("f16"),
            Self::Bf16 => f.pad("bf16"),
            Self::F32 => f.pad("f32"),
            Self::Fp8(format) => format.fmt(f),
            Self::Integer(bytes) => write!(f, "{}-bit integers", 8 * u32::from(*bytes)),
            Self::Other(name, _) => f.pad(name),
        }
    }
}

impl fmt::Display for Fp8 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::E4M3 { "e4m3" } else { "e5m2" })
    }
}
