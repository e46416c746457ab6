//! The rewrites of strided copies, and how the copy engines walk them.

use std::sync::Arc;

use kvferry_kernels::movement::Run;

use crate::Side;
use crate::exec::runs::{RunSequence, clip};
use crate::exec::staged::Stages;
use crate::fixtures::KIB;
use crate::transfer::jobs::strided::copy::{CopySide, Loop, Stride, StridedCopy};
use crate::transfer::jobs::strided::dma;
use crate::transfer::jobs::strided::staging::StagedCopy;
use crate::transfer::jobs::strided::walk::Slice;
use crate::types::memory::Base;

/// Loops are an extent and two byte strides, innermost first.
fn copy(run_bytes: u64, loops: &[(u64, [i64; 2])]) -> StridedCopy {
    let loops = loops
        .iter()
        .map(|&(extent, strides)| Loop { extent, strides: strides.map(Stride::of_bytes) });
    let sides =
        [1, 2].map(|side| CopySide::at(Base { address: side << 40, kernel_offset: 0 }, 1 << 39));
    StridedCopy::new(loops.collect(), None, run_bytes, sides).unwrap()
}

#[test]
fn short_runs_are_tiled_for_both_sides() {
    let extents = |run: i64, outer_loops: i64| {
        let outer = (0..outer_loops).map(|level| (2, [(3 + level) << 24, (9 + level) << 28]));
        let loops =
            Vec::from_iter([(16, [8 * run, run]), (8, [run, 1 << 20])].into_iter().chain(outer));
        Vec::from_iter(copy(run as u64, &loops).tiled().loops.iter().map(|level| level.extent))
    };
    for run in [16, 128, 256] {
        let tiled = extents(run, 0);
        assert!(
            tiled.len() == 4 && [tiled[0] * tiled[2], tiled[1] * tiled[3]] == [16, 8],
            "{tiled:?}"
        );
    }
    assert_eq!(extents(16 << 10, 0), [16, 8]);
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
        dma::prefers_rectangles(&copy(run, &[(rows, [pitch; 2]), (planes, [1 << 30, 1 << 31])]))
    };
    assert!(prefers(KIB, 64, 2) && prefers(4096 * KIB, 64, 1));
    assert!(!prefers(4096 * KIB, 64, 2) && !prefers(KIB, 2, 2));
}

#[test]
fn a_tile_leaves_no_loop_of_one_step() {
    let tiled = copy(128, &[(2, [1 << 10, 128]), (6, [128, 1 << 20])]).tiled();
    assert!(tiled.loops.iter().map(|level| level.extent).eq([2, 6]));
    assert_eq!(tiled.levels().count(), 2);
}

#[test]
fn rectangles_are_counted_by_their_rows() {
    let cost = dma::cost(&[copy(KIB, &[(6, [4096, 2048]), (5, [1 << 20, 1 << 21])])]);
    assert_eq!((cost.runs, cost.rectangles), (30, Some(5)));
}

#[test]
fn a_staged_chunk_holds_whole_host_runs_where_they_fit() {
    // On the host, 6 runs of 100 bytes are adjacent.
    let staged =
        StagedCopy::new(&copy(100, &[(6, [100, 4096]), (5, [1 << 20, 1 << 21])]), Side::Source);
    assert_eq!([550, 600, 1799, 9999].map(|buffer| staged.chunk_steps(buffer)), [5, 6, 12, 30]);
}

#[test]
fn each_layer_has_runs_of_its_own() {
    let outer = Loop { extent: 4, strides: [Stride::of_bytes(1 << 20); 2] };
    let layered =
        StridedCopy { outer, layers: Some([0, 2, 2, 3].into()), ..copy(16, &[(8, [32, 48])]) };
    assert_eq!([0, 1, 2, 3].map(|layer| layered.runs_of_layer(layer)), [0..8, 8..8, 8..24, 24..32]);
    assert_eq!(layered.most_runs_of_a_layer(), 16);
}

#[test]
fn a_stage_has_the_bytes_of_its_layers() {
    let bytes = |copy: &StridedCopy, layers: std::ops::Range<usize>| {
        let runs =
            layers.flat_map(|layer| copy.runs_of_layer(layer)).map(|number| copy.run(number));
        let mut all = Vec::from_iter(
            runs.flat_map(|run| (0..run.bytes).map(move |at| (run.src + at, run.dst + at))),
        );
        all.sort_unstable();
        all
    };
    for (layers, stride, run_bytes) in
        [([0, 1, 2, 3, 4], 16, 32), ([0, 1, 2, 3, 4], 20, 16), ([0, 0, 2, 3, 4], 16, 16)]
    {
        let outer = Loop { extent: 5, strides: [Stride::of_bytes(stride); 2] };
        let layered =
            StridedCopy { outer, layers: Some(layers.into()), ..copy(16, &[(3, [320, 480])]) };
        let staged = layered.in_stages(Stages { first_layer: 1, layers_each: 2 }).unwrap();
        assert_eq!(
            [bytes(&staged, 0..1), bytes(&staged, 1..2)],
            [bytes(&layered, 1..3), bytes(&layered, 3..5)]
        );
        assert_eq!(staged.run_bytes, run_bytes);
        assert!(layered.in_stages(Stages { first_layer: 5, layers_each: 2 }).is_none());
    }
}

#[test]
fn sequences_know_their_bytes_and_spans() {
    let runs = vec![
        Run { src: 100, dst: 900, bytes: 10 },
        Run { src: 50, dst: 700, bytes: 5 },
        Run::default(),
    ];
    assert_eq!((runs.bytes(), runs.spans()), (15, [50..110, 700..910]));
    let mut rows = Vec::new();
    runs.visit_rows(8..12, &mut |each| rows.extend(each.runs()));
    assert_eq!(rows, [Run { src: 108, dst: 908, bytes: 2 }, Run { bytes: 2, ..runs[1] }]);
    assert!(clip(runs[0], 0, &(10..15)).is_none());
}

#[test]
fn a_slice_counts_bytes_from_its_own_start() {
    let slice = Slice::of_runs(&Arc::new(copy(16, &[(8, [32, 48])])), 2..5);
    assert_eq!(slice.bytes, 32..80);
    let mut runs = Vec::new();
    slice.visit(4..20, &mut |run| runs.push(run));
    let [third, fourth] = [2, 3].map(|number| slice.copy.run(number));
    let rest_of_third = Run { src: third.src + 4, dst: third.dst + 4, bytes: 12 };
    assert_eq!(runs, [rest_of_third, Run { bytes: 4, ..fourth }]);
}
