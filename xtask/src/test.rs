//! `cargo xtask test`.

use anyhow::Result;

use crate::shell::{self, cargo};
use crate::{c_library, python};

pub fn run() -> Result<()> {
    shell::run(&mut cargo("test --locked --workspace"))?;

    // The GPU suite is left out of a plain `cargo test`, and says itself why it cannot run.
    let gpu_suite = "test --locked --workspace --test gpu";
    let device = shell::read(cargo(gpu_suite).args(["--quiet", "--", "--name-device"]))?;
    shell::run(&mut cargo(gpu_suite))?;
    let why_not_run = device.trim().strip_prefix("no GPU: ");
    if why_not_run.is_none() {
        shell::run(&mut cargo(
            "run --locked --profile test --package kvferry --example with_cudarc",
        ))?;
    }
    let has_browser = shell::command("chromium").arg("--version").output().is_ok();
    if has_browser {
        shell::run(&mut cargo("test --locked --workspace --test report -- --ignored"))?;
    }
    c_library::test()?;
    let package = python::install()?;
    let built = shell::messages(&mut cargo("test --locked --workspace --no-run --test simulated"))?;
    let simulator = shell::artifact(&built, "kvferry_simulator", "cdylib")?;
    python::test(&package, why_not_run.map(|_| &*simulator))?;

    println!("CPU suite: passed (unit tests, bindings, and the GPU cases on a simulated driver)");
    println!(
        "Browser test: {}",
        if has_browser { "passed" } else { "NOT RUN (chromium is not on the path)" }
    );
    match why_not_run {
        Some(reason) => println!("GPU suite: NOT RUN ({reason})"),
        None => println!("GPU suite: passed on {}", device.trim()),
    }
    Ok(())
}
