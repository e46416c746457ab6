//! Convolutions, on every kernel that can do them.

use fastrand::Rng;
use kvferry::validate::{ConvData, ConvJob, ConvTrial};
use kvferry::{Conv2d, ConvKernel, ConvShape, Device, Element, Options};

use crate::support::halves::{read_f32, read_rows, rows_of};
use crate::support::{assert_refused, seeds};

const TILES: [(u32, u32); 6] = [(64, 64), (64, 128), (128, 64), (128, 128), (192, 128), (128, 256)];

/// The named kernels, and each tile with each of `splits` that the job allows.
#[track_caller]
fn verify(device: &Device, job: &ConvJob, data: ConvData, splits: &[u32]) {
    let trial = ConvTrial::new(device, job, data).unwrap();
    let tiled = TILES.iter().flat_map(|&(pixels, filters)| {
        splits.iter().map(move |&splits| ConvKernel::Tiles { pixels, filters, splits })
    });
    let mut kernels =
        Vec::from_iter(tiled.filter(|&kernel| trial.conv(kernel).plan(device).is_ok()));
    assert!(kernels.len() >= 2, "{job:?}");
    kernels.extend([ConvKernel::Tuned, ConvKernel::V2]);
    kernels.extend((job.element == Element::F16).then_some(ConvKernel::V1));
    for kernel in kernels {
        trial
            .verify(trial.conv(kernel))
            .unwrap_or_else(|error| panic!("{error}: {kernel} on {data:?} of {job:?}"));
    }
}

/// `filters` and `channels` are those of a group.
fn verify_at_random(
    device: &Device,
    (seed, mut rng): (u64, Rng),
    [groups, filters, channels]: [usize; 3],
) {
    let [taps, stride, dilation] =
        [&[1_usize, 2, 3, 3, 3, 4, 5, 7][..], &[1, 1, 2, 2, 3], &[1, 1, 1, 2]]
            .map(|choices| [(); 2].map(|()| *rng.choice(choices).unwrap()));
    let padding = [(); 2].map(|()| rng.usize(0..5));
    let [height, width] = [0, 1].map(|axis| {
        (taps[axis] * dilation[axis]).saturating_sub(2 * padding[axis]).max(1)
            + rng.usize(0..24 + 16 * axis)
    });
    let shape = ConvShape::new(
        [rng.usize(1..4), height, width, groups * channels],
        [groups * filters, taps[0], taps[1], channels],
    );
    let shape =
        if seed % 5 == 4 { shape.same_padding() } else { shape.stride(stride).padding(padding) };
    let mut job = ConvJob::new(shape.dilation(dilation).groups(groups));
    job.element = if rng.bool() { Element::F16 } else { Element::Bf16 };
    job.output_element = if rng.bool() { job.element } else { Element::F32 };
    job.bias = rng.choice([None, Some(job.element), Some(Element::F32)]).unwrap();
    (job.has_relu, job.gaps, job.seed) =
        (rng.bool(), [(); 2].map(|()| rng.choice([0, 0, 8, 3]).unwrap()), seed);
    verify(
        device,
        &job,
        [ConvData::Integers, ConvData::Normal][seed as usize % 2],
        &[1, rng.u32(2..9)],
    );
}

/// Those that Hopper can load as squares with a halo.
pub fn unit_strides(device: &Device) {
    for (seed, mut rng) in seeds(24) {
        let (taps, padding) =
            ([1..8, 1..6].map(|range| rng.usize(range)), [(); 2].map(|()| rng.usize(0..4)));
        let [height, width] = taps.map(|taps| taps + rng.usize(0..20));
        let (channels, filters) =
            (rng.choice([40, 64, 200]).unwrap(), rng.choice([36, 64, 264]).unwrap());
        let shape = ConvShape::new(
            [rng.usize(1..4), height, width, channels],
            [filters, taps[0], taps[1], channels],
        );
        let mut job =
            ConvJob::new(if seed % 3 == 2 { shape.same_padding() } else { shape.padding(padding) });
        (job.output_element, job.gaps, job.seed) = (Element::F16, [0, 8 * rng.usize(0..2)], seed);
        verify(device, &job, ConvData::Integers, &[1, 3]);
    }
}

