//! The outer loop of the movement kernels: which tasks a warp takes. The GPU and the simulated
//! driver both run this code.

use super::mover::{move_direct, move_task};
use super::{Lane, Runs, Segment, Tables, Tiling};
use crate::WARP_LANES;

/// A warp of a launch, seen through one of its lanes at a time.
pub trait Warp: Lane {
    /// Its number, and the number of warps in the grid.
    fn place(&self) -> (u32, u32);
    /// Lets every lane do `work`. On a GPU they do it side by side, so each thread calls it once.
    fn each_lane(&mut self, work: impl FnMut(&mut Self));
    fn set_segment(&mut self, segment: Segment);
    /// Finds the warp's buffer in shared memory, and sets up its barrier.
    fn init_buffer(&mut self, tiling: &Tiling);
    /// In place of a buffer, gives the warp `bytes` of shared memory for a tile of elements.
    fn init_tile(&mut self, bytes: u32);
    fn load_from_tile<const BITS: u32>(&mut self, offset: u32, active: bool) -> u32;
    fn store_in_tile<const BITS: u32>(&mut self, offset: u32, value: u32, active: bool);
    /// Orders the lanes' earlier accesses to the tile before their later ones. The whole warp calls it.
    fn sync(&mut self);

    #[inline(always)]
    fn find_collisions<T: Tables>(&mut self, tables: &T, runs: &impl Runs<T>) {
        if let Some(collisions) = runs.collisions().filter(|collisions| collisions.entries != 0) {
            self.each_lane(|lane| {
                let (warp, warps) = lane.place();
                collisions.find(tables, (warp * WARP_LANES + lane.index(), warps * WARP_LANES));
            });
        }
    }

    /// Lets the grid's threads take `count` items: one each or, if it `LOOPS`, in turns. What the
    /// compiler hoists out of a loop takes registers and delays the first round.
    #[inline(always)]
    fn each_item<const LOOPS: bool>(&mut self, count: u32, mut work: impl FnMut(&mut Self, u32)) {
        self.each_lane(|lane| {
            let (warp, warps) = lane.place();
            let mut item = warp * WARP_LANES + lane.index();
            while item < count {
                work(lane, item);
                item = if LOOPS { item + warps * WARP_LANES } else { count };
            }
        });
    }
}

/// Moves this warp's share of `runs`.
#[inline(always)]
pub fn move_runs<T: Tables, W: Warp>(warp: &mut W, tables: &T, runs: &impl Runs<T>) {
    warp.find_collisions(tables, runs);
    let (segments, tiling) = (runs.segment_count(tables), runs.tiling());
    if tiling.is_direct() {
        return warp.each_lane(|lane| {
            let number = lane.place().0 * WARP_LANES + lane.index();
            if number < segments {
                let (run, part) = runs.locate(tables, number);
                lane.set_segment(run.segment(part, 1));
                move_direct(lane);
            }
        });
    }
    warp.init_buffer(tiling);
    let mut tasks = tiling.tasks(segments, warp.place());
    let mut move_from = |first| {
        warp.each_lane(|lane| {
            lane.set_segment(runs.segment(tables, segments, first, lane.index()))
        });
        warp.each_lane(|lane| move_task(lane, tiling));
    };
    // Most warps have one task, which must not wait for all that is hoisted out of the loop.
    if let Some(first) = tasks.next() {
        move_from(first);
        tasks.for_each(move_from);
    }
    // Shared memory goes to another block as soon as this one ends.
    warp.each_lane(W::wait_for_flushes);
}
