//! A stand-in for the CUDA driver, so that the GPU cases also run where there is no GPU.
//!
//! It is stricter than the real one. Work runs as late as the rules allow, so a missing wait or a
//! table reused too soon gives wrong bytes. Kernels run their own Rust code, and an access that is
//! out of bounds, misaligned or a second write to a byte aborts the process.
//!
//! `KVFERRY_SIMULATED_DRIVER` (13000) and `KVFERRY_SIMULATED_SM` (90) pick what it poses as.

mod api;
mod faults;
mod kernels;
mod lane;
mod memory;
mod streams;

fn setting(name: &str, default: i32) -> i32 {
    std::env::var(name).map_or(default, |value| value.parse().expect("a number"))
}

fn driver_version() -> i32 {
    setting("KVFERRY_SIMULATED_DRIVER", 13000)
}

fn architecture() -> i32 {
    setting("KVFERRY_SIMULATED_SM", 90)
}
