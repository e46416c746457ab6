//! What the host tells the conv kernels, and their index arithmetic. Pairs are x, then y.

use core::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::Tiling;
use crate::common::divisor::Divisor;
use crate::common::table::Table;

/// Where accumulators go, and what is done to them on the way.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Output {
    pub memory: Table,
    /// In bytes: x, y, image, and split if these are partial sums.
    pub strides: [u64; 4],
    /// 0 if there is none.
    pub bias: u64,
    pub size: [Divisor; 2],
    pub pixels: u32,
    pub filters: u32,
    pub element: u32,
    pub bias_element: u32,
    pub has_relu: u32,
    /// Whether each eight filters of a pixel are whole, aligned vectors.
    pub is_aligned: u32,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    pub input: u64,
    pub weights: u64,
    pub output: Output,
    pub size: [u32; 2],
    pub stride: [u32; 2],
    pub padding: [u32; 2],
    pub dilation: [u32; 2],
    /// Of the input.
    pub channels: u32,
    pub group_channels: u32,
    pub group_filters: Divisor,
    /// A group's channels, or their quads.
    pub per_tap: Divisor,
    pub filter_width: Divisor,
    /// The tiles across all filters, and across those of a group.
    pub filter_tiles: Divisor,
    pub group_tiles: Divisor,
    /// Split-K: the blocks that share each tile's steps.
    pub splits: Divisor,
    pub tiles: u32,
    /// Terms in each sum.
    pub depth: u32,
    pub steps: u32,
    /// Whether each eight channels are aligned vectors.
    pub is_vectorised: u32,
}

/// Where a tile starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Corner {
    pub pixel: u32,
    pub filter: u32,
    /// Of its group: the first channel, and the end of the filters.
    pub channel: u32,
    pub end_filter: u32,
}

/// Partial sums, f32 [split, pixel, group of eight filters], in the plan's own tables.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Sum {
    pub output: Output,
    pub groups: Divisor,
    pub splits: u32,
}

/// f32 [outer, channel, tap] to 16-bit [outer, tap, channel].
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Cast {
    pub src: u64,
    pub dst: u64,
    pub channels: Divisor,
    pub taps: Divisor,
    pub count: u32,
    pub element: u32,
}

impl Output {
    /// A pixel's x, y and image.
    #[inline(always)]
    pub fn locate(&self, pixel: u32) -> [u32; 3] {
        let (rest, x) = self.size[0].div_rem(pixel);
        let (image, y) = self.size[1].div_rem(rest);
        [x, y, image]
    }

    /// The number of the pixel there, or else of one that does not exist.
    #[inline(always)]
    pub fn pixel_at(&self, [x, y, image]: [u32; 3]) -> u32 {
        let (width, height) = (self.size[0].get(), self.size[1].get());
        if (x < width) & (y < height) { (image * height + y) * width + x } else { self.pixels }
    }

    #[inline(always)]
    pub fn offset(&self, pixel: u32) -> u64 {
        self.offset_at(self.locate(pixel))
    }

    #[inline(always)]
    pub fn offset_at(&self, [x, y, image]: [u32; 3]) -> u64 {
        let strides = self.strides;
        u64::from(x) * strides[0] + u64::from(y) * strides[1] + u64::from(image) * strides[2]
    }
}

impl Params {
    #[inline(always)]
    pub fn corner(&self, tiling: Tiling, tile: u32) -> Corner {
        let (down, across) = self.filter_tiles.div_rem(tile);
        let (group, in_group) = self.group_tiles.div_rem(across);
        let first_filter = group * self.group_filters.get();
        Corner {
            pixel: down * tiling.pixels,
            filter: first_filter + in_group * tiling.filters,
            channel: group * self.group_channels,
            end_filter: first_filter + self.group_filters.get(),
        }
    }

    /// Where an output pixel's window starts: x and y, which wrap below 0, and the image.
    #[inline(always)]
    pub fn window(&self, pixel: u32) -> [u32; 3] {
        self.window_at(self.output.locate(pixel))
    }

    #[inline(always)]
    pub fn window_at(&self, [x, y, image]: [u32; 3]) -> [u32; 3] {
        let start = |at: u32, axis: usize| {
            at.wrapping_mul(self.stride[axis]).wrapping_sub(self.padding[axis])
        };
        [start(x, 0), start(y, 1), image]
    }

    /// How far into a window a tap lies.
    #[inline(always)]
    pub fn reach(&self, tap: u32) -> [u32; 2] {
        let (y, x) = self.filter_width.div_rem(tap);
        [x * self.dilation[0], y.wrapping_mul(self.dilation[1])]
    }

    /// The steps of one of the blocks that share a tile.
    #[inline(always)]
    pub fn steps_of(&self, split: u32) -> Range<u32> {
        self.splits.div_rem(self.steps * split).0..self.splits.div_rem(self.steps * (split + 1)).0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn splits_share_the_steps_evenly() {
        for (steps, splits) in
            (1..50).flat_map(|steps| (1..=8.min(steps)).map(move |splits| (steps, splits)))
        {
            let params = Params { steps, splits: Divisor::new(splits), ..Params::zeroed() };
            assert!((0..splits).flat_map(|split| params.steps_of(split)).eq(0..steps));
            assert!((0..splits).all(|split| params.steps_of(split).len() as u32 >= steps / splits));
        }
    }

    #[test]
    fn no_tile_spans_two_groups() {
        let [group_filters, group_tiles, filter_tiles] = [100, 2, 6].map(Divisor::new);
        let params = Params {
            group_channels: 7,
            group_filters,
            group_tiles,
            filter_tiles,
            ..Params::zeroed()
        };
        let corner = params.corner(Tiling { pixels: 128, filters: 64, depth: 32 }, 9);
        assert_eq!(corner, Corner { pixel: 128, filter: 164, channel: 7, end_filter: 200 });
    }

    #[test]
    fn windows_and_taps_follow_stride_padding_and_dilation() {
        let output = Output { size: [5, 4].map(Divisor::new), ..Output::zeroed() };
        let (stride, padding, dilation, filter_width) = ([2, 3], [1, 4], [2, 5], Divisor::new(3));
        let params = Params { output, stride, padding, dilation, filter_width, ..Params::zeroed() };
        assert_eq!(params.window(0).map(|at| at as i32), [-1, -4, 0]);
        assert_eq!(params.window(20 + 2 * 5 + 3), [5, 2, 1]);
        assert_eq!([4, 5].map(|tap| params.reach(tap)), [[2, 5], [4, 5]]);
        let strided = Output { strides: [10, 1000, 1 << 33, 0], ..output };
        assert_eq!(strided.offset(3 * 20 + 2 * 5 + 4), (3 << 33) + 2040);
    }
}
