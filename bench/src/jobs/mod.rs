//! The jobs that the commands check and time, built on the library's harness.

mod fixture;
pub mod neighbours;
pub mod pitched;
pub mod planning;
pub mod scenarios;
