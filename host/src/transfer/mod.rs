//! Moves bytes. Each operation checks its arguments, asks the planner, and binds the answer to a
//! route.

mod bind;
pub mod blocks;
pub mod component;
mod packed_pool;
mod packing;
pub mod pairs;
mod pitched;
mod placement;
mod planner;
pub mod pool;
mod routes;
pub mod stored;
pub mod write;
