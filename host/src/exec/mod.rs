//! Runs planned work of any kind: on a stream, in a scope or in a graph.

pub mod between_gpus;
mod claim;
pub mod compute;
pub mod cpu;
pub mod dma;
pub mod executor;
pub mod faults;
pub mod graph;
pub mod kernels;
pub mod plan;
pub mod program;
pub mod runs;
pub mod scope;
pub mod staged;
mod submit;
mod tables;
pub mod work;
