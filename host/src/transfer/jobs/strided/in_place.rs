//! Transfers within a pool whose sources may be overwritten.
//!
//! Only the ids differ between the two sides, so runs at different places within a block never
//! meet. A few such places at a time are gathered for all ids into scratch, and then scattered.

use kvferry_kernels::common::table::Table;
use kvferry_kernels::movement::STRIDED;

use super::Strided;
use super::copy::{CopySide, Lookup, Loop, Stride, StridedCopy};
use super::kernel::{Template, empty_program};
use crate::Result;
use crate::exec::program::Program;
use crate::transfer::budget::Budget;
use crate::types::launch::Launch;
use crate::types::memory::Base;

/// It stays in L2, and with the tables it fits a block of 8 MiB of the table pool.
const SCRATCH_BYTES: u64 = 6 << 20;
/// Shorter runs would waste most of each access.
const MIN_RUN_BYTES: u64 = 32;
/// Room to align the scratch.
const SLACK_BYTES: u64 = 256;

/// Cuts the run in halves until one run of each of `ids` fits the scratch, if it can.
pub fn narrow_runs(copy: &mut StridedCopy, ids: u64) {
    let whole = copy.run_bytes;
    while ids * copy.run_bytes > SCRATCH_BYTES && copy.run_bytes.is_multiple_of(2 * MIN_RUN_BYTES) {
        copy.run_bytes /= 2;
    }
    if copy.run_bytes != whole {
        let halves = Loop {
            extent: whole / copy.run_bytes,
            strides: [Stride::of_bytes(copy.run_bytes as i64); 2],
        };
        copy.loops.insert(usize::from(ids > 1), halves);
    }
}

/// The same runs, with the bytes of `side` in order from address 0. That side's ids are still checked, so that
/// the gather and the scatter skip the same pairs.
fn through_scratch(copy: &StridedCopy, side: usize) -> StridedCopy {
    let (mut gathered, mut bytes) = (copy.clone(), copy.run_bytes);
    for level in gathered.loops.iter_mut().chain([&mut gathered.outer]) {
        level.strides[side] =
            Stride { ids: level.strides[side].ids, ..Stride::of_bytes(bytes as i64) };
        bytes *= level.extent;
    }
    let only_checked =
        |ids| Lookup { block_base_stride: 0, block_stride: 0, token_stride: 0, ..ids };
    gathered.sides[side] = CopySide {
        ids: copy.sides[side].ids.clone().map(only_checked),
        ..CopySide::at(Base::default(), bytes)
    };
    gathered
}

/// There is at least one strided copy, and its innermost loop runs over `ids` ids.
pub fn program(job: &Strided, ids: u64, budget: Budget) -> Result<Program> {
    let mut program = empty_program(job, budget);
    let scratch = program.add_address();
    program.scratch_address = Some(scratch);
    let mut steps = Vec::new();
    for copy in &job.copies {
        let chunk_runs = ((SCRATCH_BYTES / (ids * copy.run_bytes)).max(1) * ids)
            .min(copy.most_runs_of_a_layer());
        let scratch_u64s = (chunk_runs * copy.run_bytes + SLACK_BYTES).div_ceil(8) as usize;
        program.scratch_u64s = program.scratch_u64s.max(scratch_u64s);
        let [gather, scatter] = [1, 0].map(|side| {
            Template::new(&through_scratch(copy, side), chunk_runs, budget, job, &mut program)
        });
        steps.push((copy, chunk_runs, [(1, gather?), (0, scatter?)]));
    }
    for layer in 0..job.layers.unwrap_or(1) {
        for (copy, chunk_runs, templates) in &steps {
            let runs = copy.runs_of_layer(layer);
            for first in runs.clone().step_by(*chunk_runs as usize) {
                for (side, template) in templates {
                    let (mut params, grid) =
                        template.for_runs(first..runs.end.min(first + chunk_runs));
                    params.sides[*side].bases = Table::own(scratch);
                    params.sides[*side].offset = (first * copy.run_bytes).wrapping_neg();
                    program.launches.push(Launch::new(STRIDED, &params, grid));
                }
            }
        }
        program.layer_ends.extend(job.layers.map(|_| program.launches.len()));
    }
    Ok(program)
}
