//! The cases that the GPU suite and the simulated suite share, and what they are built from.

pub mod cases;
pub mod fuzzing;
pub mod support;

use std::path::PathBuf;
use std::process::ExitCode;

use kvferry::{Device, DeviceOptions};
use libtest_mimic::{Arguments, Trial};

/// Runs every case on GPU 0 with each build of the kernels, or lists them as ignored.
pub fn run_cases(has_gpu: bool, is_hardware: bool) -> ExitCode {
    let open =
        |portable| Device::open_with(0, &DeviceOptions::new().portable_kernels(portable)).unwrap();
    let has_tuned_build = !has_gpu || open(false).kernel_build() != open(true).kernel_build();
    let builds = [("portable", true), ("tuned", false)];
    let trials =
        builds[..1 + usize::from(has_tuned_build)].iter().flat_map(|&(build, portable)| {
            let all = cases::all().map(move |case| (case, has_gpu));
            all.chain(cases::on_hardware().map(move |case| (case, is_hardware))).map(
                move |((name, case), runs)| {
                    let trial = Trial::test(format!("{build}::{name}"), move || {
                        case(&open(portable));
                        Ok(())
                    });
                    trial.with_ignored_flag(!runs)
                },
            )
        });
    // Some cases stall a stream, which would hold up another case's allocations.
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    libtest_mimic::run(&arguments, trials.collect()).exit_code()
}

/// The simulated driver, which cargo builds beside the test programs.
pub fn simulator_path() -> PathBuf {
    let program = std::env::current_exe().expect("a test knows its own path");
    let path = program.with_file_name("libkvferry_simulator.so");
    assert!(path.is_file(), "{} is missing", path.display());
    path
}
