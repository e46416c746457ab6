//! What the host tells the direct kernels, and their index arithmetic. Pairs are x, then y.

use bytemuck::{Pod, Zeroable};

use super::THREADS;
use crate::WARP_LANES;
use crate::common::divisor::Divisor;
use crate::common::simt::rolled;
use crate::common::tile::STAGING_BYTES;
use crate::conv::Params;

/// A block loads, computes and stores in turn, which would leave the memory idle. So each also
/// brings a share of the input into L2, ahead of the blocks that need it.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Prefetch {
    /// Where the first block's share starts. All three are multiples of 16.
    pub address: u64,
    pub bytes: u64,
    pub share_bytes: u64,
}

impl Prefetch {
    /// The address and the bytes of a block's share, which may be empty.
    #[inline(always)]
    pub fn share(&self, block: u32) -> (u64, u32) {
        let start = u64::from(block) * self.share_bytes;
        (self.address + start, self.bytes.saturating_sub(start).min(self.share_bytes) as u32)
    }

    /// # Safety
    /// The launch is that of a checked plan.
    #[cfg(target_arch = "nvptx64")]
    #[inline(always)]
    pub unsafe fn start(&self) {
        use cuda_std::thread;
        let (address, bytes) = self.share(thread::block_idx_x());
        if (thread::thread_idx_x() == 0) & (bytes != 0) {
            // SAFETY: the same contract, so the share is an aligned part of the input.
            unsafe { crate::cuda::memory::prefetch_bytes(address, bytes) };
        }
    }
}

/// A thread has eight channels of a strip: adjacent pixels of one row. A block has a few such
/// vectors of strips that lie below each other, and so share their input through L1.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Depthwise {
    /// `steps` are the parts of a filter that are read at once, and `depth` its taps.
    pub common: Params,
    pub prefetch: Prefetch,
    /// Of a block.
    pub vectors: Divisor,
    pub block_strips: u32,
    pub row_strips: Divisor,
    pub strips: u32,
    pub taps: Divisor,
    pub unused: u32,
}

impl Depthwise {
    pub const STRIP_PIXELS: usize = 4;

    /// The x, y and image of a strip's first output pixel.
    #[inline(always)]
    pub fn locate(&self, strip: u32) -> [u32; 3] {
        let (rest, y) = self.common.output.size[1].div_rem(strip);
        let (image, column) = self.row_strips.div_rem(rest);
        [column * Self::STRIP_PIXELS as u32, y, image]
    }

    /// Where a weight lies in shared memory, as f32. Adjacent lanes read adjacent chunks.
    #[inline(always)]
    pub fn weight_offset(&self, tap: u32, channel: u32) -> u32 {
        ((2 * tap + channel / 4 % 2) * self.vectors.get() + channel / 8) * 16 + channel % 4 * 4
    }
}

/// A block has 32 filters of a rectangle of pixels, or of a few small images. It keeps their weights
/// in shared memory, with the patch of the input that they see. Both are made of quads, four
/// channels of one group, with zeros after a group's last channel.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Patch {
    /// `per_tap` are a group's quads, and `steps` take four quads each.
    pub common: Params,
    pub tile_width: Divisor,
    pub tile_height: Divisor,
    pub tile_images: u32,
    pub images: u32,
    /// In an image.
    pub tiles: [Divisor; 2],
    pub patch_width: Divisor,
    pub patch_height: Divisor,
    /// Of all its images.
    pub patch_pixels: u32,
    /// Those of a pixel's quads that the block loads, and those of a filter.
    pub pixel_quads: Divisor,
    pub filter_quads: Divisor,
    /// In bytes of shared memory.
    pub pixel_pitch: u32,
    pub filter_pitch: u32,
    pub taps: u32,
    /// The most groups that eight filters belong to.
    pub passes: u32,
    /// The quads that one copy takes, of the input and of the weights: 1 or 2 if all are whole and
    /// aligned, and else 0.
    pub copy_quads: [u32; 2],
    /// The copies in a row of the patch, and the threads that take turns on the rows of each.
    pub columns: Divisor,
    pub bands: u32,
    /// Where they start in shared memory. That is 0 if the epilogue stages nothing, or if each warp
    /// has one turn and so may stage over them.
    pub weights: u32,
    /// Set if a block's filters are of one group. Their weights then lie in such an order that a
    /// lane's sums are of eight adjacent filters.
    pub is_interleaved: u32,
    pub unused: u32,
}

