//! What a caller can ask of the planner.

use std::str::FromStr;

use crate::error::check_range;
use crate::route::{ROUTE_NAMES, Route};
use crate::tuning::DEFAULT_STAGING_BYTES;
use crate::{Error, Result};

const MIN_STAGING_BYTES: usize = 1024;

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
    /// across the link gets as few as fill it, and other work gets them all.
    pub fn max_sms(mut self, sms: u32) -> Self {
        self.max_sms = Some(sms);
        self
    }

    /// Caps the staged route's device memory, which a GPU's plans share: two buffers for each of two
    /// streams, each a quarter of this. The default is 256 MiB, and the least 1 KiB.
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
