//! The launch of a convolution on Hopper: its tensor maps and its shared memory.

use bytemuck::Zeroable;
use kvferry_kernels::WARP_LANES;
use kvferry_kernels::common::divisor::Divisor;
use kvferry_kernels::common::tile::{ATOM_COLUMNS, ROW_BYTES, WARP_ROWS, WARPGROUP_ROWS};
use kvferry_kernels::conv::{HopperParams, Output, Params, Tiling};

use super::choice::{Choice, Product};
use super::{ConvShape, MAX_PIXELS, divisor, flipped, volume};
use crate::exec::compute::Computation;
use crate::types::launch::{MapShape, MapSpec};

const SIDE: u32 = HopperParams::SQUARE_SIDE;
/// The swizzle repeats after this many bytes.
const BUFFER_ALIGNMENT: u32 = 8 * ROW_BYTES;
/// Fewer would not hide the latency of L2.
const MIN_STAGES: u32 = 4;
const MAX_HALO_TAPS: usize = 16;

/// The output cut into squares, which a filter with no stride or dilation allows. Pairs are x, then y.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Halo {
    taps: [u32; 2],
    squares: [u32; 2],
    /// Of the GEMM, with those of squares that overhang the image.
    pub rows: usize,
}

impl Halo {
    pub fn new(shape: &ConvShape, output: Output) -> Option<Self> {
        let taps = [shape.weights[1], shape.weights[2]];
        let squares = output.size.map(|side| side.get().div_ceil(SIDE));
        let rows = volume(&[
            shape.input[0],
            squares[0] as usize,
            squares[1] as usize,
            WARPGROUP_ROWS as usize,
        ]);
        let is_dense = shape.stride == [1; 2] && shape.dilation == [1; 2];
        (is_dense && taps.iter().all(|&taps| taps <= MAX_HALO_TAPS) && rows <= MAX_PIXELS)
            .then(|| Self { taps: flipped(taps), squares, rows: rows as usize })
    }

    fn sides(self) -> [u32; 2] {
        self.taps.map(|taps| SIDE + taps - 1)
    }

    pub fn load_bytes(self) -> u32 {
        self.sides()[0] * self.sides()[1] * ROW_BYTES
    }
}

/// The most stages that fit `room`, unless they are too few.
pub fn stages(tiling: Tiling, halo: Option<Halo>, room: u32) -> Option<u32> {
    let (room, filter_bytes) = (room - tiling.hopper_first_buffer(), tiling.filters * ROW_BYTES);
    let stages = match halo {
        None => room / (filter_bytes + tiling.pixels * ROW_BYTES),
        Some(halo) => {
            let buffer = tiling.pixels / WARPGROUP_ROWS
                * halo.load_bytes().next_multiple_of(BUFFER_ALIGNMENT);
            // With more, a load could overwrite the buffer from before the last while it is read.
            (room.checked_sub(2 * buffer)? / filter_bytes).min(halo.taps[0] * halo.taps[1] + 1)
        }
    };
    (stages >= MIN_STAGES).then_some(stages)
}

/// Where the first window starts, and the last one from the image's last pixel: x, then y.
fn corners(shape: &ConvShape) -> [[i32; 2]; 2] {
    [
        [1, 0].map(|axis| -(shape.zeros(axis)[0] as i32)),
        [1, 0].map(|axis| shape.zeros(axis)[1] as i32 - shape.reach(axis) as i32),
    ]
}

pub fn fits_maps(shape: &ConvShape) -> bool {
    corners(shape).as_flattened().iter().all(|corner| (-128..128).contains(corner))
        && shape.stride.iter().all(|&stride| stride <= 8)
        && volume(&shape.input[1..]) < 1 << 39
}