/// A quad to load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quad {
    /// In the block's shared memory.
    pub offset: u32,
    /// The index of its first element, and how many of the four exist.
    pub element: u64,
    pub count: u32,
}

impl Patch {
    pub const FILTERS: u32 = 32;
    /// What a warp computes at a time.
    pub const WARP_PIXELS: u32 = 32;
    pub const QUAD_BYTES: u32 = 8;
    /// Of all the warps. From `weights` on come the weights, the table of terms, the patch, and a quad of zeros.
    pub const STAGING_BYTES: u32 = THREADS / WARP_LANES * STAGING_BYTES;
    /// The place in the table of a term past the filter's end, which reads the zeros.
    pub const NO_TERM: u32 = 1 << 30;

    #[inline(always)]
    pub fn table(&self) -> u32 {
        self.weights + Self::FILTERS * self.filter_pitch
    }

    #[inline(always)]
    pub fn patch(&self) -> u32 {
        self.table() + 4 * self.filter_quads.get()
    }

    #[inline(always)]
    pub fn zeros(&self) -> u32 {
        self.patch() + self.patch_pixels * self.pixel_pitch
    }

    /// The x, y and image of a block's first output pixel, and its first filter.
    #[inline(always)]
    pub fn locate(&self, block: u32) -> ([u32; 3], u32) {
        let (tile, across) = self.common.filter_tiles.div_rem(block);
        let (rest, column) = self.tiles[0].div_rem(tile);
        let (image, row) = self.tiles[1].div_rem(rest);
        (
            [
                column * self.tile_width.get(),
                row * self.tile_height.get(),
                image * self.tile_images,
            ],
            across * Self::FILTERS,
        )
    }

    #[inline(always)]
    pub fn tile_pixels(&self) -> u32 {
        self.tile_width.get() * self.tile_height.get() * self.tile_images
    }

    /// The x, y and image of a `row` of the tile.
    #[inline(always)]
    fn in_tile(&self, row: u32) -> [u32; 3] {
        let (rest, across) = self.tile_width.div_rem(row);
        let (image, down) = self.tile_height.div_rem(rest);
        [across, down, image]
    }

    /// The output pixel in a `row` of the tile at `corner`, or else one that does not exist.
    #[inline(always)]
    pub fn pixel(&self, corner: [u32; 3], row: u32) -> u32 {
        let (place, output) = (self.in_tile(row), &self.common.output);
        let pixel = output.pixel_at([0, 1, 2].map(|axis| corner[axis] + place[axis]));
        if row < self.tile_pixels() { pixel } else { output.pixels }
    }

    /// Where in the patch the window of a `row` of the tile starts.
    #[inline(always)]
    pub fn window(&self, row: u32) -> u32 {
        let ([across, down, image], stride) =
            (self.in_tile(row.min(self.tile_pixels() - 1)), self.common.stride);
        let patch_row = image * self.patch_height.get() + down * stride[1];
        (patch_row * self.patch_width.get() + across * stride[0]) * self.pixel_pitch
    }

    /// How far into a window a filter's `quad` lies.
    #[inline(always)]
    pub fn term(&self, quad: u32) -> u32 {
        let (tap, in_tap) = self.common.per_tap.div_rem(quad);
        if tap >= self.taps {
            return Self::NO_TERM;
        }
        let [x, y] = self.common.reach(tap);
        (y * self.patch_width.get() + x) * self.pixel_pitch + in_tap * Self::QUAD_BYTES
    }

    #[inline(always)]
    fn quad_count(&self, in_tap: u32, exists: bool) -> u32 {
        if exists { (self.common.group_channels - 4 * in_tap).min(4) } else { 0 }
    }

