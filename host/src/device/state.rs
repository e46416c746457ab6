//! What the process keeps for each GPU that it has opened.

use std::sync::OnceLock;

use parking_lot::Mutex;

use kvferry_kernels::manifest::Entry;

use super::link::QueuedDmas;
use super::modules::{Modules, count_clusters};
use super::staging_buffers::SharedStaging;
use super::table_pool::{Block, TablePool};
use crate::driver::{Context, Function, has_batch_copy, then_wait};
use crate::types::launch::{Clusters, Hardware};
use crate::{DeviceInfo, Result, Stream};

/// Lives until the process ends, because a caller's captured graph may too.
pub struct Shared {
    pub context: Context,
    pub info: DeviceInfo,
    pub(super) table_pool: TablePool,
    pub staging: SharedStaging,
    pub queued_dmas: QueuedDmas,
    idle_streams: Mutex<Vec<Stream>>,
    modules: Modules,
    clusters: OnceLock<Clusters>,
}

/// A GPU, and the build of the kernels to use on it.
#[derive(Clone, Copy)]
pub struct Gpu {
    pub shared: &'static Shared,
    /// Whether it takes the sm_90 builds and, on Hopper itself, those for sm_90a.
    pub is_tuned: bool,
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
                    table_pool: TablePool::default(),
                    staging: SharedStaging::default(),
                    queued_dmas: QueuedDmas::default(),
                    idle_streams: Mutex::default(),
                    modules: Default::default(),
                    clusters: OnceLock::new(),
                })))
            }
        };
        let DeviceInfo { compute_capability, driver_version, .. } = shared.info;
        // Their PTX needs CUDA 12.
        Ok(Self {
            shared,
            is_tuned: !portable && compute_capability >= (9, 0) && driver_version.0 >= 12,
        })
    }

    pub fn context(self) -> Context {
        self.shared.context
    }

    pub fn hardware(self) -> Hardware {
        let info = &self.shared.info;
        Hardware {
            sms: info.sms,
            shared_bytes: info.shared_bytes,
            has_bulk: self.is_tuned,
            has_wgmma: self.is_tuned && info.compute_capability == (9, 0),
            has_fast_link: info.has_host_atomics,
            has_batch_copy: has_batch_copy(),
            takes_host_pointers: info.takes_host_pointers,
        }
    }

    pub fn function(self, entry: Entry) -> Result<Function> {
        self.shared.modules.function(self.context(), entry, self.hardware())
    }

    /// A block of the table pool with room for `bytes`.
    pub fn table_block(self, bytes: usize) -> Result<Block> {
        self.shared.table_pool.acquire(self.context(), bytes)
    }

    /// Zeros unless Hopper's kernels are in use. The driver is asked once.
    pub fn clusters(self) -> Result<Clusters> {
        match (self.hardware().has_wgmma, self.shared.clusters.get()) {
            (false, _) => Ok(Clusters::default()),
            (true, Some(&known)) => Ok(known),
            (true, None) => count_clusters(self.context(), self.hardware())
                .map(|found| *self.shared.clusters.get_or_init(|| found)),
        }
    }

    /// Older drivers cannot capture a programmatic dependent launch in a graph.
    pub fn has_pdl(self) -> bool {
        self.is_tuned && self.shared.info.driver_version >= (12, 3)
    }

    /// Lends `work` a stream that nothing else uses, and waits for it even if `work` fails.
    pub fn run_to_end<T>(self, work: impl FnOnce(&Stream) -> Result<T>) -> Result<T> {
        let idle = self.shared.idle_streams.lock().pop();
        let stream = idle.map_or_else(|| Stream::new(self.context()), Ok)?;
        let result = then_wait(|| work(&stream), || stream.drain());
        self.shared.idle_streams.lock().push(stream);
        result
    }
}
