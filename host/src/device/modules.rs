//! The embedded PTX, which the driver compiles on first use.

use kvferry_kernels::attention::decode;
use kvferry_kernels::manifest::{AFTER_HOPPER, Builds, Entry, MODULES};
use kvferry_kernels::{WARP_LANES, conv, movement};
use parking_lot::{Mutex, RwLock};

use crate::Result;
use crate::driver::{Context, Function};
use crate::types::launch::{Clusters, Grid, Hardware};

const ENTRY: &str = ".visible .entry ";

/// `is_tuned` picks the second build of a module that has two.
fn ptx(module: &str, is_tuned: bool) -> &'static str {
    match (module, is_tuned) {
        ("movement", false) => include_str!("../../ptx/movement.sm_80.ptx"),
        ("movement", true) => include_str!("../../ptx/movement.sm_90.ptx"),
        ("elementwise", false) => include_str!("../../ptx/elementwise.sm_80.ptx"),
        ("elementwise", true) => include_str!("../../ptx/elementwise.sm_90.ptx"),
        ("packing", false) => include_str!("../../ptx/packing.sm_80.ptx"),
        ("packing", true) => include_str!("../../ptx/packing.sm_90.ptx"),
        ("neighbour", _) => include_str!("../../ptx/neighbour.sm_80.ptx"),
        ("attention", _) => include_str!("../../ptx/attention.sm_80.ptx"),
        ("attention_hopper", _) => include_str!("../../ptx/attention_hopper.sm_90a.ptx"),
        ("decode", false) => include_str!("../../ptx/decode.sm_80.ptx"),
        ("decode", true) => include_str!("../../ptx/decode.sm_90.ptx"),
        ("conv", _) => include_str!("../../ptx/conv.sm_80.ptx"),
        ("conv_hopper", _) => include_str!("../../ptx/conv_hopper.sm_90a.ptx"),
        ("conv_direct", false) => include_str!("../../ptx/conv_direct.sm_80.ptx"),
        ("conv_direct", true) => include_str!("../../ptx/conv_direct.sm_90.ptx"),
        _ => unreachable!("{module} is not embedded"),
    }
}

/// The declarations at the top of `ptx`, and one of its entries.
fn entry_alone(ptx: &str, name: &str) -> String {
    let mut parts = ptx.split(ENTRY);
    let header = parts.next().unwrap_or_default();
    let entry =
        parts.find(|part| part.strip_prefix(name).is_some_and(|rest| rest.starts_with('(')));
    [header, ENTRY, entry.expect("the build checks the entries")].concat()
}

/// Asks about a small kernel, which compiles quickly, given all of an SM's shared memory.
pub fn count_clusters(context: Context, hardware: Hardware) -> Result<Clusters> {
    let (name, Hardware { shared_bytes, .. }) = (conv::CAST.name, hardware);
    let function =
        Function::load(context, &entry_alone(ptx("conv", false), name), name, shared_bytes)?;
    let mut clusters = Clusters::default();
    for (blocks, count) in (1..).zip(&mut clusters) {
        *count = function
            .resident_clusters(context, Grid { blocks, threads: WARP_LANES, shared_bytes })?;
    }
    Ok(clusters)
}

/// The entries that have been loaded, each alone.
#[derive(Default)]
pub struct Modules {
    /// With whether each is for the tuned kernels.
    loaded: RwLock<Vec<(&'static str, bool, Function)>>,
    /// Held while the driver compiles, so that launches of other entries go on.
    loading: Mutex<()>,
}

impl Modules {
    pub fn function(&self, context: Context, entry: Entry, hardware: Hardware) -> Result<Function> {
        let find = |is_tuned| {
            let loaded = self.loaded.read();
            let found = loaded.iter().find(|found| found.1 == is_tuned && found.0 == entry.name);
            found.map(|&(.., function)| function)
        };
        if let Some(function) = find(hardware.has_bulk) {
            return Ok(function);
        }
        let _loading = self.loading.lock();
        let module = MODULES.iter().find(|module| module.entries.contains(&entry));
        let module = module.expect("the manifest lists the entry");
        let shared = (module.builds != Builds::Both).then(|| find(!hardware.has_bulk)).flatten();
        let has_buffers =
            hardware.has_bulk && *module == movement::MODULE || *module == decode::MODULE;
        let shared_bytes = if has_buffers { hardware.shared_bytes } else { entry.shared_bytes };
        let load = || {
            let mut ptx = entry_alone(ptx(module.name, hardware.has_bulk), entry.name);
            if hardware.has_bulk && !hardware.has_wgmma {
                ptx = AFTER_HOPPER.iter().fold(ptx, |ptx, (old, new)| ptx.replace(old, new));
            }
            Function::load(context, &ptx, entry.name, shared_bytes)
        };
        let function = find(hardware.has_bulk).or(shared).map_or_else(load, Ok)?;
        self.loaded.write().push((entry.name, hardware.has_bulk, function));
        Ok(function)
    }
}
