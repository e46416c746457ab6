//! The planner: checks work, picks a route and shapes launches. It knows nothing of CUDA.

#![forbid(unsafe_code)]

pub mod launch;
pub mod options;
pub mod overlap;
pub mod pair_kernel;
pub mod pairs;
pub mod place;
pub mod route;
pub mod runs;
