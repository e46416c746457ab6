//! From Rust to audited PTX.

pub mod audit;
pub mod compile;
pub mod finish;
pub mod wrapper;
