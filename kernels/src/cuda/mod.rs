//! The hardware, as small functions. All inline PTX lives here.

pub mod arithmetic;
#[cfg(feature = "hopper")]
pub mod bulk;
pub mod float;
mod glue;
pub mod memory;
pub mod mma;
#[cfg(feature = "hopper")]
pub mod ring;
pub mod shared;
#[cfg(feature = "hopper")]
pub mod team;
#[cfg(feature = "hopper")]
pub mod tma;
pub mod warp;
#[cfg(feature = "hopper")]
pub mod wgmma;
