//! The CUDA driver, and the only user of cust.
//!
//! cust finds devices, allocates, and loads PTX. Streams, events and launches call the driver
//! directly, since cust cannot wrap a foreign stream and drops the non-blocking flag.

mod api;
mod context;
mod copy;
mod drain;
mod event;
mod forward;
mod graph;
mod info;
mod memory;
mod module;
mod node;
mod peer;
mod stream;
mod tensor_map;

pub use api::{INVALID_VALUE, NOT_SUPPORTED, OUT_OF_MEMORY};
pub use context::{Context, drop_beside_capture, in_relaxed_mode};
pub use copy::has_batch_copy;
pub use drain::then_wait;
pub use event::Event;
pub use graph::{Executable, release_retired};
pub use info::DeviceInfo;
pub use memory::{DeviceMemory, HostMemory, Region};
pub use module::{Call, Function};
pub use node::Node;
pub use stream::Stream;

/// Reads a variable of the environment that can turn off a feature of the driver's.
fn is_switched_on(name: &str) -> crate::Result<bool> {
    match std::env::var_os(name).unwrap_or_default() {
        value if value.is_empty() || value == "1" => Ok(true),
        value if value == "0" => Ok(false),
        value => Err(crate::Error::invalid(name, format_args!("`{}`", value.display()), "0 or 1")),
    }
}
