//! A convolution as the caller describes it.

use std::fmt;

use crate::error::{check_equal, check_range};
use crate::{Element, Error, Memory, Result};

/// Keeps every coordinate, padding included, within 31 bits.
const MAX_SIDE: usize = 1 << 24;

/// The extents of a convolution. Pairs are height, then width.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ConvShape {
    /// The input: images, height, width and channels.
    pub input: [usize; 4],
    /// The weights: filters, height, width and the channels of one group.
    pub weights: [usize; 4],
    pub(crate) stride: [usize; 2],
    /// `None` keeps the input's height and width.
    pub(crate) padding: Option<[usize; 2]>,
    pub(crate) dilation: [usize; 2],
    pub(crate) groups: usize,
}

impl ConvShape {
    /// With a stride and a dilation of 1, no padding and one group.
    pub const fn new(input: [usize; 4], weights: [usize; 4]) -> Self {
        Self { input, weights, stride: [1; 2], padding: Some([0; 2]), dilation: [1; 2], groups: 1 }
    }

    /// Sets the step between windows.
    #[must_use]
    pub const fn stride(self, stride: [usize; 2]) -> Self {
        Self { stride, ..self }
    }

    /// Sets the zeros on each side.
    #[must_use]
    pub const fn padding(self, padding: [usize; 2]) -> Self {
        Self { padding: Some(padding), ..self }
    }

    /// Pads so that the output has the input's height and width, as PyTorch's `padding="same"` does.
    /// An odd zero goes below or to the right. The stride must be 1.
    #[must_use]
    pub const fn same_padding(self) -> Self {
        Self { padding: None, ..self }
    }

    /// How far a filter's last tap lies from its first, along an axis whose extents are checked.
    pub(super) fn reach(&self, axis: usize) -> usize {
        (self.weights[1 + axis] - 1) * self.dilation[axis]
    }

    /// The zeros before and after such an axis.
    pub(super) fn zeros(&self, axis: usize) -> [usize; 2] {
        match self.padding {
            Some(padding) => [padding[axis]; 2],
            None => [self.reach(axis) / 2, self.reach(axis).div_ceil(2)],
        }
    }

    /// Sets the step between a filter's taps.
    #[must_use]
    pub const fn dilation(self, dilation: [usize; 2]) -> Self {
        Self { dilation, ..self }
    }

    /// Cuts the channels and the filters into groups, of which a filter sees only its own.
    /// As many as the input has channels make a depthwise convolution.
    #[must_use]
    pub const fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// Checks the shape, and gives the output's: images, height, width and filters.
    pub fn output(&self) -> Result<[usize; 4]> {
        let Self { input: [images, .., channels], weights: [filters, .., weight_channels], .. } =
            *self;
        check_range("the number of images", images, 0, 1 << 30)?;
        check_range("the number of filters", filters, 0, MAX_SIDE)?;
        check_range("the number of channels", channels, 1, MAX_SIDE)?;
        let groups = self.groups;
        check_range("the number of groups", groups, 1, channels)?;
        for (name, count) in
            [("the number of channels", channels), ("the number of filters", filters)]
        {
            if !count.is_multiple_of(groups) {
                return Err(Error::invalid(
                    name,
                    count,
                    format_args!("a multiple of the {groups} groups"),
                ));
            }
        }
        check_equal("the number of the weights' channels", weight_channels, channels / groups)?;
        let [height, width] = [(0, "height"), (1, "width")].map(|(axis, name)| {
            let (side, taps) = (self.input[1 + axis], self.weights[1 + axis]);
            check_range(format_args!("the input's {name}"), side, 1, MAX_SIDE)?;
            check_range(format_args!("the filter's {name}"), taps, 1, MAX_SIDE)?;
            check_range(format_args!("the stride in {name}"), self.stride[axis], 1, MAX_SIDE)?;
            check_range(format_args!("the dilation in {name}"), self.dilation[axis], 1, MAX_SIDE)?;
            if self.padding.is_none() {
                let what = format_args!("the stride in {name}, under same padding,");
                check_equal(what, self.stride[axis], 1)?;
            }
            let [before, after] = self.zeros(axis);
            check_range(format_args!("the padding in {name}"), after, 0, MAX_SIDE)?;
            let (padded, reach) = (before + side + after, self.reach(axis) + 1);
            check_range(
                format_args!("the dilated filter's {name}, which must fit the padded input,"),
                reach,
                1,
                padded,
            )?;
            Ok::<_, Error>((padded - reach) / self.stride[axis] + 1)
        });
        Ok([images, height?, width?, filters])
    }
}

