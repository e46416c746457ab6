//! What the conv kernels are told, on examples that are worked out from the shapes.

use std::collections::HashMap;

use kvferry_kernels::common::divisor::Divisor;
use kvferry_kernels::common::element::{BF16, F16, F32};
use kvferry_kernels::common::table::Table;
use kvferry_kernels::conv::direct::{Depthwise, Patch, Quad};
use kvferry_kernels::conv::{Cast, HopperParams, Params, Sum, Tiling};

use super::planner::{self, cast};
use crate::exec::compute::Computation;
use crate::fixtures::{AMPERE, HOPPER, address, assert_refused, memory, params, vast};
use crate::types::launch::{Hardware, MapShape};
use crate::{Conv2d, ConvKernel, ConvShape, Element};

/// No two extents agree. The output is 3 x 6 x 17 x 200: 306 pixels.
const SHAPE: ConvShape = ConvShape::new([3, 14, 45, 72], [200, 3, 5, 72])
    .stride([2, 3])
    .padding([1, 6])
    .dilation([2, 2]);
const TILE: ConvKernel = tile(1);

const fn tile(splits: u32) -> ConvKernel {
    ConvKernel::Tiles { pixels: 64, filters: 64, splits }
}

fn plan<'a>(conv: &Conv2d<'a>, hardware: Hardware) -> crate::Result<Computation<'a>> {
    let clusters = [1, 2, 3, 4, 5, 6, 7, 8].map(|size| 6 * (16 / size) + 2 * (18 / size));
    planner::plan(conv, hardware, clusters)
}

fn conv(shape: ConvShape) -> Conv2d<'static> {
    Conv2d::new(shape, Element::F16, vast(0), vast(1), vast(2))
}

fn square(images: usize, channels: usize, side: usize) -> ConvShape {
    ConvShape::new([images, side, side, channels], [channels, 3, 3, channels]).padding([1, 1])
}

fn lengths(computation: &Computation) -> Vec<usize> {
    computation.operands.iter().map(|operand| operand.memory.len()).collect()
}

#[test]
fn the_portable_kernel_gets_the_shape_with_x_first() {
    let conv = conv(SHAPE).kernel(TILE).output_element(Element::F32).bias(vast(3), Element::Bf16);
    let computation = plan(&conv.relu(), AMPERE).unwrap();
    assert_eq!(lengths(&computation), [3 * 14 * 45 * 72 * 2, 200 * 15 * 72 * 2, 306 * 800, 400]);
    let [launch] = &computation.program.launches[..] else { panic!("one launch is enough") };
    let told: Params = params(launch);
    assert_eq!([told.input, told.weights, told.output.bias], [0, 1, 3].map(address));
    assert_eq!([told.size, told.stride, told.padding], [[45, 14], [3, 2], [6, 1]]);
    assert_eq!([told.per_tap, told.filter_width, told.filter_tiles].map(Divisor::get), [72, 5, 4]);
    assert_eq!([launch.grid.blocks, told.tiles, told.depth, told.steps], [20, 20, 1080, 34]);
    let output = told.output;
    assert_eq!(output.strides, [800, 17 * 800, 6 * 17 * 800, 0]);
    assert_eq!((output.size.map(Divisor::get), output.pixels, output.filters), ([17, 6], 306, 200));
    assert_eq!([output.element, output.bias_element, output.has_relu], [F32, BF16, 1]);
}

#[test]
fn partial_sums_fill_their_scratch_and_are_added_up() {
    let shape = ConvShape { weights: [197, 3, 5, 72], ..SHAPE };
    let conv = conv(shape).kernel(tile(3)).bias(vast(3), Element::F16).relu();
    let program = plan(&conv, AMPERE).unwrap().program;
    let [product, sum] = &program.launches[..] else { panic!("a product, then a sum") };
    let (partial, total) = (params::<Params>(product).output, params::<Sum>(sum));
    assert_eq!(partial.strides, [800, 17 * 800, 6 * 17 * 800, 306 * 800]);
    assert_eq!((partial.memory, 8 * program.scratch_u64s), (Table::own(0), 3 * 306 * 800));
    assert_eq!((partial.bias, partial.has_relu, partial.is_aligned), (0, 0, 1));
    assert_eq!([partial.element, total.output.element], [F32, F16]);
    assert_eq!([total.output.bias, total.output.has_relu.into()], [address(3), 1]);
    assert_eq!([total.groups.get(), total.splits], [25, 3]);
    assert_eq!([product.grid.blocks, sum.grid.blocks], [60, 30]);
}

