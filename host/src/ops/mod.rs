//! The operations. Each checks its arguments, asks the planner, and binds the result to a route.

mod attention;
mod bind;
mod compute;
mod conv;
pub mod copy;
mod pitched;
pub mod transfer;
