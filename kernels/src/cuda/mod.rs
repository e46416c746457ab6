//! The hardware, as small functions. All inline PTX lives here.

pub mod arithmetic;
#[cfg(feature = "hopper")]
pub mod bulk;
#[cfg(feature = "hopper")]
pub mod cluster;
pub mod float;
mod glue;
pub mod memory;
pub mod mma;
#[cfg(feature = "hopper")]
pub mod named_barrier;
pub mod pdl;
#[cfg(feature = "hopper")]
pub mod pipeline;
#[cfg(feature = "hopper")]
pub mod registers;
pub mod shared;
#[cfg(feature = "hopper")]
pub mod tma;
pub mod warp;
#[cfg(feature = "hopper")]
pub mod wgmma;
