//! Every GPU case on the simulated driver, once for each machine that it can pose as.

use std::env;
use std::process::{Command, ExitCode, Stdio};

const DRIVER: &str = "KVFERRY_SIMULATED_DRIVER";
const SM: &str = "KVFERRY_SIMULATED_SM";
const PEER_ACCESS: &str = "KVFERRY_SIMULATED_PEER_ACCESS";
/// Driver 12.4 has no batch call.
const MACHINES: [&[(&str, &str)]; 3] = [
    &[(DRIVER, "13000"), (SM, "90")],
    &[(DRIVER, "12080"), (SM, "120"), ("KVFERRY_SIMULATED_WSL", "1"), ("KVFERRY_PEER_ACCESS", "0")],
    &[(DRIVER, "12040"), (SM, "80"), (PEER_ACCESS, "0")],
];

fn main() -> ExitCode {
    if env::var_os(DRIVER).is_some() {
        return kvferry_tests::run_cases(true, false);
    }
    let program = env::current_exe().expect("the suite knows its own path");
    // A process loads one driver, so each machine gets its own.
    let suites = MACHINES.map(|settings| {
        let mut suite = Command::new(&program);
        suite.args(env::args_os().skip(1)).env("LD_PRELOAD", kvferry_tests::simulator_path());
        let suite = suite.envs(settings.iter().copied()).stdout(Stdio::piped()).spawn();
        (settings, suite.expect("the suite starts"))
    });
    let passed = suites.map(|(settings, suite)| {
        let output = suite.wait_with_output().expect("the suite ends");
        println!("simulating {settings:?}\n{}", String::from_utf8_lossy(&output.stdout));
        output.status.success()
    });
    if passed.contains(&false) { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}
