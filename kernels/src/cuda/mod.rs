//! The hardware, as small functions. All inline PTX lives here.

pub mod arithmetic;
#[cfg(feature = "hopper")]
pub mod bulk;
mod glue;
pub mod memory;
pub mod warp;
