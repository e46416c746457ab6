//! Makes one driver call fail, and counts what a test needs to judge the recovery.
//!
//! `KVFERRY_SIMULATED_FAULT=n:code` fails the call numbered n, from 0. After a sticky code, every
//! later call fails too.

use std::sync::{LazyLock, Mutex};

const STICKY: [i32; 3] = [700, 710, 719];
/// A real driver that fails these has still waited, or let go.
const TAKE_EFFECT: [&str; 8] =
    ["Synchronize", "Free", "Destroy", "Unregister", "Release", "Pop", "EndCapture", "Unload"];
const START_WORK: [&str; 4] = ["cuLaunch", "cuMemcpy", "cuMemset", "cuGraphLaunch"];

/// What `kvferry_simulator_tally` returns.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Tally {
    pub calls: usize,
    /// The name of the call that was failed, padded with zeros; all zeros if none has been.
    pub failed: [[u8; 32]; 2],
    /// Launches and copies that were tried after a sticky error.
    pub work_after_death: usize,
    /// Allocations, registrations, streams, events, graphs and user objects.
    pub live: usize,
}

static TALLY: LazyLock<Mutex<Tally>> = LazyLock::new(Mutex::default);
static FAULT: LazyLock<Option<(usize, i32)>> = LazyLock::new(|| {
    let setting = std::env::var("KVFERRY_SIMULATED_FAULT").ok()?;
    let (number, code) = setting.split_once(':').expect("the fault is n:code");
    Some((number.parse().expect("a number"), code.parse().expect("a number")))
});

pub fn tally() -> Tally {
    *TALLY.lock().expect("a panic here aborts")
}

/// The result of the driver function `name`, whose body is `call`.
pub fn intercept(name: &str, call: impl FnOnce() -> i32) -> i32 {
    let Some((chosen, code)) = FAULT.filter(|_| name != "cuGetErrorName") else { return call() };
    let mut tally = TALLY.lock().expect("a panic here aborts");
    let is_dead = tally.calls > chosen && STICKY.contains(&code);
    let fails = tally.calls == chosen;
    tally.calls += 1;
    tally.work_after_death +=
        usize::from(is_dead && START_WORK.iter().any(|start| name.starts_with(start)));
    if fails {
        tally.failed.as_flattened_mut()[..name.len()].copy_from_slice(name.as_bytes());
    }
    drop(tally);
    if !fails && !is_dead {
        return call();
    }
    if !STICKY.contains(&code) && TAKE_EFFECT.iter().any(|part| name.contains(part)) {
        call();
    }
    code
}
