//! `bench conv`: v1, v2 and the tuned path, each checked and then timed.

use std::num::NonZeroUsize;

use anyhow::{Context, Result};
use kvferry::validate::{ConvJob, Harness};
use kvferry::{ConvKernel, ConvShape, Element};

use crate::machine::{Machine, skip_if_too_large};
use crate::table::{Table, say};
use crate::workload::Dtype;

/// Images, channels and side. Filters are 3 × 3 and as many as the channels, with a padding of 1.
pub const SHAPES: [[usize; 3]; 8] = [
    [1, 64, 32],
    [1, 128, 32],
    [1, 256, 32],
    [1, 512, 16],
    [4, 128, 32],
    [4, 256, 32],
    [4, 512, 16],
    [8, 256, 32],
];

/// With no --input, it runs eight small shapes.
#[derive(clap::Args)]
pub struct Arguments {
    /// One shape: images, height, width and channels.
    #[arg(long, value_name = "N,H,W,C", value_parser = numbers::<4>)]
    input: Option<[usize; 4]>,
    /// Output channels [default: as many as the input has].
    #[arg(long, requires = "input")]
    filters: Option<usize>,
    /// The filter's height and width, or one number for both.
    #[arg(long, default_value = "3", value_parser = numbers::<2>)]
    filter_size: [usize; 2],
    /// The step between windows.
    #[arg(long, default_value = "1", value_parser = numbers::<2>)]
    stride: [usize; 2],
    /// Zeros on each side.
    #[arg(long, default_value = "1", value_parser = numbers::<2>)]
    padding: [usize; 2],
    /// The step between a filter's taps.
    #[arg(long, default_value = "1", value_parser = numbers::<2>)]
    dilation: [usize; 2],
    /// Groups of channels and filters. As many as the channels make a depthwise convolution.
    #[arg(long, default_value = "1")]
    groups: NonZeroUsize,
    /// The operands' type. v1 has no bf16, and is then left out.
    #[arg(long, default_value = "f16")]
    dtype: Dtype,
    /// Give the output the operands' type rather than f32.
    #[arg(long)]
    half_output: bool,
    /// Add a bias.
    #[arg(long)]
    bias: bool,
    /// Apply ReLU.
    #[arg(long)]
    relu: bool,
    /// Timed replays of each candidate.
    #[arg(long, default_value = "9")]
    iters: NonZeroUsize,
}

fn numbers<const N: usize>(text: &str) -> Result<[usize; N], String> {
    let numbers =
        text.split(',').map(|number| number.trim().parse()).collect::<Result<Vec<usize>, _>>();
    match numbers.map_err(|error| error.to_string())?[..] {
        [both] if N == 2 => Ok([both; N]),
        ref all => {
            all.try_into().map_err(|_| format!("it has {} numbers, but must have {N}", all.len()))
        }
    }
}

impl Arguments {
    fn job(&self, input: [usize; 4]) -> ConvJob {
        let weights = [
            self.filters.unwrap_or(input[3]),
            self.filter_size[0],
            self.filter_size[1],
            input[3] / self.groups,
        ];
        let mut job = ConvJob::new(
            ConvShape::new(input, weights)
                .stride(self.stride)
                .padding(self.padding)
                .dilation(self.dilation)
                .groups(self.groups.get()),
        );
        job.element = self.dtype.into();
        job.output_element = if self.half_output { job.element } else { Element::F32 };
        (job.bias, job.has_relu) = (self.bias.then_some(job.element), self.relu);
        job
    }
}

pub fn run(machine: &Machine, arguments: &Arguments) -> Result<()> {
    machine.require_gpu("conv")?;
    let inputs = arguments.input.map_or(
        SHAPES.map(|[images, channels, side]| [images, side, side, channels]).to_vec(),
        |input| vec![input],
    );
    let jobs = Vec::from_iter(inputs.into_iter().map(|input| arguments.job(input)));
    jobs.iter().try_for_each(|job| job.shape.output().map(drop))?;
    let kernels = &[ConvKernel::V1, ConvKernel::V2, ConvKernel::Tuned]
        [usize::from(arguments.dtype == Dtype::Bf16)..];

    say(machine.describe())?;
    say(
        "Every kernel is checked on small integers, exactly, and on normal data against an f64 oracle.",
    )?;
    let table = Table::new(&[
        ("shape", -24),
        ("kernel", -6),
        ("check", -5),
        ("ms", 8),
        ("GFLOPS", 8),
        ("speed-up", 8),
        ("plan", -1),
    ])?;
    let (harness, mut speed_ups) = (
        Harness::new(&machine.stopwatch, 2, arguments.iters.get()),
        vec![Vec::new(); kernels.len()],
    );
    for job in jobs {
        let [images, height, width, channels] = job.shape.input;
        let name = format!("N={images} C={channels} {height}x{width}");
        let elements =
            |extents: [usize; 4]| extents.iter().map(|&extent| extent as u128).product::<u128>();
        let bytes = 6 * [job.shape.input, job.shape.weights, job.shape.output()?]
            .map(elements)
            .iter()
            .sum::<u128>();
        let measured = machine
            .require_room_for_tensors(bytes, 0)
            .and_then(|()| Ok(harness.conv(&job, kernels)?));
        let measured =
            skip_if_too_large(&name, measured).context(name.clone())?.unwrap_or_default();
        for ((kernel, row), speed_ups) in kernels.iter().zip(&measured).zip(&mut speed_ups) {
            let (seconds, speed_up) =
                (row.timing.median.as_secs_f64(), row.timing.speed_against(measured[0].timing));
            let figures = [
                format!("{:.4}", seconds * 1e3),
                format!("{:.0}", row.operations as f64 / seconds / 1e9),
                format!("{speed_up:.2}"),
            ];
            let tiles = row
                .plan
                .split(": ")
                .last()
                .and_then(|rest| rest.split(" (").next())
                .unwrap_or_default();
            table.row(
                [name.clone(), kernel.to_string(), "ok".into()]
                    .into_iter()
                    .chain(figures)
                    .chain([tiles.into()]),
            )?;
            speed_ups.push(speed_up);
        }
    }
    say("")?;
    for (kernel, speed_ups) in
        kernels.iter().zip(speed_ups).skip(1).filter(|(_, speed_ups)| !speed_ups.is_empty())
    {
        let mean = (speed_ups.iter().map(|speed_up| speed_up.ln()).sum::<f64>()
            / speed_ups.len() as f64)
            .exp();
        say(format_args!("Geometric mean speed-up of {kernel} over {}: {mean:.2}", kernels[0]))?;
    }
    Ok(())
}
