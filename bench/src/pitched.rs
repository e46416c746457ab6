//! `bench pitched`: one block of a layer-major host cache, as a 2D copy.

use std::num::NonZeroUsize;

use anyhow::{Context, Result};
use kvferry::validate::{Harness, Measurement, Place};

use crate::jobs::pitched::{StridedRows, pitched};
use crate::machine::{Machine, skip_if_too_large};
use crate::table::{Table, rate, say, share, size};

const SWEPT_WIDTHS: [usize; 7] = [64, 256, 1 << 10, 2 << 10, 8 << 10, 128 << 10, 8 << 20];
const SWEPT_TOTAL: usize = 64 << 20;

#[derive(clap::Args)]
pub struct Arguments {
    /// Layers: the rows of the copy.
    #[arg(long, default_value = "32")]
    layers: NonZeroUsize,
    /// Blocks in each layer of the host's cache.
    #[arg(long, default_value = "10")]
    num_blocks: NonZeroUsize,
    /// The block to copy [default: the middle one]
    #[arg(long)]
    block: Option<usize>,
    /// Tokens in a block.
    #[arg(long, default_value = "4096")]
    tokens_per_block: NonZeroUsize,
    /// KV heads.
    #[arg(long, default_value = "8")]
    heads: NonZeroUsize,
    /// Elements in a head.
    #[arg(long, default_value = "128")]
    head_dim: NonZeroUsize,
    /// Bytes in an element.
    #[arg(long, default_value = "2")]
    element_bytes: NonZeroUsize,
    /// Instead, copy 64 MiB in rows of 64 B to 8 MiB, in all three directions.
    #[arg(long)]
    sweep: bool,
    /// Untimed runs of each candidate.
    #[arg(long, default_value = "10")]
    warmup: usize,
    /// Timed runs of each candidate.
    #[arg(long, default_value = "100")]
    iters: NonZeroUsize,
}

impl Arguments {
    fn cases(&self) -> Result<Vec<(StridedRows, Place)>> {
        if self.sweep {
            let rows = |width| StridedRows {
                layers: SWEPT_TOTAL / width,
                blocks: 2,
                block: 1,
                block_bytes: width,
            };
            return Ok([Place::Pinned, Place::Device]
                .iter()
                .flat_map(|&place| SWEPT_WIDTHS.map(|width| (rows(width), place)))
                .collect());
        }
        let factors = [self.tokens_per_block, self.heads, self.head_dim];
        let block_bytes =
            factors.into_iter().try_fold(self.element_bytes, NonZeroUsize::checked_mul);
        let block_bytes = block_bytes.context("the size of a block overflows 64 bits")?.get();
        let (layers, blocks) = (self.layers.get(), self.num_blocks.get());
        Ok(vec![(
            StridedRows { layers, blocks, block: self.block.unwrap_or(blocks / 2), block_bytes },
            Place::Pinned,
        )])
    }
}

pub fn run(machine: &Machine, arguments: &Arguments) -> Result<()> {
    machine.require_gpu("pitched")?;
    let (cases, info) = (arguments.cases()?, machine.device.info().expect("there is a GPU"));
    let peak = 2.0 * f64::from(info.memory_clock_khz) * f64::from(info.memory_bus_bits / 8) / 1e6;
    say(machine.describe())?;
    say(format_args!(
        "Memory: {} MHz, {} bits, {peak:.0} GB/s at peak",
        info.memory_clock_khz / 1000,
        info.memory_bus_bits
    ))?;
    say(
        "Each method is checked byte for byte. `2D` is cuMemcpy2DAsync, and `per layer` a call for each row.",
    )?;
    let table = Table::new(&[
        ("case", -30),
        ("method", -17),
        ("check", -5),
        ("ms", 8),
        ("GB/s", 8),
        ("of contiguous", 13),
        ("of 2D", 5),
        ("of per layer", 12),
    ])?;
    let harness = Harness::new(&machine.stopwatch, arguments.warmup, arguments.iters.get());
    for (rows, strided) in cases {
        let name = format!("{} x {}", size(rows.block_bytes as u64), rows.layers);
        let Some(ways) =
            skip_if_too_large(&name, measure(machine, &harness, rows, [strided, Place::Device]))?
        else {
            continue;
        };
        let directions =
            if strided == Place::Device { ["d2d pack", "d2d unpack"] } else { ["h2d", "d2h"] };
        for (direction, methods) in directions.into_iter().zip(ways) {
            let mut contiguous = methods[0].clone();
            (contiguous.name, contiguous.timing) = ("contiguous".into(), contiguous.ceiling);
            for method in methods.iter().chain([&contiguous]) {
                let against = |other: usize| {
                    methods.get(other).map_or("-".into(), |other| {
                        share(method.timing.speed_against(other.timing))
                    })
                };
                table.row([
                    format!("{direction} {name}"),
                    if method.name == "auto" {
                        format!("auto: {}", method.route)
                    } else {
                        method.name.clone()
                    },
                    if method.name == contiguous.name { "-" } else { "ok" }.into(),
                    format!("{:.3}", method.timing.median.as_secs_f64() * 1e3),
                    rate(method),
                    share(method.share_of_ceiling()),
                    against(1),
                    against(2),
                ])?;
            }
        }
    }
    Ok(())
}

pub fn measure(
    machine: &Machine,
    harness: &Harness,
    rows: StridedRows,
    places: [Place; 2],
) -> Result<[Vec<Measurement>; 2]> {
    let packed = rows.layers as u128 * rows.block_bytes as u128;
    machine.require_room(&[
        (places[0], packed.saturating_mul(rows.blocks as u128)),
        (places[1], packed),
    ])?;
    pitched(harness, rows, places)
}
