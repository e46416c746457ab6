//! Implicit GEMM with `wgmma` and TMA: a persistent, warp-specialised kernel. Each
//! warpgroup is a consumer with 64 pixels, and the warps after them are the producer. One thread cannot
//! issue loads as fast as a small tile uses them, so two warps then take steps in turn.
//!
//! Under split-K a cluster has one tile.
//!
//! The contract of every unsafe function: the launch is that of a checked plan for this tiling.

use core::ops::Range;

use cuda_std::thread;

use super::reduction::Reduction;
use super::{Corner, HopperParams, Output, Tiling, Walk};
use crate::common::element::BF16;
use crate::common::tile::{Descriptor, ROW_BYTES, TENSOR_MAP_BYTES, WARP_ROWS, WARPGROUP_ROWS};
use crate::cuda::arithmetic::optimisation_barrier;
use crate::cuda::pipeline::Pipeline;
use crate::cuda::{bulk, cluster, pdl, shared, tma, warp, wgmma};

pub struct Block<'a, const INPUT: u32, const PIXELS: u32, const DEPTH: u32, const ACC: usize> {
    params: &'a HopperParams,
    pipeline: Pipeline,
    steps: Range<u32>,
    /// The loads of the input for this block's earlier tiles.
    loads: u32,
    warp: u32,
}

