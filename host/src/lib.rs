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

mod attention;
mod conv;
mod device;
mod driver;
mod error;
mod exec;
mod files;
#[cfg(test)]
mod fixtures;
mod layout;
mod pool;
mod route;
mod transfer;
mod tuning;
mod types;
pub mod validate;

pub use attention::planner::{Attention, AttentionShape, DenseMask, Diagonal, Tokens};
pub use conv::planner::{Conv2d, ConvKernel, ConvShape};
pub use device::buffer::{DeviceBuffer, PinnedBuffer};
pub use device::{Device, DeviceOptions};
pub use driver::{DeviceInfo, Event, Stream};
pub use error::{Error, Result, Side};
pub use exec::faults::WorkLog;
pub use exec::graph::Graph;
pub use exec::plan::Plan;
pub use exec::scope::Scope;
pub use exec::work::Work;
pub use files::{load, save, save_with_exact_layers};
pub use layout::heads::{HeadShare, heads_of_rank, reshard_heads};
pub use layout::shape::{Axis, Shape};
pub use layout::{Layout, order};
pub use pool::Pool;
pub use pool::packed::PackedLayout;
pub use pool::spill::SpillBytes;
pub use pool::stored::BLOCK_FORMAT;
#[doc(hidden)]
pub use pool::wire::Wire;
pub use route::Route;
pub use transfer::blocks::{Transfer, permute, transfer, transfer_tokens};
pub use transfer::pairs::Sizes;
pub use transfer::write::{NewTokens, Scale, Write, write};
pub use types::codec::Codec;
pub use types::element::{Element, Fp8};
pub use types::ids::Ids;
pub use types::memory::Memory;
pub use types::options::Options;
