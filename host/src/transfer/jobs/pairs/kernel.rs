//! Kernel launches for pointer pairs.

use kvferry_kernels::WARP_LANES;
use kvferry_kernels::common::table::Table;
use kvferry_kernels::movement::{
    LINE_BYTES, MAX_THREADS, PAIRS, PAIRS_BY_LINES, Pairs, RAGGED, Ragged, Run, SCAN, Scan,
};

use super::common_size;
use crate::exec::program::Program;
use crate::transfer::budget::{Budget, Cut, HostAccess, check_segments};
use crate::types::launch::{Grid, Launch};
use crate::types::ranges::hull;
use crate::{Result, Side};

/// Longer runs have so many tasks that reading their addresses across the link holds them up.
const MAX_RUN_FOR_HOST_TABLES: u64 = 32 << 10;
/// Sizes on the device are scanned this many at a time, which bounds the scratch to about 1 MiB.
pub const SCAN_ROUND: usize = 1 << 18;

/// For runs that the host knows. There is at least one, and none is empty.
pub fn listed(runs: &[Run], mut budget: Budget, host_side: Option<Side>) -> Result<Program> {
    let Some(run_bytes) = common_size(runs) else { return listed_ragged(runs, budget) };
    if let Some(side) = host_side {
        let starts = runs.iter().map(|run| [run.src, run.dst][side]);
        let span = hull(starts.clone().map(|start| start..start + run_bytes));
        budget = budget.for_access(HostAccess {
            side,
            run_bytes,
            contiguous_bytes: run_bytes,
            is_aligned: starts
                .fold(0, |bits, start| bits | start)
                .is_multiple_of(LINE_BYTES.into()),
            is_in_u32s: runs
                .iter()
                .fold(run_bytes, |bits, run| bits | run.src | run.dst)
                .is_multiple_of(4),
            bytes: run_bytes * runs.len() as u64,
            span: span.end - span.start,
        });
    }
    let mut program = Program {
        tables: runs.iter().flat_map(|run| [run.src, run.dst]).collect(),
        reads_tables_once: run_bytes <= MAX_RUN_FOR_HOST_TABLES,
        ..budget.program()
    };
    launch_pairs(&mut program, [Table::own(0); 2], true, runs.len(), run_bytes, budget)?;
    Ok(program)
}

fn listed_ragged(runs: &[Run], budget: Budget) -> Result<Program> {
    let segments = check_segments(runs.iter().map(|run| Ragged::segments_in(run.bytes)).sum())?;
    let mut program = budget.program();
    program.tables.extend(runs.iter().map(|run| run.src));
    program.tables.extend(runs.iter().map(|run| run.dst));
    program.tables.extend(runs.iter().map(|run| run.bytes));
    program.tables.resize(3 * runs.len() + runs.len().div_ceil(2), 0);
    let ends: &mut [u32] = bytemuck::cast_slice_mut(&mut program.tables[3 * runs.len()..]);
    let mut total = 0;
    for (end, run) in ends.iter_mut().zip(runs) {
        total += Ragged::segments_in(run.bytes) as u32;
        *end = total;
    }

    let bytes: u64 = runs.iter().map(|run| run.bytes).sum();
    let tiling = budget.mixed_tiling(Ragged::SEGMENT_VECTORS, bytes, bytes / runs.len() as u64);
    let [src, dst, sizes, ends] = [0, 1, 2, 3].map(|table| Table::own(table * runs.len()));
    let params = Ragged { src, dst, sizes, ends, tiling, runs: runs.len() as u32, padding: 0 };
    program.launches.push(Launch::new(RAGGED, &params, budget.grid(&tiling, segments)));
    Ok(program)
}

/// For tables of sources and destinations on the device, and runs of one size.
pub fn on_device(
    tables: [u64; 2],
    count: usize,
    run_bytes: u64,
    budget: Budget,
) -> Result<Program> {
    let mut program = Program::default();
    launch_pairs(&mut program, tables.map(Table::foreign), false, count, run_bytes, budget)?;
    Ok(program)
}

/// For tables of sources, destinations and sizes on the device.
pub fn on_device_ragged(tables: [u64; 3], count: usize, budget: Budget) -> Program {
    let ends_u64s = count.min(SCAN_ROUND).div_ceil(2);
    let totals_u64s = count.min(SCAN_ROUND).div_ceil(Scan::GROUP_RUNS as usize * 2);
    let mut program = Program { scratch_u64s: ends_u64s + totals_u64s, ..Program::default() };
    let (ends, group_totals) = (Table::own(0), Table::own(ends_u64s));
    let tiling = budget.mixed_tiling(Ragged::SEGMENT_VECTORS, u64::MAX, u64::MAX);
    for first in (0..count).step_by(SCAN_ROUND) {
        let [src, dst, sizes] = tables.map(|table| Table::foreign(table + first as u64 * 8));
        let runs = (count - first).min(SCAN_ROUND) as u32;
        let groups = runs.div_ceil(Scan::GROUP_RUNS);
        let warps = if budget.max_sms().is_some() { MAX_THREADS / WARP_LANES } else { 1 };
        let blocks = groups.div_ceil(warps).min(budget.max_sms().unwrap_or(u32::MAX));
        let grid = Grid { blocks, threads: warps * WARP_LANES, shared_bytes: 0 };
        // A single group has no earlier totals to add.
        for pass in u32::from(groups == 1)..2 {
            program.launches.push(Launch::new(
                SCAN,
                &Scan { sizes, group_totals, ends, runs, pass },
                grid,
            ));
        }
        let params = Ragged { src, dst, sizes, ends, tiling, runs, padding: 0 };
        program.launches.push(Launch::new(RAGGED, &params, budget.resident_grid(&tiling)));
    }
    program
}

fn launch_pairs(
    program: &mut Program,
    [src, dst]: [Table; 2],
    is_interleaved: bool,
    count: usize,
    run_bytes: u64,
    budget: Budget,
) -> Result<()> {
    let Cut { tiling, run_segments, segments } = budget.cut(count as u64, run_bytes)?;
    let params = Pairs {
        src,
        dst,
        run_bytes,
        tiling,
        run_segments,
        segments,
        is_interleaved: is_interleaved.into(),
        padding: 0,
    };
    let entry = if tiling.line_side != 0 { PAIRS_BY_LINES } else { PAIRS };
    program.launches.push(Launch::new(
        entry,
        &params,
        budget.grid(&tiling, segments).within(entry),
    ));
    Ok(())
}
