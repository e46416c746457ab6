//! What the process keeps for each GPU that it has opened.

use parking_lot::Mutex;

use kvferry_kernels::manifest::{Entry, MODULES};
use kvferry_kernels::movement::MAX_SHARED_BYTES;

use super::ring::Rings;
use super::shelf::Shelf;
use crate::driver::{Context, Function, Module};
use crate::plan::launch::Hardware;
use crate::{DeviceInfo, Event, Result, Stream};

/// The PTX of a module, and the shared memory that its kernels may ask for.
fn build(module: &str, hopper: bool) -> (&'static str, u32) {
    match (module, hopper) {
        ("movement", false) => (include_str!("../../ptx/movement.sm_80.ptx"), 0),
        ("movement", true) => (include_str!("../../ptx/movement.sm_90a.ptx"), MAX_SHARED_BYTES),
        ("neighbour", _) => (include_str!("../../ptx/neighbour.sm_80.ptx"), 0),
        _ => unreachable!("{module} is not embedded"),
    }
}

/// Lives until the process ends, because a caller's captured graph may too.
pub struct Shared {
    pub context: Context,
    pub info: DeviceInfo,
    pub shelf: Shelf,
    pub rings: Rings,
    /// Carries batches for the legacy stream, on which the driver refuses them.
    pub detour: Mutex<(Stream, Event)>,
    idle_streams: Mutex<Vec<Stream>>,
    /// For each module the portable build, then Hopper's; each is loaded on first use.
    modules: [[Mutex<Option<Module>>; 2]; MODULES.len()],
}

/// A GPU, and the build of the kernels to use on it.
#[derive(Clone, Copy)]
pub struct Gpu {
    pub shared: &'static Shared,
    pub uses_hopper_build: bool,
}

impl Gpu {
    pub fn open(ordinal: usize, portable: bool) -> Result<Self> {
        static OPENED: Mutex<Vec<&'static Shared>> = Mutex::new(Vec::new());
        let mut opened = OPENED.lock();
        let shared = match opened.iter().find(|shared| shared.info.ordinal == ordinal) {
            Some(shared) => shared,
            None => {
                let (context, info) = Context::retain(ordinal)?;
                &*opened.push_mut(Box::leak(Box::new(Shared {
                    context,
                    info,
                    shelf: Shelf::new(context),
                    rings: Rings::default(),
                    detour: Mutex::new((Stream::new(context)?, Event::new(context)?)),
                    idle_streams: Mutex::default(),
                    modules: Default::default(),
                })))
            }
        };
        // sm_90a code runs on exactly that architecture.
        Ok(Self {
            shared,
            uses_hopper_build: !portable && shared.info.compute_capability == (9, 0),
        })
    }

    pub fn context(self) -> Context {
        self.shared.context
    }

    pub fn hardware(self) -> Hardware {
        let DeviceInfo { sms, has_batch_copy, .. } = self.shared.info;
        Hardware { sms, has_bulk: self.uses_hopper_build, has_batch_copy }
    }

    pub fn function(self, entry: Entry) -> Result<Function> {
        let index = MODULES
            .iter()
            .position(|module| module.entries.iter().any(|other| other.name == entry.name));
        let index = index.expect("the manifest lists the entry");
        let (manifest, hopper) =
            (MODULES[index], self.uses_hopper_build && MODULES[index].has_hopper_build);
        let mut slot = self.shared.modules[index][usize::from(hopper)].lock();
        let module = match &mut *slot {
            Some(module) => module,
            empty => {
                let (ptx, shared_bytes) = build(manifest.name, hopper);
                let entries = manifest.entries.iter().map(|entry| entry.name);
                empty.insert(Module::load(self.context(), ptx, entries, shared_bytes)?)
            }
        };
        Ok(module.function(entry.name))
    }

    /// Lends `work` a stream that nothing else uses, and waits for it even if `work` fails.
    pub fn run_to_end<T>(self, work: impl FnOnce(&Stream) -> Result<T>) -> Result<T> {
        let idle = self.shared.idle_streams.lock().pop();
        let stream = idle.map_or_else(|| Stream::new(self.context()), Ok)?;
        let result = work(&stream);
        stream.synchronize()?;
        self.shared.idle_streams.lock().push(stream);
        result
    }
}
