//! A convolution's data on the host, its f64 oracle, and the check against that.

use super::{ConvData, ConvJob};
use crate::validate::floats::{
    Floats, draws, in_parallel, normal, rounded, roundoff, sample, wrong,
};
use crate::{Element, Result};

/// The oracle's budget of multiplications.
const ORACLE_WORK: usize = 1 << 28;
/// Tensor cores truncate, so each term may cost a whole last bit of f32.
const ERROR_PER_TERM: f64 = f32::EPSILON as f64;
/// Half the step between f16's subnormals.
const TINY: f64 = 3e-8;

pub struct Problem {
    pub job: ConvJob,
    data: ConvData,
    /// Images, height, width and filters.
    extents: [usize; 4],
    pub input: Vec<f32>,
    weights: Vec<f32>,
    pub bias: Floats,
    /// Pixels, each with every filter's sum and the sum of its terms' sizes.
    expected: Vec<(usize, Vec<(f64, f64)>)>,
}

impl Problem {
    pub fn new(job: &ConvJob, data: ConvData) -> Result<Self> {
        let extents @ [images, height, width, filters] = job.shape.output()?;
        let values = |extents: &[usize], part: u64| -> Vec<f32> {
            let value = |draw: u16| match data {
                ConvData::Integers => f32::from(draw % 5) - 2.0,
                ConvData::Normal => rounded(job.element, normal(draw)),
            };
            draws(extents.iter().product(), job.seed.wrapping_mul(4).wrapping_add(part))
                .into_iter()
                .map(value)
                .collect()
        };
        let mut bias = Floats::poisoned(job.bias.unwrap_or(Element::F32), filters);
        for (filter, value) in values(&[filters], 2).into_iter().enumerate() {
            bias.set(filter, if job.bias.is_some() { value } else { 0.0 });
        }
        let (input, weights) = (values(&job.shape.input, 0), values(&job.shape.weights, 1));
        let mut problem =
            Self { job: *job, data, extents, input, weights, bias, expected: Vec::new() };

        let marks = |extent: usize| [0, extent / 2, extent.saturating_sub(1)];
        let of_row = |row: usize| marks(width).map(|x| row * width + x);
        let borders = marks(images)
            .into_iter()
            .flat_map(|image| marks(height).map(|y| image * height + y))
            .flat_map(of_row);
        let pixels = sample(
            images * height * width,
            (ORACLE_WORK / problem.weights.len().max(1)).max(16),
            borders,
        );
        problem.expected = in_parallel(&pixels, |pixel| (pixel, problem.oracle(pixel)));
        Ok(problem)
    }

    fn oracle(&self, pixel: usize) -> Vec<(f64, f64)> {
        let shape = self.job.shape;
        let [_, height, width, channels] = shape.input;
        let [filters, taps_down, taps_across, seen] = shape.weights;
        let [image, y, x] = self.place(pixel);
        let mut sums = Vec::from_iter(
            (0..filters).map(|filter| (self.bias.get(filter), self.bias.get(filter).abs())),
        );
        let centre =
            [(taps_down - 1) * shape.dilation[0] / 2, (taps_across - 1) * shape.dilation[1] / 2];
        let [above, left] = shape.padding.unwrap_or(centre);
        for tap in 0..taps_down * taps_across {
            let row =
                (y * shape.stride[0] + tap / taps_across * shape.dilation[0]).wrapping_sub(above);
            let column =
                (x * shape.stride[1] + tap % taps_across * shape.dilation[1]).wrapping_sub(left);
            if row >= height || column >= width {
                continue;
            }
            let inputs =
                &self.input[((image * height + row) * width + column) * channels..][..channels];
            for (filter, (sum, size)) in sums.iter_mut().enumerate() {
                let weights =
                    &self.weights[(filter * taps_down * taps_across + tap) * seen..][..seen];
                for term in inputs[filter / (filters / shape.groups) * seen..]
                    .iter()
                    .zip(weights)
                    .map(|(&input, &weight)| f64::from(input) * f64::from(weight))
                {
                    (*sum, *size) = (*sum + term, *size + term.abs());
                }
            }
        }
        sums.into_iter()
            .map(|(sum, size)| (if self.job.has_relu { sum.max(0.0) } else { sum }, size))
            .collect()
    }

    /// The image, y and x of an output pixel.
    fn place(&self, pixel: usize) -> [usize; 3] {
        let [_, height, width, _] = self.extents;
        [pixel / width / height, pixel / width % height, pixel % width]
    }

    pub fn weights_channels_first(&self) -> Vec<f32> {
        let [_, height, width, channels] = self.job.shape.weights;
        let taps = height * width;
        let weight = |at: usize| {
            self.weights
                [(at / taps / channels * taps + at % taps) * channels + at / taps % channels]
        };
        (0..self.weights.len()).map(weight).collect()
    }

    pub fn output_strides(&self) -> [usize; 3] {
        let ([_, height, width, filters], [after_pixel, after_row]) = (self.extents, self.job.gaps);
        let row = width * (filters + after_pixel) + after_row;
        [height * row, row, filters + after_pixel]
    }

