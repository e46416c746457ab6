//! Runs the benchmark with no GPU, or on the simulated driver.

use std::process::{Command, Output};

pub fn without_gpu(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_kvferry-bench"));
    command.args(arguments.split_whitespace()).env("CUDA_VISIBLE_DEVICES", "");
    command
}

pub fn simulated(driver: &str, arguments: &str) -> Command {
    let mut command = without_gpu(arguments);
    command
        .env("LD_PRELOAD", kvferry_tests::simulator_path())
        .env("KVFERRY_SIMULATED_DRIVER", driver);
    command
}

/// Stdout and stderr of a run that ends with `code`.
#[track_caller]
pub fn finish(mut command: Command, code: i32) -> (String, String) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(status.code(), Some(code), "{stdout}{stderr}");
    (stdout, stderr)
}
