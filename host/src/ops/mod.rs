//! The operations. Each checks its arguments, asks the planner, and binds the result to a route.

mod bind;
pub mod copy;
mod pitched;
pub mod transfer;