/// A box is a warp's rows of the GEMM. There is no map if one would span two groups, or if it has
/// consecutive pixels and they are unevenly spaced.
fn output_map(output: Output, product: &Product, has_halo: bool) -> Option<MapSpec> {
    let [width, height] = output.size.map(|extent| u64::from(extent.get()));
    let ([x, y, image, _], pixels, filters) =
        (output.strides, u64::from(output.pixels), output.filters.into());
    // An axis of one has a stride of 0, for which any other may stand.
    let pitch = [x, y, image].into_iter().find(|&stride| stride != 0)?;
    let is_even = (height == 1 || y == width * pitch)
        && (pixels == width * height || image == width * height * pitch);
    let (extents, strides, shape) = match has_halo {
        true => (
            [filters, width, height, pixels / width / height],
            [x, y, image].map(|own| if own == 0 { pitch } else { own }),
            [SIDE, WARP_ROWS / SIDE, 1],
        ),
        false => is_even.then_some(([filters, pixels, 1, 1], [pitch; 3], [WARP_ROWS, 1, 1]))?,
    };
    let has_whole_boxes =
        product.groups == 1 || product.filters.is_multiple_of(ATOM_COLUMNS as usize);
    let is_plain = output.is_aligned != 0 && output.element == product.input;
    (has_whole_boxes && is_plain && strides.iter().all(|&stride| stride < 1 << 40)).then(|| {
        MapSpec { address: output.memory.address(0), extents, strides, shape: MapShape::Box(shape) }
    })
}

pub fn launch(
    shape: &ConvShape,
    params: Params,
    product: &Product,
    choice: Choice,
    computation: &mut Computation,
) {
    let Choice { variant, splits, halo } = choice;
    let tiling = variant.tiling;
    let map = |address, [channels, a, b, c]: [usize; 4], shape| MapSpec {
        address,
        extents: [channels, a, b, c].map(|extent| extent as u64),
        strides: [channels, channels * a, channels * a * b].map(|stride| 2 * stride as u64),
        shape,
    };
    let [images, height, width, channels] = shape.input;
    let pixels = match halo.map(Halo::sides) {
        Some([x, y]) => MapShape::Box([x, y, 1]),
        None => {
            MapShape::Taps { pixels: tiling.pixels, corners: corners(shape), stride: params.stride }
        }
    };
    let filters = MapShape::Box([1, tiling.filters, 1]);
    let inputs = [
        map(params.input, [channels, width, height, images], pixels),
        map(params.weights, [product.channels, product.taps, shape.weights[0], 1], filters),
    ];
    let output = output_map(params.output, product, halo.is_some()).filter(|_| splits == 1);
    computation.set_maps(inputs.into_iter().chain(output).collect());

    let blocks = if splits == 1 {
        params.tiles.min(product.sms as u32)
    } else {
        params.tiles * splits as u32
    };
    let stages = product.stages(choice);
    let load_bytes = halo.map_or(WARPGROUP_ROWS * ROW_BYTES, Halo::load_bytes);
    let all = HopperParams {
        common: params,
        taps: divisor(product.taps),
        squares: halo.map_or([1; 2], |halo| halo.squares).map(Divisor::new),
        has_halo: halo.is_some().into(),
        load_taps: halo.map_or([1; 2], |halo| halo.taps),
        load_width: halo.map_or(SIDE, |halo| halo.sides()[0]),
        load_bytes,
        load_pitch: load_bytes.next_multiple_of(BUFFER_ALIGNMENT),
        buffers: if halo.is_some() { 2 } else { stages },
        stages,
        producers: product.producers(choice),
        has_output_map: output.is_some().into(),

        ..HopperParams::zeroed()
    };
    let launch = computation.launch(variant.entry, &all, blocks);
    (launch.cluster_blocks, launch.uses_pdl) = (splits as u32, true);
    launch.grid.threads = (tiling.pixels / WARP_ROWS + all.producers) * WARP_LANES;
    launch.grid.shared_bytes =
        all.stage(tiling, stages).max(if splits > 1 { tiling.reduction_bytes() } else { 0 });
    if halo.is_some() {
        computation.summary += ", on squares with a halo";
    }
}
