//! `cargo xtask lint`.

use anyhow::Result;

use crate::ptx::compile::Build;
use crate::shell::{self, cargo};

pub fn run() -> Result<()> {
    shell::run(&mut cargo("fmt --all --check"))?;
    // A suite that a plain `cargo test` leaves out is not among all targets either.
    for targets in ["--all-targets", "--test=*"] {
        shell::run(cargo("clippy --locked --workspace").args([targets, "--", "-D", "warnings"]))?;
    }
    for build in Build::all() {
        shell::run(build.cargo("clippy")?.args(["--", "-D", "warnings"]))?;
    }
    shell::run(
        cargo("doc --locked --no-deps --package kvferry").env("RUSTDOCFLAGS", "-D warnings"),
    )?;
    crate::python::lint()
}
