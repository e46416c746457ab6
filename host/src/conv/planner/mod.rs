//! Plans a convolution, and the casts that make its operands.

#![forbid(unsafe_code)]

mod choice;
mod request;

use bytemuck::Zeroable;
use kvferry_kernels::common::divisor::Divisor;
use kvferry_kernels::common::table::Table;
use kvferry_kernels::conv::{
    BF16, CAST, Cast, F16, F32, HELPER_THREADS, HopperParams, Output, Params, SUM, Sum,
};

use self::choice::{Choice, Product};
pub use self::request::{Conv2d, ConvKernel, ConvShape};
use crate::error::{check_equal, check_range};
use crate::exec::compute::{Computation, check_no_self_overlap, span};
use crate::types::launch::{Hardware, MapShape, MapSpec};
use crate::{Element, Memory, Result};

const MAX_PIXELS: u128 = 1 << 30;
const MAX_DEPTH: u128 = 1 << 28;
const MAX_TILES: usize = 1 << 27;
const MAX_CAST: usize = 1 << 30;

fn code(element: Element) -> u32 {
    match element {
        Element::F16 => F16,
        Element::Bf16 => BF16,
        Element::F32 => F32,
    }
}

fn volume(extents: &[usize]) -> u128 {
    extents.iter().fold(1, |volume, &extent| volume.saturating_mul(extent as u128))
}

/// The kernels have x before y.
fn flipped([y, x]: [usize; 2]) -> [u32; 2] {
    [x as u32, y as u32]
}

pub fn plan<'a>(conv: &Conv2d<'a>, hardware: Hardware) -> Result<Computation<'a>> {
    let (shape, [input, weights, _]) = (conv.shape, conv.tensors);
    let (extents @ [.., filters], [_, filter_height, filter_width, channels]) =
        (shape.output()?, shape.weights);
    check_range("the number of input pixels", volume(&shape.input[..3]), 0, MAX_PIXELS)?;
    check_range("the number of output pixels", volume(&extents[..3]), 0, MAX_PIXELS)?;
    check_range("the size of a filter", volume(&shape.weights[1..]), 1, MAX_DEPTH)?;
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
    let output = output(conv, extents, &mut computation)?;
    let is_vectorised = channels.is_multiple_of(8) && (input | weights).is_multiple_of(16);
    let (is_hopper, reason) = path(conv, hardware, is_vectorised);
    let (pixels, taps, sms) =
        (output.pixels as usize, filter_height * filter_width, hardware.sms as usize);
    let product =
        Product { pixels, filters, taps, channels, input: code(conv.element), is_hopper, sms };
    let choice @ Choice { variant, splits } = product.choose(conv.kernel)?;
    let tiling = variant.tiling;
    check_range("the number of tiles", product.tiles(tiling), 1, MAX_TILES)?;

    let divisor = |value: usize| Divisor::new(value as u32);
    let params = Params {
        input,
        weights,
        output,
        size: flipped([shape.input[1], shape.input[2]]),
        stride: flipped(shape.stride),
        padding: flipped(shape.padding),
        dilation: flipped(shape.dilation),
        per_tap: divisor(if is_hopper { product.steps(tiling) / taps } else { channels }),
        filter_width: divisor(filter_width),
        filter_tiles: divisor(filters.div_ceil(tiling.filters as usize)),
        splits: divisor(splits),
        tiles: product.tiles(tiling) as u32,
        depth: (taps * channels) as u32,
        steps: product.steps(tiling) as u32,
        is_vectorised: is_vectorised.into(),
    };
    match is_hopper {
        true => launch_on_hopper(&shape, params, choice, hardware, &mut computation),
        false => launch_portably(params, choice, product.partial_bytes(splits), &mut computation),
    }
    let unit = if is_hopper { "wgmma" } else { "mma.sync" };
    computation.summary += &format!(
        ": {unit} on tiles of {} x {} x {}, split in {splits}",
        tiling.pixels, tiling.filters, tiling.depth
    );
    Ok(Computation { reason, ..computation })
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
        element: code(conv.output_element),
        bias_element: conv.bias.map_or(0, |(_, element)| code(element)),
        has_relu: conv.has_relu.into(),
        is_aligned: (filters.is_multiple_of(8) && (address | image | y | x).is_multiple_of(16))
            .into(),
    })
}

/// Where the first window starts, and the last one from the image's last pixel: x, then y.
fn corners(shape: &ConvShape) -> [[i32; 2]; 2] {
    let reach = |axis: usize| ((shape.weights[1 + axis] - 1) * shape.dilation[axis]) as i32;
    [
        [1, 0].map(|axis| -(shape.padding[axis] as i32)),
        [1, 0].map(|axis| shape.padding[axis] as i32 - reach(axis)),
    ]
}

