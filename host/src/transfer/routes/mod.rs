//! The executors that only transfers use. Kernels run through `exec`.

mod chunks;
mod claim;
pub mod copy_engine;
pub mod cpu;
pub mod fetched_ids;
pub mod packed_cpu;
pub mod packed_staged;
mod pageable;
mod pipeline;
pub mod staged;
pub mod substitute;
