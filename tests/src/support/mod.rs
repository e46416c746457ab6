//! What the cases are built from.

mod arena;
pub mod halves;
pub mod mixed;
pub mod pools;
pub mod raw;
pub mod reservation;

use std::fmt::Debug;

pub use arena::{Arena, apply, directions, scattered};
pub use kvferry::validate::{Piece, Place};
use kvferry::{Device, DeviceBuffer, Options, Result, Route};

#[track_caller]
pub fn assert_refused<T: Debug>(result: Result<T>, complaint: &str) {
    let message = result.expect_err(complaint).to_string();
    assert!(message.contains(complaint), "`{message}` does not say `{complaint}`");
}

pub fn via(route: Route) -> Options {
    Options::new().route(route)
}

/// Every route that can move bytes between these places.
pub fn routes(device: &Device, places: [Place; 2]) -> Vec<Route> {
    let mut routes = vec![Route::Auto];
    if !places.contains(&Place::Device) {
        routes.push(Route::Cpu);
    }
    if device.info().is_some() {
        routes.extend([Route::CopyEngine, Route::BatchOrLoop, Route::Loop]);
        let is_wsl = std::env::var_os("KVFERRY_SIMULATED_WSL").is_some();
        let can_batch =
            Device::has_batch_copy() && !(is_wsl && places.contains(&Place::Registered));
        routes.extend(can_batch.then_some(Route::Batch));
        routes.extend((!places.contains(&Place::Pageable)).then_some(Route::Kernel));
    }
    routes
}

pub fn upload<T: bytemuck::Pod>(device: &Device, values: &[T]) -> DeviceBuffer {
    let buffer = device.alloc(size_of_val(values)).unwrap();
    device.write(&buffer, bytemuck::cast_slice(values)).unwrap();
    buffer
}

/// The seeds of a property test. `KVFERRY_SEEDS=first..end` picks others, or repeats one.
pub fn seeds(count: u64) -> impl Iterator<Item = (u64, fastrand::Rng)> {
    let chosen = std::env::var("KVFERRY_SEEDS").ok().map(|range| {
        let (first, end) = range.split_once("..").expect("KVFERRY_SEEDS is first..end");
        first.parse().unwrap()..end.parse().unwrap()
    });
    chosen.unwrap_or(0..count).map(|seed| (seed, fastrand::Rng::with_seed(seed)))
}
