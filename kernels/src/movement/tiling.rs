//! How a launch's segments are dealt to warps.

use bytemuck::{Pod, Zeroable};

use super::{Collisions, Run, Segment, Tables, VECTOR_BYTES};
use crate::WARP_LANES;
use crate::common::divisor::Divisor;

/// The most segments in a launch. It leaves 32-bit task arithmetic room to step past the end.
pub const MAX_SEGMENTS: u32 = 1 << 30;
pub const MAX_THREADS: u32 = 1024;
/// A cache line, and the most that one request carries across the link.
pub const LINE_BYTES: u32 = 128;

const BARRIER_BYTES: u32 = 8;
/// Shared memory starts with one barrier for each warp; the warps' buffers follow.
const BUFFERS_START: u32 = MAX_THREADS / WARP_LANES * BARRIER_BYTES;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Tiling {
    /// The most vectors in a segment.
    pub segment_vectors: Divisor,
    /// Segments in a task, at most 32.
    pub task_segments: u32,
    /// Shared memory of each warp. With 0, vectors move through registers instead of bulk copies.
    pub buffer_bytes: u32,
    is_direct: u32,
    /// The most cache lines that a segment touches, if it moves line by line.
    pub segment_lines: Divisor,
    /// 1 to follow the source's lines, 2 the destination's, and 0 if it is for another kernel.
    pub line_side: u32,
}

impl Tiling {
    /// For small work, whose time is all latency: a thread for each vector, and no loop. The grid
    /// must have a warp for each task.
    pub const DIRECT: Self = Self { is_direct: 1, ..Self::new(1, WARP_LANES, false) };

    #[inline(always)]
    pub const fn is_direct(&self) -> bool {
        self.is_direct != 0
    }

    pub const fn new(segment_vectors: u32, task_segments: u32, bulk: bool) -> Self {
        // A shifted segment reads one more vector than it writes.
        let buffer_bytes =
            (task_segments * (segment_vectors + 1) * VECTOR_BYTES).next_multiple_of(128);
        Self {
            segment_vectors: Divisor::new(segment_vectors),
            task_segments,
            buffer_bytes: if bulk { buffer_bytes } else { 0 },
            is_direct: 0,
            segment_lines: Divisor::new(1),
            line_side: 0,
        }
    }

    /// For host memory on `side` that is not aligned to lines. From the start of its first line, a
    /// segment has less than a line more than `segment_bytes`.
    pub const fn by_lines(self, side: usize, segment_bytes: u32) -> Self {
        let lines = (segment_bytes + LINE_BYTES - 4).div_ceil(LINE_BYTES);
        Self {
            segment_lines: Divisor::new(lines),
            line_side: side as u32 + 1,
            buffer_bytes: 0,
            ..self
        }
    }

    #[inline(always)]
    pub const fn uses_bulk(&self) -> bool {
        self.buffer_bytes != 0
    }

    /// The first segment of each task that falls to warp `warp` out of `warps`.
    #[inline(always)]
    pub fn tasks(&self, segments: u32, (warp, warps): (u32, u32)) -> impl Iterator<Item = u32> {
        let (mut next, step) = (warp * self.task_segments, warps * self.task_segments);
        core::iter::from_fn(move || {
            let first = next;
            next = next.wrapping_add(step);
            (first < segments).then_some(first)
        })
    }

    /// Where a warp's barrier lies in shared memory.
    #[inline(always)]
    pub const fn barrier_offset(warp: u32) -> u32 {
        warp * BARRIER_BYTES
    }

    /// Where a warp's buffer lies in shared memory.
    #[inline(always)]
    pub const fn buffer_offset(&self, warp: u32) -> u32 {
        BUFFERS_START + warp * self.buffer_bytes
    }

    /// The shared memory of a block of `warps`.
    pub const fn shared_bytes(&self, warps: u32) -> u32 {
        if self.uses_bulk() { self.buffer_offset(warps) } else { 0 }
    }
}

/// A kernel's parameters, seen as a numbered list of segments. `T` reads its tables.
pub trait Runs<T: Tables> {
    fn tiling(&self) -> &Tiling;

    fn segment_count(&self, tables: &T) -> u32;

    #[inline(always)]
    fn collisions(&self) -> Option<&Collisions> {
        None
    }

    /// The run that a segment belongs to, and which of the run's segments it is.
    fn locate(&self, tables: &T, segment: u32) -> (Run, u32);

    /// The segment of `lane` in the task that starts at `first`; empty if there is none.
    #[inline(always)]
    fn segment(&self, tables: &T, segments: u32, first: u32, lane: u32) -> Segment {
        let tiling = self.tiling();
        if lane >= tiling.task_segments || first + lane >= segments {
            return Segment::default();
        }
        let (run, part) = self.locate(tables, first + lane);
        run.segment(part, tiling.segment_vectors.get())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn warps_take_tasks_in_turn_until_the_segments_end() {
        let tiling = Tiling::new(8, 5, false);
        assert!(tiling.tasks(41, (2, 3)).eq([10, 25, 40]));
        assert!(tiling.tasks(40, (2, 3)).eq([10, 25]));
    }

    #[test]
    fn barriers_and_then_buffers_lie_end_to_end() {
        let (tiling, warps) = (Tiling::new(8, 5, true), MAX_THREADS / WARP_LANES);
        assert!((0..warps).map(Tiling::barrier_offset).eq((0..256).step_by(8)));
        // Five segments of nine vectors are 720 bytes, which take six lines.
        assert_eq!([0, 1].map(|warp| tiling.buffer_offset(warp)), [256, 1024]);
        assert_eq!(tiling.shared_bytes(warps), 256 + 32 * 768);
    }
}
