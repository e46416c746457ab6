//! Every PTX module and entry point, as the host launches them and the build audits them.

use crate::probes::neighbour;
use crate::{attention, conv, elementwise, movement, packing};

/// A kernel entry point.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub name: &'static str,
    /// The launch bound, which also caps the registers.
    pub max_threads: u32,
    /// Size of each parameter, taken from its Rust type.
    pub param_bytes: &'static [usize],
    /// The most shared memory that a launch may ask for, if that is the same in every build.
    pub shared_bytes: u32,
}

impl Entry {
    /// An entry that takes `P`, and the address of its plan's tables.
    pub const fn new<P>(name: &'static str, max_threads: u32, shared_bytes: u32) -> Self {
        Self {
            name,
            max_threads,
            param_bytes: const { &[size_of::<P>(), size_of::<u64>()] },
            shared_bytes,
        }
    }

    /// An entry that also takes the address at which to report a fault.
    pub const fn reporting<P>(name: &'static str, max_threads: u32) -> Self {
        Self { name, max_threads, param_bytes: const { &[size_of::<P>(), 8, 8] }, shared_bytes: 0 }
    }
}

/// An array of the entries of some tables of variants and, after a semicolon, of some others.
#[macro_export]
macro_rules! entries_of {
    ($($variants:ident),+ $(; $($other:expr),+)?) => {{
        const OTHERS: &[Entry] = &[$($($other),+)?];
        let mut entries = [[$($variants[0].entry),+][0]; $($variants.len() +)+ OTHERS.len()];
        let mut next = 0;
        $(
            let first = next;
            while next - first < $variants.len() {
                entries[next] = $variants[next - first].entry;
                next += 1;
            }
        )+
        entries.split_at_mut(next).1.copy_from_slice(OTHERS);
        entries
    }};
}

/// What a module is compiled for: sm_80; sm_90a, which only Hopper runs; or both sm_80 and sm_90,
/// which later GPUs run too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Builds {
    Portable,
    Hopper,
    Both,
}

/// What to replace in an sm_90 build for the GPUs after Hopper, whose drivers all take PTX 8.6. On
/// sm_120, the older form of a bulk copy becomes a system call.
pub const AFTER_HOPPER: [(&str, &str); 2] = [
    (".version 8.0", ".version 8.6"),
    ("cp.async.bulk.shared::cluster", "cp.async.bulk.shared::cta"),
];

/// Kernels that are compiled together. Its name is also its cargo feature.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Module {
    pub name: &'static str,
    pub entries: &'static [Entry],
    pub builds: Builds,
    /// Whether its loops over registers must be unrolled in full.
    pub is_unrolled: bool,
}

/// The modules that the host embeds.
pub const MODULES: &[Module] = &[
    movement::MODULE,
    elementwise::MODULE,
    packing::MODULE,
    neighbour::MODULE,
    attention::PORTABLE_MODULE,
    attention::HOPPER_MODULE,
    attention::decode::MODULE,
    conv::PORTABLE_MODULE,
    conv::HOPPER_MODULE,
    conv::direct::MODULE,
];

/// Built but never shipped: it shows whether the compiler duplicates barriers.
pub const CANARY: Module = Module {
    name: "canary",
    entries: &[Entry {
        name: "kvferry_canary",
        max_threads: 256,
        param_bytes: &[8],
        shared_bytes: 0,
    }],
    builds: Builds::Both,
    is_unrolled: false,
};
