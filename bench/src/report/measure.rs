//! The report's own measurements. Each result is checked before it is timed.

use anyhow::Result;
use kvferry::validate::{
    AttentionJob, ConvJob, Harness, MaskPattern, Measurement, PoolSpecimen, Trial,
};
use kvferry::{
    AttentionShape, ConvKernel, ConvShape, Layout, Options, Route, Shape, order, transfer,
};

use super::figures::{CEILING, Chart, Section, X};
use crate::jobs::neighbours::neighbours;
use crate::machine::{Machine, skip_if_too_large};
use crate::model::Model;
use crate::table::size;
use crate::workload::{Direction, label};

const BLOCK_TOKENS: usize = 16;
const MIN_PIECE_BYTES: usize = 256;
const SM_BUDGETS: [u32; 6] = [1, 2, 4, 8, 16, 32];
/// The driver's calls have a cost for each piece, so this many show their rate.
const MAX_DRIVER_PIECES: usize = 2048;

pub struct Survey<'a> {
    pub machine: &'a Machine,
    pub harness: Harness<'a>,
    /// What each copy moves.
    pub total_bytes: usize,
    /// The length of the request that is offloaded.
    pub tokens: usize,
}

/// Every other block of twice as many, shuffled, so that no two can be merged.
fn scattered(count: usize, seed: u64) -> Vec<usize> {
    let mut ids = Vec::from_iter((0..count).map(|id| 2 * id));
    fastrand::Rng::with_seed(seed).shuffle(&mut ids);
    ids
}

fn rate(row: &Measurement) -> f64 {
    row.timing.gigabytes_per_second(row.bytes)
}

