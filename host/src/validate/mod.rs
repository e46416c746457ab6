//! Checks that a result is exactly right, and times it. Nothing here shares index code with the
//! kernels or the planner.

mod noise;
mod specimen;
mod timing;

pub use noise::{compare, fill};
pub use specimen::{Piece, Place, Specimen};
pub use timing::{Stopwatch, Timing, race};
