//! Checks that a result is exactly right, and times it. Nothing here shares index code with the
//! kernels or the planner.
//!
//! [`Harness`] runs whole jobs. The other types are what it is built from.

mod attention;
mod conv;
mod floats;
mod harness;
mod neighbour;
mod noise;
mod packing;
mod permute;
mod pool_specimen;
mod specimen;
mod timing;
mod trial;

pub use attention::{
    AttentionErrors, AttentionJob, AttentionMeasurement, AttentionTrial, MaskPattern,
};
pub use conv::{ConvData, ConvJob, ConvMeasurement, ConvTrial};
pub use harness::{Harness, Measurement};
pub use noise::{compare, fill, scattered_ids};
pub use permute::{BlockFormat, Permutation};
pub use pool_specimen::PoolSpecimen;
pub use specimen::{Piece, Place, Specimen};
pub use timing::{Stopwatch, Timing, race};
pub use trial::Trial;