impl Survey<'_> {
    fn directions(&self) -> &'static [Direction] {
        if self.machine.has_gpu() { &Direction::ON_GPU } else { &[Direction::H2h] }
    }

    fn pools(&self, direction: Direction, layouts: [Layout; 2]) -> Result<[PoolSpecimen; 2]> {
        let places = direction.places(self.machine);
        self.machine.require_room(&[0, 1].map(|side| {
            (places[side], layouts[side].parts() as u128 * layouts[side].part_bytes() as u128)
        }))?;
        let [src, dst] = layouts;
        Ok([
            PoolSpecimen::new(&self.machine.device, places[0], src)?,
            PoolSpecimen::new(&self.machine.device, places[1], dst)?,
        ])
    }

    fn transfer(
        &self,
        [src, dst]: &[PoolSpecimen; 2],
        [from, to]: [&[usize]; 2],
        route: Route,
    ) -> Result<Measurement> {
        let pools = [src.pool()?, dst.pool()?];
        let Shape { layers, tokens, heads, .. } = pools[0].layout().shape();
        let slots = from.iter().zip(to).flat_map(|(from, to)| {
            (0..tokens).map(move |token| (from * tokens + token, to * tokens + token))
        });
        let trial = Trial::new(
            src.specimen(),
            dst.specimen(),
            src.pieces(dst, slots, [0..layers, 0..layers], [0..heads, 0..heads]),
        );
        let plan = |_| transfer(&pools[0], &pools[1], from, to).plan(&Options::new().route(route));
        Ok(self.harness.measure(&trial, &[route.to_string()], plan)?.remove(0))
    }

    /// Moves one pool's blocks between scattered vLLM blocks and universal ones.
    fn request(&self, direction: Direction, shape: Shape) -> Result<Measurement> {
        let blocks = shape.blocks;
        let paged = (
            Layout::new(Shape { blocks: 2 * blocks, ..shape }, order::VLLM_LBNHC)?,
            scattered(blocks, 1),
        );
        let universal = (Layout::new(shape, order::UNIVERSAL)?, Vec::from_iter(0..blocks));
        let [src, dst] =
            if direction == Direction::H2d { [universal, paged] } else { [paged, universal] };
        let pools = self.pools(direction, [src.0, dst.0])?;
        self.transfer(&pools, [&src.1, &dst.1], Route::Auto)
    }

    pub fn model(&self, model: &Model) -> Result<Section> {
        let (blocks, mut notes) = (self.tokens / BLOCK_TOKENS, Vec::new());
        let mut chart =
            Chart::new("Share of one contiguous copy's speed", "direction", "share of the ceiling");
        if model.pools.len() > 1 {
            notes.push(
                "The layers differ, so each shape has a pool, and the times are summed.".into(),
            );
        }
        for &direction in self.directions() {
            let shapes =
                model.pools.iter().map(|pool| Shape { blocks, tokens: BLOCK_TOKENS, ..pool.shape });
            let rows: Result<Vec<_>> = shapes.map(|shape| self.request(direction, shape)).collect();
            let name = [
                "Load from the host",
                "Offload to the host",
                "Permute on the GPU",
                "Permute on the CPU",
            ][direction as usize];
            let Some(rows) = skip_if_too_large(name, rows)? else {
                notes.push(format!("{name}: not measured, for lack of memory."));
                continue;
            };
            let bytes: u64 = rows.iter().map(|row| row.bytes).sum();
            let seconds: f64 = rows.iter().map(|row| row.timing.median.as_secs_f64()).sum();
            let ceiling: f64 = rows.iter().map(|row| row.ceiling.median.as_secs_f64()).sum();
            let mut routes = Vec::from_iter(rows.iter().map(|row| row.route.to_string()));
            routes.dedup();
            notes.push(format!(
                "{name}: {} in {:.2} ms, {:.1} GB/s, by the {} route.",
                size(bytes),
                seconds * 1e3,
                bytes as f64 / seconds / 1e9,
                routes.join(" route, then the ")
            ));
            chart.add("kvferry", X::Case(name.into()), ceiling / seconds);
        }
        let title =
            format!("{} tokens, between scattered vLLM blocks and universal ones", self.tokens);
        Ok(Section {
            title,
            notes,
            charts: Vec::from_iter(Some(chart).filter(|chart| !chart.series.is_empty())),
        })
    }

    fn routes(&self, direction: Direction) -> Vec<Route> {
        if !self.machine.has_gpu() {
            return vec![Route::Cpu];
        }
        let mut routes = vec![Route::Auto, Route::Kernel, Route::Loop];
        routes.extend(kvferry::Device::has_batch_copy().then_some(Route::Batch));
        routes.extend((direction != Direction::D2d).then_some(Route::Staged));
        routes
    }

    fn bandwidth(&self, direction: Direction) -> Result<Chart> {
        let (mut chart, mut ceilings) =
            (Chart::new(label(direction), "bytes in a piece", "GB/s"), Vec::new());
        let sizes = std::iter::successors(Some(MIN_PIECE_BYTES), |bytes| Some(4 * bytes));
        for bytes in sizes.take_while(|&bytes| bytes <= (self.total_bytes / 4).min(16 << 20)) {
            let count = self.total_bytes / bytes;
            let layout = Layout::new(Shape::mla(2 * count, 1, 1, bytes), "block dim")?;
            let pools = self.pools(direction, [layout.clone(), layout])?;
            for (index, route) in self.routes(direction).into_iter().enumerate() {
                let count = if matches!(route, Route::Loop | Route::Batch) {
                    count.min(MAX_DRIVER_PIECES)
                } else {
                    count
                };
                let mut ids = [1, 2].map(|seed| scattered(count, seed));
                if route == Route::Staged {
                    ids[usize::from(direction == Direction::D2h)] = (0..count).collect();
                }
                let row = self.transfer(&pools, [&ids[0], &ids[1]], route)?;
                chart.add(&row.name, X::Number(bytes as u64), rate(&row));
                ceilings.extend(
                    (index == 0).then(|| (bytes, row.ceiling.gigabytes_per_second(row.bytes))),
                );
            }
        }
        ceilings
            .into_iter()
            .for_each(|(bytes, rate)| chart.add(CEILING, X::Number(bytes as u64), rate));
        Ok(chart)
    }

    pub fn bandwidths(&self) -> Result<Section> {
        let measured = self
            .directions()
            .iter()
            .map(|&direction| skip_if_too_large(label(direction), self.bandwidth(direction)));
        let charts: Vec<_> = measured.filter_map(Result::transpose).collect::<Result<_>>()?;
        let mut notes = vec![format!(
            "{} in pieces scattered on both sides, between host (h) and device (d). The ceiling is one contiguous copy.",
            size(self.total_bytes as u64)
        )];
        if self.machine.has_gpu() {
            notes[0] += &format!(
                " The staged route has a contiguous host side, and loop and batch move at most {MAX_DRIVER_PIECES} pieces."
            );
        }
        notes.extend(charts.iter().filter_map(crossovers));
        Ok(Section { title: "Bandwidth against piece size".into(), notes, charts })
    }

    pub fn codecs(&self) -> Result<Option<Section>> {
        let measured = crate::packing::measure(self.machine, &self.harness, self.tokens);
        let Some(codecs) = skip_if_too_large("packing", measured)? else { return Ok(None) };
        let mut chart = Chart::new("Unpacked bytes moved in a second", "direction", "GB/s");
        for (way, name) in ["Offload, packing", "Load, unpacking"].into_iter().enumerate() {
            let first = &codecs[0].1[way];
            let ceiling = first.ceiling.gigabytes_per_second(first.bytes);
            chart.add(CEILING, X::Case(name.into()), ceiling);
            for (codec, ways) in &codecs {
                chart.add(&codec.to_string(), X::Case(name.into()), rate(&ways[way]));
            }
        }
        let note = format!(
            "{} of Llama 3.1 70B's KV at TP 4, filled with normal values in bf16. The ceiling is one contiguous copy with no packing.",
            size(codecs[0].1[0].bytes)
        );
        Ok(Some(Section { title: "Packing".into(), notes: vec![note], charts: vec![chart] }))
    }

    pub fn neighbours(&self) -> Result<Option<Section>> {
        let routes = SM_BUDGETS.map(|sms| {
            [Route::Kernel, Route::Staged].map(|route| Options::new().route(route).max_sms(sms))
        });
        let routes = Vec::from_iter(
            routes
                .as_flattened()
                .iter()
                .zip(["kernel", "staged"].into_iter().cycle())
                .map(|(options, name)| (name, options.clone())),
        );
        let rows = crate::transfer::require_room(self.machine, self.tokens)
            .and_then(|()| neighbours(&self.harness, self.tokens, &routes));
        let Some(rows) = skip_if_too_large("neighbours", rows)? else { return Ok(None) };
        let mut charts = Vec::new();
        for rows in rows.chunks(1 + routes.len()) {
            let (direction, _) = rows[0].name.split_once(' ').unwrap_or_default();
            let mut slowdown = Chart::new(
                format!("{direction}: slowdown of a memory-bound neighbour"),
                "SM budget",
                "% slower",
            );
            let mut speed = Chart::new(
                format!("{direction}: the transfer's speed beside it"),
                "SM budget",
                "share of the ceiling",
            );
            for (index, row) in rows[1..].iter().enumerate() {
                let (sms, route) = (X::Number(SM_BUDGETS[index / 2].into()), routes[index].0);
                let shown = [(route, row)]
                    .into_iter()
                    .chain((index % 2 == 1).then_some(("plain DMA", &rows[0])));
                for (name, row) in shown {
                    let ([_, factor], [_, share]) = (row.slowdown, row.share_of_ceiling);
                    slowdown.add(name, sms.clone(), 100.0 * (factor - 1.0));
                    speed.add(name, sms.clone(), share);
                }
            }
            charts.extend([slowdown, speed]);
        }
        let note = format!(
            "A kernel that fills the GPU and reads its memory runs while {} tokens of Llama 3.1 70B at TP 4 move.",
            self.tokens
        );
        Ok(Some(Section {
            title: "Neighbour slowdown against SM budget".into(),
            notes: vec![note, crate::transfer::MATMUL_NOTE.into()],
            charts,
        }))
    }

    pub fn computations(&self) -> Result<Section> {
        let teraflops = |operations: u64, timing: kvferry::validate::Timing| {
            operations as f64 / timing.median.as_secs_f64() / 1e12
        };
        let mut attention = Chart::new(
            "Attention in f16: 8 heads of 128, 2,048 tokens, a batch of 2",
            "mask",
            "TFLOP/s",
        );
        for (name, mask) in [
            ("no mask", MaskPattern::None),
            ("causal", MaskPattern::Causal),
            ("dense mask", MaskPattern::Random),
        ] {
            let mut job = AttentionJob::new(AttentionShape {
                batch: 2,
                heads: 8,
                kv_heads: 8,
                queries: 2048,
                keys: 2048,
                dim: 128,
            });
            job.mask = mask;
            let row = self.harness.attention(&job)?;
            attention.add("kvferry", X::Case(name.into()), teraflops(row.operations, row.fused));
        }
        let (mut conv, kernels) = (
            Chart::new("conv2d: 3 x 3, f16 to f32", "shape", "TFLOP/s"),
            [ConvKernel::Tuned, ConvKernel::V2, ConvKernel::V1],
        );
        for [images, channels, side] in crate::conv::SHAPES {
            let shape = ConvShape::new([images, side, side, channels], [channels, 3, 3, channels])
                .padding([1, 1]);
            for (kernel, row) in
                kernels.iter().zip(self.harness.conv(&ConvJob::new(shape), &kernels)?)
            {
                conv.add(
                    &kernel.to_string(),
                    X::Case(format!("N={images} C={channels} {side}x{side}")),
                    teraflops(row.operations, row.timing),
                );
            }
        }
        let note = "For cuDNN and FlashAttention-2 beside them, save the results of bench/peers and pass --peers.";
        Ok(Section {
            title: "Attention and conv2d".into(),
            notes: vec![note.into()],
            charts: vec![attention, conv],
        })
    }
}