    pub fn output_len(&self) -> usize {
        self.extents[0] * self.output_strides()[0]
    }

    fn offset(&self, pixel: usize) -> usize {
        self.place(pixel)
            .iter()
            .zip(self.output_strides())
            .map(|(index, stride)| index * stride)
            .sum()
    }

    pub fn check(&self, mut out: Floats) -> Result<()> {
        let name = |pixel, filter| {
            let [image, y, x] = self.place(pixel);
            format!("the output at image {image}, row {y}, column {x}, filter {filter}")
        };
        let terms = self.job.shape.weights[1..].iter().product::<usize>() + 1;
        let element = self.job.output_element;
        for (pixel, sums) in &self.expected {
            for (filter, &(sum, size)) in sums.iter().enumerate() {
                let drift = terms as f64 * ERROR_PER_TERM * size;
                let (expected, limit) = match self.data {
                    ConvData::Integers => (rounded(element, sum as f32).into(), 0.0),
                    ConvData::Normal => {
                        (sum, drift + roundoff(element) * (sum.abs() + drift) + TINY)
                    }
                };
                match out.get(self.offset(*pixel) + filter) {
                    found if (found - expected).abs() <= limit => {}
                    found => {
                        return Err(wrong(
                            name(*pixel, filter),
                            found,
                            format_args!("{expected} within {limit:.2e}"),
                        ));
                    }
                }
            }
        }
        let [images, height, width, filters] = self.extents;
        for pixel in 0..images * height * width {
            let first = self.offset(pixel);
            if let Some(filter) = (0..filters).find(|filter| !out.get(first + filter).is_finite()) {
                return Err(wrong(name(pixel, filter), out.get(first + filter), "finite"));
            }
            out.poison(first, filters);
        }
        out.check_untouched("the output")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ConvShape;

    fn result(problem: &Problem) -> Floats {
        let mut out = Floats::poisoned(problem.job.output_element, problem.output_len());
        for pixel in 0..problem.extents[..3].iter().product() {
            for (filter, (sum, _)) in problem.oracle(pixel).into_iter().enumerate() {
                out.set(problem.offset(pixel) + filter, sum as f32);
            }
        }
        out
    }

    #[test]
    fn ones_count_the_taps_inside_the_image() {
        let job = ConvJob::new(ConvShape::new([1, 3, 3, 9], [1, 3, 3, 9]).padding([1, 1]));
        let ones = Problem {
            input: vec![1.0; 81],
            weights: vec![1.0; 81],
            ..Problem::new(&job, ConvData::Integers).unwrap()
        };
        assert_eq!([0, 1, 4].map(|pixel| ones.oracle(pixel)[0].0), [36.0, 54.0, 81.0]);
    }

    #[test]
    fn a_filter_sees_only_its_group() {
        let job = ConvJob::new(ConvShape::new([1, 1, 1, 4], [4, 1, 1, 2]).groups(2));
        let known = Problem {
            input: vec![1.0, 2.0, 30.0, 40.0],
            weights: vec![1.0, 0.0, 0.0, 1.0, 1.0, 0.0, 1.0, 1.0],
            ..Problem::new(&job, ConvData::Integers).unwrap()
        };
        assert!(known.oracle(0).iter().map(|sums| sums.0).eq([1.0, 2.0, 30.0, 70.0]));
    }

    #[test]
    fn it_accepts_the_right_result_and_rejects_each_wrong_one() {
        let shape = ConvShape::new([2, 6, 6, 64], [8, 3, 3, 64]).padding([1, 1]);
        let job = ConvJob { output_element: Element::F16, gaps: [1, 0], ..ConvJob::new(shape) };
        for data in [ConvData::Integers, ConvData::Normal] {
            let problem = || Problem::new(&job, data).unwrap();
            let right = result(&problem());
            problem().check(right.clone()).unwrap();

            let mut dropped_tap = problem();
            dropped_tap.weights.chunks_mut(64).skip(8).step_by(9).for_each(|tap| tap.fill(0.0));
            // Only the left border is wrong: it is its neighbour's result.
            let mut shifted_border = right.clone();
            for at in (0..12).flat_map(|row| (0..8).map(move |filter| row * 54 + filter)) {
                shifted_border.set(at, right.get(at + 9) as f32);
            }
            let changed = |at, value| {
                let mut out = right.clone();
                out.set(at, value);
                out
            };
            for (wrong, complaint) in [
                (result(&dropped_tap), "image 0, row 0, column 0"),
                (shifted_border, "image 0, row 0, column 0"),
                (changed(9 * 7 + 2, f32::NAN), "row 1, column 1, filter 2 is NaN"),
                (changed(8, 0.0), "value 8 of the output is 0, but should be left alone"),
            ] {
                let message = problem().check(wrong).unwrap_err().to_string();
                assert!(message.contains(complaint), "{message}");
            }
        }
    }
}
