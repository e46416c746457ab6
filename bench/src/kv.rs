//! `bench kv`: KV block transfers, with the flags and CSV columns of Dynamo's kvbench.

use std::io::{self, Write};
use std::num::NonZeroUsize;

use anyhow::Result;
use clap::ValueEnum;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use kvferry::Route;
use kvferry::validate::{Timing, race};

use crate::machine::{Machine, skip_if_too_large};
use crate::model::{Model, Pool};
use crate::table::say;
use crate::workload::{Arrangement, Direction, Workload, label};

const HEADER: &str = "tokens_per_block,num_blocks,pattern,direction,backend,total_bytes,inner_bytes,\
                      copy_size,num_copies,median_ms,bandwidth_gbps";

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    model: crate::model::Arguments,
    /// Blocks in a transfer.
    #[arg(long, value_delimiter = ',', default_value = "1,2,4,8,16,32,64,128,256")]
    num_blocks: Vec<NonZeroUsize>,
    /// Tokens in a block.
    #[arg(long, value_delimiter = ',', default_value = "16,32,64")]
    tokens_per_block: Vec<NonZeroUsize>,
    /// Ways to copy [default: vectorized,batched,memcpy_async; for h2h, auto]
    #[arg(long, value_delimiter = ',')]
    backend: Vec<Backend>,
    /// Between host (h) and device (d).
    #[arg(long, value_delimiter = ',', default_value = "h2d,d2h,d2d")]
    direction: Vec<Direction>,
    /// How blocks are cut into copies.
    #[arg(long, value_delimiter = ',', default_value = "fc_to_fc,lw_to_fc")]
    pattern: Vec<Pattern>,
    /// Untimed runs of each case.
    #[arg(long, default_value = "10")]
    warmup: usize,
    /// Timed runs of each case.
    #[arg(long, default_value = "100")]
    iters: NonZeroUsize,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
enum Backend {
    /// The copy kernel (or: vec)
    #[value(alias = "vec")]
    Vectorized,
    /// cuMemcpyBatchAsync, or an error if the driver lacks it (or: batch)
    #[value(alias = "batch")]
    Batched,
    /// One cuMemcpyAsync for each copy (or: async, memcpy)
    #[value(aliases = ["async", "memcpy"])]
    MemcpyAsync,
    /// The planner's choice, which is named on stderr
    Auto,
}