/// From which piece size each of the driver's routes stays at least as fast as the kernel.
fn crossovers(chart: &Chart) -> Option<String> {
    let points = |name: &str| Some(&chart.series.iter().find(|series| series.name == name)?.points);
    let kernel = points("kernel")?;
    let verdict = |name| {
        let ahead =
            points(name)?.iter().zip(kernel).rev().take_while(|(theirs, ours)| theirs.1 >= ours.1);
        Some(match ahead.last() {
            Some(((x, _), _)) => format!("{name} overtakes the kernel from {}", chart.name(x)),
            None => format!("{name} is behind the kernel at the largest size"),
        })
    };
    Some(format!(
        "Crossovers, {}: {}.",
        chart.title,
        Vec::from_iter(["batch", "loop"].into_iter().filter_map(verdict)).join("; ")
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crossover_is_where_a_route_stays_ahead() {
        let mut chart = Chart::new("h2d", "bytes in a piece", "GB/s");
        for (name, rates) in
            [("kernel", [5.0; 4]), ("batch", [6.0, 4.0, 5.5, 7.0]), ("loop", [1.0, 2.0, 6.0, 4.0])]
        {
            (0..4).for_each(|at| chart.add(name, X::Number(1024 << at), rates[at]));
        }
        let expected = "Crossovers, h2d: batch overtakes the kernel from 4 KiB; loop is behind the kernel at the largest size.";
        assert_eq!(crossovers(&chart).unwrap(), expected);
    }
}
