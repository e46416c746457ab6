//! Plans a convolution as an implicit GEMM.

use kvferry_kernels::common::divisor::Divisor;
use kvferry_kernels::common::element::F32;
use kvferry_kernels::common::table::Table;
use kvferry_kernels::common::tile::ATOM_COLUMNS;
use kvferry_kernels::conv::{HELPER_THREADS, Output, Params, SUM, Sum};

use super::choice::{Choice, Product};
use super::{Conv2d, ConvKernel, MAX_TILES, divisor, hopper};
use crate::Result;
use crate::error::check_range;
use crate::exec::compute::Computation;
use crate::types::launch::{Clusters, Hardware};

pub fn plan(
    conv: &Conv2d,
    common: Params,
    hardware: Hardware,
    clusters: Clusters,
    computation: &mut Computation,
) -> Result<()> {
    let (shape, [_, filter_height, filter_width, channels]) = (conv.shape, conv.shape.weights);
    let is_vectorised =
        channels.is_multiple_of(8) && (common.input | common.weights).is_multiple_of(16);
    let (is_hopper, reason) = path(conv, hardware, is_vectorised);
    let product = Product {
        pixels: common.output.pixels as usize,
        groups: shape.groups,
        filters: common.group_filters.get() as usize,
        taps: filter_height * filter_width,
        channels,
        input: conv.element.code(),
        is_hopper,
        halo: hopper::Halo::new(&shape, common.output).filter(|_| is_hopper),
        sms: hardware.sms as usize,
        clusters,
    };
    let choice @ Choice { variant, splits, .. } = product.choose(conv.kernel)?;
    let tiling = variant.tiling;
    check_range("the number of tiles", product.tiles(choice), 1, MAX_TILES)?;

    let group_tiles = product.filters.div_ceil(tiling.filters as usize);
    let is_aligned = common.output.is_aligned & u32::from(product.filters.is_multiple_of(8));
    let params = Params {
        output: Output { is_aligned, ..common.output },
        per_tap: divisor(channels),
        filter_tiles: divisor(shape.groups * group_tiles),
        group_tiles: divisor(group_tiles),
        splits: divisor(splits),
        tiles: product.tiles(choice) as u32,
        steps: product.loads(choice) as u32,
        is_vectorised: is_vectorised.into(),
        ..common
    };
    computation.summary += &format!(
        ": {} on tiles of {} x {} x {}, split in {splits}",
        if is_hopper { "wgmma" } else { "mma.sync" },
        tiling.pixels,
        tiling.filters,
        tiling.depth
    );
    computation.reason = reason;

    match is_hopper {
        true => hopper::launch(&shape, params, &product, choice, computation),
        false => launch_portably(params, choice, product.partial_bytes(splits), computation),
    }
    Ok(())
}

/// Whether it takes Hopper's kernels, and why.
fn path(conv: &Conv2d, hardware: Hardware, is_vectorised: bool) -> (bool, &'static str) {
    if matches!(conv.kernel, ConvKernel::V1 | ConvKernel::V2) {
        (false, "it was asked for")
    } else if !hardware.has_wgmma {
        (false, "the portable kernels are in use")
    } else if conv.element.code() == F32 {
        (false, "f32 input is rounded as it is loaded")
    } else if !is_vectorised {
        (false, "tensor maps need 16-byte alignment, and channels in multiples of 8")
    } else if conv.shape.groups > 1 && !conv.shape.weights[3].is_multiple_of(ATOM_COLUMNS as usize)
    {
        (false, "tensor maps need groups of a multiple of 64 channels")
    } else if !hopper::fits_maps(&conv.shape) {
        (false, "tensor maps need strides up to 8, and padding and reach up to 128")
    } else {
        (true, "the GPU has wgmma")
    }
}

fn launch_portably(
    params: Params,
    Choice { variant, splits, .. }: Choice,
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
