//! What the host tells Hopper's conv kernels, and their index arithmetic. Pairs are x, then y.
//!
//! A warpgroup's 64 rows are either consecutive pixels, which im2col loads again for each tap, or a
//! square of 8 by 8. A square is loaded once for all taps, with its halo, and each tap reads it
//! from another start.

use bytemuck::{Pod, Zeroable};

use super::{Params, Tiling};
use crate::common::divisor::Divisor;
use crate::common::tile::{Descriptor, ROW_BYTES, TensorMap, WARPGROUP_ROWS};

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct HopperParams {
    /// The input, the weights as [channel, tap, filter, 1], and perhaps the output.
    pub maps: [TensorMap; 3],
    /// Its `steps` count loads of the input.
    pub common: Params,
    /// A step is one tap of 64 channels, and the taps go fastest.
    pub taps: Divisor,
    /// In an image.
    pub squares: [Divisor; 2],
    pub has_halo: u32,
    /// The taps that one load of the input serves, and its pixels along x.
    pub load_taps: [u32; 2],
    pub load_width: u32,
    /// What a warpgroup's load brings, and the room that it takes.
    pub load_bytes: u32,
    pub load_pitch: u32,
    /// The buffers of the input, and those of the weights.
    pub buffers: u32,
    pub stages: u32,
    pub has_output_map: u32,
    /// The warps that load.
    pub producers: u32,
    pub unused: u32,
}

impl HopperParams {
    pub const SQUARE_SIDE: u32 = 8;

    /// The x, y and image of a row of the GEMM, if the rows are squares.
    #[inline(always)]
    pub fn in_square(&self, row: u32) -> [u32; 3] {
        let (rest, across) = self.squares[0].div_rem(row / WARPGROUP_ROWS);
        let ((image, down), side) = (self.squares[1].div_rem(rest), Self::SQUARE_SIDE);
        [across * side + row % side, down * side + row / side % side, image]
    }

    /// The output pixel of a row of the GEMM, or else one that does not exist.
    #[inline(always)]
    pub fn pixel(&self, row: u32) -> u32 {
        if self.has_halo == 0 { row } else { self.common.output.pixel_at(self.in_square(row)) }
    }

    /// From one eight rows of a warpgroup's operand to the next.
    #[inline(always)]
    pub fn operand_pitch(&self) -> u32 {
        self.load_width * ROW_BYTES
    }

    #[inline(always)]
    pub fn buffer(&self, tiling: Tiling, buffer: u32, warpgroup: u32) -> u32 {
        tiling.hopper_first_buffer()
            + (buffer * (tiling.pixels / WARPGROUP_ROWS) + warpgroup) * self.load_pitch
    }

    #[inline(always)]
    pub fn stage(&self, tiling: Tiling, stage: u32) -> u32 {
        self.buffer(tiling, self.buffers, 0) + stage * tiling.filters * ROW_BYTES
    }
}

/// A warpgroup's left operand, from step to step: along a row of taps, down the rows, and then on to
/// the next buffer. It takes only additions and selections, whose chains are short.
pub struct Walk {
    pub operand: Descriptor,
    buffer: Descriptor,
    /// The taps that are left in this row, and in this buffer; and how many each has.
    left: [u32; 2],
    taps: [u32; 2],
    /// In bytes: from a row's last tap to the next row's first, and from buffer to buffer.
    jumps: [u32; 2],
    /// The first buffer, and the last.
    ends: [Descriptor; 2],
}

impl Walk {
    #[inline(always)]
    pub fn new(params: &HopperParams, first: Descriptor, warpgroups: u32, buffer: u32) -> Self {
        let ([across, down], pitch) = (params.load_taps, warpgroups * params.load_pitch);
        let (buffer, taps) = (first.offset(buffer * pitch), [across, across * down]);
        let jumps = [HopperParams::SQUARE_SIDE * ROW_BYTES, pitch];
        Self {
            operand: buffer,
            buffer,
            left: taps,
            taps,
            jumps,
            ends: [first, first.offset((params.buffers - 1) * pitch)],
        }
    }

    #[inline(always)]
    pub fn advance(&mut self) {
        let (ends_row, ends_buffer) = (self.left[0] == 1, self.left[1] == 1);
        let next = if self.buffer == self.ends[1] {
            self.ends[0]
        } else {
            self.buffer.offset(self.jumps[1])
        };
        let within = if ends_row {
            self.operand.offset(self.jumps[0])
        } else {
            self.operand.offset(ROW_BYTES)
        };
        (self.operand, self.buffer) =
            if ends_buffer { (next, next) } else { (within, self.buffer) };
        self.left[0] = if ends_row { self.taps[0] } else { self.left[0] - 1 };
        self.left[1] = if ends_buffer { self.taps[1] } else { self.left[1] - 1 };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::conv::Output;

    #[test]
    fn a_walk_visits_each_tap_of_each_buffer_in_turn() {
        for ([across, down], buffers) in [([3, 2], 2), ([1, 4], 2), ([1, 1], 5)] {
            let load_width = HopperParams::SQUARE_SIDE + across - 1;
            let params = HopperParams {
                load_taps: [across, down],
                load_width,
                load_pitch: 1 << 14,
                buffers,
                ..Zeroable::zeroed()
            };
            let mut walk = Walk::new(&params, Descriptor(7), 3, 1);
            for step in 0..40 {
                let (load, tap) = (1 + step / (across * down), step % (across * down));
                let row = tap / across * load_width + tap % across;
                assert_eq!(
                    walk.operand,
                    Descriptor(7).offset(load % buffers * (3 << 14) + row * ROW_BYTES)
                );
                walk.advance();
            }
        }
    }

    #[test]
    fn squares_hold_each_pixel_once() {
        extern crate std;
        let output =
            Output { size: [19, 9].map(Divisor::new), pixels: 2 * 19 * 9, ..Zeroable::zeroed() };
        let (common, squares) = (Params { output, ..Zeroable::zeroed() }, [3, 2].map(Divisor::new));
        let params = HopperParams { common, squares, has_halo: 1, ..Zeroable::zeroed() };
        let rows = 0..13 * WARPGROUP_ROWS;
        let mut pixels = std::vec::Vec::from_iter(
            rows.map(|row| params.pixel(row)).filter(|&pixel| pixel < output.pixels),
        );
        pixels.sort_unstable();
        assert!(pixels.into_iter().eq(0..output.pixels));
    }
}
