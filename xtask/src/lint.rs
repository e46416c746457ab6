//! `cargo xtask lint`.

use anyhow::Result;

use crate::ptx::compile::{self, Arch, Build};
use crate::shell::{self, cargo};

pub fn run() -> Result<()> {
    crate::imports::lint()?;
    shell::run(&mut cargo("fmt --all --check"))?;
    // A suite that a plain `cargo test` leaves out is not among all targets either.
    for targets in ["--all-targets", "--test=*"] {
        shell::run(cargo("clippy --locked --workspace").args([targets, "--", "-D", "warnings"]))?;
    }
    shell::run(&mut cargo("fmt --check --manifest-path fuzz/Cargo.toml"))?;
    let mut fuzz_targets =
        cargo("clippy --locked --manifest-path fuzz/Cargo.toml --no-default-features --target-dir");
    shell::run(fuzz_targets.arg(shell::target_dir()).args(["--", "-D", "warnings"]))?;
    for is_portable in [true, false] {
        let builds = Build::all().filter(|build| (build.arch == Arch::Portable) == is_portable);
        let features = Vec::from_iter(builds.map(|build| build.features())).join(",");
        shell::run(compile::cargo("clippy", &features)?.args(["--", "-D", "warnings"]))?;
    }
    let mut doc = cargo("doc --quiet --locked --no-deps -p kvferry -p workspace-hack");
    shell::run(doc.env("RUSTDOCFLAGS", "-D warnings"))?;
    crate::python::lint()
}
