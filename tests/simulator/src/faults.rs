//! Makes driver calls fail, and counts what a test needs to judge the recovery.
//!
//! `KVFERRY_SIMULATED_FAULT=n:code` fails the call numbered n, from 0, and
//! `kvferry_simulator_fail` fails calls by name. After a sticky code, every later call fails too.

use std::sync::{LazyLock, Mutex, MutexGuard};

const STICKY: [i32; 3] = [700, 710, 719];
/// A real driver that fails these has still let go. One that fails a wait need not have waited.
const TAKE_EFFECT: [&str; 7] =
    ["Free", "Destroy", "Unregister", "Release", "Pop", "EndCapture", "Unload"];
const START_WORK: [&str; 4] = ["cuLaunch", "cuMemcpy", "cuMemset", "cuGraphLaunch"];

/// What `kvferry_simulator_tally` returns.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Tally {
    pub calls: usize,
    /// The name of the last call that was failed, padded with zeros; all zeros if none has been.
    pub failed: [[u8; 32]; 2],
    /// Launches and copies that were tried after a sticky error.
    pub work_after_death: usize,
    /// Allocations, registrations, streams, events, graphs and user objects.
    pub live: usize,
    pub direct_launches: usize,
}

#[derive(Default)]
pub struct Faults {
    pub tally: Tally,
    /// A part of the calls' names, their code, and how many are still to fail.
    pub by_name: (String, i32, usize),
    sticky: Option<i32>,
}

static BY_NUMBER: LazyLock<Option<(usize, i32)>> = LazyLock::new(|| {
    let setting = std::env::var("KVFERRY_SIMULATED_FAULT").ok()?;
    let (number, code) = setting.split_once(':').expect("the fault is n:code");
    Some((number.parse().expect("a number"), code.parse().expect("a number")))
});

thread_local! {
    /// kvferry's own thread wakes by the clock. Counting its calls would make runs differ.
    static IS_COUNTED: bool =
        std::fs::read_to_string("/proc/thread-self/comm").is_ok_and(|name| name != "kvferry\n");
}

pub fn faults() -> MutexGuard<'static, Faults> {
    static FAULTS: LazyLock<Mutex<Faults>> = LazyLock::new(Mutex::default);
    FAULTS.lock().expect("a panic here aborts")
}

impl Faults {
    /// The code that this call must fail with, if any.
    fn next(&mut self, name: &str) -> Option<i32> {
        if self.sticky.is_some() {
            let starts_work = START_WORK.iter().any(|start| name.starts_with(start));
            self.tally.work_after_death += usize::from(starts_work);
            return self.sticky;
        } else if !IS_COUNTED.with(|&is_counted| is_counted) {
            return None;
        }
        self.tally.calls += 1;
        let code = match &mut self.by_name {
            (part, code, left @ 1..) if name.contains(&**part) => {
                *left -= 1;
                *code
            }
            _ => BY_NUMBER.filter(|&(number, _)| number == self.tally.calls - 1)?.1,
        };
        self.tally.failed = Default::default();
        self.tally.failed.as_flattened_mut()[..name.len()].copy_from_slice(name.as_bytes());
        Some(code)
    }
}

/// The result of the driver function `name`, whose body is `call`.
pub fn intercept(name: &str, call: impl FnOnce() -> i32) -> i32 {
    if name == "cuGetErrorName" {
        return call();
    }
    let fault = faults().next(name);
    let takes_effect =
        |code| !STICKY.contains(&code) && TAKE_EFFECT.iter().any(|p| name.contains(p));
    let own = if fault.is_none_or(takes_effect) { call() } else { 0 };
    let code = fault.unwrap_or(own);
    if STICKY.contains(&code) {
        faults().sticky = Some(code);
    }
    code
}
