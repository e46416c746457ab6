//! Moves bytes. Each operation checks its arguments and becomes a job, which `bind` makes a plan of.

mod bind;
pub mod blocks;
mod budget;
mod collisions;
mod fetch;
mod ids;
mod jobs;
mod overlap;
pub mod pairs;
mod pitched;
mod request;
mod route;
#[cfg(test)]
mod tests;
pub mod write;
