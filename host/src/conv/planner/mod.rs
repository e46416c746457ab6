//! Plans a convolution, and the casts that make its operands.

#![forbid(unsafe_code)]

mod cast;
mod choice;
mod direct;
mod gemm;
mod hopper;
mod request;

use bytemuck::Zeroable;
use kvferry_kernels::common::divisor::Divisor;
use kvferry_kernels::common::table::Table;
use kvferry_kernels::conv::{Output, Params};

pub use self::cast::cast;
pub use self::request::{Conv2d, ConvKernel, ConvShape};
use crate::error::check_range;
use crate::exec::compute::{Computation, check_no_self_overlap, span};
use crate::types::launch::{Clusters, Hardware};
use crate::{Element, Result};

const MAX_PIXELS: u128 = 1 << 30;
const MAX_DEPTH: u128 = 1 << 28;
const MAX_TILES: usize = 1 << 27;
/// With no groups, the patch kernel takes fewer channels than this.
const FEW_CHANNELS: usize = 32;

fn divisor(value: usize) -> Divisor {
    Divisor::new(value as u32)
}

fn volume(extents: &[usize]) -> u128 {
    extents.iter().fold(1, |volume, &extent| volume.saturating_mul(extent as u128))
}

/// The kernels have x before y.
fn flipped([y, x]: [usize; 2]) -> [u32; 2] {
    [x as u32, y as u32]
}

pub fn plan<'a>(
    conv: &Conv2d<'a>,
    hardware: Hardware,
    clusters: Clusters,
) -> Result<Computation<'a>> {
    let (shape, [input, weights, _]) = (conv.shape, conv.tensors);
    let extents @ [.., filters] = shape.output()?;
    let [_, _, filter_width, channels] = shape.weights;
    check_range("the number of input pixels", volume(&shape.input[..3]), 0, MAX_PIXELS)?;
    check_range("the number of output pixels", volume(&extents[..3]), 0, MAX_PIXELS)?;
    check_range("the size of a filter", volume(&shape.weights[1..]), 1, MAX_DEPTH)?;
    conv.element.check_is_half_or_f32("the type of the input")?;
    conv.output_element.check_is_half_or_f32("the type of the output")?;
    conv.bias
        .map_or(Ok(()), |(_, element)| element.check_is_half_or_f32("the type of the bias"))?;
    let mut computation = Computation::new();
    computation.summary = format!(
        "conv2d of {:?} by {:?}, {} to {}",
        shape.input, shape.weights, conv.element, conv.output_element
    );
    if extents.contains(&0) {
        return Ok(computation);
    }

    let input = computation.read(
        "the input",
        input,
        volume(&shape.input) * conv.element.bytes() as u128,
        conv.element.bytes(),
    )?;
    let weights = computation.read("the weights", weights, 2 * volume(&shape.weights), 2)?;
    let common = Params {
        input,
        weights,
        output: output(conv, extents, &mut computation)?,
        size: flipped([shape.input[1], shape.input[2]]),
        stride: flipped(shape.stride),
        padding: flipped([0, 1].map(|axis| shape.zeros(axis)[0])),
        dilation: flipped(shape.dilation),
        channels: shape.input[3] as u32,
        group_channels: channels as u32,
        group_filters: divisor(filters / shape.groups),
        filter_width: divisor(filter_width),
        depth: volume(&shape.weights[1..]) as u32,
        ..Params::zeroed()
    };
    let has_few_channels = match shape.groups {
        1 => channels < FEW_CHANNELS,
        _ => channels < 64,
    };
    if has_few_channels && conv.kernel == ConvKernel::Tuned && conv.element != Element::F32 {
        if let Some(depthwise) = direct::depthwise(conv, common) {
            depthwise.launch(hardware, &mut computation);
            return Ok(computation);
        } else if let Some(patch) = direct::patch(conv, common, hardware) {
            patch.launch(hardware, &mut computation);
            return Ok(computation);
        }
    }
    gemm::plan(conv, common, hardware, clusters, &mut computation).map(|()| computation)
}

fn output<'a>(
    conv: &Conv2d<'a>,
    [images, height, width, filters]: [usize; 4],
    computation: &mut Computation<'a>,
) -> Result<Output> {
    let strides =
        conv.output_strides.unwrap_or([height * width * filters, width * filters, filters]);
    let axes = [(images, strides[0]), (height, strides[1]), (width, strides[2])]
        .map(|(extent, stride)| (extent, if extent > 1 { stride } else { 0 }));
    check_no_self_overlap("the output", axes, filters)?;
    let bytes = conv.output_element.bytes();
    let address = computation.write(
        "the output",
        conv.tensors[2],
        span(&axes, filters) * bytes as u128,
        bytes,
    )?;
    let [image, y, x] = axes.map(|(_, stride)| (stride * bytes) as u64);
    let bias = conv.bias.map(|(memory, element)| {
        computation.read("the bias", memory, (filters * element.bytes()) as u128, element.bytes())
    });
    Ok(Output {
        memory: Table::foreign(address),
        strides: [x, y, image, 0],
        bias: bias.transpose()?.unwrap_or(0),
        size: flipped([height, width]).map(Divisor::new),
        pixels: (images * height * width) as u32,
        filters: filters as u32,
        element: conv.output_element.code(),
        bias_element: conv.bias.map_or(0, |(_, element)| element.code()),
        has_relu: conv.has_relu.into(),
        is_aligned: (filters.is_multiple_of(8) && (address | image | y | x).is_multiple_of(16))
            .into(),
    })
}