/// Which kernel does a convolution.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ConvKernel {
    /// The planner picks by shape and device.
    #[default]
    Tuned,
    /// `mma.sync` on tiles of 64 × 64 × 16. It takes f32 input, which it rounds to f16.
    V1,
    /// `mma.sync` and `cp.async` on tiles of 128 × 128 × 32.
    V2,
    /// The tuned path with these sizes, for tuning and testing. An error lists those that exist.
    Tiles {
        /// Output pixels in a tile.
        pixels: u32,
        /// Filters in a tile.
        filters: u32,
        /// Blocks that share each tile's sum: 1 to 8.
        splits: u32,
    },
}

impl fmt::Display for ConvKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tuned => f.pad("tuned"),
            Self::V1 => f.pad("v1"),
            Self::V2 => f.pad("v2"),
            Self::Tiles { pixels, filters, splits } => {
                write!(f, "{pixels} x {filters} in {splits}")
            }
        }
    }
}

/// A forward convolution in NHWC, being described. Nothing is checked before [`plan`](Self::plan).
/// Results repeat bit for bit.
///
/// ```no_run
/// use kvferry::{Conv2d, ConvShape, Device, Element};
///
/// let device = Device::open(0)?;
/// let shape = ConvShape::new([1, 32, 32, 64], [128, 3, 3, 64]).padding([1, 1]);
/// let tensor = |extents: [usize; 4]| device.alloc(2 * extents.iter().product::<usize>());
/// let (x, w, y) = (tensor(shape.input)?, tensor(shape.weights)?, tensor(shape.output()?)?);
/// Conv2d::new(shape, Element::F16, &x, &w, &y).relu().plan(&device)?.run()?;
/// # Ok::<(), kvferry::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use = "a convolution does nothing until it is planned and run"]
pub struct Conv2d<'a> {
    pub(super) shape: ConvShape,
    pub(super) element: Element,
    /// The input, the weights and the output.
    pub(super) tensors: [Memory<'a>; 3],
    pub(super) output_element: Element,
    pub(super) output_strides: Option<[usize; 3]>,
    pub(super) bias: Option<(Memory<'a>, Element)>,
    pub(super) has_relu: bool,
    pub(super) kernel: ConvKernel,
}

impl<'a> Conv2d<'a> {
    /// All three are contiguous, and of the type `element`; but an f32 input takes f16 weights.
    pub fn new(
        shape: ConvShape,
        element: Element,
        input: impl Into<Memory<'a>>,
        weights: impl Into<Memory<'a>>,
        output: impl Into<Memory<'a>>,
    ) -> Self {
        Self {
            shape,
            element,
            tensors: [input.into(), weights.into(), output.into()],
            output_element: element,
            output_strides: None,
            bias: None,
            has_relu: false,
            kernel: ConvKernel::default(),
        }
    }

    /// Gives the output another type.
    pub fn output_element(self, output_element: Element) -> Self {
        Self { output_element, ..self }
    }

    /// The output's strides of image, row and pixel, in elements. A pixel's filters are adjacent.
    pub fn output_strides(self, strides: [usize; 3]) -> Self {
        Self { output_strides: Some(strides), ..self }
    }

    /// Adds a value for each filter.
    pub fn bias(self, bias: impl Into<Memory<'a>>, element: Element) -> Self {
        Self { bias: Some((bias.into(), element)), ..self }
    }

    /// Turns negative results into 0, after the bias.
    pub fn relu(self) -> Self {
        Self { has_relu: true, ..self }
    }

    /// Takes this kernel, or fails.
    pub fn kernel(self, kernel: ConvKernel) -> Self {
        Self { kernel, ..self }
    }
}
