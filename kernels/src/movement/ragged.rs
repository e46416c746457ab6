//! Runs with a size each. A running total of their segments maps a segment back to its run.

use bytemuck::{Pod, Zeroable};

use super::{Run, Runs, Tables, Tiling};
use crate::WARP_LANES;
use crate::common::table::Table;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Ragged {
    pub src: Table,
    pub dst: Table,
    pub sizes: Table,
    /// For each run, the segments in it and in all before it, as 32-bit values.
    pub ends: Table,
    pub tiling: Tiling,
    /// At least 1.
    pub runs: u32,
    pub padding: u32,
}

impl Ragged {
    /// Fixed, so that the totals can be made before anything is known about the sizes.
    pub const SEGMENT_VECTORS: u32 = 64;

    #[inline(always)]
    pub const fn segments_in(bytes: u64) -> u64 {
        Run::segment_count(bytes, Self::SEGMENT_VECTORS)
    }
}

impl<T: Tables> Runs<T> for Ragged {
    #[inline(always)]
    fn tiling(&self) -> &Tiling {
        &self.tiling
    }

    #[inline(always)]
    fn segment_count(&self, tables: &T) -> u32 {
        tables.read_u32(self.ends, self.runs - 1)
    }

    #[inline(always)]
    fn locate(&self, tables: &T, segment: u32) -> (Run, u32) {
        let (mut low, mut high, mut start) = (0, self.runs - 1, 0);
        while low < high {
            let middle = (low + high) / 2;
            let end = tables.read_u32(self.ends, middle);
            if end <= segment {
                (low, start) = (middle + 1, end);
            } else {
                high = middle;
            }
        }
        let run = Run {
            src: tables.read_u64(self.src, low),
            dst: tables.read_u64(self.dst, low),
            bytes: tables.read_u64(self.sizes, low),
        };
        (run, segment - start)
    }
}

/// Makes [`Ragged::ends`] from sizes on the device, in two launches: one totals each group of
/// runs, the next writes the running totals.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Scan {
    pub sizes: Table,
    pub group_totals: Table,
    pub ends: Table,
    pub runs: u32,
    /// 0 in the first launch, 1 in the second.
    pub pass: u32,
}

/// What [`Scan`] needs from the lane that runs it.
pub trait ScanLane: Tables {
    fn index(&self) -> u32;
    /// Sums `value(lane)` over this lane and those before it, and over all lanes.
    fn prefix_sum(&self, value: impl Fn(u32) -> u32) -> (u32, u32);
    fn write_u32(&self, table: Table, index: u32, value: u32);
}

impl Scan {
    /// Runs handled by one warp.
    pub const GROUP_RUNS: u32 = 256;

    /// One lane's share of the groups that fall to warp `warp` out of `warps`.
    #[inline(always)]
    pub fn scan(&self, lane: &impl ScanLane, (warp, warps): (u32, u32)) {
        let mut group = warp;
        while group * Self::GROUP_RUNS < self.runs {
            self.scan_group(lane, group);
            group += warps;
        }
    }

    #[inline(always)]
    fn scan_group(&self, lane: &impl ScanLane, group: u32) {
        let (_, mut total) = lane.prefix_sum(|index| {
            let (mut earlier, mut sum) = (index, 0);
            while earlier < group * self.pass {
                sum += lane.read_u32(self.group_totals, earlier);
                earlier += WARP_LANES;
            }
            sum
        });
        for row in 0..Self::GROUP_RUNS / WARP_LANES {
            let first = group * Self::GROUP_RUNS + row * WARP_LANES;
            let (up_to_here, in_row) = lane.prefix_sum(|index| match first + index {
                run if run < self.runs => {
                    Ragged::segments_in(lane.read_u64(self.sizes, run)) as u32
                }
                _ => 0,
            });
            if self.pass == 1 && first + lane.index() < self.runs {
                lane.write_u32(self.ends, first + lane.index(), total + up_to_here);
            }
            total += in_row;
        }
        if self.pass == 0 && lane.index() == 0 {
            lane.write_u32(self.group_totals, group, total);
        }
    }
}

#[cfg(test)]
mod tests {
    extern crate std;

    use std::cell::OnceCell;
    use std::vec::Vec;

    use super::*;
    use crate::common::fault::Fault;

    const GROUP_TOTALS: Table = Table::foreign(1);
    const ENDS: Table = Table::foreign(2);

    /// Panics on an entry that is outside its table, written twice, or read before it is written.
    struct StrictLane<'a> {
        index: u32,
        sizes: &'a [u64],
        group_totals: &'a [OnceCell<u32>],
        ends: &'a [OnceCell<u32>],
    }

    impl StrictLane<'_> {
        fn entry(&self, table: Table, index: u32) -> &OnceCell<u32> {
            &(if table == ENDS { self.ends } else { self.group_totals })[index as usize]
        }
    }

    impl Tables for StrictLane<'_> {
        fn read_u64(&self, _: Table, index: u32) -> u64 {
            self.sizes[index as usize]
        }

        fn read_u64_pair(&self, _: Table, _: u32) -> [u64; 2] {
            panic!("a scan has no table of pairs")
        }

        fn read_u32(&self, table: Table, index: u32) -> u32 {
            *self.entry(table, index).get().expect("read before it was written")
        }

        fn compare_and_swap(&self, _: u64, _: u32, _: u32) -> u32 {
            unreachable!()
        }

        fn report(&self, _: Fault) {
            panic!("a scan has no ids")
        }
    }

    impl ScanLane for StrictLane<'_> {
        fn index(&self) -> u32 {
            self.index
        }

        fn prefix_sum(&self, value: impl Fn(u32) -> u32) -> (u32, u32) {
            ((0..=self.index).map(&value).sum(), (0..WARP_LANES).map(&value).sum())
        }

        fn write_u32(&self, table: Table, index: u32, value: u32) {
            self.entry(table, index).set(value).expect("a second write would race on a GPU");
        }
    }

    #[test]
    fn a_scan_writes_each_total_once_and_nothing_else() {
        const WARPS: u32 = 3;
        for runs in [1, 255, 256, 257, 1024, 34 * Scan::GROUP_RUNS] {
            let sizes = Vec::from_iter((0..runs).map(|run| u64::from(run * 977 % 5000)));
            let [group_totals, ends] = [runs.div_ceil(Scan::GROUP_RUNS), runs]
                .map(|count| Vec::from_iter((0..count).map(|_| OnceCell::new())));
            for pass in 0..2 {
                let scan =
                    Scan { group_totals: GROUP_TOTALS, ends: ENDS, runs, pass, ..Scan::zeroed() };
                for thread in 0..WARPS * WARP_LANES {
                    let (warp, index) = (thread / WARP_LANES, thread % WARP_LANES);
                    let lane = StrictLane {
                        index,
                        sizes: &sizes,
                        group_totals: &group_totals,
                        ends: &ends,
                    };
                    scan.scan(&lane, (warp, WARPS));
                }
            }
            let mut total = 0;
            for (&bytes, end) in sizes.iter().zip(&ends) {
                total += Ragged::segments_in(bytes) as u32;
                assert_eq!(end.get(), Some(&total), "{runs} runs");
            }
        }
    }
}