impl Backend {
    fn route(self) -> Route {
        match self {
            Self::Vectorized => Route::Kernel,
            Self::Batched => Route::Batch,
            Self::MemcpyAsync => Route::Loop,
            Self::Auto => Route::Auto,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
enum Pattern {
    /// One copy for each block (or: fc)
    #[value(alias = "fc")]
    FcToFc,
    /// One for each layer's K and V, adjacent within a block (or: lw)
    #[value(alias = "lw")]
    LwToFc,
    /// The same pieces, shuffled and apart on both sides, so that none can be merged
    Scattered,
}

/// A token's bytes, as equal chunks: one for each layer's K and V, if those are of one size.
#[derive(Clone, Copy)]
struct Chunks {
    count: usize,
    bytes: usize,
}

impl Chunks {
    /// A row has one copy size. So unequal layers keep their total, in about as many chunks.
    fn of(model: &Model) -> Self {
        let total: usize = model.pools.iter().map(Pool::token_bytes).sum();
        let real: usize = model.pools.iter().map(|pool| pool.shape.layers * pool.shape.kv).sum();
        let elements = total / model.pools[0].shape.element_bytes;
        let counts = (1..2 * real).filter(|&count| elements.is_multiple_of(count));
        let count = counts.min_by_key(|count| count.abs_diff(real)).unwrap_or(1);
        Self { count, bytes: total / count }
    }
}

#[derive(Clone, Copy)]
struct Case {
    chunks: Chunks,
    tokens: u128,
    blocks: u128,
    direction: Direction,
    pattern: Pattern,
}

impl Case {
    fn chunk_bytes(self) -> u128 {
        self.tokens * self.chunks.bytes as u128
    }

    fn arrangement(self) -> Arrangement {
        let chunks = self.chunks.count as u128;
        let (pieces, piece_bytes) = match self.pattern {
            Pattern::FcToFc => (self.blocks, self.chunk_bytes() * chunks),
            Pattern::LwToFc | Pattern::Scattered => (self.blocks * chunks, self.chunk_bytes()),
        };
        let adjacent = if self.pattern == Pattern::LwToFc { chunks } else { 1 };
        Arrangement {
            pieces,
            piece_bytes,
            adjacent,
            is_shuffled: self.pattern == Pattern::Scattered,
            misalignment: 0,
        }
    }

    /// Its first four columns.
    fn key(self) -> String {
        format!("{},{},{},{}", self.tokens, self.blocks, label(self.pattern), label(self.direction))
    }

    fn csv_row(self, backend: Backend, timing: Timing) -> String {
        let Arrangement { pieces, piece_bytes, .. } = self.arrangement();
        let (total, chunk) = (pieces * piece_bytes, self.chunk_bytes());
        let (milliseconds, rate) =
            (timing.median.as_secs_f64() * 1e3, timing.gigabytes_per_second(total as u64));
        format!(
            "{},{},{total},{chunk},{piece_bytes},{pieces},{milliseconds:.4},{rate:.2}",
            self.key(),
            label(backend)
        )
    }
}

impl Arguments {
    fn cases(&self, chunks: Chunks) -> Vec<Case> {
        let mut cases = Vec::new();
        for tokens in self.tokens_per_block.iter().map(|tokens| tokens.get() as u128) {
            for blocks in self.num_blocks.iter().map(|blocks| blocks.get() as u128) {
                for &direction in &self.direction {
                    cases.extend(self.pattern.iter().map(|&pattern| Case {
                        chunks,
                        tokens,
                        blocks,
                        direction,
                        pattern,
                    }));
                }
            }
        }
        cases
    }

    /// The back ends that were named, or else the usual ones that this machine has.
    fn backends(&self, machine: &Machine, direction: Direction) -> &[Backend] {
        match (&self.backend[..], direction, machine.device.info()) {
            ([], Direction::H2h, _) => &[Backend::Auto],
            ([], _, Some(_)) if !kvferry::Device::has_batch_copy() => {
                &[Backend::Vectorized, Backend::MemcpyAsync]
            }
            ([], ..) => &[Backend::Vectorized, Backend::Batched, Backend::MemcpyAsync],
            (named, ..) => named,
        }
    }

    fn check_against(&self, machine: &Machine) -> Result<()> {
        machine.require_directions(&self.direction)?;
        for &backend in self.backend.iter().filter(|&&backend| backend != Backend::Auto) {
            machine.require_gpu(format_args!("back end {}", label(backend)))?;
            drop(machine.device.plan_copy([], &kvferry::Options::new().route(backend.route()))?);
        }
        Ok(())
    }
}

pub fn run(machine: &Machine, arguments: &Arguments) -> Result<()> {
    let model = arguments.model.resolve()?;
    arguments.check_against(machine)?;
    writeln!(io::stderr(), "{}\nModel: {}", machine.describe(), model.description)?;
    let chunks = Chunks::of(&model);
    if model.pools.len() > 1 {
        let Chunks { count, bytes } = chunks;
        writeln!(
            io::stderr(),
            "The layers differ, so a token is moved as {count} equal chunks of {bytes} bytes."
        )?;
    }
    say(HEADER)?;

    let cases = arguments.cases(chunks);
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} {elapsed} {msg:32}")?;
    let bar = ProgressBar::new(cases.len() as u64)
        .with_style(style)
        .with_finish(ProgressFinish::AndClear);
    for case in cases {
        bar.set_message(case.key());
        let backends = arguments.backends(machine, case.direction);
        let outcome = measure(machine, case, backends, arguments);
        bar.suspend(|| {
            let Some((timings, auto)) = skip_if_too_large(case.key(), outcome)? else {
                return Ok(());
            };
            for (&backend, timing) in backends.iter().zip(timings) {
                say(case.csv_row(backend, timing))?;
            }
            auto.map_or(Ok(()), |plan| {
                writeln!(io::stderr(), "{}: auto moves {plan}", case.key())
            })?;
            anyhow::Ok(())
        })?;
        bar.inc(1);
    }
    Ok(())
}

/// Each back end's timing, and what `auto` picked.
fn measure(
    machine: &Machine,
    case: Case,
    backends: &[Backend],
    arguments: &Arguments,
) -> Result<(Vec<Timing>, Option<String>)> {
    let workload = Workload::new(machine, case.direction, case.arrangement())?;
    let mut auto = None;
    for &backend in backends {
        let plan = workload.plan(backend.route())?;
        workload.verify(&format!("{},{}", case.key(), label(backend)), || plan.run())?;
        auto = auto.or((backend == Backend::Auto).then(|| plan.to_string()));
    }
    let time = |index: usize| machine.stopwatch.time_plan(&workload.plan(backends[index].route())?);
    Ok((race(backends.len(), arguments.warmup, arguments.iters.get(), time)?, auto))
}
