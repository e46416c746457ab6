//! Plans the copy of K and V that spares a long prefill its gathering.

use kvferry_kernels::attention::{COPY_CACHE, CacheCopy, GATHERING};
use kvferry_kernels::common::divisor::Divisor;
use kvferry_kernels::movement::LINE_BYTES;

use super::{AttentionShape, Checked, HELPER_WARPS, SHORT_GATHERED_QUERIES};
use crate::types::launch::{Hardware, MapShape, MapSpec};

/// It holds 32K tokens of 8 KV heads of 128.
const MAX_BYTES: usize = 128 << 20;
/// The copy pays once this many work tiles read each key: of an FP8 cache, and of 16 bits.
const MIN_FP8_READERS: u32 = 8;
const MIN_WIDE_READERS: u32 = 32;
const WORK_TILE_ROWS: u32 = GATHERING[0].tiling.rows;
const BLOCKS_PER_SM: u32 = 8;

#[derive(Clone, Copy)]
pub struct Copying {
    /// Where its spans and its rows start in the workspace.
    starts: [usize; 2],
    tile_bytes: usize,
    tiles: usize,
    least_queries: u32,
}

impl Copying {
    /// For a kernel that gathers, if it pays and a tile fits a workspace of `room` bytes after `used`.
    pub fn new(checked: &Checked, used: usize, room: usize) -> Option<Self> {
        let AttentionShape { batch, kv_heads, keys, .. } = checked.request.shape;
        let params = &checked.params;
        let readers = match params.fp8 {
            0 if checked.has_whole_boxes() => return None,
            0 => MIN_WIDE_READERS,
            _ => MIN_FP8_READERS,
        };
        let spared = (readers.div_ceil(params.group.get()) - 1) * WORK_TILE_ROWS;
        let least_queries = spared.max(SHORT_GATHERED_QUERIES as u32) + 1;
        let window = params.window.iter().map(|&keys| keys as usize).sum::<usize>() + 1;
        if checked.likely_queries().min(window) < least_queries as usize {
            return None;
        }

        let spans = used.next_multiple_of(CacheCopy::SPAN_BYTES as usize);
        let rows =
            (spans + batch * CacheCopy::SPAN_BYTES as usize).next_multiple_of(LINE_BYTES as usize);
        let tile_keys = CacheCopy::TILE_KEYS as usize;
        let tile_bytes = tile_keys * kv_heads * 2 * (params.dim + params.value_dim) as usize;
        let sequences = (checked.all_queries() / u128::from(least_queries)).min(batch as u128);
        let wanted = sequences as usize * keys.div_ceil(tile_keys);
        let tiles = wanted.min(room.saturating_sub(rows).min(MAX_BYTES) / tile_bytes);
        (tiles != 0).then_some(Self { starts: [spans, rows], tile_bytes, tiles, least_queries })
    }

    /// Where it ends in the workspace.
    pub fn end(&self) -> usize {
        self.starts[1] + self.tiles * self.tile_bytes
    }

    /// The most keys that it holds.
    pub fn keys(&self) -> usize {
        self.tiles * CacheCopy::TILE_KEYS as usize
    }

    /// Returns its parameters, and its maps of K and V in boxes of `box_rows`.
    pub fn launch(
        &self,
        checked: &mut Checked,
        hardware: Hardware,
        workspace: u64,
        box_rows: u32,
    ) -> (CacheCopy, [MapSpec; 2]) {
        let (mut params, rows) = (checked.params, self.keys() as u64);
        let (dims, kv_heads) = ([params.dim, params.value_dim], checked.request.shape.kv_heads);
        let [spans, keys] = self.starts.map(|start| workspace + start as u64);
        let head_bytes = dims.map(|dim| 2 * u64::from(dim) * rows);
        let copy = CacheCopy {
            spans,
            addresses: [keys, keys + kv_heads as u64 * head_bytes[0]],
            parts: Divisor::new(2 * kv_heads as u32),
            chunks: dims.map(|dim| Divisor::new(dim / 8)),
            tiles: self.tiles as u32,
            least_queries: self.least_queries,
            unused: 0,
        };
        params.copy = copy;
        let blocks =
            copy.slabs_in(copy.tiles).div_ceil(HELPER_WARPS).min(BLOCKS_PER_SM * hardware.sms);
        checked.computation.launch(COPY_CACHE, &params, blocks).uses_pdl = true;
        let map = |kv: usize| MapSpec {
            address: copy.addresses[kv],
            extents: [dims[kv].into(), rows, kv_heads as u64, 1],
            strides: [2 * u64::from(dims[kv]), head_bytes[kv], 16],
            shape: MapShape::Box([box_rows, 1, 1]),
        };
        (copy, [map(0), map(1)])
    }
}
