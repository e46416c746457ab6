//! Picks a route, or checks the one that was asked for.

use super::launch::Hardware;
use super::place::Places;
use crate::{Error, Options, Result, Route};

/// From this length, a batch of copies outruns a kernel across the link.
const LONG_RUN_IN_BATCH: u64 = 512 << 10;
/// The same, where every run costs a driver call.
const LONG_RUN_IN_LOOP: u64 = 4 << 20;
/// Below this total, a copy engine's start-up costs more than its higher rate saves.
const SMALL_TOTAL: u64 = 1 << 20;

/// What the choice depends on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    /// Of the sources, then of the destinations.
    pub places: [Places; 2],
    pub bytes: u64,
    pub runs: u64,
}

impl Traffic {
    fn all_places(&self) -> Places {
        self.places[0].and(self.places[1])
    }

    pub fn crosses_link(&self) -> bool {
        self.all_places().has_host()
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
        (Route::Auto, Some(hardware)) if traffic.all_places().has(Places::DEVICE) => {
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

/// Only a kernel can follow tables that lie on the device.
pub fn choose_for_device_tables(options: &Options) -> Result<Choice> {
    const REASON: &str = "only a kernel can read tables on the device";
    options.check()?;
    match options.route {
        Route::Auto | Route::Kernel => Ok(Choice { route: Route::Kernel, reason: REASON }),
        route => Err(Error::unavailable(route, REASON)),
    }
}

fn pick_on_gpu(options: &Options, traffic: &Traffic, hardware: Hardware) -> (Route, &'static str) {
    let long_run = if hardware.has_batch_copy { LONG_RUN_IN_BATCH } else { LONG_RUN_IN_LOOP };
    if traffic.all_places().has(Places::PAGEABLE) {
        (Route::CopyEngine, "no kernel can reach pageable memory")
    } else if !traffic.crosses_link() {
        match (traffic.runs, options.max_sms) {
            (1, None) => (Route::CopyEngine, "it is one contiguous run"),
            _ => (Route::Kernel, "one launch moves every run on the device"),
        }
    } else if traffic.bytes < SMALL_TOTAL {
        (Route::Kernel, "a kernel starts sooner than a copy engine")
    } else if traffic.runs == 1 || traffic.bytes / traffic.runs >= long_run {
        (Route::CopyEngine, "long runs fill the link without an SM")
    } else {
        (Route::Kernel, "the runs are too short for a copy engine")
    }
}

fn obstacle(route: Route, traffic: &Traffic, hardware: Option<Hardware>) -> Option<&'static str> {
    let touches = |place| traffic.all_places().has(place);
    match (route, hardware) {
        (Route::Cpu, _) => touches(Places::DEVICE).then_some("the CPU cannot reach device memory"),
        (_, None) => Some("the device is the CPU"),
        (Route::Kernel, _) if touches(Places::PAGEABLE) => {
            Some("no kernel can reach pageable memory; pin or register it")
        }
        (Route::Batch, Some(Hardware { has_batch_copy: false, .. })) => {
            Some("cuMemcpyBatchAsync needs a driver for CUDA 12.8 or later")
        }
        _ => None,
    }
}
