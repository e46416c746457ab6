//! The planners, on the simulated driver if that is preloaded, and else on the CPU.

#![no_main]

use kvferry::{Device, DeviceOptions};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let options = DeviceOptions::new().portable_kernels(bytes.len() % 2 == 1);
    let device = Device::open_with(0, &options).unwrap_or_else(|_| Device::cpu());
    kvferry_tests::fuzzing::plan_and_run(&device, bytes);
});
