//! What several kernels share.

pub mod divisor;
#[cfg(target_arch = "nvptx64")]
pub mod epilogue;
pub mod simt;
pub mod table;
pub mod tile;
