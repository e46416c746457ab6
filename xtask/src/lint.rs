//! `cargo xtask lint`.

use anyhow::Result;

use crate::ptx::compile::Build;
use crate::shell::{self, cargo};

pub fn run() -> Result<()> {
    shell::run(&mut cargo("fmt --all --check"))?;
    shell::run(&mut cargo("clippy --locked --workspace --all-targets -- -D warnings"))?;
    for build in Build::all() {
        shell::run(build.cargo("clippy")?.args(["--", "-D", "warnings"]))?;
    }
    shell::run(cargo("doc --locked --no-deps --package kvferry").env("RUSTDOCFLAGS", "-D warnings"))
}
