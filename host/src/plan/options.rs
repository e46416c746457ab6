//! What a caller can ask of the planner.

use std::fmt;
use std::str::FromStr;

use crate::error::check_range;
use crate::{Error, Result};

const DEFAULT_STAGING_BYTES: usize = 64 << 20;
const MIN_STAGING_BYTES: usize = 1024;

/// How bytes are moved. A route that is asked for by name is taken or refused, never replaced.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Route {
    /// The planner picks from direction, size and count. [`Plan::route`](crate::Plan::route) says
    /// what it picked.
    #[default]
    Auto,
    /// The vectorized copy kernel. It cannot reach pageable memory.
    Kernel,
    /// The copy engines, in as few calls as possible: adjacent pieces are merged, and equally
    /// spaced ones become 2D copies.
    CopyEngine,
    /// `cuMemcpyBatchAsync`, or an error: it needs a CUDA 12.8 driver, and works neither on the
    /// legacy stream nor under capture.
    Batch,
    /// [`Batch`](Self::Batch) where it works, else [`Loop`](Self::Loop).
    BatchOrLoop,
    /// One `cuMemcpyAsync` for each piece.
    Loop,
    /// `cuMemcpy2DAsync`, or an error: the pieces must be rows at a pitch below 2^31.
    Pitched,
    /// Long DMAs through a device buffer, with a kernel that gathers into it or scatters from it.
    /// For pools and pitched copies between the host and the device.
    Staged,
    /// CPU threads, for host memory only.
    Cpu,
}

const ROUTE_NAMES: [(Route, &str); 9] = [
    (Route::Auto, "auto"),
    (Route::Kernel, "kernel"),
    (Route::CopyEngine, "copy_engine"),
    (Route::Batch, "batch"),
    (Route::BatchOrLoop, "batch_or_loop"),
    (Route::Loop, "loop"),
    (Route::Pitched, "pitched"),
    (Route::Staged, "staged"),
    (Route::Cpu, "cpu"),
];

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(ROUTE_NAMES[*self as usize].1)
    }
}

impl FromStr for Route {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let found = ROUTE_NAMES.iter().find(|(_, other)| *other == name);
        found.map(|&(route, _)| route).ok_or_else(|| {
            let names = ROUTE_NAMES.map(|(_, name)| name).join(", ");
            Error::invalid("the route", format_args!("`{name}`"), format_args!("one of {names}"))
        })
    }
}

/// Choices that every plan takes.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Options {
    pub(crate) route: Route,
    pub(crate) max_sms: Option<u32>,
    staging_bytes: Option<usize>,
}

impl Options {
    /// Leaves everything to the planner.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes this route, or fails.
    pub fn route(mut self, route: Route) -> Self {
        self.route = route;
        self
    }

    /// Keeps kernels to this many SMs, at least 1. By default, a kernel that moves over 256 KiB
    /// gets 4 from the host and 2 to it (8 with the portable kernels), the staged route
    /// gets 16, and other work gets them all.
    pub fn max_sms(mut self, sms: u32) -> Self {
        self.max_sms = Some(sms);
        self
    }

    /// Caps the staged route's device memory, which a GPU's plans share: two buffers for each
    /// direction, each a quarter of this. The default is 64 MiB, and the least 1 KiB.
    pub fn staging_bytes(mut self, bytes: usize) -> Self {
        self.staging_bytes = Some(bytes);
        self
    }

    pub(crate) fn staging_buffer_bytes(&self) -> u64 {
        (self.staging_bytes.unwrap_or(DEFAULT_STAGING_BYTES) / 4 / 256 * 256) as u64
    }

    pub(crate) fn check(&self) -> Result<()> {
        let staging_bytes = self.staging_bytes.unwrap_or(DEFAULT_STAGING_BYTES);
        check_range("staging_bytes", staging_bytes, MIN_STAGING_BYTES, isize::MAX as usize)?;
        check_range("max_sms", self.max_sms.unwrap_or(1), 1, u32::MAX)
    }
}
