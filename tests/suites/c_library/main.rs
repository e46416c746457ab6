//! libkvferry.so, loaded as a C program would load it.
//!
//! `KVFERRY_LIBRARY` is its path, by default beside this program. If `KVFERRY_REFERENCE` names
//! another library with the kvbm functions, their bytes and return codes are compared too.
//! `KVFERRY_C_SUITE` is `gpu` (the default), `simulated` or `no-gpu`.

mod kvbm;
mod library;
mod pools;

use std::env;
use std::process::{Command, ExitCode};

use kvferry::Device;
use kvferry_tests::support::raw::in_context;
use libtest_mimic::{Arguments, Trial};

use crate::library::Library;

const IS_CHILD: &str = "KVFERRY_C_SUITE_CHILD";

type Case = (&'static str, fn(&Library, &Device) -> Vec<i32>);

/// Each checks its own bytes against an oracle, and returns the codes that it was given.
/// Batches come last: the reference reports a failed one again at its next launch.
const KVBM_CASES: [Case; 5] = [
    ("permutes", kvbm::permutes),
    ("vectorized_copies", kvbm::vectorized_copies),
    ("empty_and_null_input", kvbm::empty_and_null_input),
    ("capture", kvbm::capture),
    ("batches", kvbm::batches),
];

fn trial(name: String, runs: bool, case: impl FnOnce() + Send + 'static) -> Trial {
    let run = || {
        case();
        Ok(())
    };
    Trial::test(name, run).with_ignored_flag(!runs)
}

fn main() -> ExitCode {
    let mode = env::var("KVFERRY_C_SUITE").unwrap_or("gpu".into());
    let program = env::current_exe().unwrap();
    if mode != "gpu" && env::var_os(IS_CHILD).is_none() {
        let mut child = Command::new(program);
        child.args(env::args_os().skip(1)).env(IS_CHILD, "1").env("CUDA_VISIBLE_DEVICES", "");
        if mode == "simulated" {
            child
                .env("LD_PRELOAD", kvferry_tests::simulator_path())
                .env_remove("KVFERRY_REFERENCE");
        }
        return if child.status().unwrap().success() {
            ExitCode::SUCCESS
        } else {
            ExitCode::FAILURE
        };
    }
    let path =
        env::var_os("KVFERRY_LIBRARY").unwrap_or(program.with_file_name("libkvferry.so").into());
    let ours = Library::load(path);
    // Asked before anything has started the driver, as an engine may.
    let has_batch = ours.flag("kvbm_kernels_has_memcpy_batch_async");
    let reference = env::var_os("KVFERRY_REFERENCE").map(Library::load);
    let has_gpu = Device::open(0).is_ok();
    let gpu = || Device::open(kvferry_tests::tested_gpu()).unwrap();

    let mut trials = vec![
        trial("pools_on_the_cpu".into(), true, move || pools::transfers(ours, &Device::cpu())),
        trial("mixed_pools_on_the_cpu".into(), true, move || {
            pools::mixed_pools(ours, &Device::cpu())
        }),
        trial("packing_on_the_cpu".into(), true, move || pools::packing(ours, &Device::cpu())),
        trial("bad_pool_arguments".into(), true, move || pools::bad_arguments(ours)),
    ];
    if mode == "no-gpu" {
        trials.push(trial("without_a_gpu".into(), true, move || kvbm::without_a_gpu(ours)));
    } else {
        trials.push(trial("pools_on_the_gpu".into(), has_gpu, move || {
            pools::transfers(ours, &gpu())
        }));
        trials.push(trial("mixed_pools_on_the_gpu".into(), has_gpu, move || {
            pools::mixed_pools(ours, &gpu())
        }));
        trials.push(trial("packing".into(), has_gpu, move || pools::packing(ours, &gpu())));
        trials.push(trial("types_and_work".into(), has_gpu, move || {
            pools::types_and_work(ours, &gpu())
        }));
        trials.push(trial("writes".into(), has_gpu, move || pools::writes(ours, &gpu())));
        trials.push(trial("knows_the_batch_call".into(), has_gpu, move || {
            assert_eq!(has_batch, Device::has_batch_copy());
        }));
        trials.push(trial("kvbm::refused_batches".into(), mode == "simulated", move || {
            in_context(|| kvbm::refused_batches(ours, &gpu()))
        }));
        trials.push(trial("kvbm::the_stream_names_the_gpu".into(), has_gpu, move || {
            // This thread may have been given a context by an earlier trial.
            std::thread::spawn(move || kvbm::the_stream_names_the_gpu(ours, &gpu())).join().unwrap()
        }));
        let has_two = kvferry_tests::tested_gpu() != 0;
        trials
            .push(trial("between_gpus".into(), has_two, move || pools::between_gpus(ours, &gpu())));
        trials.push(trial("kvbm::from_another_gpu".into(), has_two, move || {
            kvbm::from_another_gpu(ours, &gpu())
        }));
        for (name, case) in KVBM_CASES {
            let codes = move |library| in_context(|| case(library, &gpu()));
            trials.push(trial(format!("kvbm::{name}"), has_gpu, move || drop(codes(ours))));
            let compare = move || assert_eq!(codes(ours), codes(reference.unwrap()));
            trials.push(trial(
                format!("as_the_reference::{name}"),
                has_gpu && reference.is_some(),
                compare,
            ));
        }
    }
    libtest_mimic::run(&Arguments { test_threads: Some(1), ..Arguments::from_args() }, trials)
        .exit_code()
}
