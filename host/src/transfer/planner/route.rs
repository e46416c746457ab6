//! Picks a route, or checks the one that was asked for.

use crate::exec::plan::Summary;
use crate::types::launch::Hardware;
use crate::types::memory_kind::MemoryKinds;
use crate::{Error, Options, Result, Route};

/// From this length, a batch of copies nearly fills the link.
pub const LONG_RUN_IN_BATCH: u64 = 256 << 10;
/// From this one it also keeps up with a kernel, when they are scattered.
const RUN_THAT_MATCHES_KERNEL: u64 = 512 << 10;
/// The same, where every run costs a driver call.
const LONG_RUN_IN_LOOP: u64 = 4 << 20;
/// Below this total, a copy engine's start-up costs more than its higher rate saves.
const SMALL_TOTAL: u64 = 1 << 20;

/// From this width, a 2D copy fills the link.
const WIDE_ROW: u64 = 512;
/// Below this total, the staged route's second step costs more than its DMAs save.
const SMALL_STAGED_TOTAL: u64 = 8 << 20;
/// Staging pays for pageable memory once it saves this many copies for each that is left.
const MIN_STAGING_GAIN: u64 = 4;
/// The driver queues about a thousand calls, and then makes the caller wait. A batch is one.
const MAX_QUEUED_CALLS: u64 = 768;
/// From this many short copies to or from pageable memory, CPU threads are faster than the driver.
const MIN_CALLS_FOR_CPU: u64 = 16;
/// From this total, fetching ids from the device costs a transfer only a few percent.
const MIN_TOTAL_TO_FETCH_IDS: u64 = 64 << 20;

/// Up to this total, work takes a kernel rather than queue behind another stream's DMAs.
pub const MAX_TOTAL_TO_OVERTAKE: u64 = 64 << 20;

/// What some work costs the copy engines.
#[derive(Clone, Copy, Debug)]
pub struct Dma {
    pub runs: u64,
    /// The 2D copies that could move it.
    pub rectangles: Option<u64>,
}

impl Dma {
    fn fills_link(self, bytes: u64, can_batch: bool) -> bool {
        let are_few_and_long = |calls: u64| {
            calls == 1 || calls <= MAX_QUEUED_CALLS && bytes / calls >= LONG_RUN_IN_LOOP
        };
        are_few_and_long(self.runs)
            || can_batch && bytes / self.runs >= LONG_RUN_IN_BATCH
            || self.rectangles.is_some_and(are_few_and_long) && bytes / self.runs >= WIDE_ROW
    }

    fn calls(self) -> u64 {
        self.rectangles.unwrap_or(self.runs)
    }
}

/// What the choice depends on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    /// Of the sources, then of the destinations.
    pub kinds: [MemoryKinds; 2],
    pub bytes: u64,
    pub runs: u64,
    /// The 2D copies that could move it.
    pub rectangles: Option<u64>,
    /// The DMA, if it can be staged.
    pub staged: Option<Dma>,
}

/// The side that is on the host, if the other is on the device.
pub fn host_side(kinds: [MemoryKinds; 2]) -> Option<usize> {
    (0..2).find(|&side| {
        kinds[1 - side] == MemoryKinds::DEVICE && !kinds[side].has(MemoryKinds::DEVICE)
    })
}

/// The same, if a kernel can reach it.
pub fn pinned_side(kinds: [MemoryKinds; 2]) -> Option<usize> {
    host_side(kinds).filter(|&side| !kinds[side].has(MemoryKinds::PAGEABLE))
}

/// The options for a run that cannot take `route` without waiting for another stream or, if it
/// `uses_cpu`, for one under capture. There are none if it must wait.
pub fn substitute(
    route: Route,
    kinds: [MemoryKinds; 2],
    uses_cpu: bool,
    options: &Options,
) -> Option<Options> {
    let mut options = options.clone();
    options.avoids_cpu = true;
    match (options.route, pinned_side(kinds)) {
        _ if uses_cpu => Some(options),
        _ if matches!(route, Route::Kernel | Route::Cpu) => None,
        (Route::Auto, Some(_)) => Some(options.route(Route::Kernel)),
        (Route::Auto, None) if route == Route::Staged => Some(options.route(Route::CopyEngine)),
        _ => None,
    }
}

