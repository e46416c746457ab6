//! `bench attention`: fused against naive attention, both checked by an f64 oracle.

use std::num::NonZeroUsize;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use kvferry::validate::{AttentionJob, Harness, MaskPattern};
use kvferry::{AttentionShape, Diagonal, Fp8};

use crate::machine::Machine;
use crate::table::{Table, microseconds, say, teraflops};
use crate::workload::Dtype;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Mask {
    /// Half of the keys, as bytes.
    Random,
    /// The same, as f16 zeros and ones.
    RandomF16,
    /// As `random`, with half of its squares of 256 hidden.
    RandomBlocks,
    None,
    Causal,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Format {
    E4m3,
    E5m2,
}

/// By default, with a random mask, random query lengths and a packed output.
#[derive(clap::Args)]
pub struct Arguments {
    /// Sequences.
    batch: NonZeroUsize,
    /// Query heads.
    heads: NonZeroUsize,
    /// The most keys in a sequence.
    key_len: NonZeroUsize,
    /// The most queries in a sequence.
    query_len: NonZeroUsize,
    /// A multiple of 8, up to 576.
    size_per_head: usize,
    /// KV heads [default: as many as query heads].
    #[arg(long)]
    kv_heads: Option<usize>,
    /// The type of Q, K, V and the output.
    #[arg(long, default_value = "f16")]
    dtype: Dtype,
    /// What hides keys.
    #[arg(long, default_value = "random")]
    mask: Mask,
    /// A sliding window, in place of --mask: each query sees this many keys, up to its own.
    #[arg(long, conflicts_with = "mask")]
    window: Option<NonZeroUsize>,
    /// Align a causal mask or a window at the first key rather than the last.
    #[arg(long)]
    top_left: bool,
    /// Give every sequence all its queries.
    #[arg(long)]
    full_lengths: bool,
    /// Give the sequences random numbers of keys.
    #[arg(long)]
    random_key_lengths: bool,
    /// Pack Q, K and V too.
    #[arg(long)]
    packed: bool,
    /// Pad the output with zeros rather than pack it.
    #[arg(long)]
    padded_output: bool,
    /// Scatter K and V over pages of this many tokens.
    #[arg(long)]
    page_tokens: Option<usize>,
    /// The size of a head of V [default: that of K].
    #[arg(long)]
    value_size: Option<usize>,
    /// Make V the start of K, as in MLA.
    #[arg(long)]
    values_in_keys: bool,
    /// Keep K and V in FP8, by default as e4m3.
    #[arg(long, value_enum, num_args = 0..=1, default_missing_value = "e4m3")]
    fp8: Option<Format>,
    /// A soft cap on the scores.
    #[arg(long)]
    softcap: Option<f32>,
    /// Give each head a sink.
    #[arg(long)]
    sinks: bool,
    /// Picks the data.
    #[arg(long, default_value = "0")]
    seed: u64,
    /// Timed replays of each candidate.
    #[arg(long, default_value = "7")]
    iters: NonZeroUsize,
}

impl Arguments {
    fn job(&self) -> Result<AttentionJob> {
        let mut job = AttentionJob::new(AttentionShape {
            batch: self.batch.get(),
            heads: self.heads.get(),
            kv_heads: self.kv_heads.unwrap_or(self.heads.get()),
            queries: self.query_len.get(),
            keys: self.key_len.get(),
            dim: self.size_per_head,
        });
        job.mask = match (self.window, self.mask) {
            (Some(keys), _) => MaskPattern::Window(keys.get() - 1, 0),
            (None, Mask::Random) => MaskPattern::Random,
            (None, Mask::RandomF16) => MaskPattern::RandomHalves,
            (None, Mask::RandomBlocks) => MaskPattern::RandomBlocks,
            (None, Mask::None) => MaskPattern::None,
            (None, Mask::Causal) => MaskPattern::Causal,
        };
        let has_diagonal = self.window.is_some() || self.mask == Mask::Causal;
        ensure!(has_diagonal || !self.top_left, "--top-left needs --mask causal or --window");
        job.diagonal = if self.top_left { Diagonal::TopLeft } else { Diagonal::BottomRight };
        job.is_ragged = [!self.full_lengths, self.random_key_lengths];
        job.is_packed = [self.packed, self.packed, !self.padded_output];
        (job.element, job.page_tokens, job.seed) = (self.dtype.into(), self.page_tokens, self.seed);
        (job.value_dim, job.has_values_in_keys) = (self.value_size, self.values_in_keys);
        (job.softcap, job.has_sinks) = (self.softcap, self.sinks);
        job.fp8_cache =
            self.fp8.map(|format| if format == Format::E4m3 { Fp8::E4M3 } else { Fp8::E5M2 });
        Ok(job)
    }
}

pub fn run(machine: &Machine, arguments: &Arguments) -> Result<()> {
    machine.require_gpu("attention")?;
    let job = arguments.job()?;
    let AttentionShape { batch, heads, queries, keys, dim, .. } = job.shape;
    let product = |extents: &[usize]| {
        extents.iter().fold(1u128, |product, &extent| product.saturating_mul(extent as u128))
    };
    let tensors =
        product(&[batch, heads, queries.max(keys), dim.max(job.value_dim.unwrap_or(0)), 8])
            .saturating_add(product(&[batch, queries, keys, 2]));
    machine.require_room_for_tensors(tensors, product(&[batch, heads, queries, keys, 2]))?;

    say(machine.describe())?;
    let measured = Harness::new(&machine.stopwatch, 1, arguments.iters.get()).attention(&job)?;
    say(&measured.plan)?;
    say(format_args!(
        "Errors are the largest against an f64 oracle, over {} rows.",
        measured.errors.rows
    ))?;
    let table = Table::new(&[
        ("attention", -9),
        ("check", -5),
        ("error", 8),
        ("us", 10),
        ("TFLOP/s", 7),
        ("speed-up", 8),
    ])?;
    for (name, error, timing) in [
        ("naive", measured.errors.naive, measured.naive),
        ("fused", measured.errors.fused, measured.fused),
    ] {
        let speed_up = format!("{:.1}", timing.speed_against(measured.naive));
        table.row([
            name.into(),
            "ok".into(),
            format!("{error:.2e}"),
            microseconds(timing),
            teraflops(measured.operations, timing),
            speed_up,
        ])?;
    }
    Ok(())
}