#[test]
fn hopper_gets_tensor_maps_and_whole_steps_in_each_tap() {
    for (splits, blocks) in [(1, 20), (3, 60)] {
        let computation = plan(&conv(SHAPE).kernel(tile(splits)), HOPPER).unwrap();
        let [launch] = &computation.program.launches[..] else { panic!("clusters add up") };
        let HopperParams { common: told, taps, .. } = params(launch);
        assert_eq!([taps.get(), told.steps, told.splits.get()], [15, 30, splits]);
        assert_eq!([launch.grid.blocks, launch.cluster_blocks], [blocks, splits]);
        let [input, weights, ref output @ ..] = computation.maps[..] else { panic!("two maps") };
        assert_eq!(output.len(), usize::from(splits == 1));
        assert_eq!((input.extents, input.strides), ([72, 45, 14, 3], [144, 6480, 90_720]));
        assert_eq!((weights.extents, weights.strides), ([72, 15, 200, 1], [144, 2160, 432_000]));
        assert!(matches!(
            input.shape,
            MapShape::Taps { pixels: 64, corners: [[-6, -1], [-2, -3]], stride: [3, 2] }
        ));
    }
    let large = plan(&conv(square(32, 256, 56)).kernel(TILE), HOPPER).unwrap();
    assert_eq!(large.program.launches[0].grid.blocks, HOPPER.sms);
}

#[test]
fn vectors_are_used_only_where_everything_is_aligned() {
    let told = |conv: Conv2d| {
        let told: Params = params(&plan(&conv.kernel(TILE), AMPERE).unwrap().program.launches[0]);
        [told.is_vectorised, told.output.is_aligned]
    };
    let shifted = |shifts: [usize; 3]| {
        let [x, w, y] = [0, 1, 2].map(|at| vast(at).slice(shifts[at as usize]..).unwrap());
        Conv2d::new(SHAPE, Element::F16, x, w, y)
    };
    assert_eq!(told(shifted([16; 3])), [1, 1]);
    for shifts in [[8, 0, 0], [0, 8, 0], [8, 8, 0]] {
        assert_eq!(told(shifted(shifts)), [0, 1], "{shifts:?}");
    }
    // Every way in which the address and the three strides can each be 8 bytes off.
    for off in 1..16 {
        let [shift, image, row, pixel] = [0, 1, 2, 3].map(|bit| 4 * (off >> bit & 1));
        let strides = [(1 << 16) + image, (1 << 12) + row, 208 + pixel];
        assert_eq!(told(shifted([0, 0, 2 * shift]).output_strides(strides)), [1, 0], "{off}");
    }
    let odd = conv(ConvShape::new([1, 1, 1, 12], [12, 1, 1, 12]));
    assert_eq!(told(odd.output_strides([1, 1, 1])), [0, 0]);
    assert_eq!(told(conv(square(1, 8, 1)).output_strides([1, 1, 1])), [1, 1]);
}

#[test]
fn hopper_says_why_it_takes_the_portable_kernel() {
    let wide = ConvShape::new([1, 400, 400, 32], [8, 2, 2, 32]);
    let vast_image =
        |channels| ConvShape::new([1, 1 << 15, 1 << 14, channels], [8, 1, 1, channels]);
    for (conv, reason) in [
        (conv(wide.stride([8, 8])), "wgmma"),
        (conv(wide.stride([9, 1])), "strides up to 8"),
        (conv(wide.padding([128, 0])), "wgmma"),
        (conv(wide.padding([129, 0])), "up to 128"),
        (conv(wide.dilation([1, 128])), "wgmma"),
        (conv(wide.dilation([1, 129])), "up to 128"),
        (conv(vast_image(1016)), "wgmma"),
        (conv(vast_image(1024)), "tensor maps need"),
        (conv(ConvShape::new([1, 9, 9, 128], [8, 1, 1, 64]).groups(2)), "wgmma"),
        (
            conv(ConvShape::new([1, 9, 9, 144], [8, 1, 1, 72]).groups(2)),
            "groups of a multiple of 64",
        ),
        (conv(wide).kernel(ConvKernel::V2), "asked for"),
        (Conv2d::new(wide, Element::F32, vast(0), vast(1), vast(2)), "f32 input"),
    ] {
        let found = plan(&conv, HOPPER).unwrap().reason;
        assert!(found.contains(reason), "{conv:?}: {found}");
    }
}