fn path(conv: &Conv2d, hardware: Hardware, is_vectorised: bool) -> (bool, &'static str) {
    let fits_map =
        corners(&conv.shape).as_flattened().iter().all(|corner| (-128..128).contains(corner))
            && conv.shape.stride.iter().all(|&stride| stride <= 8)
            && volume(&conv.shape.input[1..]) < 1 << 39;
    if matches!(conv.kernel, ConvKernel::V1 | ConvKernel::V2) {
        (false, "it was asked for")
    } else if !hardware.has_wgmma {
        (false, "the portable kernels are in use")
    } else if code(conv.element) == F32 {
        (false, "f32 input is rounded as it is loaded")
    } else if !is_vectorised {
        (false, "tensor maps need 16-byte alignment, and channels in multiples of 8")
    } else if !fits_map {
        (false, "tensor maps need strides up to 8, and padding and reach up to 128")
    } else {
        (true, "the GPU has wgmma")
    }
}

fn launch_on_hopper(
    shape: &ConvShape,
    params: Params,
    Choice { variant, splits }: Choice,
    hardware: Hardware,
    computation: &mut Computation,
) {
    let map = |address, [channels, a, b, c]: [usize; 4], shape| MapSpec {
        address,
        extents: [channels, a, b, c].map(|extent| extent as u64),
        strides: [channels, channels * a, channels * a * b].map(|stride| 2 * stride as u64),
        shape,
    };
    let ([images, height, width, channels], [filters, filter_height, filter_width, _]) =
        (shape.input, shape.weights);
    let taps = MapShape::Taps {
        pixels: variant.tiling.pixels,
        corners: corners(shape),
        stride: params.stride,
    };
    computation.set_maps(vec![
        map(params.input, [channels, width, height, images], taps),
        map(
            params.weights,
            [channels, filter_height * filter_width, filters, 1],
            MapShape::Box([1, variant.tiling.filters, 1]),
        ),
    ]);
    let blocks =
        if splits == 1 { params.tiles.min(hardware.sms) } else { params.tiles * splits as u32 };
    let launch = computation.launch(
        variant.entry,
        &HopperParams { common: params, ..HopperParams::zeroed() },
        blocks,
    );

    (launch.cluster_blocks, launch.uses_pdl) = (splits as u32, true);
}

fn launch_portably(
    params: Params,
    Choice { variant, splits }: Choice,
    partial_bytes: usize,
    computation: &mut Computation,
) {
    if splits == 1 {
        computation.launch(variant.entry, &params, params.tiles);
        return;
    }
    let Output { size, pixels, filters, .. } = params.output;
    let groups = filters.div_ceil(8);
    let strides = [1, size[0].get(), size[0].get() * size[1].get(), pixels]
        .map(|pixels| 32 * u64::from(groups * pixels));
    let partial = Output {
        memory: Table::own(0),
        strides,
        bias: 0,
        element: F32,
        has_relu: 0,
        is_aligned: 1,
        ..params.output
    };
    computation.program.scratch_u64s = partial_bytes / 8;
    computation.launch(
        variant.entry,
        &Params { output: partial, ..params },
        params.tiles * splits as u32,
    );
    let sum = Sum { output: params.output, groups: Divisor::new(groups), splits: splits as u32 };
    computation.launch(SUM, &sum, (pixels * groups).div_ceil(HELPER_THREADS));
}

/// f32 `[outer, channel, tap]` to `element` `[outer, tap, channel]`.
pub fn cast<'a>(
    src: Memory<'a>,
    dst: Memory<'a>,
    element: Element,
    [outer, channels, taps]: [usize; 3],
) -> Result<Computation<'a>> {
    element.check_is_half("the type to cast to")?;
    let (mut computation, count) = (Computation::new(), volume(&[outer, channels, taps]));
    check_range("the size of a filter", volume(&[channels, taps]), 0, MAX_DEPTH)?;
    let src_address = computation.read("the source", src, 4 * count, 4)?;
    check_equal("the length of the source", src.len(), 4 * count as usize)?;
    let dst = computation.write("the destination", dst, 2 * count, 2)?;
    computation.summary = format!("cast of {count} f32 to {element}");
    if count == 0 {
        return Ok(computation);
    }
    let per_launch = MAX_CAST - MAX_CAST % (channels * taps);
    for first in (0..count as u64).step_by(per_launch) {
        let count = (count as u64 - first).min(per_launch as u64) as u32;
        let [channels, taps] = [channels, taps].map(|extent| Divisor::new(extent as u32));
        let cast = Cast {
            src: src_address + 4 * first,
            dst: dst + 2 * first,
            channels,
            taps,
            count,
            element: code(element),
        };
        computation.launch(CAST, &cast, count.div_ceil(HELPER_THREADS));
    }
    Ok(Computation { reason: "only a kernel can convert", ..computation })
}
