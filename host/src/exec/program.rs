//! Kernel launches, and the tables that they read.

use std::sync::Arc;

use bytemuck::Zeroable;
use kvferry_kernels::WARP_LANES;
use kvferry_kernels::common::divisor::Divisor;
use kvferry_kernels::common::table::Table;
use kvferry_kernels::movement::{Collisions, INLINE_U64S, MAX_THREADS, PAIRS, Pairs, Run, Tiling};

use crate::types::launch::{Grid, Launch};

#[derive(Clone, Debug, Default)]
pub struct Program {
    pub launches: Vec<Launch>,
    pub tables: Vec<u64>,
    /// Whether each entry is read so seldom that one run is faster without an upload.
    pub reads_tables_once: bool,
    /// Device u64s, after `tables`, that the launches write.
    pub scratch_u64s: usize,
    /// The search that its first launch makes, if the host cannot rule collisions out.
    pub collisions: Option<Collisions>,
    /// The u64 of `tables` that is to hold the address of the scratch, on a multiple of 256.
    pub scratch_address: Option<usize>,
    /// The number of launches up to the end of each layer, if the work goes layer by layer.
    pub layer_ends: Vec<usize>,
    /// The lists of ids that are in `tables`.
    pub ids: Vec<(Arc<Vec<i32>>, Table)>,
    /// The SMs that its launches keep to, and so the upload of its tables.
    pub max_sms: Option<u32>,
}

impl Program {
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
        let grid = Grid { blocks, threads: warps * WARP_LANES, shared_bytes: 0 };
        let launches = vec![Launch::new(PAIRS, &params, grid)];
        Self { launches, tables: vec![tables.src, tables.dst], ..Self::default() }
    }

    /// Adds a u64 that the executor will fill with an address.
    pub fn add_address(&mut self) -> usize {
        self.tables.push(0);
        self.tables.len() - 1
    }

    pub fn add_i32s(&mut self, values: &[i32]) -> Table {
        let first = self.tables.len();
        // The other side's list usually follows, and growing would copy this one.
        self.tables.reserve(if self.ids.is_empty() { values.len() + INLINE_U64S[0] } else { 0 });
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
}
