//! Runs of one size, numbered by nested loops over two strided views. It serves every transfer,
//! permute and pitched copy.

use bytemuck::{Pod, Zeroable};

use super::{Run, Runs, Table, Tables, Tiling};
use crate::divisor::Divisor;

/// The six axes, and one more for the small blocks inside a large one.
pub const MAX_LOOPS: usize = 7;

/// What one step of a loop adds, for the source and for the destination. All sums wrap.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Loop {
    pub strides: [u64; 2],
    pub base_steps: [u32; 2],
    pub id_steps: [u32; 2],
    pub extent: Divisor,
    pub padding: u32,
}

/// How one side turns the loops' sums into an address.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct End {
    pub offset: u64,
    /// Addresses to add the offset to, if there are several.
    pub bases: Table,
    /// Signed ids of `id_bytes` each, if there are any.
    pub ids: Table,
    pub block_stride: u64,
    pub token_stride: u64,
    /// An id is a block times this, plus a token.
    pub block_slots: Divisor,
    pub block_base_step: u32,
    pub id_limit: u32,
    pub id_bytes: u32,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Nest {
    /// Innermost first.
    pub loops: [Loop; MAX_LOOPS],
    pub ends: [End; 2],
    pub run_bytes: u64,
    /// Holds the address to write a [`BadId`] to. Absent if the host has checked every id.
    pub report: Table,
    pub tiling: Tiling,
    pub run_segments: Divisor,
    pub segments: u32,
    /// The run that this launch starts at.
    pub first_run: u32,
    pub depth: u32,
    /// Not 0 if an id of -1 is padding rather than a mistake.
    pub allows_padding: u32,
    pub padding: u32,
}

/// An id that was out of range. One store writes all of it, so two reports never mix.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C, align(16))]
pub struct BadId {
    pub value: i64,
    pub position: u32,
    /// 1 for the source, 2 for the destination, 0 for no report.
    pub side: u32,
}

/// The sums of the loops for one side.
#[derive(Clone, Copy, Default)]
struct Position {
    offset: u64,
    base: u32,
    id: u32,
}

impl Nest {
    #[inline(always)]
    fn positions(&self, run: u32) -> [Position; 2] {
        let (mut positions, mut rest) = ([Position::default(); 2], run);
        // Unrolled by hand: a run-time index would copy the parameters to the stack.
        macro_rules! step {
            ($($level:literal)*) => {$(
                if $level < self.depth {
                    let level = &self.loops[$level];
                    let (outer, index) = level.extent.div_rem(rest);
                    positions = [level.advance(0, positions[0], index), level.advance(1, positions[1], index)];
                    rest = outer;
                }
            )*};
        }
        step!(0 1 2 3 4 5 6);
        let _ = rest;
        positions
    }

    /// The address on `SIDE`, unless its id says to skip the run.
    #[inline(always)]
    fn address<const SIDE: usize>(
        &self,
        tables: &impl Tables,
        position: Position,
        id: i64,
    ) -> Option<u64> {
        let end = &self.ends[SIDE];
        let (mut offset, mut base) = (end.offset.wrapping_add(position.offset), position.base);
        if end.ids.is_present() {
            if id as u64 >= u64::from(end.id_limit) {
                if self.report.is_present() && (id != -1 || self.allows_padding == 0) {
                    let bad = BadId { value: id, position: position.id, side: SIDE as u32 + 1 };
                    tables.report(tables.word(self.report, 0), bad);
                }
                return None;
            }
            let (block, token) = end.block_slots.div_rem(id as u32);
            offset = offset
                .wrapping_add(end.block_stride.wrapping_mul(block.into()))
                .wrapping_add(end.token_stride.wrapping_mul(token.into()));
            base += block * end.block_base_step;
        }
        Some(offset.wrapping_add(if end.bases.is_present() {
            tables.word(end.bases, base)
        } else {
            0
        }))
    }
}

impl Loop {
    #[inline(always)]
    fn advance(&self, side: usize, position: Position, index: u32) -> Position {
        Position {
            offset: position.offset.wrapping_add(self.strides[side].wrapping_mul(index.into())),
            base: position.base + self.base_steps[side] * index,
            id: position.id + self.id_steps[side] * index,
        }
    }
}

impl End {
    #[inline(always)]
    fn id(&self, tables: &impl Tables, position: Position) -> i64 {
        match self.id_bytes {
            4 => (tables.half_word(self.ids, position.id) as i32).into(),
            8 => tables.word(self.ids, position.id) as i64,
            _ => 0,
        }
    }
}

impl<T: Tables> Runs<T> for Nest {
    #[inline(always)]
    fn tiling(&self) -> &Tiling {
        &self.tiling
    }

    #[inline(always)]
    fn segment_count(&self, _: &T) -> u32 {
        self.segments
    }

    #[inline(always)]
    fn locate(&self, tables: &T, segment: u32) -> (Run, u32) {
        let (run, part) = self.run_segments.div_rem(segment);
        let [from, to] = self.positions(self.first_run + run);
        let ids = (self.ends[0].id(tables, from), self.ends[1].id(tables, to));
        match (self.address::<0>(tables, from, ids.0), self.address::<1>(tables, to, ids.1)) {
            (Some(src), Some(dst)) => (Run { src, dst, bytes: self.run_bytes }, part),
            _ => (Run::default(), 0),
        }
    }
}
