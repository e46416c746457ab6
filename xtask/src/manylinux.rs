//! Release builds that need only glibc 2.28, as vLLM's wheels do. zig links them.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use crate::shell::{self, command};
use crate::{python, tools};

const GLIBC_MINOR: u32 = 28;
const ZIG: &str = "ziglang==0.15.2 cargo-zigbuild==0.24.1";

#[derive(Clone, Copy, ValueEnum)]
pub enum Arch {
    #[value(name = "x86_64")]
    X86_64,
    Aarch64,
}

impl Arch {
    pub const NATIVE: Self =
        if cfg!(target_arch = "aarch64") { Self::Aarch64 } else { Self::X86_64 };

    pub fn name(self) -> &'static str {
        match self {
            Self::X86_64 => "x86_64",
            Self::Aarch64 => "aarch64",
        }
    }

    pub fn is_native(self) -> bool {
        self.name() == env::consts::ARCH
    }

    fn target(self) -> String {
        format!("{}-unknown-linux-gnu", self.name())
    }

    fn prepare(self, build: &mut Command) -> Result<()> {
        build.env("CARGO_ZIGBUILD_ZIG_PATH", tools::pip_install(ZIG)?.join("ziglang/zig"));
        // std is built from the source that the kernels need anyway, so no target has to be added.
        if !self.is_native() {
            build.env("RUSTC_BOOTSTRAP", "1").env("CARGO_UNSTABLE_BUILD_STD", "std");
            build.env("__CARGO_TESTS_ONLY_SRC_ROOT", tools::library_source()?);
        }
        Ok(())
    }
}

/// `cargo build --release`.
pub fn cargo_build(arch: Arch) -> Result<Command> {
    let mut build = command(tools::pip_install(ZIG)?.join("bin/cargo-zigbuild"));
    build.args(["zigbuild", "--locked", "--release", "--target"]);
    build.arg(format!("{}.2.{GLIBC_MINOR}", arch.target()));
    arch.prepare(&mut build).map(|()| build)
}

/// maturin itself refuses a wheel that needs more than its tag says.
pub fn wheel(arch: Arch) -> Result<PathBuf> {
    let mut maturin = python::maturin()?;
    // maturin wraps zig in a script of its own, and cargo rebuilds what another linker made. The
    // wheel's profile has its own folder, so the two never undo each other's work.
    maturin.args(["--zig", "--target", &arch.target(), "--compatibility"]);
    arch.prepare(maturin.arg(format!("manylinux_2_{GLIBC_MINOR}")))?;
    python::wheel(maturin)
}

/// Fails if `library` needs a later glibc, or if the linker dropped a flag that it depends on.
pub fn check_library(library: &Path) -> Result<()> {
    let listing =
        shell::read(command("readelf").args(["--dynamic", "--version-info"]).arg(library))?;
    let minor = |rest: &str| rest.split(|c: char| !c.is_ascii_digit()).next()?.parse::<u32>().ok();
    let needed = listing.split("GLIBC_2.").filter_map(minor).max().context("no glibc version")?;
    ensure!(needed <= GLIBC_MINOR, "the library needs glibc 2.{needed}, above 2.{GLIBC_MINOR}");
    for flag in ["NODELETE", "SONAME"] {
        ensure!(listing.contains(flag), "{} lacks {flag}", library.display());
    }
    Ok(())
}
