//! Attention with `wgmma` and TMA: a persistent, warp-specialised kernel.
//!
//! The last warpgroup is the producer. One of its warps claims work tiles and loads K, one loads V,
//! one loads Q, and one checks the tables. Each other warpgroup is a consumer, and computes 64 rows.
//!
//! A kernel that *gathers* serves what TMA cannot load: see [`gather`] and [`logits`].
//!
//! The contract of every unsafe function: the launch is that of a checked plan for this tiling, and
//! the whole warp calls it, or for a consumer the whole warpgroup.

mod consumer;
mod gather;
mod logits;
mod producer;

use core::ops::Range;

use cuda_std::thread;

use super::work_tile::GpuReader;
use super::{HopperMemory, HopperParams, Params, Tiling};
use crate::WARP_LANES;
use crate::common::tile::{CHUNK_BYTES, ROW_BYTES, TENSOR_MAP_BYTES, WARP_ROWS, WARPGROUP_ROWS};
use crate::cuda::arithmetic::optimisation_barrier;
use crate::cuda::pipeline::Pipeline;
use crate::cuda::{pdl, registers, shared, tma, warp};

const MESSAGE_STAGES: u32 = 2;
const MESSAGE_BYTES: u32 = 8;

/// `S` and `O` are a consumer's registers of scores and of output.
struct Block<
    'a,
    const BF16: bool,
    const GATHERS: bool,
    const ROWS: u32,
    const S: usize,
    const O: usize,
    const DIM: u32,
> {
    params: &'a Params,
    reader: GpuReader,
    maps: u64,
    /// A constant, which is set if the kernel serves only bounded weights.
    is_only_bounded: bool,
    keys: Pipeline,
    values: Pipeline,
    queries: Pipeline,
    /// Each holds a work tile's number and its count of key tiles.
    messages: Pipeline,
    /// Where a tile of V arrives if it has rows to clean.
    cleaning: Pipeline,
}

macro_rules! kernel {
    ($name:ident, $gathers:literal, $bounded:literal) => {
        /// # Safety
        /// The launch is that of a checked plan for this tiling.
        #[inline(always)]
        pub unsafe fn $name<
            const BF16: bool,
            const ROWS: u32,
            const S: usize,
            const O: usize,
            const DIM: u32,
        >(
            params: &HopperParams,
            addresses: [u64; 2],
        ) {
            // SAFETY: the same contract.
            unsafe { Block::<BF16, $gathers, ROWS, S, O, DIM>::run(params, addresses, $bounded) }
        }
    };
}

kernel!(run_mapped, false, false);
kernel!(run_bounded, false, true);
kernel!(run_gathering, true, false);

/// Zeroes the rows of a tile of V, from `key`, that are not `used`. Of `warps`, this is number `warp`.
///
/// # Safety
/// The tile has arrived, and nothing else reads it.
#[inline(always)]
pub unsafe fn clean(
    tile: u32,
    [rows, atoms]: [u32; 2],
    key: u32,
    used: Range<u32>,
    (warp, warps): (u32, u32),
) {
    let mut offset = (warp * WARP_LANES + warp::opaque_lane()) * CHUNK_BYTES;
    while offset < optimisation_barrier(rows * ROW_BYTES) {
        if !used.contains(&(key + offset / ROW_BYTES)) {
            for atom in 0..atoms {
                // SAFETY: the same contract.
                unsafe { shared::store_chunk(tile + atom * rows * ROW_BYTES + offset, [0; 4]) };
            }
        }
        offset += warps * WARP_LANES * CHUNK_BYTES;
    }
}

impl<
    const BF16: bool,
    const GATHERS: bool,
    const ROWS: u32,
    const S: usize,
    const O: usize,
    const DIM: u32,
