//! The operations. Each checks its arguments, asks the planner, and binds the result to a route.

pub mod copy;