impl<const INPUT: u32, const PIXELS: u32, const DEPTH: u32, const ACC: usize>
    Block<'_, INPUT, PIXELS, DEPTH, ACC>
{
    const FILTERS: u32 = 2 * ACC as u32;
    const TILING: Tiling = Tiling { pixels: PIXELS, filters: Self::FILTERS, depth: DEPTH };
    const CONSUMER_WARPS: u32 = PIXELS / WARP_ROWS;
    const WARPGROUPS: u32 = PIXELS / WARPGROUP_ROWS;

    #[inline(always)]
    pub unsafe fn run(all: &HopperParams, [maps, own_tables]: [u64; 2]) {
        let params = &all.common;
        let (mut tile, rank) = params.splits.div_rem(thread::block_idx_x());
        let (pipeline, is_split) =
            (Pipeline::new(shared::base(), all.stages), params.splits.get() > 1);
        let reduction = Reduction { tiling: Self::TILING, splits: params.splits, rank };
        // SAFETY: the module's contract; every thread of a cluster meets at each of its barriers.
        unsafe {
            // 1. Prologue: initialise the pipeline. Each side waits for the kernel before (PDL) as late as it can.
            if thread::thread_idx_x() == 0 {
                (0..2 + u64::from(all.has_output_map))
                    .for_each(|map| tma::prefetch(maps + map * TENSOR_MAP_BYTES));
                pipeline.init(Self::CONSUMER_WARPS);
                Reduction::inbox().init(1);
                tma::fence();
                cluster::publish_barriers();
            }
            let warp = warp::uniform(warp::index_in_block());
            let (loads, per_load) = (params.steps_of(rank), all.load_taps[0] * all.load_taps[1]);
            let mut block = Block::<INPUT, PIXELS, DEPTH, ACC> {
                params: all,
                pipeline,
                steps: loads.start * per_load..loads.end * per_load,
                loads: 0,
                warp,
            };
            thread::sync_threads();

            if warp >= Self::CONSUMER_WARPS {
                // 2. Producer: load the pixels and filters of each K step.
                let mut step = block.steps.start + warp - Self::CONSUMER_WARPS;
                block.pipeline.skip(warp - Self::CONSUMER_WARPS);
                while tile < params.tiles {
                    step = block.load(maps, tile, step);
                    block.loads += loads.end - loads.start;
                    tile += thread::grid_dim_x();
                }
                if is_split {
                    // The next launch waits for every warp's leave, and this one may have had no step.
                    pdl::follow_earlier_kernels();
                    reduction.stand_by();
                }
            } else {
                let address = params.output.memory.address(own_tables);
                pdl::follow_earlier_kernels();
                while tile < params.tiles {
                    // 3. Consumers: the main loop over K.
                    let acc = block.multiply();
                    // 4. Epilogue: split-K's reduction, then bias, ReLU, conversion and stores.
                    let corner = params.corner(Self::TILING, tile);
                    let output = Output { filters: corner.end_filter, ..params.output };
                    if is_split {
                        reduction.add_up(
                            &acc,
                            &output,
                            address,
                            |row| all.pixel(corner.pixel + row),
                            corner.filter,
                        );
                        break;
                    }
                    block.store(&acc, &output, [address, maps + 2 * TENSOR_MAP_BYTES], corner);
                    block.loads += loads.end - loads.start;
                    tile += thread::grid_dim_x();
                }
                bulk::wait_until_stores_have_read();
            }
        }
    }

    /// Loads this warp's steps of a tile from `step`, and returns its first in the next tile.
    #[inline(always)]
    unsafe fn load(&mut self, maps: u64, tile: u32, mut step: u32) -> u32 {
        let (all, params, corner) =
            (self.params, &self.params.common, self.params.common.corner(Self::TILING, tile));
        // Each of the first lanes loads for a warpgroup. Under im2col, the first loads for all.
        let (lane, has_halo) = (warp::lane(), all.has_halo != 0);
        let place = if has_halo {
            all.in_square(corner.pixel + lane * WARPGROUP_ROWS)
        } else {
            params.output.locate(corner.pixel)
        };
        let ([x, y, image], first_part) =
            (params.window_at(place), all.taps.div_rem(self.steps.start).0);
        while step < self.steps.end {
            let ((part, tap), full) = (all.taps.div_rem(step), self.pipeline.full());
            // A halo has two buffers. There are so few stages that this one's last readers are done.
            let buffer =
                if has_halo { (self.loads + part - first_part) % 2 } else { self.pipeline.stage };
            let pixels = shared::base() + all.buffer(Self::TILING, buffer, lane);
            let filters = shared::base() + all.stage(Self::TILING, self.pipeline.stage);
            let window = [corner.channel + part * DEPTH, x, y, image].map(optimisation_barrier);
            let (map, place) = (maps + TENSOR_MAP_BYTES, [part * DEPTH, tap, corner.filter, 0]);
            let (reach, has_input) =
                (params.reach(tap).map(optimisation_barrier), !has_halo | (tap == 0));
            let bytes = Self::FILTERS * ROW_BYTES
                + u32::from(has_input) * Self::WARPGROUPS * all.load_bytes;
            // SAFETY: the module's contract. With a stage for each warp, none is two phases ahead.
            unsafe {
                self.pipeline.wait_until_empty();
                pdl::follow_earlier_kernels();
                if has_halo & has_input & (lane < Self::WARPGROUPS) {
                    tma::load_box(pixels, maps, window, full);
                }
                if lane == 0 {
                    self.pipeline.fill(bytes);
                    if !has_halo {
                        tma::load_tap(pixels, maps, window, reach, full);
                    }
                    tma::load_box(filters, map, place, full);
                }
                warp::sync();
            }
            self.pipeline.skip(all.producers);
            step += all.producers;
        }
        step - (self.steps.end - self.steps.start)
    }

    /// Each step's products run while the one before is awaited and its stage released. A small
    /// tile's products are so short that every instruction of this loop counts.
    #[inline(always)]
    unsafe fn multiply(&mut self) -> [f32; ACC] {
        let (all, mut acc, pitch) = (self.params, [0.0; ACC], self.params.operand_pitch());
        let first_buffer =
            Descriptor::new(shared::base() + all.buffer(Self::TILING, 0, self.warp / 4), PIXELS);
        let first_stage =
            Descriptor::new(shared::base() + all.stage(Self::TILING, 0), Self::FILTERS);
        let mut left = Walk::new(
            all,
            first_buffer,
            Self::WARPGROUPS,
            if all.has_halo != 0 { self.loads % 2 } else { self.pipeline.stage },
        );
        let (mut previous, mut releasers, mut steps) =
            (self.pipeline, 0, self.steps.end - self.steps.start);
        // SAFETY: the module's contract, and the block has at least one step.
        unsafe {
            // If this loop might not run at all, ptxas would serialise the products.
            loop {
                let right = first_stage.offset(self.pipeline.stage * Self::FILTERS * ROW_BYTES);
                self.pipeline.wait_until_full();
                wgmma::begin(&mut acc);
                for part in 0..DEPTH / 16 {
                    let (left, right) = (
                        (left.operand.columns(PIXELS, part), pitch),
                        right.columns(Self::FILTERS, part),
                    );
                    match INPUT {
                        BF16 => wgmma::multiply_pitched::<true, ACC>(&mut acc, left, right, true),
                        _ => wgmma::multiply_pitched::<false, ACC>(&mut acc, left, right, true),
                    }
                }
                wgmma::commit();
                left.advance();
                wgmma::wait::<1>();
                previous.release_by(releasers);
                (previous, releasers, steps) = (self.pipeline, 1, steps - 1);
                self.pipeline.advance();
                if steps == 0 {
                    break;
                }
            }
            wgmma::wait::<0>();
            wgmma::fence_operand(&mut acc);
            previous.release();
        }
        acc
    }

    #[inline(always)]
    unsafe fn store(
        &self,
        acc: &[f32; ACC],
        output: &Output,
        [address, map]: [u64; 2],
        corner: Corner,
    ) {
        let staging = shared::base()
            + Tiling::BARRIER_BYTES
            + self.warp * Self::TILING.hopper_staging_bytes();
        let (all, first_row) = (self.params, corner.pixel + self.warp * WARP_ROWS);
        let [x, y, image] =
            if all.has_halo != 0 { all.in_square(first_row) } else { [first_row, 0, 0] };
        let (place, pixel_of) = ([corner.filter, x, y, image], |row| all.pixel(first_row + row));
        // SAFETY: the module's contract.
        unsafe {
            match (all.has_output_map != 0, output.activates()) {
                (true, false) => {
                    output.epilogue_16_bit::<INPUT, false, ACC>(acc, map, place, staging)
                }
                (true, true) => {
                    output.epilogue_16_bit::<INPUT, true, ACC>(acc, map, place, staging)
                }
                (false, _) => {
                    output.epilogue(acc, address, pixel_of, [corner.filter, Self::FILTERS], staging)
                }
            }
        }
    }
}