impl Traffic {
    pub fn summary(&self, Choice { route, reason }: Choice) -> Summary {
        let Self { kinds, bytes, runs, .. } = *self;
        Summary { route, reason, kinds, bytes, runs, ..Summary::default() }
    }

    fn all_kinds(&self) -> MemoryKinds {
        self.kinds[0].and(self.kinds[1])
    }

    pub fn crosses_link(&self) -> bool {
        self.all_kinds().has_host()
    }

    /// Whether it is worth working out how it would be staged.
    pub fn may_stage(&self, options: &Options) -> bool {
        let is_pageable = self.all_kinds().has(MemoryKinds::PAGEABLE);
        match options.route {
            Route::Auto => self.bytes >= SMALL_STAGED_TOTAL || is_pageable,
            route => route == Route::Staged,
        }
    }

    /// Whether to stage it in pinned memory, for CPU threads to move its short pageable runs.
    pub fn suits_cpu(&self, options: &Options) -> bool {
        let is_many =
            |calls: u64| calls >= MIN_CALLS_FOR_CPU && self.bytes / calls < LONG_RUN_IN_BATCH;
        self.all_kinds().has(MemoryKinds::PAGEABLE)
            && !options.avoids_cpu
            && is_many(self.rectangles.unwrap_or(self.runs))
            && self.staged.is_some_and(|staged| is_many(staged.calls()))
    }

    fn staging_fills_link(&self, hardware: Hardware) -> bool {
        let can_batch = hardware.batch_obstacle(self.all_kinds()).is_none();
        self.bytes >= SMALL_STAGED_TOTAL
            && self.staged.is_some_and(|staged| staged.fills_link(self.bytes, can_batch))
    }

