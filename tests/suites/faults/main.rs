//! What only the simulated driver can stage. Each scenario has a process of its own, since many
//! end the context or the process.

mod costs;
mod mistakes;
mod recovery;
mod sweep;

use std::env;
use std::process::{Command, ExitCode};

use kvferry::Device;
use libtest_mimic::{Arguments, Trial};

const SCENARIO: &str = "KVFERRY_SCENARIO";

struct Scenario {
    name: &'static str,
    run: fn(),
    /// A variable that it needs, and its value.
    setting: Option<(&'static str, &'static str)>,
    /// What the process must say as it is aborted.
    last_words: Option<&'static str>,
}

macro_rules! scenarios {
    ($($run:path $(, $variable:literal = $value:literal)? $(=> $last_words:literal)?;)*) => {
        [$(Scenario {
            name: stringify!($run),
            run: $run,
            setting: None$(.or(Some(($variable, $value))))?,
            last_words: None$(.or(Some($last_words)))?,
        }),*]
    };
}

fn device() -> Device {
    Device::open(kvferry_tests::tested_gpu()).unwrap()
}

/// Runs this program on the simulator, and gives its output or, if it fails, its complaint.
fn child<'a>(settings: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<String, String> {
    let mut command = Command::new(env::current_exe().unwrap());
    command.env("LD_PRELOAD", kvferry_tests::simulator_path()).envs(settings);
    // Thousands of these run, and most of their time would go to page faults.
    command.env("MALLOC_MMAP_THRESHOLD_", "33554432").env("MALLOC_TRIM_THRESHOLD_", "1073741824");
    let output = command.output().unwrap();
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    if output.status.success() {
        Ok(stdout.into())
    } else {
        Err(format!("{}: {}", output.status, stderr.trim()))
    }
}

fn main() -> ExitCode {
    let scenarios = scenarios! {
        costs::a_small_transfer_makes_few_calls;
        costs::no_transfer_launches_a_kernel_directly;
        mistakes::trusting_a_failed_wait;
        mistakes::freeing_under_a_copy => "freed under a copy";
        mistakes::leaving_an_edge_out_of_a_graph;
        mistakes::leaving_a_stream_unjoined;
        mistakes::allocating_in_a_capture;
        mistakes::touching_the_other_gpu, "KVFERRY_SIMULATED_PEER_ACCESS" = "0" => "a kernel on GPU 1 touched";
        mistakes::touching_a_hole => "a kernel on GPU 1 touched";
        mistakes::batching_registered_memory, "KVFERRY_SIMULATED_WSL" = "1";
        recovery::work_is_over_whichever_wait_fails;
        recovery::no_wait_works => "cannot wait for GPU work";
        recovery::scratch_outlives_its_work_when_waits_fail;
        recovery::an_owner_that_a_graph_cannot_take_is_leaked;
        recovery::refused_calls_become_loops;
        recovery::registered_memory_is_not_batched, "KVFERRY_SIMULATED_WSL" = "1";
        recovery::the_batch_call_is_off, "KVFERRY_BATCH_COPY" = "0";
        recovery::the_switch_is_misspelt, "KVFERRY_BATCH_COPY" = "off";
    };
    if let Ok(name) = env::var(SCENARIO) {
        (scenarios.iter().find(|scenario| scenario.name == name).unwrap().run)();
        return ExitCode::SUCCESS;
    } else if let Ok(fault) = env::var(sweep::FAULT) {
        sweep::run_job_under(&fault);
        return ExitCode::SUCCESS;
    }
    let trial = |Scenario { name, setting, last_words, .. }| {
        Trial::test(name, move || {
            match (child(setting.into_iter().chain([(SCENARIO, name)])), last_words) {
                (Ok(_), None) => Ok(()),
                (Err(said), Some(words)) if said.contains("SIGABRT") && said.contains(words) => {
                    Ok(())
                }
                (outcome, _) => Err(format!("{outcome:?}").into()),
            }
        })
    };
    let trials = scenarios.into_iter().map(trial).chain(sweep::trials());
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit_code()
}
