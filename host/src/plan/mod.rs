//! The planner: checks work, picks a route and shapes launches. It knows nothing of CUDA.

#![forbid(unsafe_code)]

pub mod attention;
pub mod compute;
pub mod conv;
pub mod dma;
pub mod element;
pub mod geometry;
pub mod heads;
pub mod ids;
pub mod launch;
pub mod layout;
pub mod nest;
pub mod nest_kernel;
pub mod options;
pub mod order;
pub mod overlap;
pub mod pair_kernel;
pub mod pairs;
pub mod place;
pub mod program;
pub mod route;
pub mod runs;
pub mod shape;
#[cfg(test)]
mod tests;
pub mod transfer;
pub mod walk;
