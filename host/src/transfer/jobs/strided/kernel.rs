//! Kernel launches for strided copies.

use std::ops::Range;

use bytemuck::Zeroable;
use kvferry_kernels::WARP_LANES;
use kvferry_kernels::common::divisor::Divisor;
use kvferry_kernels::common::table::Table;
use kvferry_kernels::elementwise::{
    TRANSPOSES, Transpose, UNALIGNED_TRANSPOSES, UnalignedTranspose,
};
use kvferry_kernels::movement::{
    self as kernel, LINE_BYTES, MAX_LOOPS, NO_PADDING_ID, STRIDED, STRIDED_BY_LINES,
};

use super::Strided;
use super::copy::{Stride, StridedCopy};
use super::transpose::{self, TileShape, Tiles};
use crate::error::check_range;
use crate::exec::program::Program;
use crate::transfer::budget::{Budget, HostAccess};
use crate::types::ids::Unit;
use crate::types::launch::{Grid, Launch};
use crate::types::memory::Base;
use crate::{Result, Side};

/// A strided copy's parameters, but for the range of runs.
pub struct Template {
    params: kernel::StridedCopy,
    budget: Budget,
    /// Present if it transposes.
    tiles: Option<TileShape>,
}

impl Template {
    /// Adds the strided copy's tables to `program`. No launch will have more than `launch_runs` runs.
    pub fn new(
        copy: &StridedCopy,
        launch_runs: u64,
        budget: Budget,
        job: &Strided,
        program: &mut Program,
    ) -> Result<Self> {
        check_range("the number of pieces for the kernel", copy.runs(), 1, Divisor::MAX.into())?;
        assert!(copy.levels().count() <= MAX_LOOPS, "the kernel would drop a loop");
        let cut = budget.cut(launch_runs, copy.run_bytes)?;
        let mut params = kernel::StridedCopy {
            sides: [0, 1].map(|side| copy_side(copy, side, program)),
            run_bytes: copy.run_bytes,
            tiling: cut.tiling,
            run_segments: cut.run_segments,
            depth: copy.levels().count() as u32,
            padding_id: job.padding_id.unwrap_or(NO_PADDING_ID),
            allows_padding: job.report.is_some_and(|report| report.unit == Unit::Slot).into(),
            collisions: program.collisions.unwrap_or(Zeroable::zeroed()),
            ..Zeroable::zeroed()
        };
        for (slot, level) in params.loops.iter_mut().zip(copy.levels()) {
            *slot = kernel::Loop {
                strides: level.strides.map(|stride| stride.bytes as u64),
                base_strides: level.strides.map(|stride| stride.bases as u32),
                id_strides: level.strides.map(|stride| stride.ids as u32),
                extent: Divisor::new(level.extent as u32),
                padding: 0,
            };
        }
        Ok(Self { params, budget, tiles: None })
    }

    /// Every launch must start and end on a multiple of the tiles' `group_runs`.
    pub fn transposing(
        tiles: &Tiles,
        budget: Budget,
        job: &Strided,
        program: &mut Program,
    ) -> Result<Self> {
        Ok(Self { tiles: Some(tiles.shape), ..Self::new(&tiles.copy, 1, budget, job, program)? })
    }

    /// Moves `runs`, with `shifts` added to each side's addresses.
    pub fn launch(&self, runs: Range<u64>, shifts: [u64; 2]) -> Launch {
        let [start, end] = [runs.start, runs.end]
            .map(|runs| self.tiles.map_or(runs, |tiles| tiles.tiles_in(runs)));
        let (mut params, grid) = self.for_runs(start..end);
        for (side, shift) in params.sides.iter_mut().zip(shifts) {
            side.offset = side.offset.wrapping_add(shift);
        }
        let Some(shape) = self.tiles else {
            let entry = if params.tiling.line_side != 0 { STRIDED_BY_LINES } else { STRIDED };
            return Launch::new(entry, &params, grid.within(entry));
        };
        let common = Transpose { tiles: params, pitches: shape.pitches.map(|pitch| pitch as u64) };
        let size = shape.element_bytes.ilog2() as usize;
        if shape.is_aligned {
            let entry = TRANSPOSES[if self.budget.max_sms().is_some() { 4 + size } else { size }];
            let grid = self.budget.grid_of_items(params.segments, entry.max_threads);
            return Launch::new(entry, &common, grid);
        }
        let (entry, task_tiles) =
            (UNALIGNED_TRANSPOSES[size], self.budget.task_tiles(params.segments));
        let transpose = UnalignedTranspose {
            common,
            extents: shape.extents.map(|extent| extent as u32),
            tiles: shape.tiles_along().map(|tiles| Divisor::new(tiles as u32)),
            side_bits: shape.sides.map(u64::ilog2),
            task_tiles,
            unused: 0,
        };
        let warps = UnalignedTranspose::WARPS;
        let Grid { blocks, .. } =
            self.budget.grid_of_items(params.segments.div_ceil(task_tiles), warps);
        Launch::new(
            entry,
            &transpose,
            Grid { blocks, threads: warps * WARP_LANES, shared_bytes: entry.shared_bytes },
        )
    }

