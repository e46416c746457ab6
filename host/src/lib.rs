//! Moves an LLM's KV cache between GPU and host memory, with kernels written in Rust.
//!
//! Describe the work to a [`Device`], which checks it and returns a [`Plan`]; run the plan as
//! often as you like. [`Device::cpu`] needs no GPU.
//!
//! ```
//! use kvferry::{Device, Memory, Options};
//!
//! let device = Device::open(0).unwrap_or_else(|_| Device::cpu());
//! let (from, mut to) = ([1u8, 2, 3, 4], [0u8; 4]);
//! let (src, dst) = (Memory::new(&from), Memory::new_mut(&mut to));
//! let pairs = [(src.slice(0..2)?, dst.slice(2..4)?), (src.slice(2..4)?, dst.slice(0..2)?)];
//! device.plan_copy(pairs, &Options::new())?.run()?;
//! assert_eq!(to, [3, 4, 1, 2]);
//! # Ok::<(), kvferry::Error>(())
//! ```

#![deny(missing_docs)]

mod buffer;
mod device;
mod driver;
mod error;
mod graph;
mod ids;
mod memory;
mod ops;
mod plan;
mod pool;
mod prepared;
mod runtime;
mod scope;
pub mod validate;

pub use buffer::{DeviceBuffer, PinnedBuffer};
pub use device::{Device, DeviceOptions};
pub use driver::{DeviceInfo, Event, Stream};
pub use error::{Error, Result, Side};
pub use graph::Graph;
pub use ids::Ids;
pub use memory::Memory;
pub use ops::copy::Sizes;
pub use ops::transfer::{Transfer, permute, transfer, transfer_tokens};
pub use plan::attention::{Attention, AttentionShape, DenseMask, Diagonal, Tokens};
pub use plan::conv::{Conv2d, ConvKernel, ConvShape};
pub use plan::element::Element;
pub use plan::heads::{HeadShare, heads_of_rank, reshard_heads};
pub use plan::layout::Layout;
pub use plan::options::{Options, Route};
pub use plan::order;
pub use plan::shape::{Axis, Shape};
pub use pool::Pool;
pub use prepared::Plan;
pub use runtime::keeper::Finish;
pub use scope::Scope;