/// The tile and the splits that the planner picks.
fn tuned(shape: ConvShape, hardware: Hardware) -> [u32; 3] {
    let summary = plan(&conv(shape), hardware).unwrap().summary;
    let words = summary.rsplit("tiles of").next().unwrap().split([' ', ',']);
    let numbers = Vec::from_iter(words.filter_map(|word| word.parse().ok()));
    [numbers[0], numbers[1], numbers[3]]
}

#[test]
fn tiles_grow_with_the_work_and_only_long_sums_on_an_idle_gpu_are_split() {
    for hardware in [HOPPER, AMPERE] {
        let area = |shape| tuned(shape, hardware)[..2].iter().product::<u32>();
        let splits = |shape| tuned(shape, hardware)[2];
        let (long_sum, short_sum, large) =
            (square(1, 512, 7), square(1, 32, 32), square(32, 256, 56));
        assert!(splits(long_sum) > 1 && [short_sum, large].map(splits) == [1, 1], "{hardware:?}");
        assert!(area(long_sum).max(area(short_sum)) < area(large), "{hardware:?}");
        for (images, channels) in [1, 8, 32].into_iter().flat_map(|n| [64, 256].map(|c| (n, c))) {
            let [_, filters, _] = tuned(square(images, channels, 56), hardware);
            assert!(filters as usize <= channels, "a tile of {filters} for {channels} filters");
        }
    }
}

#[test]
fn clusters_are_as_large_as_the_device_has_room_for() {
    let splits = |clusters| {
        let computation = planner::plan(&conv(square(1, 512, 7)), HOPPER, clusters).unwrap();
        computation.program.launches[0].cluster_blocks
    };
    assert!(splits([132, 66, 44, 32, 24, 20, 16, 16]) > 4);
    assert!(splits([132, 66, 44, 32, 1, 1, 1, 1]) <= 4);
}

#[test]
fn a_halo_is_never_overwritten_while_it_is_read() {
    for (taps, has_halo) in
        [([3, 3], true), ([1, 3], true), ([1, 2], false), ([1, 1], false), ([17, 1], false)]
    {
        let shape = ConvShape::new([2, 40, 40, 128], [64, taps[0], taps[1], 128]);
        let launch = &plan(&conv(shape).kernel(TILE), HOPPER).unwrap().program.launches[0];
        let told: HopperParams = params(launch);
        assert_eq!(told.has_halo != 0, has_halo, "{taps:?}");
        assert!(!has_halo || told.stages <= (told.buffers - 1) * told.taps.get() + 1);
        assert!(
            told.stages >= Tiling::PRODUCER_WARPS
                && launch.grid.shared_bytes <= HOPPER.shared_bytes
        );
    }
}

#[test]
fn each_kind_of_layer_gets_its_kernel() {
    let grouped = |channels, filters, groups| {
        ConvShape::new([2, 28, 28, channels], [filters, 3, 3, channels / groups]).groups(groups)
    };
    for (shape, kernel) in [
        (grouped(96, 96, 96), "depthwise"),
        (grouped(96, 192, 96), "patches"),
        (grouped(20, 20, 20), "patches"),
        (grouped(128, 128, 32), "patches"),
        (grouped(3, 64, 1), "patches"),
        (grouped(128, 128, 2), "wgmma"),
        (ConvShape::new([1, 224, 224, 3], [768, 32, 32, 3]).stride([32, 32]), "mma.sync on tiles"),
    ] {
        let summary = plan(&conv(shape), HOPPER).unwrap().summary;
        assert!(summary.contains(kernel), "{summary}");
    }
}

#[test]
fn blocks_prefetch_a_large_input_in_order_and_nothing_past_it() {
    let prefetched = |images, stride| {
        let shape = ConvShape::new([images, 131, 129, 72], [72, 3, 3, 1]).stride([stride; 2]);
        let computation = plan(&conv(shape.groups(72)), HOPPER).unwrap();
        let launch = &computation.program.launches[0];
        let told: Depthwise = params(launch);
        let shares = (0..launch.grid.blocks).map(|block| told.prefetch.share(block));
        let shares = shares.filter(|&(_, bytes)| bytes != 0);
        shares.fold(address(0) + (2 << 20), |end, (start, bytes)| {
            assert_eq!([start, start % 16, u64::from(bytes % 16)], [end, 0, 0]);
            end + u64::from(bytes)
        }) - address(0)
    };
    assert_eq!(prefetched(7, 1), 7 * 131 * 129 * 72 * 2);
    assert_eq!([prefetched(6, 1), prefetched(7, 2)], [2 << 20; 2]);
}

