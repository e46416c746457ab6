//! The project's build commands: `cargo xtask --help`.

mod build_ptx;
mod c_library;
mod check_install;
mod dist;
mod engines;
mod imports;
mod lint;
mod manylinux;
mod ptx;
mod python;
mod shell;
mod test;
mod tools;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use clap::builder::PossibleValuesParser;
use kvferry_kernels::manifest::MODULES;

use crate::manylinux::Arch;

/// Builds, checks and packages kvferry.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Command {
    /// Compile the kernels to host/ptx and audit them with ptxas.
    BuildPtx {
        /// Write nothing, and fail if the committed PTX is stale.
        #[arg(long)]
        check: bool,
        /// Only this module.
        #[arg(long, value_parser = PossibleValuesParser::new(MODULES.iter().map(|module| module.name)))]
        module: Option<String>,
    },
    /// Run the CPU suite and the bindings' tests, and the GPU suite if there is a GPU.
    Test,
    /// Install pinned versions of vLLM, SGLang, LMCache and transformers, and test each adapter
    /// inside its engine. python3 must have PyTorch.
    Engines {
        /// Run no tests.
        #[arg(long)]
        install_only: bool,
    },
    /// Run rustfmt, clippy (on the GPU target too), rustdoc, ruff and mypy, with warnings denied,
    /// and check the import rule.
    Lint,
    /// Build the benchmark, the C library, the wheel and the GPU test programs, in target/dist.
    Dist {
        /// Build for this processor. Another than this machine's goes to target/dist-ARCH.
        #[arg(long, default_value = Arch::NATIVE.name())]
        arch: Arch,
    },
    /// Install the last commit outside the checkout in every way, and run a transfer with each.
    CheckInstall,
}

fn main() -> Result<ExitCode> {
    if ptx::wrapper::is_invoked() {
        return ptx::wrapper::run();
    }
    match Command::parse() {
        Command::BuildPtx { check, module } => build_ptx::run(check, module.as_deref())?,
        Command::Test => test::run()?,
        Command::Engines { install_only: true } => engines::install()?,
        Command::Engines { install_only: false } => engines::run()?,
        Command::Lint => lint::run()?,
        Command::Dist { arch } => dist::run(arch)?,
        Command::CheckInstall => check_install::run()?,
    }
    Ok(ExitCode::SUCCESS)
}
