//! What several kernels share.

pub mod divisor;
pub mod element;
#[cfg(target_arch = "nvptx64")]
pub mod epilogue;
pub mod fault;
pub mod simt;
pub mod table;
pub mod tile;
