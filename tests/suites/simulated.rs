//! Every GPU case on the simulated driver, once for each machine that it can pose as.

use std::env;
use std::process::{Command, ExitCode};

const DRIVER: &str = "KVFERRY_SIMULATED_DRIVER";
/// The driver's version and the GPU's architecture. 12.4 has no batch call.
const MACHINES: [(&str, &str); 3] = [("13000", "90"), ("12080", "89"), ("12040", "80")];

fn main() -> ExitCode {
    if env::var_os(DRIVER).is_some() {
        return kvferry_tests::run_cases(true, false);
    }
    let program = env::current_exe().expect("the suite knows its own path");
    // A process loads one driver, so each machine gets its own.
    let passed = MACHINES.map(|(driver, architecture)| {
        eprintln!("simulating driver {driver} on sm_{architecture}");
        let mut suite = Command::new(&program);
        suite.args(env::args_os().skip(1)).env("LD_PRELOAD", kvferry_tests::simulator_path());
        suite.env(DRIVER, driver).env("KVFERRY_SIMULATED_SM", architecture);
        suite.status().expect("the suite starts").success()
    });
    if passed.contains(&false) { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}
