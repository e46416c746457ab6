//! A stand-in for the CUDA driver, so that the GPU cases also run where there is no GPU.
//!
//! It is as unkind as the real one may be. Work runs as late as the rules allow, so a missing wait
//! or a table reused too soon gives wrong bytes. Neither a free nor a failed wait runs any work,
//! and a graph keeps to its edges alone. Kernels run their own Rust code, and an access that is out
//! of bounds, misaligned, on the other GPU with no right to it, or a second write to a byte aborts the process.
//!
//! It has two GPUs. `KVFERRY_SIMULATED_DRIVER` (13000) and `KVFERRY_SIMULATED_SM` (90) pick what it
//! poses as, and with `KVFERRY_SIMULATED_WSL=1` its batch call faults on registered memory. With
//! `KVFERRY_SIMULATED_PEER_ACCESS=0` its GPUs offer each other no peer access.

mod api;
mod capture;
mod codes;
mod faults;
mod graph;
mod kernels;
mod lane;
mod machine;
mod memory;
mod written;

const GPUS: usize = 2;

fn setting(name: &str, default: i32) -> i32 {
    std::env::var(name).map_or(default, |value| value.parse().expect("a number"))
}

fn driver_version() -> i32 {
    setting("KVFERRY_SIMULATED_DRIVER", 13000)
}

fn architecture() -> i32 {
    setting("KVFERRY_SIMULATED_SM", 90)
}

fn is_wsl() -> bool {
    setting("KVFERRY_SIMULATED_WSL", 0) != 0
}

fn offers_peer_access() -> bool {
    setting("KVFERRY_SIMULATED_PEER_ACCESS", 1) != 0
}

/// Of one block.
fn most_shared_bytes() -> u32 {
    match architecture() {
        90..120 => 227 << 10,
        80 => 163 << 10,
        _ => 99 << 10,
    }
}
