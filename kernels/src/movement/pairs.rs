//! Runs of one size, listed in two tables of addresses.

use bytemuck::{Pod, Zeroable};

use super::{Run, Runs, Table, Tables, Tiling};
use crate::divisor::Divisor;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Pairs {
    pub src: Table,
    pub dst: Table,
    pub run_bytes: u64,
    pub tiling: Tiling,
    pub run_segments: Divisor,
    pub segments: u32,
    /// Words from one entry of a table to the next: 2 when the tables are interleaved.
    pub table_step: u32,
    pub padding: u32,
}

impl<T: Tables> Runs<T> for Pairs {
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
        let (pair, part) = self.run_segments.div_rem(segment);
        let index = pair * self.table_step;
        let (src, dst) = (tables.word(self.src, index), tables.word(self.dst, index));
        (Run { src, dst, bytes: self.run_bytes }, part)
    }
}
