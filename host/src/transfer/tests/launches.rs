//! The grids and tables of the copy kernels.

use kvferry_kernels::WARP_LANES;
use kvferry_kernels::common::table::Table;
use kvferry_kernels::movement::{MAX_THREADS, Ragged, Run, Scan};

use crate::Side;
use crate::exec::program::Program;
use crate::fixtures::{AMPERE, HOPPER, KIB, MIB, address, params};
use crate::transfer::budget::{Budget, Cut, HostAccess};
use crate::transfer::jobs::pairs::kernel as pair_kernel;
use crate::types::launch::Hardware;
use crate::types::memory_kind::MemoryKinds;

const ON_DEVICE: [MemoryKinds; 2] = [MemoryKinds::DEVICE; 2];

/// Every GPU, direction and cap, with few and many runs of every size.
fn for_all_work(check: impl Fn(Hardware, [MemoryKinds; 2], Option<u32>, [u64; 2])) {
    let (device, pinned) = (MemoryKinds::DEVICE, MemoryKinds::PINNED);
    for hardware in [HOPPER, AMPERE] {
        for kinds in [ON_DEVICE, [pinned, device], [device, pinned]] {
            for cap in [None, Some(1), Some(7), Some(hardware.sms - 1)] {
                for runs in [1, 3, 257, 2048, 64 * KIB] {
                    for run_bytes in [1, 16, 100, 256, KIB, 2 * KIB - 16, 32 * KIB, MIB + 5] {
                        check(hardware, kinds, cap, [runs, run_bytes]);
                    }
                }
            }
        }
    }
}

#[test]
fn every_grid_covers_its_work_and_fits_the_gpu() {
    for_all_work(|hardware, kinds, cap, work @ [runs, run_bytes]| {
        let budget = Budget::new(hardware, cap, kinds);
        let Cut { tiling, run_segments, segments } = budget.cut(runs, run_bytes).unwrap();
        let (grid, case) = (budget.grid(&tiling, segments), (hardware, kinds, cap, work));
        let run_vectors = u64::from(run_segments.get()) * u64::from(tiling.segment_vectors.get());
        assert!(run_vectors >= run_bytes / 16, "{case:?}");
        assert_eq!(u64::from(segments), runs * u64::from(run_segments.get()), "{case:?}");
        assert!(
            grid.threads <= MAX_THREADS && grid.shared_bytes <= hardware.shared_bytes,
            "{case:?}"
        );
        assert!(hardware.has_bulk || !tiling.uses_bulk(), "{case:?}");

        let (tasks, warps) = (segments.div_ceil(tiling.task_segments), grid.threads / WARP_LANES);
        assert!((grid.blocks - 1) * warps < tasks, "a block has no task: {case:?}");
        let has_a_warp_for_each_task = grid.blocks * warps >= tasks;
        let may_loop = budget.max_sms().is_some() && !tiling.is_direct();
        assert!(has_a_warp_for_each_task || may_loop, "{case:?}");
        assert!(cap.is_none_or(|cap| grid.blocks <= cap), "{case:?}");
    });
}

#[test]
fn large_work_fills_the_gpu_but_leaves_most_of_it_free_across_the_link() {
    for_all_work(|hardware, kinds, cap, work @ [runs, run_bytes]| {
        let budget = Budget::new(hardware, cap, kinds);
        let cut = budget.cut(runs, run_bytes).unwrap();
        let (blocks, case) = (budget.grid(&cut.tiling, cut.segments).blocks, (kinds, cap, work));
        match cap {
            _ if runs * run_bytes < 16 * MIB => {}
            Some(cap) => assert!(2 * blocks > cap, "{blocks} blocks for {case:?}"),
            None if kinds == ON_DEVICE => assert!(blocks >= hardware.sms, "{case:?}"),
            None => assert!(blocks <= hardware.sms / 8, "{blocks} blocks for {case:?}"),
        }
    });
}

#[test]
fn sparse_host_memory_gets_more_sms_except_in_a_load_by_layer() {
    let (device, pinned) = (MemoryKinds::DEVICE, MemoryKinds::PINNED);
    for (side, kinds) in Side::BOTH.map(|side| (side, side.pair(pinned, device))) {
        let sms = |contiguous_bytes, is_by_layer| {
            let access = HostAccess {
                side,
                run_bytes: 256,
                contiguous_bytes,
                is_aligned: true,
                is_in_u32s: true,
                bytes: 16 * MIB,
                span: 1024 * MIB,
            };
            Budget::new(HOPPER, None, kinds).by_layer(is_by_layer).for_access(access).max_sms()
        };
        let [dense, sparse] = [64 * KIB, 256].map(|contiguous_bytes| sms(contiguous_bytes, false));
        assert!(sparse > dense);
        assert_eq!(sms(256, true), if side == Side::Source { dense } else { sparse });
    }
}

fn listed(sizes: impl IntoIterator<Item = u64>) -> Program {
    let run = |(index, bytes)| Run {
        src: address(0) + index * MIB,
        dst: address(1) + index * MIB,
        bytes,
    };
    let runs = Vec::from_iter((0..).zip(sizes).map(run));
    pair_kernel::listed(&runs, Budget::new(HOPPER, None, ON_DEVICE), None).unwrap()
}

#[test]
fn tables_take_16_bytes_for_a_pair_and_28_with_a_size() {
    assert_eq!(listed([64; 10]).tables.len() * 8, 160);
    assert_eq!(listed(1..=10).tables.len() * 8, 280);
}

#[test]
fn only_tables_of_short_runs_are_read_across_the_link() {
    assert_eq!([64, MIB].map(|bytes| listed([bytes; 2]).reads_tables_once), [true, false]);
}

#[test]
fn mixed_sizes_use_bulk_copies_if_their_mean_is_long_enough() {
    let uses_bulk =
        |sizes: [u64; 2]| params::<Ragged>(&listed(sizes).launches[0]).tiling.uses_bulk();
    assert_eq!([[3, 40], [3, 64 * KIB]].map(uses_bulk), [false, true]);
}

#[test]
fn sizes_on_the_device_are_scanned_in_rounds() {
    const ROUND: usize = pair_kernel::SCAN_ROUND;
    let groups = ROUND as u32 / Scan::GROUP_RUNS;
    for (cap, scan_grid, blocks) in
        [(None, (groups, WARP_LANES), HOPPER.sms), (Some(3), (3, MAX_THREADS), 3)]
    {
        let budget = Budget::new(HOPPER, cap, ON_DEVICE);
        let program = pair_kernel::on_device_ragged([0, 1, 2].map(address), ROUND + 5, budget);
        assert_eq!(program.scratch_u64s, (ROUND + groups as usize) / 2);
        let [totals, _, copy, last_scan, last_copy] = &program.launches[..] else {
            panic!("two scans and a copy, then one of each")
        };
        assert_eq!(
            ((totals.grid.blocks, totals.grid.threads), copy.grid.blocks),
            (scan_grid, blocks)
        );
        let (scan, copy) = (params::<Scan>(last_scan), params::<Ragged>(last_copy));
        assert_eq!([scan.runs, copy.runs], [5, 5]);
        let rest = [0, 1, 2].map(|table| Table::foreign(address(table) + 8 * ROUND as u64));
        assert_eq!([copy.src, copy.dst, copy.sizes], rest);
    }
}
