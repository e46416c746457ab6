//! Checks and times kvferry on this machine: `cargo run -p bench -- --help`.

mod attention;
mod conv;
mod doctor;
mod input;
mod jobs;
mod kv;
mod machine;
mod model;
mod packing;
mod peers;
mod permute;
mod pitched;
mod report;
mod table;
mod tour;
mod transfer;
mod workload;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::parser::ValueSource;
use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::machine::Machine;

/// Checks and times kvferry. With no arguments it takes a tour of every operation; with the flags
/// of `kv` it runs that.
#[derive(Parser)]
#[command(name = "kvferry-bench", version)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    /// Use the sm_80 kernels even where a faster build exists.
    #[arg(long, global = true)]
    portable: bool,
    #[command(flatten, next_help_heading = "Options of kv")]
    kv: kv::Arguments,
}

#[derive(Subcommand)]
enum Command {
    /// KV block transfers of a model, as CSV.
    Kv(kv::Arguments),
    /// Scattered copies beside one contiguous copy, CUB, and a library with Dynamo's C ABI.
    Peers(peers::Arguments),
    /// Block stacks to and from universal and operational blocks.
    Permute(permute::Arguments),
    /// One block of a layer-major host cache: 2D against contiguous against per-layer copies.
    Pitched(pitched::Arguments),
    /// Offloads, loads and reshards of real models, and their cost to the host and to other kernels.
    Transfer(transfer::Arguments),
    /// Fused context attention against naive attention and an f64 oracle.
    Attention(attention::Arguments),
    /// NHWC convolution: v1, v2 and the tuned path.
    Conv(conv::Arguments),
    /// Measure this machine for a model, and write a web page.
    Report(report::Arguments),
    /// Say what this machine has, test it, and say what to do about anything missing.
    Doctor,
}

fn run() -> Result<()> {
    let matches = Cli::command().get_matches();
    let cli = Cli::from_arg_matches(&matches)?;
    let kv_flags = kv::Arguments::augment_args(clap::Command::new("kv"));
    let is_given = |flag: &clap::Arg| {
        matches.value_source(flag.get_id().as_str()) == Some(ValueSource::CommandLine)
    };
    let has_kv_flags = kv_flags.get_arguments().any(is_given);
    anyhow::ensure!(
        !has_kv_flags || cli.command.is_none(),
        "a subcommand's flags go after its name"
    );

    let machine = || Machine::open(cli.portable);
    match cli.command {
        Some(Command::Kv(arguments)) => kv::run(&machine()?, &arguments),
        Some(Command::Peers(arguments)) => peers::run(&machine()?, &arguments),
        Some(Command::Permute(arguments)) => permute::run(&machine()?, &arguments),
        Some(Command::Pitched(arguments)) => pitched::run(&machine()?, &arguments),
        Some(Command::Transfer(arguments)) => transfer::run(&machine()?, &arguments),
        Some(Command::Attention(arguments)) => attention::run(&machine()?, &arguments),
        Some(Command::Conv(arguments)) => conv::run(&machine()?, &arguments),
        Some(Command::Report(arguments)) => report::run(&machine()?, &arguments),
        Some(Command::Doctor) => doctor::run(cli.portable),
        None if has_kv_flags => kv::run(&machine()?, &cli.kv),
        None => tour::run(&machine()?),
    }
}

fn main() -> ExitCode {
    let is_closed_pipe = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
    match run() {
        Err(error) if !error.downcast_ref().is_some_and(is_closed_pipe) => {
            let _ = writeln!(io::stderr(), "error: {error:#}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}
