//! The convolution harness.

mod problem;

use self::problem::Problem;
use super::floats::{Guarded, upload};
use super::{Harness, Timing};
use crate::{Conv2d, ConvKernel, ConvShape, Device, DeviceBuffer, Element, Result};

/// What a [`ConvTrial`] is filled with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ConvData {
    /// Small integers, whose sums must be exact.
    Integers,
    /// Standard normal numbers. Each sum must be within the worst case for its length in f32.
    Normal,
}

/// A convolution to check. Set its fields after [`new`](Self::new).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ConvJob {
    /// Its extents.
    pub shape: ConvShape,
    /// Of the operands: f16 or bf16. v1 is given the same input as f32, and needs f16 here.
    pub element: Element,
    /// Of the output.
    pub output_element: Element,
    /// The type of the bias, if there is one.
    pub bias: Option<Element>,
    /// Whether ReLU follows.
    pub has_relu: bool,
    /// Unused elements after each pixel of the output, and after each row.
    pub gaps: [usize; 2],
    /// Picks the data.
    pub seed: u64,
}

impl ConvJob {
    /// From f16 to contiguous f32, with no bias or ReLU.
    pub fn new(shape: ConvShape) -> Self {
        Self {
            shape,
            element: Element::F16,
            output_element: Element::F32,
            bias: None,
            has_relu: false,
            gaps: [0; 2],
            seed: 0,
        }
    }
}

/// One kernel's result in [`Harness::conv`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ConvMeasurement {
    /// Its plan, as it prints.
    pub plan: String,
    /// Floating-point operations.
    pub operations: u64,
    /// Its time.
    pub timing: Timing,
}

/// A job's data on the device, and the oracle's answer. The operands are uploaded as f32 and
/// converted there, so the cast and the weight reorder are checked too.
pub struct ConvTrial {
    device: Device,
    problem: Problem,
    wide_input: DeviceBuffer,
    input: DeviceBuffer,
    weights: DeviceBuffer,
    bias: DeviceBuffer,
    out: Guarded,
}

impl ConvTrial {
    /// Makes the data, and runs the oracle: on all outputs or, for a large shape, on a sample of
    /// pixels that includes the borders.
    pub fn new(device: &Device, job: &ConvJob, data: ConvData) -> Result<Self> {
        job.element.check_is_half("the operands' type")?;
        let allocate =
            |extents: [usize; 4]| device.alloc(extents.into_iter().fold(2, usize::saturating_mul));
        job.shape.output().and_then(allocate)?;
        let (input, weights, problem) =
            (allocate(job.shape.input)?, allocate(job.shape.weights)?, Problem::new(job, data)?);
        let wide_input = upload(device, bytemuck::cast_slice(&problem.input))?;
        let wide_weights = upload(device, bytemuck::cast_slice(&problem.weights_channels_first()))?;
        device.plan_cast(&wide_input, &input, job.element)?.run()?;
        device
            .plan_weight_reorder(&wide_weights, &weights, job.element, job.shape.weights)?
            .run()?;
        let bias = upload(device, &problem.bias.bytes)?;
        let out = Guarded::new(device, job.output_element, problem.output_len())?;
        Ok(Self { device: device.clone(), problem, wide_input, input, weights, bias, out })
    }

    /// The job, for this kernel.
    pub fn conv(&self, kernel: ConvKernel) -> Conv2d<'_> {
        let job = &self.problem.job;
        let (input, element) = if kernel == ConvKernel::V1 {
            (&self.wide_input, Element::F32)
        } else {
            (&self.input, job.element)
        };
        let conv =
            Conv2d::new(job.shape, element, input, &self.weights, self.out.memory()).kernel(kernel);
        let mut conv =
            conv.output_element(job.output_element).output_strides(self.problem.output_strides());
        if let Some(element) = job.bias {
            conv = conv.bias(&self.bias, element);
        }
        if job.has_relu { conv.relu() } else { conv }
    }

    /// Poisons the output and runs `conv`. Returns the output's bytes, or the first wrong element.
    pub fn verify(&self, conv: Conv2d) -> Result<Vec<u8>> {
        self.out.poison()?;
        conv.plan(&self.device)?.run()?;
        let out = self.out.read()?;
        self.problem.check(out.clone()).map(|()| out.bytes)
    }
}

impl Harness<'_> {
    /// Checks each of `kernels` on both kinds of data, then times them, replayed from graphs.
    pub fn conv(&self, job: &ConvJob, kernels: &[ConvKernel]) -> Result<Vec<ConvMeasurement>> {
        let verified = |data| {
            let trial = ConvTrial::new(self.device(), job, data)?;
            kernels
                .iter()
                .try_for_each(|&kernel| trial.verify(trial.conv(kernel)).map(drop))
                .map(|()| trial)
        };
        verified(ConvData::Integers)?;
        let trial = verified(ConvData::Normal)?;
        let plans = kernels
            .iter()
            .map(|&kernel| trial.conv(kernel).plan(self.device()))
            .collect::<Result<Vec<_>>>()?;
        let operations = job
            .shape
            .output()?
            .iter()
            .chain(&job.shape.weights[1..])
            .fold(2, |product, &extent| product * extent as u64);
        let timings = self.race_replays(&plans)?;
        Ok(plans
            .iter()
            .zip(timings)
            .map(|(plan, timing)| ConvMeasurement { plan: plan.to_string(), operations, timing })
            .collect())
    }
}
