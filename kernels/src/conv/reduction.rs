//! Split-K on Hopper: the blocks of a cluster add up their accumulators, in the order of their ranks.
//!
//! They take half sub-tiles, called shares, in turn. Each block sends its partial sums of a share
//! to the share's owner by a bulk copy, which needs no fence across the cluster. The owner reads
//! its own where it staged them.

use core::array;

use cuda_std::thread;

use super::epilogue::{SUBTILE_ACCUMULATORS, SUBTILE_FILTERS, join, share_of_subtile, stage};
use super::{Output, Tiling};
use crate::WARP_LANES;
use crate::common::divisor::Divisor;
use crate::common::tile::{STAGING_BYTES, WARP_ROWS};
use crate::cuda::arithmetic::optimisation_barrier;
use crate::cuda::pipeline::Pipeline;
use crate::cuda::{cluster, named_barrier, shared, tma, warp};

const SHARE_BYTES: u32 = STAGING_BYTES / 2;
/// Barrier 0 is the whole block's.
const CONSUMERS_BARRIER: u32 = 1;

/// Each consumer warp calls [`add_up`](Self::add_up), and the producer [`stand_by`](Self::stand_by).
pub struct Reduction {
    pub tiling: Tiling,
    pub splits: Divisor,
    pub rank: u32,
}

impl Reduction {
    /// Its full barrier counts the shares that arrive.
    #[inline(always)]
    pub fn inbox() -> Pipeline {
        Pipeline::new(shared::base() + Tiling::BARRIER_BYTES / 2, 1)
    }

    #[inline(always)]
    fn rounds(&self) -> u32 {
        self.tiling.filters / self.tiling.round_filters()
    }

    /// # Safety
    /// The rest of the cluster takes part.
    #[inline(always)]
    pub unsafe fn stand_by(&self) {
        // SAFETY: the same contract.
        (0..=self.rounds()).for_each(|_| unsafe { cluster::sync() });
    }

    /// # Safety
    /// The rest of the cluster takes part, the inbox is initialised and published, this warp's
    /// products have ended, and the output is at `address`.
    #[inline(always)]
    pub unsafe fn add_up<const ACC: usize>(
        &self,
        acc: &[f32; ACC],
        output: &Output,
        address: u64,
        pixel_of: impl Fn(u32) -> u32,
        first_filter: u32,
    ) {
        let (warps, subtiles) =
            (self.tiling.pixels / WARP_ROWS, self.tiling.round_filters() / SUBTILE_FILTERS);
        let (warp, splits, per_warp) = (warp::index_in_block(), self.splits.get(), 2 * subtiles);
        let (outgoing, shares) = (shared::base() + Tiling::BARRIER_BYTES, warps * per_warp);
        let (incoming, mut inbox) = (outgoing + shares * SHARE_BYTES, Self::inbox());
        let owned = self.splits.div_rem(shares + splits - 1 - self.rank).0;
        // SAFETY: the same contract. Past a round's barriers, nothing else uses either buffer.
        unsafe {
            cluster::arrive();
            let _: [(); 2] = array::from_fn(|round| {
                if round as u32 >= self.rounds() {
                    return;
                }
                cluster::wait();
                if round != 0 {
                    named_barrier::sync(CONSUMERS_BARRIER, warps * WARP_LANES);
                }
                if thread::thread_idx_x() == 0 {
                    inbox.fill(owned * (splits - 1) * SHARE_BYTES);
                }
                let _: [(); 4] = array::from_fn(|subtile| {
                    if subtile < ACC / SUBTILE_ACCUMULATORS {
                        stage(
                            acc,
                            4 * round + subtile,
                            outgoing + (warp * subtiles + subtile as u32) * STAGING_BYTES,
                        );
                    }
                });
                tma::fence();
                warp::sync();
                let share = warp * per_warp + warp::lane();
                let owner = self.splits.div_rem(share).1;
                if (warp::lane() < per_warp) & (owner != self.rank) {
                    let places = [
                        outgoing + share * SHARE_BYTES,
                        incoming + (share - owner + self.rank) * SHARE_BYTES,
                    ];
                    cluster::copy_to_block(owner, places, SHARE_BYTES, inbox.full());
                }
                warp::sync();
                named_barrier::sync(CONSUMERS_BARRIER, warps * WARP_LANES);
                inbox.wait_until_full();
                inbox.advance();

                let mut first = warp * splits;
                while first + self.rank < shares {
                    let ((row, column, chunks), mut sums) = (share_of_subtile(0), [0.0; 8]);
                    for rank in 0..splits {
                        let buffer = if rank == self.rank { outgoing } else { incoming };
                        let at = buffer + (first + rank) * SHARE_BYTES;
                        let part = join(chunks.map(|chunk| shared::load_chunk(at + chunk)));
                        sums = array::from_fn(|index| sums[index] + part[index]);
                    }
                    let share = first + self.rank;
                    let pixel = pixel_of(share / per_warp * WARP_ROWS + share % 2 * 8 + row);
                    let subtile = round as u32 * subtiles + share % per_warp / 2;
                    let filter =
                        optimisation_barrier(first_filter + subtile * SUBTILE_FILTERS + column);
                    output.finish(address, pixel, filter, sums);
                    first += warps * splits;
                }
                tma::fence();
                cluster::arrive();
            });
            // No block may end while its copies are under way.
            cluster::wait();
        }
    }
}
