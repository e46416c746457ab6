//! Plain data that the other modules share. Nothing here calls the driver.

pub mod codec;
pub mod element;
pub mod ids;
pub mod launch;
pub mod memory;
pub mod memory_kind;
pub mod options;
pub mod packed;
pub mod ranges;
