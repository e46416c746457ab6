//! `bench transfer`: work that engines really do, and what it costs the host and the model.

use std::num::NonZeroUsize;

use anyhow::Result;
use clap::ValueEnum;
use kvferry::validate::{Harness, Measurement, Place};
use kvferry::{Options, Route};

use crate::jobs;
use crate::jobs::scenarios::Scenario;
use crate::machine::{Machine, skip_if_too_large};
use crate::table::{Table, microseconds, rate, say, share};
use crate::workload::label;

/// Blocks and layers: Llama 70B's 32K tokens, then ten times the ids, then ten times the pieces.
const PLANNED: [(usize, usize); 4] = [(16, 80), (2048, 80), (20_480, 80), (2048, 800)];

/// The harness's compute-bound kernel is left out, since it would flatter the kernel route.
pub const MATMUL_NOTE: &str = "A matmul needs whole SMs, so the kernel route slows it far more. bench/peers/neighbours.py measures that with cuBLAS.";

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Job {
    /// Llama 70B at TP4 out and back, whole and layer by layer
    Offload,
    /// TP8 in FP8, in 2 KiB pieces
    Fp8,
    /// TP4 to TP8, with blocks of 16 becoming blocks of 64
    Reshard,
    /// DeepSeek V3
    Mla,
    /// Both directions at once
    Duplex,
    /// The slowdown of a memory-bound kernel beside each route
    Neighbours,
    /// The host's time to plan and submit
    Planning,
}

#[derive(Clone, Copy, ValueEnum)]
enum Way {
    Auto,
    Kernel,
    Staged,
}

#[derive(clap::Args)]
pub struct Arguments {
    /// What to run.
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "offload,fp8,reshard,mla,duplex,neighbours,planning"
    )]
    job: Vec<Job>,
    /// Tokens in the request, a multiple of 64.
    #[arg(long, default_value = "32768")]
    tokens: usize,
    /// The route of the transfers.
    #[arg(long, default_value = "auto")]
    route: Way,
    /// The most SMs for their kernels.
    #[arg(long)]
    max_sms: Option<u32>,
    /// Timed runs of each candidate.
    #[arg(long, default_value = "7")]
    iters: NonZeroUsize,
}

pub fn run(machine: &Machine, arguments: &Arguments) -> Result<()> {
    machine.require_gpu("transfer")?;
    say(machine.describe())?;
    let harness = Harness::new(&machine.stopwatch, 1, arguments.iters.get());
    scenarios(machine, &harness, arguments)?;
    if arguments.job.contains(&Job::Neighbours) {
        neighbours(machine, &harness, arguments.tokens)?;
    }
    if arguments.job.contains(&Job::Planning) {
        planning(&harness)?;
    }
    Ok(())
}

pub fn require_room(machine: &Machine, tokens: usize) -> Result<()> {
    let bytes = tokens as u128 * Scenario::MAX_BYTES_PER_TOKEN as u128;
    machine.require_room(&[(Place::Device, bytes), (Place::Pinned, bytes)])
}

pub fn measure(
    machine: &Machine,
    harness: &Harness,
    scenario: Scenario,
    tokens: usize,
    options: &Options,
) -> Result<Vec<Measurement>> {
    require_room(machine, tokens)?;
    jobs::scenarios::scenario(harness, scenario, tokens, options)
}

fn scenarios(machine: &Machine, harness: &Harness, arguments: &Arguments) -> Result<()> {
    let scenario = |&job: &Job| match job {
        Job::Offload => Some((job, Scenario::Offload)),
        Job::Fp8 => Some((job, Scenario::Fp8)),
        Job::Reshard => Some((job, Scenario::Reshard)),
        Job::Mla => Some((job, Scenario::Mla)),
        Job::Duplex => Some((job, Scenario::Duplex)),
        Job::Neighbours | Job::Planning => None,
    };
    let chosen: Vec<_> = arguments.job.iter().filter_map(scenario).collect();
    if chosen.is_empty() {
        return Ok(());
    }
    let options =
        Options::new().route([Route::Auto, Route::Kernel, Route::Staged][arguments.route as usize]);
    let options = arguments.max_sms.map_or(options.clone(), |sms| options.max_sms(sms));
    let table = Table::new(&[
        ("work", -38),
        ("route", -11),
        ("check", -5),
        ("MiB", 6),
        ("GB/s", 7),
        ("of ceiling", 10),
        ("spread", 6),
    ])?;
    for (job, scenario) in chosen {
        let measured = measure(machine, harness, scenario, arguments.tokens, &options);
        for row in skip_if_too_large(label(job), measured)?.unwrap_or_default() {
            table.row([
                row.name.clone(),
                row.route.to_string(),
                "ok".into(),
                (row.bytes >> 20).to_string(),
                rate(&row),
                share(row.share_of_ceiling()),
                format!("{:.0}%", row.timing.spread * 100.0),
            ])?;
        }
    }
    Ok(())
}

fn neighbours(machine: &Machine, harness: &Harness, tokens: usize) -> Result<()> {
    let via = |route| Options::new().route(route);
    let routes = [
        ("staged", via(Route::Staged)),
        ("kernel", via(Route::Kernel)),
        ("kernel on 2 SMs", via(Route::Kernel).max_sms(2)),
        ("copy engine", via(Route::CopyEngine)),
    ];
    let rows = require_room(machine, tokens)
        .and_then(|()| jobs::neighbours::neighbours(harness, tokens, &routes));
    let Some(rows) = skip_if_too_large("neighbours", rows)? else { return Ok(()) };
    say("\nA memory-bound kernel's time, 1 alone, and the transfer's speed beside it.")?;
    let table = Table::new(&[("beside", -20), ("time", 6), ("of ceiling", 10)])?;
    for row in rows {
        let ([_, slowdown], [_, speed]) = (row.slowdown, row.share_of_ceiling);
        table.row([row.name, format!("{slowdown:.3}"), share(speed)])?;
    }
    Ok(say(MATMUL_NOTE)?)
}

fn planning(harness: &Harness) -> Result<()> {
    let table = Table::new(&[
        ("blocks", 6),
        ("layers", 6),
        ("pieces", 8),
        ("table bytes", 11),
        ("plan and submit, us", 19),
    ])?;
    for (blocks, layers) in PLANNED {
        let cost = jobs::planning::planning(harness, blocks, layers)?;
        let counts = [blocks, layers, cost.pieces, cost.table_bytes].map(|count| count.to_string());
        table.row(counts.into_iter().chain([microseconds(cost.timing)]))?;
    }
    Ok(())
}