    pub fn for_runs(&self, runs: Range<u64>) -> (kernel::StridedCopy, Grid) {
        let segments = (runs.end - runs.start) as u32 * self.params.run_segments.get();
        let mut params =
            kernel::StridedCopy { first_run: runs.start as u32, segments, ..self.params };
        params.collisions.entries *= u32::from(runs.start == 0);
        (params, self.budget.grid(&params.tiling, segments))
    }
}

fn copy_side(copy: &StridedCopy, side: usize, program: &mut Program) -> kernel::CopySide {
    let copy_side = &copy.sides[side];
    let mut params = kernel::CopySide {
        offset: copy_side.offset as u64,
        block_slots: Divisor::new(1),
        id_limit: 1,
        ..Zeroable::zeroed()
    };
    if let Some(lookup) = &copy_side.ids {
        (params.ids, params.id_bytes) = lookup.table.add_to(program);
        params.block_stride = lookup.block_stride as u64;
        params.token_stride = lookup.token_stride as u64;
        params.block_slots = Divisor::new(lookup.block_slots);
        params.block_base_stride = lookup.block_base_stride;
        params.id_limit = lookup.limit;
        // The kernel loads a base before it checks the id, and a pool of no blocks may have none.
        if lookup.limit == 0 {
            return params;
        }
    }
    let is_one_base =
        params.block_base_stride == 0 && copy.levels().all(|level| level.strides[side].bases == 0);
    let mut listed = copy_side
        .bases
        .on_host
        .as_deref()
        .unwrap_or_default()
        .iter()
        .skip(copy_side.first_base as usize)
        .map(Base::for_kernels);
    match copy_side.bases.on_device {
        _ if is_one_base && copy_side.bases.on_host.is_some() => {
            params.offset = params.offset.wrapping_add(listed.next().unwrap_or(0))
        }
        Some(table) => params.bases = Table::foreign(table + copy_side.first_base * 8),
        None => {
            params.bases = Table::own(program.tables.len());
            program.tables.extend(listed);
        }
    }
    params
}

/// A program with no launch yet, but with the tables of any search for collisions.
pub fn empty_program(job: &Strided, budget: Budget) -> Program {
    let mut program = budget.program();
    job.collisions.iter().for_each(|search| search.add_to(&mut program));
    program
}

/// `budget`, for launches of `launch_runs` runs of `copy` whose `side` is on the host.
pub fn across_link(budget: Budget, copy: &StridedCopy, side: Side, launch_runs: u64) -> Budget {
    let span = &copy.sides[side].span;
    let mut contiguous_bytes = copy.run_bytes;
    for level in &copy.loops {
        if level.strides[side] == Stride::of_bytes(contiguous_bytes as i64) {
            contiguous_bytes *= level.extent;
        }
    }
    budget.for_access(HostAccess {
        side,
        run_bytes: copy.run_bytes,
        contiguous_bytes,
        is_aligned: copy.is_aligned(side, LINE_BYTES.into()),
        is_in_u32s: copy.run_bytes.is_multiple_of(4)
            && Side::BOTH.iter().all(|&side| copy.is_aligned(side, 4)),
        bytes: launch_runs * copy.run_bytes,
        span: span.end - span.start,
    })
}

/// A launch for each strided copy and layer. There is at least one strided copy.
pub fn program(job: &Strided, budget: Budget) -> Result<Program> {
    let (budget, host_side) = (budget.by_layer(job.layers.is_some()), job.host_side());
    let (mut program, mut templates) = (empty_program(job, budget), Vec::new());
    for copy in &job.copies {
        let runs = copy.most_runs_of_a_layer();
        let budget = host_side.map_or(budget, |side| across_link(budget, copy, side, runs));
        templates.push(match (transpose::tiles(copy), host_side) {
            (Some(tiles), _) => Template::transposing(&tiles, budget, job, &mut program)?,
            (None, Some(_)) => Template::new(copy, runs, budget, job, &mut program)?,
            (None, None) => Template::new(&copy.clone().tiled(), runs, budget, job, &mut program)?,
        });
    }
    for layer in 0..job.layers.unwrap_or(1) {
        for (copy, template) in job.copies.iter().zip(&templates) {
            let runs = copy.runs_of_layer(layer);
            program.launches.extend((!runs.is_empty()).then(|| template.launch(runs, [0; 2])));
        }
        program.layer_ends.extend(job.layers.map(|_| program.launches.len()));
    }
    Ok(program)
}
