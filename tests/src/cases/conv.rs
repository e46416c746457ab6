//! Convolutions, on every kernel that can do them.

use kvferry::validate::{ConvData, ConvJob, ConvTrial};
use kvferry::{Conv2d, ConvKernel, ConvShape, Device, Element, Options};

use crate::support::halves::{read_f32, read_rows, rows_of};
use crate::support::{assert_refused, seeds};

const TILES: [(u32, u32); 5] = [(64, 64), (64, 128), (128, 64), (128, 128), (128, 256)];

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

pub fn random_shapes(device: &Device) {
    for (seed, mut rng) in seeds(80) {
        let channels = rng.choice([1, 3, 9, 8, 24, 64, 64, 72, 128, 200]).unwrap();
        let [taps, stride, dilation] =
            [1..6, 1..4, 1..3].map(|range| [(); 2].map(|()| rng.usize(range.clone())));
        let padding = [(); 2].map(|()| rng.usize(0..5));
        let [height, width] = [0, 1].map(|axis| {
            (taps[axis] * dilation[axis]).saturating_sub(2 * padding[axis]).max(1)
                + rng.usize(0..24)
        });
        let filters = rng.choice([1, 5, 8, 33, 64, 136, 264]).unwrap();
        let shape = ConvShape::new(
            [rng.usize(1..4), height, width, channels],
            [filters, taps[0], taps[1], channels],
        );
        let mut job = ConvJob::new(shape.stride(stride).padding(padding).dilation(dilation));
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
    for channels in [72, 3] {
        let shape = ConvShape::new([1, 9, 9, channels], [72, 3, 3, channels]).padding([1, 1]);
        verify(device, &ConvJob::new(shape), ConvData::Integers, &[1, 3]);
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
