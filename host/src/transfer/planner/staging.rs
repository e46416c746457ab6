//! Plans the staged route: what a DMA moves, what kernels move, and in which chunks.

use std::ops::Range;
use std::sync::Arc;

use super::blocks::Work;
use super::dma;
use super::launch::Budget;
use super::pieces::{Nesting, Piece, Selection};
use super::route::{self, Traffic};
use super::strided::{Bases, IdTable, Stride, StridedCopy};
use super::strided_kernel::{self, Template, across_link};
use super::transpose::{self, Tiles};
use super::walk::Slice;
use crate::device::staging_buffers::PinnedStaging;
use crate::exec::program::Program;
use crate::types::launch::Hardware;
use crate::types::memory::Base;
use crate::types::memory_kind::MemoryKinds;
use crate::types::ranges::hull;
use crate::{Axis, Options, Result, Route};

pub struct StagedWork {
    pub host_side: usize,
    /// Whether the buffers are pinned memory, with CPU threads in place of the DMAs.
    pub uses_cpu: bool,
    pub buffer_bytes: u64,
    /// 1 unless the work goes layer by layer.
    pub layers: usize,
    /// There is at least one, each with a template for each of its kernels.
    pub copies: Vec<(StagedCopy, Vec<Template>)>,
    /// The kernels' tables. It has no launch, since each chunk has its own.
    pub program: Program,
}

impl StagedWork {
    /// `copies` stand for those of `work`, and a step of each fits a buffer.
    pub fn new(
        copies: Vec<StagedCopy>,
        work: &Work,
        traffic: &Traffic,
        options: &Options,
        hardware: Hardware,
    ) -> Result<Self> {
        let host_side = route::host_side(traffic.kinds).expect("only such work is staged");
        let uses_cpu = traffic.suits_cpu(options)
            && copies.iter().all(|staged| staged.step_bytes <= PinnedStaging::BUFFER_BYTES);
        let (mut kinds, mut buffer_bytes) =
            ([MemoryKinds::DEVICE; 2], options.staging_buffer_bytes());
        if uses_cpu {
            kinds[host_side] = MemoryKinds::PINNED;
            buffer_bytes = buffer_bytes.min(PinnedStaging::BUFFER_BYTES);
        }
        // A short burst on all SMs costs the model less than a long one on a few: a matmul that
        // finds one SM taken waits for it.
        let budget = Budget::new(hardware, options.max_sms, kinds);
        let mut program = strided_kernel::empty_program(work, budget);
        let with_templates = |staged: StagedCopy| {
            let staged = staged.in_whole_tiles(buffer_bytes);
            let (steps, mut templates) = (staged.chunk_steps(buffer_bytes), Vec::new());
            for (kernel, step_runs) in &staged.kernels {
                let runs = steps * step_runs;
                let budget =
                    if uses_cpu { across_link(budget, kernel, host_side, runs) } else { budget };
                let tiles = transpose::tiles(kernel)
                    .filter(|tiles| step_runs.is_multiple_of(tiles.group_runs));
                let template = match tiles {
                    Some(tiles) => Template::transposing(&tiles, budget, &mut program),
                    None => Template::new(kernel, runs, budget, &mut program),
                };
                templates.push(template?.skipping(work.padding_id));
            }
            Ok((staged, templates))
        };
        let copies = copies.into_iter().map(with_templates).collect::<Result<_>>()?;
        Ok(Self {
            host_side,
            uses_cpu,
            buffer_bytes,
            layers: work.layers.unwrap_or(1),
            copies,
            program,
        })
    }

    /// The least size of a buffer that takes chunks of about `wanted` bytes.
    pub fn buffer_bytes_for(&self, wanted: u64) -> u64 {
        let bytes = |(staged, _): &(StagedCopy, _)| {
            staged.chunk_steps(wanted.clamp(staged.step_bytes, self.buffer_bytes))
                * staged.step_bytes
        };
        self.copies.iter().map(bytes).max().unwrap_or(0)
    }
}