    /// The patch's quad of this `index`, for the tile at `corner`.
    #[inline(always)]
    pub fn input_quad(&self, corner: [u32; 3], first_group: u32, index: u32) -> Quad {
        let Params { size: [width, height], channels, group_channels, .. } = self.common;
        let (pixel, in_pixel) = self.pixel_quads.div_rem(index);
        let (rest, across) = self.patch_width.div_rem(pixel);
        let (later, down) = self.patch_height.div_rem(rest);
        let (group, in_tap) = self.common.per_tap.div_rem(in_pixel);
        let [x, y, image] = self.common.window_at(corner);
        let (x, y, image) = (x.wrapping_add(across), y.wrapping_add(down), image + later);
        let channel = (first_group + group) * group_channels + 4 * in_tap;
        let from = (image * height).wrapping_add(y).wrapping_mul(width).wrapping_add(x);
        let exists = (x < width) & (y < height) & (image < self.images) & (channel < channels);
        Quad {
            offset: self.patch() + pixel * self.pixel_pitch + in_pixel * Self::QUAD_BYTES,
            element: u64::from(from) * u64::from(channels) + u64::from(channel),
            count: self.quad_count(in_tap, exists),
        }
    }

    /// Gives `copy` the patch's quads in one band of a column, if they are whole. Only the first of
    /// them takes any divisions.
    #[inline(always)]
    pub fn for_input_quads(
        &self,
        corner: [u32; 3],
        first_group: u32,
        task: u32,
        mut copy: impl FnMut(Quad),
    ) {
        let Params { size: [width, height], channels, group_channels, .. } = self.common;
        let (band, column) = self.columns.div_rem(task);
        let (across, in_pixel) = self.pixel_quads.div_rem(column * self.copy_quads[0]);
        let [x, top, first_image] = self.common.window_at(corner);
        let (x, channel) = (x.wrapping_add(across), first_group * group_channels + 4 * in_pixel);
        let (rows, row_pitch) =
            (self.patch_height.get(), self.patch_width.get() * self.pixel_pitch);
        let first = self.patch() + across * self.pixel_pitch + in_pixel * Self::QUAD_BYTES;
        let row_elements = u64::from(width) * u64::from(channels);
        rolled(self.tile_images, |later| {
            let (image, mut down) = (first_image + later, band);
            let has_column = (x < width) & (image < self.images) & (channel < channels);
            // The first rows may lie above the image.
            let row =
                i64::from(image.wrapping_mul(height)) + i64::from(top as i32) + i64::from(band);
            let in_row = u64::from(x) * u64::from(channels) + u64::from(channel);
            let mut element = (row as u64).wrapping_mul(row_elements).wrapping_add(in_row);
            while down < rows {
                let count = self.quad_count(0, has_column & (top.wrapping_add(down) < height));
                copy(Quad { offset: first + (later * rows + down) * row_pitch, element, count });
                down += self.bands;
                element = element.wrapping_add(row_elements * u64::from(self.bands));
            }
        });
    }

    /// The weights' quad of this `index`. If quads are `WHOLE`, a filter's lie as they do in the weights.
    #[inline(always)]
    pub fn weight_quad<const WHOLE: bool>(&self, first_filter: u32, index: u32) -> Quad {
        let (number, quad) = self.filter_quads.div_rem(index);
        let ((tap, in_tap), filter) = (self.common.per_tap.div_rem(quad), first_filter + number);
        let in_filter =
            if WHOLE { 4 * quad } else { tap * self.common.group_channels + 4 * in_tap };
        let exists = (in_filter < self.common.depth) & (filter < self.common.output.filters);
        // A lane has one pair of each eight rows.
        let interleaved = number % 8 / 2 * 8 + number / 8 * 2 + number % 2;
        let row = if self.is_interleaved != 0 { interleaved } else { number };
        Quad {
            offset: self.weights + row * self.filter_pitch + quad * Self::QUAD_BYTES,
            element: u64::from(filter) * u64::from(self.common.depth) + u64::from(in_filter),
            count: self.quad_count(if WHOLE { 0 } else { in_tap }, exists),
        }
    }
}
