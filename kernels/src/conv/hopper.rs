//! Convolution with `wgmma`. The last warp loads, and each warpgroup before it sums 64 pixels.
//!
//! Blocks stay resident and take tile after tile. If the sum is split, a cluster has one tile
//! instead, and adds its blocks' sums through their shared memory in the order of their ranks.
//!
//! The contract of every unsafe function: the launch is that of a checked plan for this tiling.

use core::array;
use core::ops::Range;

use cuda_std::thread;

use super::output::{PATCH_FILTERS, PATCH_SUMS, share_of_patch, stage};
use super::{BF16, HopperParams, Params, Tiling};
use crate::cuda::arithmetic::afresh;
use crate::cuda::ring::Ring;
use crate::cuda::{shared, team, tma, warp, wgmma};
use crate::tile::{
    Descriptor, ROW_BYTES, STAGING_BYTES, TENSOR_MAP_BYTES, WARP_ROWS, WARPGROUP_ROWS,
};

pub struct Block<'a, const INPUT: u32, const PIXELS: u32, const DEPTH: u32, const SUMS: usize> {
    params: &'a Params,
    ring: Ring,
    steps: Range<u32>,
    rank: u32,
    warp: u32,
}

impl<const INPUT: u32, const PIXELS: u32, const DEPTH: u32, const SUMS: usize>
    Block<'_, INPUT, PIXELS, DEPTH, SUMS>
{
    const FILTERS: u32 = 2 * SUMS as u32;
    const TILING: Tiling = Tiling { pixels: PIXELS, filters: Self::FILTERS, depth: DEPTH };
    const CONSUMER_WARPS: u32 = PIXELS / WARP_ROWS;

    #[inline(always)]
    pub unsafe fn run(
        HopperParams { common: params, .. }: &HopperParams,
        [maps, own_words]: [u64; 2],
    ) {
        let ((mut tile, rank), thread) =
            (params.splits.div_rem(thread::block_idx_x()), thread::thread_idx_x());
        let (ring, is_split) = (
            Ring::new(shared::base(), const { Self::TILING.hopper_stages() }),
            params.splits.get() > 1,
        );
        // SAFETY: the module's contract; with a split, every thread meets at each of its barriers.
        unsafe {
            if thread == 0 {
                (0..2).for_each(|map| tma::prefetch(maps + map * TENSOR_MAP_BYTES));
                ring.init(Self::CONSUMER_WARPS);
                tma::fence();
            }
            let warp = warp::uniform(warp::index_in_block());
            let mut block = Block::<INPUT, PIXELS, DEPTH, SUMS> {
                params,
                ring,
                steps: params.steps_of(rank),
                rank,
                warp,
            };
            thread::sync_threads();
            team::follow_earlier_kernels();

            let address = params.output.memory.address(own_words);
            if warp == Self::CONSUMER_WARPS {
                while tile < params.tiles && warp::lane() == 0 {
                    block.load(maps, tile);
                    tile += thread::grid_dim_x();
                }
                warp::sync();
            } else {
                while tile < params.tiles {
                    let sums = block.multiply();
                    if is_split {
                        block.publish(&sums);
                        break;
                    }
                    let ([pixel, filter], staging) =
                        (block.corner(tile), block.first_stage() - (warp + 1) * STAGING_BYTES);
                    let (output, pixel) = (&params.output, pixel + warp * WARP_ROWS);
                    match (output.is_aligned != 0 && output.element == INPUT, output.activates()) {
                        (true, false) => output.drain_halves::<INPUT, false, SUMS>(
                            &sums,
                            address,
                            [pixel, filter],
                            staging,
                        ),
                        (true, true) => output.drain_halves::<INPUT, true, SUMS>(
                            &sums,
                            address,
                            [pixel, filter],
                            staging,
                        ),
                        (false, _) => {
                            output.drain(&sums, address, [pixel, filter, Self::FILTERS], staging)
                        }
                    }
                    tile += thread::grid_dim_x();
                }
            }
            if is_split {
                team::sync_cluster();
                if warp != Self::CONSUMER_WARPS {
                    block.add_up(tile, address);
                }
                // No block may end while another still reads its shared memory.
                team::meet_cluster();
            }
        }
    }

    /// A tile's first pixel and filter.
    #[inline(always)]
    fn corner(&self, tile: u32) -> [u32; 2] {
        let (down, across) = self.params.filter_tiles.div_rem(tile);
        [down * PIXELS, across * Self::FILTERS]
    }

    #[inline(always)]
    fn first_stage(&self) -> u32 {
        shared::base() + Self::TILING.hopper_first_stage()
    }

    /// The addresses of the current stage's pixels and filters.
    #[inline(always)]
    fn operands(&self) -> (u32, u32) {
        let pixels = self.first_stage() + self.ring.stage * Self::TILING.hopper_stage_bytes();
        (pixels, pixels + PIXELS * ROW_BYTES)
    }

    #[inline(always)]
    unsafe fn load(&mut self, maps: u64, tile: u32) {
        let (params, [pixel, filter]) = (self.params, self.corner(tile));
        let [x, y, image] = params.window(pixel);
        for step in self.steps.clone() {
            let ((tap, part), (pixels, filters)) = (params.per_tap.div_rem(step), self.operands());
            // SAFETY: the module's contract.
            unsafe {
                self.ring.wait_until_empty();
                self.ring.fill(Self::TILING.hopper_stage_bytes());
                tma::load_tap(
                    pixels,
                    maps,
                    [part * DEPTH, x, y, image],
                    params.reach(tap),
                    self.ring.full(),
                );
                tma::load_box(
                    filters,
                    maps + TENSOR_MAP_BYTES,
                    [part * DEPTH, tap, filter, 0],
                    self.ring.full(),
                );
            }
            self.ring.advance();
        }
    }

    /// Each step's products run while the one before is awaited and its stage released.
    #[inline(always)]
    unsafe fn multiply(&mut self) -> [f32; SUMS] {
        let (mut sums, mut previous) = ([0.0; SUMS], self.ring);
        // SAFETY: the module's contract, and the block has at least one step.
        unsafe {
            let mut step = self.steps.start;
            // If this loop might not run at all, ptxas would serialise the products.
            loop {
                let (pixels, filters) = self.operands();
                let left =
                    Descriptor::new(pixels + self.warp / 4 * WARPGROUP_ROWS * ROW_BYTES, PIXELS);
                let right = Descriptor::new(filters, Self::FILTERS);
                self.ring.wait_until_full();
                wgmma::begin(&mut sums);
                for part in 0..DEPTH / 16 {
                    let (left, right) =
                        (left.columns(PIXELS, part), right.columns(Self::FILTERS, part));
                    match INPUT {
                        BF16 => wgmma::multiply::<true, SUMS>(&mut sums, left, right, true),
                        _ => wgmma::multiply::<false, SUMS>(&mut sums, left, right, true),
                    }
                }
                wgmma::commit();
                wgmma::wait::<1>();
                if step != self.steps.start {
                    previous.release();
                }
                previous = self.ring;
                self.ring.advance();
                step += 1;
                if step == self.steps.end {
                    break;
                }
            }
            wgmma::wait::<0>();
            wgmma::settle(&mut sums);
            previous.release();
        }
        sums
    }

    /// Where one of this warp's patches of partial sums lies, in every block of the cluster.
    #[inline(always)]
    fn partial(&self, patch: u32) -> u32 {
        self.first_stage() + (patch * Self::CONSUMER_WARPS + self.warp) * STAGING_BYTES
    }

    #[inline(always)]
    unsafe fn publish(&self, sums: &[f32; SUMS]) {
        // SAFETY: the module's contract; after the barrier, no product reads the stages.
        unsafe {
            match Self::CONSUMER_WARPS {
                4 => team::sync::<128>(1),
                _ => team::sync::<256>(1),
            }
            let _: [(); 8] = array::from_fn(|patch| {
                if patch < SUMS / PATCH_SUMS {
                    stage(sums, patch, self.partial(patch as u32))
                }
            });
        }
    }

    /// The blocks take half patches in turn.
    #[inline(always)]
    unsafe fn add_up(&self, tile: u32, address: u64) {
        let (splits, [pixel, filter]) = (self.params.splits, self.corner(tile));
        let mut half = splits.div_rem(self.rank + self.warp).1;
        while half < 2 * Self::FILTERS / PATCH_FILTERS {
            let ((row, column, chunks), patch) = (share_of_patch(half % 2), half / 2);
            // SAFETY: the module's contract, and every block has published its sums.
            unsafe {
                let (mut sums, mut first) = ([0.0; 8], 0);
                while first < splits.get() {
                    let load = |rank: u32, chunk| {
                        team::load_from_block(
                            rank,
                            self.partial(patch) + chunk,
                            rank < splits.get(),
                        )
                    };
                    let parts =
                        [0, 1, 2, 3].map(|next| chunks.map(|chunk| load(first + next, chunk)));
                    sums = array::from_fn(|at| {
                        parts.iter().fold(sums[at], |sum, part| sum + part[at / 4][at % 4])
                    });
                    first += 4;
                }
                let (pixel, filter) = (
                    pixel + self.warp * WARP_ROWS + row,
                    afresh(filter + patch * PATCH_FILTERS + column),
                );
                self.params.output.finish(address, pixel, filter, sums);
            }
            half += splits.get();
        }
    }
}