/// Follows the kernel's loads, and compares what each filter meets with the definition.
#[test]
fn a_patch_brings_each_filter_the_terms_of_its_window() {
    let mut rng = fastrand::Rng::with_seed(7);
    for round in 0..120 {
        let [groups, seen, each] = [1..6, 1..10, 1..20].map(|range| rng.usize(range));
        // As in ResNeXt, whole groups may fill each block.
        let [groups, seen, each] = if round % 3 == 0 {
            [2 * groups, 4 << (seen % 3), 4 << (each % 4)]
        } else {
            [groups, seen, each]
        };
        // Enough small images to share blocks, or a few large ones.
        let (images, side) =
            if round % 2 == 0 { (1001, rng.usize(5..9)) } else { (2, rng.usize(7..40)) };
        let [taps, stride, padding, dilation] =
            [1..4, 1..3, 0..3, 1..3].map(|range| rng.usize(range));
        let shape =
            ConvShape::new([images, side, side, groups * seen], [groups * each, taps, taps, seen]);
        let shape =
            shape.stride([stride; 2]).padding([padding; 2]).dilation([dilation; 2]).groups(groups);
        let launch = &plan(&conv(shape), HOPPER).unwrap().program.launches[0];
        let told: Patch = params(launch);
        let (corner, first_filter) = told.locate(rng.u32(..launch.grid.blocks));
        let (first_group, quads) = (first_filter / each as u32, told.common.per_tap.get());
        let (all, each_copy) = (told.patch_pixels * told.pixel_quads.get(), told.copy_quads[0]);
        let mut loaded = Vec::new();
        if each_copy == 0 {
            loaded.extend((0..all).map(|index| told.input_quad(corner, first_group, index)));
        }
        for task in (0..told.columns.get() * told.bands).filter(|_| each_copy != 0) {
            told.for_input_quads(corner, first_group, task, |first| {
                assert_eq!(first.offset % (8 * each_copy), 0, "{shape:?}");
                assert!(first.count == 0 || first.element % u64::from(4 * each_copy) == 0);
                loaded.extend((0..each_copy).map(|next| Quad {
                    offset: first.offset + 8 * next,
                    element: first.element + 4 * u64::from(next),
                    ..first
                }));
            });
        }
        let patch: HashMap<_, _> = loaded.iter().map(|&quad| (quad.offset, quad)).collect();
        assert_eq!([loaded.len(), patch.len()], [all as usize; 2]);
        assert!(
            patch.keys().all(|&offset| offset < told.zeros())
                && told.zeros() < launch.grid.shared_bytes
        );

        let filter = (first_filter + Patch::FILTERS).min((groups * each) as u32) - 1;
        let output = told.common.output;
        let group = filter / each as u32;
        for row in (0..told.tile_pixels()).filter(|&row| told.pixel(corner, row) < output.pixels) {
            let [x, y, image] = output.locate(told.pixel(corner, row)).map(|at| at as usize);
            let window =
                told.patch() + told.window(row) + (group - first_group) * quads * Patch::QUAD_BYTES;
            for quad in 0..told.taps * quads {
                let (tap, channel) = ((quad / quads) as usize, 4 * (quad % quads) as usize);
                let [x, y] = [(x, tap % taps), (y, tap / taps)]
                    .map(|(at, tap)| (at * stride + tap * dilation).wrapping_sub(padding));
                let found = patch[&(window + told.term(quad))];
                let count = if x < side && y < side { (seen - channel).min(4) } else { 0 };
                assert_eq!(found.count as usize, count, "{shape:?}");
                if count != 0 {
                    let pixel = (image * side + y) * side + x;
                    assert_eq!(
                        found.element as usize,
                        (pixel * groups + group as usize) * seen + channel,
                        "{shape:?}"
                    );
                }
            }
        }
    }
}

