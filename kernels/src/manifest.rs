//! Every PTX module and entry point, as the host launches them and the build audits them.

use crate::{movement, neighbour};

/// A kernel entry point.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub name: &'static str,
    /// The launch bound, which also caps the registers.
    pub max_threads: u32,
    /// Size of each parameter, taken from its Rust type.
    pub param_bytes: &'static [usize],
}

/// Kernels that are compiled and loaded together. Its name is also its cargo feature.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Module {
    pub name: &'static str,
    pub entries: &'static [Entry],
    /// Whether an sm_90a build exists beside the portable one.
    pub has_hopper_build: bool,
}

/// The modules that the host embeds.
pub const MODULES: &[Module] = &[movement::MODULE, neighbour::MODULE];

/// Built but never shipped: it shows whether the compiler duplicates barriers.
pub const CANARY: Module = Module {
    name: "canary",
    entries: &[Entry { name: "kvferry_canary", max_threads: 256, param_bytes: &[8] }],
    has_hopper_build: true,
};
