//! `bench` with no arguments: every operation, checked and then timed.

use anyhow::{Context, Result};
use kvferry::validate::{AttentionJob, BlockFormat, ConvJob, Harness, MaskPattern, Measurement};
use kvferry::{AttentionShape, ConvKernel, ConvShape, Options, Route, Shape};

use crate::jobs::pitched::StridedRows;
use crate::jobs::scenarios::Scenario;
use crate::machine::{Machine, skip_if_too_large};
use crate::table::{Table, microseconds, rate, say, share, size, teraflops};
use crate::workload::{Arrangement, Direction, Workload, label};
use crate::{packing, permute, pitched, transfer};

const WARMUP: usize = 2;
const ROUNDS: usize = 9;
const LLAMA_70B: Shape =
    Shape { blocks: 32, layers: 80, kv: 2, tokens: 16, heads: 8, dim: 128, element_bytes: 2 };
const ROWS: StridedRows = StridedRows { layers: 32_768, blocks: 2, block: 1, block_bytes: 4096 };
const TOKENS: usize = 4096;
const ATTENTION: AttentionShape =
    AttentionShape { batch: 2, heads: 8, kv_heads: 8, queries: 512, keys: 1024, dim: 128 };
const CONV: ConvShape = ConvShape::new([4, 32, 32, 256], [256, 3, 3, 256]).padding([1, 1]);

struct Tour<'a> {
    machine: &'a Machine,
    harness: Harness<'a>,
    table: Table,
}

pub fn run(machine: &Machine) -> Result<()> {
    say(machine.describe())?;
    if !machine.has_gpu() {
        say("Only host-to-host work can run. Every figure below is the CPU's.")?;
    }
    say("Each copy is checked byte for byte, and each codec against its error bound.\n\
         The ceiling is one contiguous copy of as many unpacked bytes.")?;
    let table = Table::new(&[
        ("operation", -47),
        ("on", -3),
        ("route", -13),
        ("check", -5),
        ("GB/s", 8),
        ("of ceiling", 10),
    ])?;
    let tour = Tour { machine, harness: Harness::new(&machine.stopwatch, WARMUP, ROUNDS), table };
    tour.copies()?;
    tour.permutes()?;
    tour.pitched_copies()?;
    tour.transfers()?;
    tour.codecs()?;
    if machine.has_gpu() {
        tour.computations()
    } else {
        Ok(say("\nAttention and conv2d need a GPU.")?)
    }
}

impl Tour<'_> {
    /// Prints each measurement's name after `operation`.
    fn report(&self, operation: &str, rows: Result<Vec<Measurement>>) -> Result<()> {
        for row in
            skip_if_too_large(operation, rows).context(operation.to_owned())?.unwrap_or_default()
        {
            self.table.row([
                format!("{operation} {}", row.name),
                if row.route == Route::Cpu { "CPU" } else { "GPU" }.into(),
                row.route.to_string(),
                "ok".into(),
                rate(&row),
                share(row.share_of_ceiling()),
            ])?;
        }
        Ok(())
    }

    fn copies(&self) -> Result<()> {
        let mut copies = Vec::new();
        for direction in Direction::ON_GPU.into_iter().filter(|_| self.machine.has_gpu()) {
            copies.push(("vectorized copy", direction, 32 << 10, 8192, Route::Kernel));
            copies.push(("vectorized copy", direction, 1152, 62_464, Route::Kernel));
            copies.push(("batched memcpy", direction, 5 << 20, 32, Route::BatchOrLoop));
            copies.push(("auto", direction, 5 << 20, 32, Route::Auto));
        }
        copies.push(("auto", Direction::H2h, 32 << 10, 4096, Route::Auto));
        copies.push(("auto", Direction::H2h, 1152, 62_464, Route::Auto));
        for (operation, direction, bytes, count, route) in copies {
            let name = format!("{}, {} x {count}", label(direction), size(bytes as u64));
            let rows = Workload::new(self.machine, direction, Arrangement::scattered(count, bytes))
                .and_then(|workload| {
                    Ok(self
                        .harness
                        .measure(&workload.trial(), &[name], |_| workload.plan(route))?)
                });
            self.report(operation, rows)?;
        }
        Ok(())
    }

    fn permutes(&self) -> Result<()> {
        use BlockFormat::{Hnd, Nhd, Universal};
        let direction = if self.machine.has_gpu() { Direction::D2d } else { Direction::H2h };
        for formats in [[Nhd, Universal], [Universal, Hnd], [Nhd, Hnd]] {
            let rows = permute::prepare(self.machine, LLAMA_70B, formats, direction).and_then(
                |permutation| Ok(vec![self.harness.permute(&permutation, &Options::new())?]),
            );
            self.report(&format!("permute {},", label(direction)), rows)?;
        }
        Ok(())
    }

    fn pitched_copies(&self) -> Result<()> {
        let ways = if self.machine.has_gpu() {
            [Direction::H2d, Direction::D2h]
        } else {
            [Direction::H2h; 2]
        };
        let rows =
            pitched::measure(self.machine, &self.harness, ROWS, ways[0].places(self.machine)).map(
                |measured| {
                    let auto = |((mut methods, direction), verb): ((Vec<Measurement>, _), _)| {
                        methods[0].name = format!(
                            "{}, {verb} {} x {}",
                            label(direction),
                            size(ROWS.block_bytes as u64),
                            ROWS.layers
                        );
                        methods.swap_remove(0)
                    };
                    measured.into_iter().zip(ways).zip(["pack", "unpack"]).map(auto).collect()
                },
            );
        self.report("pitched", rows)
    }

    fn codecs(&self) -> Result<()> {
        let measured = packing::measure(self.machine, &self.harness, TOKENS);
        let rows = measured.map(|codecs| codecs.into_iter().flat_map(|(_, ways)| ways).collect());
        self.report("packed transfer,", rows)
    }

    fn computations(&self) -> Result<()> {
        let table = Table::new(&[
            ("operation", -47),
            ("on", -3),
            ("check", -5),
            ("us", 8),
            ("TFLOP/s", 8),
        ])?;
        let report = |name: &str, operations, timing| {
            table.row([name, "GPU", "ok", &microseconds(timing), &teraflops(operations, timing)])
        };
        for (name, mask) in [("dense mask", MaskPattern::Random), ("causal", MaskPattern::Causal)] {
            let mut job = AttentionJob::new(ATTENTION);
            job.mask = mask;
            let measured = self.harness.attention(&job).context("attention")?;
            report(
                &format!("attention 2 x 8 x 512 x 1024 x 128, {name}"),
                measured.operations,
                measured.fused,
            )?;
        }
        for measured in
            self.harness.conv(&ConvJob::new(CONV), &[ConvKernel::Tuned]).context("conv2d")?
        {
            report("conv2d N=4 C=256 32x32", measured.operations, measured.timing)?;
        }
        Ok(())
    }

    fn transfers(&self) -> Result<()> {
        for scenario in
            [Scenario::Offload, Scenario::Reshard].into_iter().filter(|_| self.machine.has_gpu())
        {
            self.report(
                "transfer",
                transfer::measure(self.machine, &self.harness, scenario, TOKENS, &Options::new()),
            )?;
        }
        Ok(())
    }
}