#[test]
fn small_images_share_a_patch_while_there_are_blocks_enough() {
    let told = |images, channels: usize| {
        let shape = ConvShape::new([images, 7, 7, channels], [channels, 3, 3, channels / 32]);
        let launches =
            plan(&conv(shape.padding([1, 1]).groups(32)), HOPPER).unwrap().program.launches;
        let Patch { tile_images, copy_quads, .. } = params(&launches[0]);
        (tile_images, launches[0].grid.blocks, copy_quads)
    };
    assert_eq!(told(32, 1024), (2, 512, [2, 2]));
    assert_eq!(told(2, 1024), (1, 64, [2, 2]));
    assert_eq!([128, 96].map(|channels| told(1, channels).2), [[1, 1], [0, 0]]);
}

#[test]
fn splits_are_bounded_by_steps_and_by_scratch() {
    let split = |shape, splits, hardware| plan(&conv(shape).kernel(tile(splits)), hardware);
    let three_steps = ConvShape::new([1, 8, 8, 96], [64, 1, 1, 96]);
    assert_refused(split(three_steps, 4, AMPERE), "splits is 4, but must be from 1 to 3");
    // Each split's sums take 4 MiB.
    assert_refused(split(square(4, 256, 32), 5, AMPERE), "splits is 5, but must be from 1 to 4");
    assert!(split(square(4, 256, 32), 8, HOPPER).is_ok());
}

#[test]
fn shapes_stop_at_their_limits() {
    let flat = |input, weights| plan(&conv(ConvShape::new(input, weights)), AMPERE);
    const SIDE: usize = 1 << 24;
    assert!(flat([1 << 30, 1, 1, 1], [1; 4]).is_ok() && flat([1, SIDE, 1, 1], [1; 4]).is_ok());
    assert_refused(flat([1, SIDE + 1, 1, 1], [1; 4]), "must be from 1 to 16777216");
    assert_refused(flat([1, 17, 1, SIDE], [1, 17, 1, SIDE]), "must be from 1 to 268435456");
    assert_refused(flat([1 << 30, 1, 1, 1], [1 << 12, 1, 1, 1]), "must be from 1 to 134217728");
}

#[test]
fn kernels_print_their_names() {
    let kernels = [ConvKernel::Tuned, ConvKernel::V1, ConvKernel::V2, tile(3)];
    assert_eq!(kernels.map(|kernel| kernel.to_string()), ["tuned", "v1", "v2", "64 x 64 in 3"]);
}

#[test]
fn a_long_cast_is_cut_between_filters() {
    const FILTER: usize = 7 * 9;
    const COUNT: usize = FILTER << 25;
    let (src, extents) = (memory(0, 4 * COUNT), [1 << 25, 7, 9]);
    let computation = cast(src, vast(1), Element::Bf16, extents).unwrap();
    assert_eq!(
        (lengths(&computation), computation.program.launches.len()),
        (vec![4 * COUNT, 2 * COUNT], 2)
    );
    let mut done = 0;
    for launch in &computation.program.launches {
        let told: Cast = params(launch);
        assert_eq!([told.src, told.dst], [address(0) + 4 * done, address(1) + 2 * done]);
        assert_eq!([told.channels.get(), told.taps.get(), told.element], [7, 9, BF16]);
        assert!(told.count.is_multiple_of(FILTER as u32) && told.count <= 1 << 30);
        assert_eq!(launch.grid.blocks, told.count.div_ceil(launch.grid.threads));
        done += u64::from(told.count);
    }
    assert_eq!(done, COUNT as u64);
    assert_eq!(computation.reason, "only a kernel can convert");
    assert!(
        cast(memory(0, 0), vast(1), Element::F16, [0, 1, 1]).unwrap().program.launches.is_empty()
    );
}

#[test]
fn same_padding_keeps_the_size_and_puts_an_odd_zero_last() {
    let shape = ConvShape::new([1, 9, 7, 64], [64, 2, 3, 64]).same_padding().dilation([3, 2]);
    assert_eq!(shape.output().unwrap(), [1, 9, 7, 64]);
    let computation = plan(&conv(shape), HOPPER).unwrap();
    let MapShape::Taps { corners, .. } = computation.maps[0].shape else {
        panic!("it has no halo")
    };
    assert_eq!(corners, [[-2, -1], [-2, -1]]);
    assert_refused(shape.stride([1, 2]).output(), "the stride in width, under same padding, is 2");
}
