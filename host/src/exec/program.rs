//! Kernel launches, and the tables that they read.

use std::sync::Arc;

use bytemuck::Zeroable;
use kvferry_kernels::WARP_LANES;
use kvferry_kernels::common::divisor::Divisor;
use kvferry_kernels::common::table::Table;
use kvferry_kernels::manifest::Entry;
use kvferry_kernels::movement::{
    BadId, Collisions, Entries, INLINE_U64S, MAX_THREADS, PAIRS, Pairs, Run, Tiling,
};
use kvferry_kernels::packing::Field;

use crate::types::ids::Unit;
use crate::types::launch::Grid;
use crate::types::launch::Launch;
use crate::types::packed_format::wrong_field;
use crate::{Error, Result, Side};

/// How to read what a kernel says about ids on the device, and about packed blocks.
#[derive(Clone, Copy, Debug)]
pub struct Report {
    pub unit: Unit,
    pub limits: [u32; 2],
}

impl Report {
    /// The first u64 holds the address of a [`BadId`], which lies in the host's copy of the tables.
    /// The second holds that of the cells of [`Collisions`].
    pub const ADDRESS: Table = Collisions::REPORT;
    pub const BAD_ID_OFFSET: u64 = 16;
    const U64S: usize = 4;

    pub fn check(self, bad @ BadId { value, position, side }: BadId) -> Result<()> {
        if let Some((field, found, expected)) = Field::of_report(bad) {
            let whose = format!("the packed block at position {position}");
            return Err(wrong_field(&whose, field, found, expected));
        }
        if let BadId::WRITTEN_TWICE | BadId::READ_AND_WRITTEN = side {
            let other = if side == BadId::WRITTEN_TWICE { Side::Destination } else { Side::Source };
            let other = (other, (value >> 32) as usize);
            return Err(self.unit.collision(value as i32, position as usize, other));
        }
        let Some(side) = (side as usize).checked_sub(1) else { return Ok(()) };
        let (limit, noun, position) =
            (self.limits[side] as usize, self.unit.noun(), position as usize);
        Err(Error::SkippedId { side: Side::BOTH[side], noun, position, value, limit })
    }
}

#[derive(Clone, Debug, Default)]
pub struct Program {
    pub launches: Vec<Launch>,
    pub tables: Vec<u64>,
    /// Whether each entry is read so seldom that one run is faster without an upload.
    pub reads_tables_once: bool,
    /// Device u64s, after `tables`, that the launches write.
    pub scratch_u64s: usize,
    pub report: Option<Report>,
    /// For its first launch, if the host cannot rule them out.
    pub collisions: Option<Collisions>,
    /// The u64 of `tables` that is to hold the address of the scratch, on a multiple of 256.
    pub scratch_address: Option<usize>,
    /// The number of launches up to the end of each layer, if the work goes layer by layer.
    pub layer_ends: Vec<usize>,
    /// The lists of ids that are in `tables`.
    pub ids: Vec<(Arc<Vec<i32>>, Table)>,
    /// Whether its kernels take only the address of the tables.
    pub is_indirect: bool,
    /// The SMs that its launches keep to, and so the upload of its tables.
    pub max_sms: Option<u32>,
}

impl Program {
    pub fn indirect() -> Self {
        Self { is_indirect: true, ..Self::default() }
    }

    /// One launch that copies a program's tables from pinned memory to the device.
    pub fn upload(tables: Run, max_sms: Option<u32>) -> Self {
        /// What a warp's lanes load before they store any.
        const TASK_VECTORS: u32 = 4 * WARP_LANES;
        let (tiling, warps) = match max_sms {
            None => (Tiling::DIRECT, 4),
            Some(_) => (Tiling::new(TASK_VECTORS, 1, false), MAX_THREADS / WARP_LANES),
        };
        let segments = Run::segment_count(tables.bytes, tiling.segment_vectors.get()) as u32;
        let blocks =
            segments.div_ceil(tiling.task_segments * warps).min(max_sms.unwrap_or(u32::MAX));
        let params = Pairs {
            src: Table::own(0),
            dst: Table::own(1),
            run_bytes: tables.bytes,
            tiling,
            run_segments: Divisor::new(segments),
            segments,
            ..Zeroable::zeroed()
        };
        let mut program = Self { tables: vec![tables.src, tables.dst], ..Self::default() };
        program.launch(
            PAIRS,
            &params,
            Grid { blocks, threads: warps * WARP_LANES, shared_bytes: 0 },
        );
        program
    }

    pub fn reporting(mut self, report: Option<Report>) -> Self {
        self.tables.resize(report.map_or(0, |_| Report::U64S), 0);
        Self { report, ..self }
    }

    pub fn add_i32s(&mut self, values: &[i32]) -> Table {
        let first = self.tables.len();
        // The other side's list usually follows, and growing would copy this one.
        self.tables.reserve(if self.ids.is_empty() { values.len() + INLINE_U64S / 4 } else { 0 });
        self.tables.resize(first + values.len().div_ceil(2), 0);
        bytemuck::cast_slice_mut(&mut self.tables[first..])[..values.len()].copy_from_slice(values);
        Table::own(first)
    }

    /// Adds a list that several launches may share.
    pub fn add_ids(&mut self, ids: &Arc<Vec<i32>>) -> Table {
        if let Some(&(_, table)) = self.ids.iter().find(|(other, _)| Arc::ptr_eq(other, ids)) {
            return table;
        }
        let table = self.add_i32s(ids);
        self.ids.push_mut((ids.clone(), table)).1
    }

    pub fn passes_tables_inline(&self) -> bool {
        (1..=INLINE_U64S).contains(&self.tables.len())
            && self.scratch_u64s == 0
            && !self.has_only_a_report()
            && !self.is_indirect
    }

    /// A kernel reads such tables only when it meets a bad id, so they stay on the host.
    pub fn has_only_a_report(&self) -> bool {
        let is_all = self.tables.len() == Report::U64S && self.scratch_u64s == 0;
        is_all && self.report.is_some() && self.collisions.is_none()
    }

    /// The entry that suits the tables, which must be complete.
    pub fn entry(&self, entries: Entries) -> Entry {
        if self.passes_tables_inline() { entries.inline } else { entries.indirect }
    }

    /// Adds a launch. The tables must be complete.
    pub fn launch(&mut self, entries: Entries, params: &impl bytemuck::Pod, grid: Grid) {
        self.launches.push(Launch::new(self.entry(entries), params, grid));
    }
}