> Block<'_, BF16, GATHERS, ROWS, S, O, DIM>
{
    const KEYS: u32 = 2 * S as u32;
    const TILING: Tiling =
        Tiling { dim: DIM, value_dim: 2 * O as u32, rows: ROWS, keys: Self::KEYS };
    const MEMORY: HopperMemory = Self::TILING.hopper_memory(GATHERS);
    const CONSUMERS: u32 = ROWS / WARPGROUP_ROWS;
    const CONSUMER_WARPS: u32 = ROWS / WARP_ROWS;

    #[inline(always)]
    unsafe fn run(params: &HopperParams, [maps, own_tables]: [u64; 2], is_only_bounded: bool) {
        let HopperMemory { stages, barriers, .. } = Self::MEMORY;
        let pipeline =
            |index: usize, stages| Pipeline::new(shared::base() + barriers[index], stages);
        // SAFETY: the module's contract.
        unsafe {
            let block = Block::<BF16, GATHERS, ROWS, S, O, DIM> {
                params: &params.common,
                reader: GpuReader::new(own_tables).opaque(GATHERS),
                maps,
                is_only_bounded,
                keys: pipeline(0, stages),
                values: pipeline(1, stages),
                queries: pipeline(2, 1),
                messages: pipeline(3, MESSAGE_STAGES),
                cleaning: pipeline(4, 1),
            };
            // 1. Prologue: initialise the pipelines, while the kernel before still runs (PDL).
            block.set_up();
            // 2. Split into the producer and the consumers, whose steps have their own files.
            block.take_role();
        }
    }

    #[inline(always)]
    unsafe fn set_up(&self) {
        let thread = thread::thread_idx_x();
        // SAFETY: each barrier is set up by one thread, before the block's barrier.
        unsafe {
            if thread == 0 {
                let maps = if GATHERS { 1 } else { 3 };
                (0..maps).for_each(|map| tma::prefetch(self.maps + map * TENSOR_MAP_BYTES));
                let key_releases = Self::CONSUMER_WARPS * self.key_readers();
                if GATHERS {
                    // Two warps fill each stage, and a stage of K also waits for its mask.
                    self.keys.init_for::<3>(key_releases);
                    self.values.init_for::<2>(Self::CONSUMER_WARPS);
                } else {
                    self.keys.init(key_releases);
                    self.values.init(Self::CONSUMER_WARPS);
                }
                self.queries.init(Self::CONSUMER_WARPS);
                let last_listens = GATHERS || self.params.has_tables_to_check();
                self.messages.init(Self::CONSUMER_WARPS + 2 + u32::from(last_listens));
                self.verdict().0.init(Self::CONSUMER_WARPS);
                self.cleaning.init(1);
                tma::fence();
            }
        }
        thread::sync_threads();
        // The first work tile misses in the instruction and constant caches. So unless it comes
        // from a table, each role finds it first, and waits just before it touches global memory.
        if GATHERS || self.params.work_tiles_read_tables() {
            pdl::follow_earlier_kernels();
        }
    }

    #[inline(always)]
    unsafe fn take_role(self) {
        // SAFETY: the module's contract. The registers add up to at most the SM's 65,536.
        unsafe {
            let warp = warp::uniform(warp::index_in_block());
            if warp < Self::CONSUMER_WARPS {
                match Self::CONSUMERS {
                    1 => {}
                    2 if GATHERS => registers::grow::<224>(),
                    2 => registers::grow::<232>(),
                    _ => registers::grow::<160>(),
                }
                self.consume(warp);
            } else {
                match Self::CONSUMERS {
                    1 => {}
                    2 if GATHERS => registers::shrink::<56>(),
                    2 => registers::shrink::<40>(),
                    _ => registers::shrink::<32>(),
                }
                match warp - Self::CONSUMER_WARPS {
                    own if GATHERS => self.gather(own),
                    0 => self.claim_work_and_load_keys(),
                    1 => self.load_values(),
                    2 => self.load_queries(),
                    _ => self.check_tables(),
                }
            }
        }
    }

    #[inline(always)]
    fn is_fp8(&self) -> bool {
        GATHERS && !BF16 && self.params.fp8 != 0
    }

    #[inline(always)]
    fn has_bias(&self) -> bool {
        GATHERS && self.params.bias.address != 0
    }

    /// Whether the tiles that a dense mask hides are left out. The consumers then cannot tell which
    /// keys they have, which they must know to add a bias.
    #[inline(always)]
    fn skips_tiles(&self) -> bool {
        self.params.is_dense() && !self.has_bias()
    }

    /// The lanes that release a stage of K. Each reads a dense mask's bits there for itself.
    #[inline(always)]
    fn key_readers(&self) -> u32 {
        if self.params.is_dense() { crate::WARP_LANES } else { 1 }
    }

    #[inline(always)]
    fn message(&self) -> u32 {
        shared::base() + Self::MEMORY.messages + self.messages.stage * MESSAGE_BYTES
    }

    /// For the work tile that was received last: the pipeline and the address of a u32 that says
    /// whether its tables are wrong. It keeps step with the messages, and so takes no register.
    #[inline(always)]
    fn verdict(&self) -> (Pipeline, u32) {
        let pipeline = self.messages.behind(shared::base() + Self::MEMORY.barriers[5]);
        (pipeline, shared::base() + Self::MEMORY.verdicts + 4 * pipeline.stage)
    }

    /// The next work tile's number and its count of key tiles, unless all work tiles have been claimed.
    #[inline(always)]
    unsafe fn receive(&mut self) -> Option<(u32, u32)> {
        // SAFETY: the module's contract.
        let [number, tiles] = unsafe {
            self.messages.wait_until_full();
            let regs =
                [0, 4].map(|offset| warp::uniform(shared::load_u32(self.message() + offset)));
            warp::sync();
            self.messages.release();
            regs
        };
        self.messages.advance();
        (number != u32::MAX).then_some((number, tiles))
    }
}
