//! The planner: checks a transfer, picks its route and shapes its launches. It calls no driver.

#![forbid(unsafe_code)]

pub mod blocks;
pub mod collisions;
pub mod dma;
pub mod footprint;
pub mod geometry;
pub mod ids;
pub mod in_place;
pub mod launch;
pub mod overlap;
pub mod packing;
pub mod pair_kernel;
pub mod pair_table;
pub mod pairs;
pub mod pieces;
pub mod request;
pub mod route;
pub mod runs;
pub mod schedule;
pub mod staging;
pub mod strided;
pub mod strided_kernel;
#[cfg(test)]
mod tests;
pub mod transpose;
pub mod views;
pub mod walk;
pub mod write;
