//! The project's build commands: `cargo xtask --help`.

mod build_ptx;
mod dist;
mod lint;
mod ptx;
mod shell;
mod test;
mod tools;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

/// Builds, checks and packages kvferry.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Command {
    /// Compile the kernels to host/ptx and audit them with ptxas.
    BuildPtx {
        /// Write nothing, and fail if the committed PTX is stale.
        #[arg(long)]
        check: bool,
    },
    /// Run the CPU suite, and the GPU suite if there is a GPU.
    Test,
    /// Run rustfmt, clippy and rustdoc with warnings denied, on the GPU target too.
    Lint,
    /// Build the programs to take to a GPU machine, in target/dist.
    Dist,
}

fn main() -> Result<ExitCode> {
    if ptx::wrapper::is_invoked() {
        return ptx::wrapper::run();
    }
    match Command::parse() {
        Command::BuildPtx { check } => build_ptx::run(check)?,
        Command::Test => test::run()?,
        Command::Lint => lint::run()?,
        Command::Dist => dist::run()?,
    }
    Ok(ExitCode::SUCCESS)
}
