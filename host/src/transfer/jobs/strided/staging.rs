//! Plans the staged route: what a DMA moves, what kernels move, and in which chunks.

use std::ops::Range;
use std::sync::Arc;

use super::copy::{Stride, StridedCopy};
use super::kernel::{Template, across_link};
use super::pairing::{Nesting, Pairing, Selection};
use super::transpose;
use super::walk::Slice;
use super::{Strided, dma};
use crate::exec::program::Program;
use crate::exec::runs::Runs;
use crate::exec::staged::{Chunk, Chunks, Staging};
use crate::transfer::budget::Budget;
use crate::transfer::ids::IdTable;
use crate::types::launch::Launch;
use crate::types::memory::{Base, Bases};
use crate::types::ranges::hull;
use crate::{Axis, Result, Side};

/// A chunk's part is one of the copies, each of which has a template for each of its kernels.
pub struct StridedChunks {
    host_side: Side,
    copies: Vec<(StagedCopy, Vec<Template>)>,
}

impl StridedChunks {
    /// `copies` stand for those of `job`, and a step of each fits a buffer.
    pub fn new(
        copies: Vec<StagedCopy>,
        Staging { host_side, buffer_bytes, uses_cpu, is_between_gpus, .. }: Staging,
        budget: Budget,
        job: &Strided,
        program: &mut Program,
    ) -> Result<Self> {
        let mut chunks = Self { host_side, copies: Vec::new() };
        for staged in copies {
            let staged = if is_between_gpus { staged } else { staged.in_whole_tiles(buffer_bytes) };
            let mut templates = Vec::new();
            for (kernel, step_runs) in &staged.kernels {
                let runs = staged.chunk_steps(buffer_bytes) * step_runs;
                let budget =
                    if uses_cpu { across_link(budget, kernel, host_side, runs) } else { budget };
                let tiles = transpose::tiles(kernel)
                    .filter(|tiles| step_runs.is_multiple_of(tiles.shape.group_runs));
                let template = templates.push_mut(match tiles {
                    Some(tiles) => Template::transposing(&tiles, budget, job, program)?,
                    None => Template::new(kernel, runs, budget, job, program)?,
                });
                program.launches.push(template.launch(0..runs, [0; 2]));
            }
            chunks.copies.push((staged, templates));
        }
        Ok(chunks)
    }
}

impl Chunks for StridedChunks {
    fn buffer_bytes(&self, offered: u64) -> u64 {
        let bytes = |(staged, _): &(StagedCopy, _)| staged.chunk_steps(offered) * staged.step_bytes;
        self.copies.iter().map(bytes).max().unwrap_or(0)
    }

    fn of_stage(&self, stage: usize, buffer_bytes: u64) -> Box<dyn Iterator<Item = Chunk> + '_> {
        Box::new(self.copies.iter().enumerate().flat_map(move |(part, (staged, _))| {
            let (kernel, step_runs) = &staged.kernels[0];
            let most = staged.chunk_steps(buffer_bytes);
            let Range { start, end } = kernel.runs_of_layer(stage);
            let (start, end) = (start / step_runs, end / step_runs);
            (start..end)
                .step_by(most as usize)
                .map(move |first| Chunk { part, steps: first..end.min(first + most) })
        }))
    }

    fn runs(&self, Chunk { part, steps }: &Chunk, address: u64) -> Runs {
        let StagedCopy { dma, step_bytes, .. } = &self.copies[*part].0;
        let (mut copy, bytes) = (dma.clone(), steps.start * step_bytes..steps.end * step_bytes);
        let buffer = &mut copy.sides[self.host_side.other()];
        buffer.offset = address.wrapping_sub(bytes.start) as i64;
        buffer.span = address..address + (bytes.end - bytes.start);
        Runs::new(Slice { copy: Arc::new(copy), bytes }, dma::prefers_rectangles(dma))
    }

    fn launches(&self, Chunk { part, steps }: &Chunk, address: u64) -> Vec<Launch> {
        let (staged, templates) = &self.copies[*part];
        let shifts = self.host_side.pair(address.wrapping_sub(steps.start * staged.step_bytes), 0);
        let launch = |((_, step_runs), template): (&(_, u64), &Template)| {
            template.launch(steps.start * step_runs..steps.end * step_runs, shifts)
        };
        staged.kernels.iter().zip(templates).map(launch).collect()
    }
}

/// Work cut in two at a staging buffer, where its bytes lie end to end in the host's order.
#[derive(Clone)]
pub struct StagedCopy {
    /// Between the host and the buffer.
    pub dma: StridedCopy,
    /// The gathers or scatters between the buffer and the device, each with its runs in a step.
    pub kernels: Vec<(StridedCopy, u64)>,
    /// A chunk is a whole number of steps: runs of one kernel, or blocks that several fill.
    pub step_bytes: u64,
}

