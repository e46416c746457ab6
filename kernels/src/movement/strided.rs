//! Runs of one size, numbered by nested loops over two strided views. It serves every transfer,
//! permute and pitched copy.

use bytemuck::{Pod, Zeroable};

use super::{Collisions, Run, Runs, Tables, Tiling};
use crate::common::divisor::Divisor;
use crate::common::fault::Fault;
use crate::common::table::Table;

/// The six axes, and one more for the small blocks inside a large one.
pub const MAX_LOOPS: usize = 7;
pub const NO_PADDING_ID: i32 = i32::MIN;

/// What one step of a loop adds, for the source and for the destination. All sums wrap.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Loop {
    pub strides: [u64; 2],
    pub base_strides: [u32; 2],
    pub id_strides: [u32; 2],
    pub extent: Divisor,
    pub padding: u32,
}

/// How one side turns the loops' sums into an address.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct CopySide {
    pub offset: u64,
    /// Addresses to add the offset to, if there are several.
    pub bases: Table,
    /// Signed ids of `id_bytes` each. With 0 bytes there is no table, and every id is 0.
    pub ids: Table,
    pub block_stride: u64,
    pub token_stride: u64,
    /// An id is a block times this, plus a token.
    pub block_slots: Divisor,
    pub block_base_stride: u32,
    pub id_limit: u32,
    pub id_bytes: u32,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct StridedCopy {
    /// Innermost first.
    pub loops: [Loop; MAX_LOOPS],
    pub sides: [CopySide; 2],
    pub run_bytes: u64,
    /// Only the launch that has the first run looks for them.
    pub collisions: Collisions,
    pub tiling: Tiling,
    pub run_segments: Divisor,
    pub segments: u32,
    /// The run that this launch starts at.
    pub first_run: u32,
    pub depth: u32,
    /// Not 0 if an id of -1 is padding rather than a mistake.
    pub allows_padding: u32,
    /// A pair with this destination is skipped, whatever its source. [`NO_PADDING_ID`] is none.
    pub padding_id: i32,
}

/// The sums of the loops for one side.
#[derive(Clone, Copy, Default)]
struct Position {
    offset: u64,
    base: u32,
    id: u32,
}

impl StridedCopy {
    /// The run that a segment belongs to, and which of the run's segments it is. The run is empty
    /// if one of its ids is padding, or is out of range and so reported.
    #[inline(always)]
    pub fn locate(&self, tables: &impl Tables, segment: u32) -> (Run, u32) {
        let (run, part) = self.run_segments.div_rem(segment);
        let [from, to] = self.positions(self.first_run + run);
        // Both sides' loads are issued before either is used: each can be a miss to DRAM.
        let [src, dst] = &self.sides;
        let entries = (src.read(tables, from), dst.read(tables, to));
        let may_be_padding = entries.1.id_halves[0] == self.padding_id as u32;
        if !(src.has_valid_id(entries.0) & dst.has_valid_id(entries.1)) | may_be_padding {
            core::hint::cold_path();
            if self.padding_id == NO_PADDING_ID || dst.id(entries.1) != self.padding_id.into() {
                self.report_if_bad(tables, 0, from, entries.0);
                self.report_if_bad(tables, 1, to, entries.1);
            }
            return (Run::default(), 0);
        }
        let terms = [src.terms(tables, from, entries.0), dst.terms(tables, to, entries.1)];
        let [src, dst] = terms.map(|[known, base]| known.wrapping_add(base));
        (Run { src, dst, bytes: self.run_bytes }, part)
    }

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

    /// Reports the id on `side` unless it is in range, or is padding.
    #[inline(always)]
    fn report_if_bad(
        &self,
        tables: &impl Tables,
        side: usize,
        position: Position,
        entries: Entries,
    ) {
        let value = self.sides[side].id(entries);
        let is_padding = value == -1 && self.allows_padding != 0;
        if !self.sides[side].has_valid_id(entries) && !is_padding {
            let kind = if side == 0 { Fault::SOURCE_ID } else { Fault::DESTINATION_ID };
            tables.report(Fault { value, position: position.id, kind });
        }
    }
}

impl Loop {
    #[inline(always)]
    fn advance(&self, side: usize, position: Position, index: u32) -> Position {
        Position {
            offset: position.offset.wrapping_add(self.strides[side].wrapping_mul(index.into())),
            base: position.base + self.base_strides[side] * index,
            id: position.id + self.id_strides[side] * index,
        }
    }
}

/// What one side reads from its tables before it knows its id.
#[derive(Clone, Copy)]
struct Entries {
    id_halves: [u32; 2],
    base: u64,
}

impl CopySide {
    #[inline(always)]
    fn read(&self, tables: &impl Tables, position: Position) -> Entries {
        let first = position.id * (self.id_bytes / 4);
        Entries {
            id_halves: [
                tables.read_u32_if(self.ids, first, self.id_bytes != 0),
                tables.read_u32_if(self.ids, first + 1, self.id_bytes == 8),
            ],
            base: tables.read_u64_if(
                self.bases,
                position.base,
                self.bases.is_present() & (self.block_base_stride == 0),
            ),
        }
    }

    #[inline(always)]
    fn id(&self, Entries { id_halves: [low, high], .. }: Entries) -> i64 {
        if self.id_bytes == 8 {
            i64::from(high) << 32 | i64::from(low)
        } else {
            (low as i32).into()
        }
    }

    /// A negative 32-bit id is above every limit when taken as unsigned.
    #[inline(always)]
    fn has_valid_id(&self, Entries { id_halves: [low, high], .. }: Entries) -> bool {
        (low < self.id_limit) & (high == 0)
    }

    /// Two terms of the address, the second of which may be a load that is still under way.
    #[inline(always)]
    fn terms(&self, tables: &impl Tables, position: Position, entries: Entries) -> [u64; 2] {
        let (block, token) = self.block_slots.div_rem(entries.id_halves[0]);
        let known = self
            .offset
            .wrapping_add(position.offset)
            .wrapping_add(entries.base)
            .wrapping_add(self.block_stride.wrapping_mul(block.into()))
            .wrapping_add(self.token_stride.wrapping_mul(token.into()));
        [
            known,
            tables.read_u64_if(
                self.bases,
                position.base + block * self.block_base_stride,
                self.block_base_stride != 0,
            ),
        ]
    }
}

impl<T: Tables> Runs<T> for StridedCopy {
    #[inline(always)]
    fn tiling(&self) -> &Tiling {
        &self.tiling
    }

    #[inline(always)]
    fn segment_count(&self, _: &T) -> u32 {
        self.segments
    }

    #[inline(always)]
    fn collisions(&self) -> Option<&Collisions> {
        Some(&self.collisions)
    }

    #[inline(always)]
    fn locate(&self, tables: &T, segment: u32) -> (Run, u32) {
        Self::locate(self, tables, segment)
    }
}