pub fn random_shapes(device: &Device) {
    for (seed, mut rng) in seeds(80) {
        let channels = rng.choice([1, 3, 9, 8, 24, 64, 64, 72, 128, 200]).unwrap();
        let filters = rng.choice([1, 5, 8, 33, 64, 136, 264]).unwrap();
        verify_at_random(device, (seed, rng), [1, filters, channels]);
    }
}

pub fn random_groups(device: &Device) {
    for (seed, mut rng) in seeds(60) {
        let channels = rng.choice([1, 2, 3, 4, 4, 8, 12, 16, 32, 64, 64, 72]).unwrap();
        let filters = rng.choice([channels, channels, 1, 2, 5, 8, 24, 48, 128]).unwrap();
        let groups = rng.choice([2, 3, 9]).unwrap();
        verify_at_random(device, (seed, rng), [groups, filters, channels]);
    }
}

/// Blocks take several images each, and the last has fewer.
pub fn many_small_images(device: &Device) {
    for (groups, channels, side) in [(2, 32, 7), (8, 4, 5), (3, 3, 4)] {
        let shape = ConvShape::new(
            [1001, side, side, groups * channels],
            [groups * channels, 3, 3, channels],
        );
        let job = ConvJob::new(shape.padding([1, 1]).groups(groups));
        let trial = ConvTrial::new(device, &job, ConvData::Integers).unwrap();
        let plan = trial.conv(ConvKernel::Tuned).plan(device).unwrap().to_string();
        assert!(plan.contains("patches for") && !plan.contains("patches for 1 x"), "{plan}");
        trial.verify(trial.conv(ConvKernel::Tuned)).unwrap();
    }
}

pub fn random_depthwise(device: &Device) {
    for (seed, mut rng) in seeds(50) {
        let groups = rng.choice([8, 24, 32, 72, 136, 20]).unwrap();
        verify_at_random(device, (seed, rng), [groups, 1, 1]);
    }
}

/// Its input is large enough to be prefetched, and ends inside a block's share.
pub fn large_depthwise(device: &Device) {
    let shape = ConvShape::new([7, 131, 129, 72], [72, 3, 3, 1]).padding([1, 1]).groups(72);
    let trial = ConvTrial::new(device, &ConvJob::new(shape), ConvData::Integers).unwrap();
    trial.verify(trial.conv(ConvKernel::Tuned)).unwrap();
}

/// Blocks take several tiles each and store them with TMA.
pub fn many_tiles(device: &Device) {
    for (groups, filters) in [(1, 264), (2, 384)] {
        let shape = ConvShape::new([5, 61, 59, 64 * groups], [filters, 3, 3, 64]).padding([1, 1]);
        let mut job = ConvJob::new(shape.groups(groups));
        (job.output_element, job.bias) = (Element::F16, (groups == 1).then_some(Element::F16));
        verify(device, &job, ConvData::Integers, &[1]);
    }
}

/// More tiles than SMs, strides and padding at and past what a tensor map allows, and one pixel.
pub fn extreme_shapes(device: &Device) {
    let shape = |side, taps| ConvShape::new([2, side, side, 8], [16, taps, taps, 8]);
    for shape in [
        ConvShape::new([6, 60, 60, 16], [264, 3, 3, 16]).padding([1, 1]),
        shape(30, 3).stride([8, 8]),
        shape(30, 3).stride([9, 2]),
        shape(4, 1).padding([127, 0]),
        shape(4, 2).padding([0, 128]),
        shape(4, 2).padding([129, 1]),
        shape(6, 2).padding([127, 127]).dilation([255, 255]),
        shape(1, 1),
    ] {
        verify(device, &ConvJob::new(shape), ConvData::Integers, &[1]);
    }
}