    /// Whether a kernel's work is long enough to look for a route that needs its ids on the host.
    pub fn is_worth_fetching_ids(&self, options: &Options) -> bool {
        (options.route, options.max_sms) == (Route::Auto, None)
            && self.bytes >= MIN_TOTAL_TO_FETCH_IDS
            && host_side(self.kinds).is_some()
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Choice {
    pub route: Route,
    pub reason: &'static str,
}

/// `hardware` is `None` without a GPU.
pub fn choose(options: &Options, traffic: &Traffic, hardware: Option<Hardware>) -> Result<Choice> {
    options.check()?;
    let (route, reason) = match (options.route, hardware) {
        (Route::Auto, Some(hardware))
            if traffic.bytes != 0 && traffic.all_kinds().has(MemoryKinds::DEVICE) =>
        {
            pick_on_gpu(options, traffic, hardware)
        }
        (Route::Auto, _) if traffic.bytes == 0 => (Route::Cpu, "there is nothing to move"),
        (Route::Auto, _) => (Route::Cpu, "both sides are host memory"),
        (route, _) => match obstacle(route, traffic, hardware) {
            Some(obstacle) => return Err(Error::unavailable(route, obstacle)),
            None => (route, "it was asked for"),
        },
    };
    Ok(Choice { route, reason })
}

/// Only a kernel can follow tables that lie on the device. `traffic` is staged only if it is a
/// load, and the host knows the addresses on its own side.
pub fn choose_for_device_tables(
    options: &Options,
    traffic: &Traffic,
    hardware: Option<Hardware>,
) -> Result<Choice> {
    const REASON: &str = "only a kernel can read tables on the device";
    options.check()?;
    let (route, reason) = match (options.route, obstacle(Route::Kernel, traffic, hardware)) {
        (Route::Auto | Route::Kernel, Some(obstacle)) => {
            return Err(Error::unavailable(Route::Kernel, obstacle));
        }
        (Route::Auto, None)
            if hardware.is_some_and(|hardware| traffic.staging_fills_link(hardware)) =>
        {
            (
                Route::Staged,
                "the host side's ids are known, and its pieces are long enough for a copy engine",
            )
        }
        (Route::Auto | Route::Kernel, None) => (Route::Kernel, REASON),
        (Route::Staged, None) if traffic.staged.is_some() => (Route::Staged, "it was asked for"),
        (route, _) => return Err(Error::unavailable(route, REASON)),
    };
    Ok(Choice { route, reason })
}

/// Only a kernel and the CPU can read all sources before they write.
pub fn choose_in_place(
    options: &Options,
    traffic: &Traffic,
    hardware: Option<Hardware>,
) -> Result<Choice> {
    let reason = "it reads every source before it overwrites any, as only a kernel or the CPU can";
    let route = match options.route {
        Route::Auto if traffic.all_kinds().has(MemoryKinds::DEVICE) => Route::Kernel,
        Route::Auto => Route::Cpu,
        route @ (Route::Kernel | Route::Cpu) => route,
        route => return Err(Error::unavailable(route, reason)),
    };
    choose(&options.clone().route(route), traffic, hardware).map(|_| Choice { route, reason })
}

fn pick_on_gpu(options: &Options, traffic: &Traffic, hardware: Hardware) -> (Route, &'static str) {
    let Traffic { bytes, runs, rectangles, staged, .. } = *traffic;
    let direct = Dma { runs, rectangles };
    let can_batch = hardware.batch_obstacle(traffic.all_kinds()).is_none();
    if traffic.suits_cpu(options) {
        (
            Route::Staged,
            "CPU threads move short pieces of pageable memory faster than the driver does",
        )
    } else if traffic.all_kinds().has(MemoryKinds::PAGEABLE) {
        let saves_copies = |staged: Dma| {
            staged.runs * MIN_STAGING_GAIN <= runs && staged.calls() <= direct.calls()
        };
        match !direct.fills_link(bytes, can_batch) && staged.is_some_and(saves_copies) {
            true => (
                Route::Staged,
                "no kernel can reach pageable memory, and its pieces are the longer",
            ),
            false => (Route::CopyEngine, "no kernel can reach pageable memory"),
        }
    } else if !traffic.crosses_link() {
        match (runs, options.max_sms) {
            (1, None) => (Route::CopyEngine, "it is one contiguous range"),
            _ => (Route::Kernel, "one launch moves every piece on the device"),
        }
    } else if bytes < SMALL_TOTAL {
        (Route::Kernel, "a kernel starts sooner than a copy engine")
    } else if rectangles.is_none()
        && (LONG_RUN_IN_BATCH..RUN_THAT_MATCHES_KERNEL).contains(&(bytes / runs))
        && staged.is_none_or(|staged| staged.runs == runs)
        && runs > 1
    {
        (Route::Kernel, "a kernel is still ahead of a batch of pieces this long")
    } else if direct.fills_link(bytes, can_batch) {
        (Route::CopyEngine, "long pieces fill PCIe without an SM")
    } else if traffic.staging_fills_link(hardware) {
        (Route::Staged, "the host side's pieces are long enough for a copy engine")
    } else if rectangles == Some(1) {
        (Route::CopyEngine, "one 2D copy moves it without an SM")
    } else {
        (Route::Kernel, "the pieces are too short for a copy engine")
    }
}

fn obstacle(route: Route, traffic: &Traffic, hardware: Option<Hardware>) -> Option<&'static str> {
    let touches = |kind| traffic.all_kinds().has(kind);
    match (route, hardware) {
        (Route::Cpu, _) => {
            touches(MemoryKinds::DEVICE).then_some("the CPU cannot reach device memory")
        }
        (_, None) => Some("the device is the CPU"),
        (Route::Kernel, _) if touches(MemoryKinds::PAGEABLE) => {
            Some("no kernel can reach pageable memory; pin or register it")
        }
        (Route::Pitched, _) if traffic.runs > 1 && traffic.rectangles.is_none() => {
            Some("the pieces are not rows at a pitch from their width to 2147483647")
        }
        (Route::Staged, _) if traffic.runs != 0 && traffic.staged.is_none() => Some(
            "it serves copies between the host and the device, in pieces of at most a quarter of staging_bytes",
        ),
        (Route::Batch, Some(hardware)) => hardware.batch_obstacle(traffic.all_kinds()),
        _ => None,
    }
}