/// Work cut in two at a staging buffer, where its bytes lie packed in the host's order.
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
    pub fn new(copy: &StridedCopy, host_side: usize) -> Self {
        Self {
            dma: Self::dma_of(copy, host_side),
            kernels: vec![(copy.with_packed(host_side), 1)],
            step_bytes: copy.run_bytes,
        }
    }

    pub fn dma_of(copy: &StridedCopy, host_side: usize) -> StridedCopy {
        copy.with_packed(1 - host_side).with_longer_runs()
    }

    /// One DMA for each block, if `pieces`, which share no byte, fill a range of each host block.
    /// Layers of two shapes lie interleaved there, and each shape alone would have short runs.
    pub fn of_whole_blocks(
        pieces: &[Piece],
        ids: &Selection,
        host_side: usize,
    ) -> Result<Option<Self>> {
        const BLOCK: usize = Axis::Block as usize;
        let Some(hulls) = pieces
            .iter()
            .map(|piece| piece.hull_in_first_block(host_side))
            .collect::<Option<Vec<_>>>()
        else {
            return Ok(None);
        };
        let (range, stride) = (hull(hulls.into_iter()), pieces[0].sides[host_side].strides[BLOCK]);
        let step_bytes = range.end - range.start;
        let is_filled = pieces.iter().map(Piece::block_bytes).fold(0, u64::saturating_add)
            == step_bytes
            && pieces.iter().all(|piece| piece.sides[host_side].strides[BLOCK] == stride);
        let (true, [IdTable::Listed(src), IdTable::Listed(dst)]) = (is_filled, &ids.tables) else {
            return Ok(None);
        };
        let mut ids = Selection {
            tables: dma::rising([src, dst], host_side).map(IdTable::Listed),
            ..ids.clone()
        };

        let mut block = pieces[0].clone();
        (block.extents, block.element_bytes) = ([1; 6], step_bytes as usize);
        block.sides[host_side].bases =
            Bases::listed(&[Base { address: range.start, kernel_offset: 0 }]);
        block.sides[host_side].first = Stride::default();
        let dma =
            block.copy(&ids, Nesting::IdsInnermost, false)?.with_packed(1 - host_side).simplified();

        ids.tables[host_side] = IdTable::Listed(Arc::new((0..ids.groups as i32).collect()));
        let kernel = |piece: &Piece| {
            let mut piece = piece.clone();
            let window = &mut piece.sides[host_side];
            let in_buffer = |base: &Base| Base {
                address: base.address.wrapping_sub(range.start),
                kernel_offset: 0,
            };
            window.bases = Bases::listed(&Vec::from_iter(
                window.bases.on_host.iter().flat_map(|all| all.iter()).map(in_buffer),
            ));
            window.strides[BLOCK] = Stride::of_bytes(step_bytes as i64);
            let copy = piece.copy(&ids, Nesting::IdsOutermost, false)?.ordered_for(host_side);
            let step_runs = copy.runs() / ids.groups as u64;
            Ok((copy, step_runs))
        };
        Ok(Some(Self {
            dma,
            kernels: pieces.iter().map(kernel).collect::<Result<_>>()?,
            step_bytes,
        }))
    }

    /// For a transpose, makes a step whole tiles if those fit a buffer.
    fn in_whole_tiles(mut self, buffer_bytes: u64) -> Self {
        if let [(kernel, step_runs @ 1)] = &mut self.kernels[..]
            && let Some(Tiles { group_runs, .. }) = transpose::tiles(kernel)
            && group_runs * self.step_bytes <= buffer_bytes
        {
            (*step_runs, self.step_bytes) = (group_runs, group_runs * self.step_bytes);
        }
        self
    }

    /// The DMA for `bytes` of the work, which pass through the buffer at `address`.
    pub fn dma_through(&self, bytes: Range<u64>, host_side: usize, address: u64) -> Slice {
        let mut copy = self.dma.clone();
        let buffer = &mut copy.sides[1 - host_side];
        buffer.offset = address.wrapping_sub(bytes.start) as i64;
        buffer.span = address..address + (bytes.end - bytes.start);
        Slice { copy: Arc::new(copy), bytes }
    }

    /// How the copy engines are called for the DMA.
    pub fn dma_route(&self) -> Route {
        if dma::prefers_rectangles(&self.dma) { Route::Pitched } else { Route::CopyEngine }
    }

    /// The most steps that pass through a buffer at once; at least one fits.
    pub fn chunk_steps(&self, buffer_bytes: u64) -> u64 {
        // Whole host runs where they fit, so that every DMA stays long and aligned.
        let unit =
            if self.dma.run_bytes <= buffer_bytes { self.dma.run_bytes } else { self.step_bytes };
        let (kernel, step_runs) = &self.kernels[0];
        (buffer_bytes / unit * unit / self.step_bytes)
            .clamp(1, kernel.most_runs_of_a_layer() / step_runs)
    }

    /// The steps of each chunk of `layer`.
    pub fn chunks(&self, layer: usize, buffer_bytes: u64) -> impl Iterator<Item = Range<u64>> {
        let ((kernel, step_runs), most) = (&self.kernels[0], self.chunk_steps(buffer_bytes));
        let Range { start, end } = kernel.runs_of_layer(layer);
        let end = end / step_runs;
        (start / step_runs..end)
            .step_by(most as usize)
            .map(move |first| first..end.min(first + most))
    }
}
