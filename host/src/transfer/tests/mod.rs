//! What the planner decides, where no test of a result on the CPU can see it.

mod launches;
mod pools;
mod routes;
mod strided;
