//! Decisions that leave the bytes right when they go wrong, so that no test of a result sees them.

use std::sync::Arc;

use kvferry_kernels::movement::Run;

use super::HOPPER;
use crate::plan::dma;
use crate::plan::launch::Budget;
use crate::plan::nest::{Base, End, Loop, Nest, Step};
use crate::plan::place::Places;
use crate::plan::route::{self, Dma, Traffic};
use crate::plan::runs::{RunSequence, clip};
use crate::plan::walk::Slice;
use crate::{Options, Route};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

/// Loops are an extent and two byte strides, innermost first.
fn nest(run_bytes: u64, loops: &[(u64, [i64; 2])]) -> Nest {
    let loops =
        loops.iter().map(|&(extent, strides)| Loop { extent, steps: strides.map(Step::of_bytes) });
    let ends = [1, 2].map(|side| End::at(Base { address: side << 40, kernel_offset: 0 }, 1 << 39));
    Nest::new(loops.collect(), None, run_bytes, ends).unwrap()
}

#[test]
fn auto_changes_route_at_each_threshold() {
    use Route::{CopyEngine, Kernel, Staged};
    let (pinned, pageable) = (Places::PINNED, Places::PAGEABLE);
    let dma = |runs, rectangles| Some(Dma { runs, rectangles });
    // The host's memory, the total, the runs, the 2D copies, the host's leg if staged, and the route.
    for (host, bytes, runs, rectangles, staged, expected) in [
        (pinned, MIB - 1, 1, Some(1), None, Kernel),
        (pinned, MIB, 1, Some(1), None, CopyEngine),
        (pinned, 64 * MIB, 128, None, None, CopyEngine),
        (pinned, 64 * MIB, 129, None, None, Kernel),
        (pinned, 64 * MIB, 256, None, dma(256, None), Kernel),
        (pinned, 64 * MIB, 256, None, dma(1, Some(1)), CopyEngine),
        (pinned, 64 * MIB, 128 * KIB, Some(16), None, CopyEngine),
        (pinned, 64 * MIB, 128 * KIB, Some(17), None, Kernel),
        (pinned, 64 * MIB, 128 * KIB + 1, Some(16), None, Kernel),
        (pinned, 2 * MIB, 4 * KIB, Some(1), None, CopyEngine),
        (pinned, 2 * MIB, 32 * KIB, Some(1), None, CopyEngine),
        (pinned, 8 * MIB, 4 * KIB, None, dma(32, None), Staged),
        (pinned, 8 * MIB, 4 * KIB, None, dma(33, None), Kernel),
        (pinned, 8 * MIB - 1, 4 * KIB, None, dma(1, Some(1)), Kernel),
        (pageable, MIB, 400, None, dma(100, None), Staged),
        (pageable, MIB, 400, None, dma(101, None), CopyEngine),
        (pageable, MIB, 400, Some(99), dma(100, None), CopyEngine),
        (pageable, MIB, 400, Some(100), dma(100, None), Staged),
        (pageable, 64 * MIB, 8, None, dma(1, Some(1)), CopyEngine),
    ] {
        let traffic = Traffic { places: [host, Places::DEVICE], bytes, runs, rectangles, staged };
        assert_eq!(
            route::choose(&Options::new(), &traffic, Some(HOPPER)).unwrap().route,
            expected,
            "{traffic:?}"
        );
    }
}

#[test]
fn routes_parse_as_they_print() {
    for route in [
        Route::Auto,
        Route::Kernel,
        Route::CopyEngine,
        Route::BatchOrLoop,
        Route::Staged,
        Route::Cpu,
    ] {
        assert_eq!(route.to_string().parse(), Ok(route));
    }
    assert!("fast".parse::<Route>().is_err());
}

#[test]
fn grids_follow_the_runs_and_the_budget() {
    let [device, up, down] =
        [[Places::DEVICE; 2], [Places::PINNED, Places::DEVICE], [Places::DEVICE, Places::PINNED]];
    // Whether it uses bulk copies, the runs or parts of runs in a task, blocks, and threads.
    for (places, runs, run_bytes, expected) in [
        (device, 2048, 32 * KIB, (true, 1, 8192, 32)),
        (device, 32 * KIB, 2 * KIB, (true, 4, 8192, 32)),
        (device, 64 * KIB, KIB, (true, 4, 4096, 128)),
        (device, 256 * KIB, 256, (true, 16, 4096, 128)),
        (device, 512 * KIB, 128, (false, 32, 4096, 128)),
        (device, 2048, KIB, (true, 4, 128, 128)),
    ] {
        let budget = Budget::new(HOPPER, None, places);
        let cut = budget.cut(runs, run_bytes).unwrap();
        let grid = budget.grid(&cut.tiling, cut.segments);
        assert_eq!(
            (cut.tiling.uses_bulk(), cut.tiling.task_segments, grid.blocks, grid.threads),
            expected,
            "{runs} x {run_bytes}"
        );
    }
    for (places, cap, blocks) in
        [(up, None, 4), (down, None, 2), (up, Some(7), 7), (device, Some(131), 131)]
    {
        let budget = Budget::new(HOPPER, cap, places);
        let cut = budget.cut(2048, 32 * KIB).unwrap();
        assert_eq!(budget.grid(&cut.tiling, cut.segments).blocks, blocks);
    }
}

#[test]
fn short_runs_are_tiled_for_both_sides() {
    let extents = |run: i64, outer_loops: i64| {
        let outer = (0..outer_loops).map(|level| (2, [(3 + level) << 24, (9 + level) << 28]));
        let loops =
            Vec::from_iter([(16, [8 * run, run]), (8, [run, 1 << 20])].into_iter().chain(outer));
        Vec::from_iter(nest(run as u64, &loops).tiled().loops.iter().map(|level| level.extent))
    };
    assert_eq!(extents(128, 0), [2, 2, 8, 4]);
    assert_eq!(extents(256, 0), [8, 4, 2, 2]);
    assert_eq!(extents(1024, 0), [16, 8]);
    let most = kvferry_kernels::movement::MAX_LOOPS;
    for (loops, after) in [(most - 2, most), (most - 1, most - 1), (most, most)] {
        assert_eq!(
            extents(128, loops as i64 - 2).len(),
            after,
            "a tile adds two loops if they fit"
        );
    }
}

#[test]
fn rectangles_serve_short_rows_or_all_of_the_work() {
    let prefers = |run: u64, rows, planes| {
        let pitch = 2 * run as i64;
        dma::prefers_rectangles(&nest(run, &[(rows, [pitch; 2]), (planes, [1 << 30, 1 << 31])]))
    };
    assert!(prefers(256 * KIB - 1, 4, 2) && prefers(256 * KIB, 4, 1));
    assert!(!prefers(256 * KIB, 4, 2) && !prefers(KIB, 3, 2));
}

#[test]
fn sequences_know_their_bytes_and_spans() {
    let runs = vec![
        Run { src: 100, dst: 900, bytes: 10 },
        Run { src: 50, dst: 700, bytes: 5 },
        Run::default(),
    ];
    assert_eq!((runs.bytes(), runs.spans()), (15, [50..110, 700..910]));
    assert!(clip(runs[0], 0, &(10..15)).is_none());
    let slice = Slice::of_runs(&Arc::new(nest(16, &[(8, [32, 48])])), 2..5);
    assert_eq!(slice.bytes, 32..80);
}