/// Small enough to run under racecheck.
pub fn sampler(device: &Device) {
    for (groups, channels, output_element) in [
        (1, 72, Element::F32),
        (1, 64, Element::F16),
        (1, 3, Element::F32),
        (18, 4, Element::F16),
        (72, 1, Element::F16),
    ] {
        let shape = ConvShape::new([1, 9, 9, groups * channels], [72, 3, 3, channels]);
        let mut job = ConvJob::new(shape.padding([1, 1]).groups(groups));
        job.output_element = output_element;
        verify(device, &job, ConvData::Integers, &[1, 3]);
    }
    for channels in [1, 8, 16, 32] {
        let shape = ConvShape::new([2, 9, 9, 64], [64, 3, 3, channels]).stride([2, 2]);
        let job = ConvJob::new(shape.padding([1, 1]).groups(64 / channels));
        verify(device, &job, ConvData::Integers, &[1]);
    }
}

pub fn repeats_bit_for_bit(device: &Device) {
    let job = ConvJob::new(ConvShape::new([1, 16, 16, 256], [128, 3, 3, 256]).padding([1, 1]));
    let trial = ConvTrial::new(device, &job, ConvData::Normal).unwrap();
    let conv = trial.conv(ConvKernel::Tiles { pixels: 64, filters: 64, splits: 7 });
    let first = trial.verify(conv.clone()).unwrap();
    assert!((0..100).all(|_| trial.verify(conv.clone()).unwrap() == first));
    assert_refused(trial.verify(conv.relu()), "the output at image 0, row 0, column 0, filter");
}

pub fn odd_channels(device: &Device) {
    let (ones, out) = (rows_of(device, &[1.0], 81), device.alloc(18).unwrap());
    let shape = ConvShape::new([1, 3, 3, 9], [1, 3, 3, 9]).padding([1, 1]);
    Conv2d::new(shape, Element::F16, &ones, &ones, &out).plan(device).unwrap().run().unwrap();
    assert_eq!(read_rows(device, &out, 1), [36.0, 54.0, 36.0, 54.0, 81.0, 54.0, 36.0, 54.0, 36.0]);
}

pub fn output_stride(device: &Device) {
    let (ones, out) = (rows_of(device, &[1.0], 6), rows_of(device, &[-7.0], 8));
    let conv = Conv2d::new(ConvShape::new([1, 2, 3, 1], [1; 4]), Element::F16, &ones, &ones, &out);
    conv.output_strides([8, 4, 1]).plan(device).unwrap().run().unwrap();
    assert_eq!(read_rows(device, &out, 1), [[1.0, 1.0, 1.0, -7.0]; 2].concat());
}

/// 514 channels are gathered one by one, and 520 take the fast loads.
pub fn past_2_to_the_31_elements(device: &Device) {
    const SIDE: usize = 2048;
    let (row, out) = (rows_of(device, &[1.0], SIDE * 520), device.alloc(4 * SIDE * SIDE).unwrap());
    let (input, bytes) = (device.alloc(2 * SIDE * SIDE * 520).unwrap(), row.memory().len());
    let pairs = (0..SIDE)
        .map(|y| (row.memory(), input.memory().slice(y * bytes..(y + 1) * bytes).unwrap()));
    device.plan_copy(pairs, &Options::new()).unwrap().run().unwrap();
    for channels in [514, 520] {
        let shape = ConvShape::new([1, SIDE, SIDE, channels], [1, 3, 3, channels]).padding([1, 1]);
        Conv2d::new(shape, Element::F16, &input, &row, &out)
            .output_element(Element::F32)
            .plan(device)
            .unwrap()
            .run()
            .unwrap();
        let taps = |at: usize| if at == 0 || at == SIDE - 1 { 2 } else { 3 };
        for (pixel, found) in read_f32(device, &out).into_iter().enumerate() {
            assert_eq!(
                found,
                (taps(pixel / SIDE) * taps(pixel % SIDE) * channels) as f32,
                "pixel {pixel}"
            );
        }
    }
}