impl StagedCopy {
    /// `copy` is ordered for its host side.
    pub fn new(copy: &StridedCopy, host_side: Side) -> Self {
        Self {
            dma: Self::dma_of(copy, host_side),
            kernels: vec![(copy.with_buffer(host_side), 1)],
            step_bytes: copy.run_bytes,
        }
    }

    /// The DMA goes between two buffers. A step is a run on either GPU, so both cut the same chunks.
    pub fn between_gpus(copy: &StridedCopy, far_side: Side) -> Self {
        let kernel = copy.with_buffer(far_side);
        let dma = kernel.with_buffer(far_side.other());
        Self { dma, kernels: vec![(kernel, 1)], step_bytes: copy.run_bytes }
    }

    pub fn dma_of(copy: &StridedCopy, host_side: Side) -> StridedCopy {
        copy.with_buffer(host_side.other()).with_longer_runs()
    }

    /// One DMA for each block, if `pairings`, which share no byte, fill a range of each host block.
    /// Layers of two shapes lie interleaved there, and each shape alone would have short runs.
    pub fn of_whole_blocks(
        pairings: &[Pairing],
        ids: &Selection,
        host_side: Side,
    ) -> Result<Option<Self>> {
        const BLOCK: usize = Axis::Block as usize;
        let Some(hulls) = pairings
            .iter()
            .map(|pairing| pairing.hull_in_first_block(host_side))
            .collect::<Option<Vec<_>>>()
        else {
            return Ok(None);
        };
        let range = hull(hulls.into_iter());
        let stride = pairings[0].sides[host_side].strides[BLOCK];
        let step_bytes = range.end - range.start;
        let is_filled = pairings.iter().map(Pairing::block_bytes).fold(0, u64::saturating_add)
            == step_bytes
            && pairings.iter().all(|pairing| pairing.sides[host_side].strides[BLOCK] == stride);
        let (true, [IdTable::Listed(src), IdTable::Listed(dst)]) = (is_filled, &ids.tables) else {
            return Ok(None);
        };
        let mut ids = Selection {
            tables: dma::rising([src, dst], host_side).map(IdTable::Listed),
            ..ids.clone()
        };

        let mut block = pairings[0].clone();
        (block.extents, block.element_bytes) = ([1; 6], step_bytes as usize);
        block.sides[host_side].bases =
            Bases::listed(&[Base { address: range.start, kernel_offset: 0 }]);
        block.sides[host_side].first = Stride::default();
        let dma = block
            .copy(&ids, Nesting::IdsInnermost, false)?
            .with_buffer(host_side.other())
            .simplified();

        ids.tables[host_side] = IdTable::Listed(Arc::new((0..ids.groups as i32).collect()));
        let kernel = |pairing: &Pairing| {
            let mut pairing = pairing.clone();
            let window = &mut pairing.sides[host_side];
            let in_buffer = |base: &Base| Base {
                address: base.address.wrapping_sub(range.start),
                kernel_offset: 0,
            };
            window.bases = Bases::listed(&Vec::from_iter(
                window.bases.on_host.iter().flat_map(|all| all.iter()).map(in_buffer),
            ));
            window.strides[BLOCK] = Stride::of_bytes(step_bytes as i64);
            let copy = pairing.copy(&ids, Nesting::IdsOutermost, false)?.ordered_for(host_side);
            let step_runs = copy.runs() / ids.groups as u64;
            Ok((copy, step_runs))
        };
        Ok(Some(Self {
            dma,
            kernels: pairings.iter().map(kernel).collect::<Result<_>>()?,
            step_bytes,
        }))
    }

    /// For a transpose, makes a step whole tiles if those fit a buffer.
    fn in_whole_tiles(mut self, buffer_bytes: u64) -> Self {
        if let [(kernel, step_runs @ 1)] = &mut self.kernels[..]
            && let Some(group_runs) = transpose::tiles(kernel).map(|tiles| tiles.shape.group_runs)
            && group_runs * self.step_bytes <= buffer_bytes
        {
            (*step_runs, self.step_bytes) = (group_runs, group_runs * self.step_bytes);
        }
        self
    }

    /// The most steps that pass through a buffer at once, and at least one.
    pub fn chunk_steps(&self, buffer_bytes: u64) -> u64 {
        // Whole host runs where they fit, so that every DMA stays long and aligned.
        let unit =
            if self.dma.run_bytes <= buffer_bytes { self.dma.run_bytes } else { self.step_bytes };
        let (kernel, step_runs) = &self.kernels[0];
        (buffer_bytes / unit * unit / self.step_bytes)
            .clamp(1, kernel.most_runs_of_a_layer() / step_runs)
    }
}
