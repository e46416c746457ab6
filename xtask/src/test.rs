//! `cargo xtask test`.

use anyhow::Result;

use crate::shell::{self, cargo};

pub fn run() -> Result<()> {
    shell::run(&mut cargo("test --locked --workspace"))?;

    // The GPU suite is left out of a plain `cargo test`, and says itself why it cannot run.
    let gpu_suite = "test --locked --workspace --test gpu";
    let device = shell::read(cargo(gpu_suite).args(["--quiet", "--", "--name-device"]))?;
    shell::run(&mut cargo(gpu_suite))?;

    println!("CPU suite: passed (unit tests, and the GPU cases on a simulated driver)");
    match device.trim().strip_prefix("no GPU: ") {
        Some(reason) => println!("GPU suite: NOT RUN ({reason})"),
        None => println!("GPU suite: passed on {}", device.trim()),
    }
    Ok(())
}
