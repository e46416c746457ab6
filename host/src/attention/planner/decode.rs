//! Plans the decode kernels, which pack a group's heads into rows and split the keys.

use bytemuck::Zeroable;
use kvferry_kernels::attention::HopperParams;
use kvferry_kernels::attention::decode::{MLA, MlaMemory, Split, Tiling, VARIANTS, Variant, WARPS};
use kvferry_kernels::common::divisor::Divisor;
use kvferry_kernels::common::tile::WARP_ROWS;
use kvferry_kernels::manifest::Entry;

use super::operands::Placed;
use super::{AttentionShape, Checked};
use crate::Result;
use crate::error::check_range;
use crate::types::launch::Hardware;

/// Each needs a few positions within 31 bits.
const MAX_PACKED_TILES: u128 = 1 << 29;
const MAX_STAGES: u32 = 4;
/// Two blocks on an SM hide each other's prologues and epilogues.
const BLOCKS_PER_SM: u32 = 2;
/// The driver keeps this much of an SM's shared memory for each block.
const RESERVED_BYTES: u32 = 1 << 10;
const MAX_SIBLINGS: u32 = 8;
/// In tiles. A shorter share loses more by filling a deep pipeline than it gains.
const MIN_LONG_SHARE: u32 = 16;

pub struct Decode {
    entry: Entry,
    is_mla: bool,
    tile_keys: u32,
    shared_bytes: u32,
    /// But for the address of the partial results.
    split: Split,
    splits_keys: bool,
    likely_rows: u32,
    value_dim: u32,
}

/// The blocks that fit an SM, and the stages of each.
fn pipeline(
    tiling: Tiling,
    values_in_keys: bool,
    most_blocks: u32,
    hardware: Hardware,
) -> Result<(u32, u32)> {
    let bytes = |stages| tiling.shared_bytes(stages, values_in_keys);
    let stages_for = |blocks: u32| {
        let room = (hardware.shared_bytes + RESERVED_BYTES) / blocks - RESERVED_BYTES;
        (2..=MAX_STAGES).rev().find(|&stages| bytes(stages) <= room).map(|stages| (blocks, stages))
    };
    check_range("the shared memory that this head size needs", bytes(2), 0, hardware.shared_bytes)?;
    Ok((1..=most_blocks).rev().find_map(stages_for).expect("two stages fit"))
}

/// Gives up a few `shares` if their ends then meet those of work tiles of one length.
fn aligned(shares: u32, work_tiles: u32) -> u32 {
    let fits = |&own: &u32| own.is_multiple_of(work_tiles) || work_tiles.is_multiple_of(own);
    (shares - shares / 25..=shares).rev().find(fits).unwrap_or(shares)
}

impl Decode {
    /// Whether it can number the work tiles of short sequences, with this many heads in the batch.
    pub fn takes(all_heads: usize) -> bool {
        all_heads as u128 <= MAX_PACKED_TILES / 2
    }

    /// It leaves out sequences of over `most_queries`.
    pub fn new(
        checked: &Checked,
        inputs: &[Placed; 3],
        hardware: Hardware,
        is_lean: bool,
        most_queries: Option<usize>,
    ) -> Result<Self> {
        let (params, [_, k, v]) = (&checked.params, inputs);
        let values_in_keys = bytemuck::bytes_of(&k.view) == bytemuck::bytes_of(&v.view)
            && params.value_dim <= params.dim;
        let fits = |Variant { tiling, is_bf16, fp8, .. }: &&Variant| {
            let has_type = tiling.is_fp8 || *is_bf16 == (params.is_bf16 != 0);
            *fp8 == params.fp8
                && has_type
                && tiling.dim >= params.dim
                && tiling.value_dim >= params.value_dim
        };
        let &Variant { tiling, entry, .. } =
            VARIANTS.iter().find(fits).expect("the sizes are checked");
        let is_mla = values_in_keys
            && tiling.dim == MlaMemory::DIM
            && !(tiling.is_fp8 || params.is_dense() || checked.request.bias.is_some())
            && checked.has_whole_boxes()
            && checked.hopper_obstacle(&[*k], hardware).is_none();

        let tile_keys = if is_mla { MlaMemory::KEYS } else { tiling.keys() };

        let AttentionShape { batch, heads, kv_heads, .. } = checked.request.shape;
        let longest = most_queries.unwrap_or(params.queries.limit as usize);
        check_range(
            "the rows of a sequence",
            longest as u128 * heads as u128,
            0,
            u128::from(Divisor::MAX) / 2,
        )?;
        let rows = |queries: usize| (queries.max(1) * heads / kv_heads) as u32;
        let likely = checked.likely_queries().min(longest);
        let is_invariant = checked.request.is_batch_invariant;
        let block_rows = if is_invariant {
            tile_keys
        } else {
            rows(likely).next_multiple_of(WARP_ROWS).min(tile_keys)
        };
        // A sibling with no rows would idle, so they follow the mean sequence.
        let mean = if most_queries.is_some() {
            1
        } else {
            likely.min((checked.all_queries() / batch as u128) as usize)
        };
        let siblings = rows(mean).div_ceil(block_rows).min(MAX_SIBLINGS);
        let tile_rows = u128::from(siblings * block_rows);

        let tile_heads = (1..=MAX_SIBLINGS / siblings)
            .rev()
            .find(|&heads| (kv_heads as u32).is_multiple_of(heads))
            .unwrap_or(1);
        let (siblings, head_tiles) = (siblings * tile_heads, kv_heads as u32 / tile_heads);
        let in_batch = checked.all_queries() * u128::from(rows(1)) / tile_rows + batch as u128;
        let row_tiles = in_batch.min(batch as u128 * u128::from(rows(longest)).div_ceil(tile_rows));
        let work_tiles = row_tiles.max(1) * u128::from(head_tiles);
        check_range("the number of tiles of queries", work_tiles, 0, MAX_PACKED_TILES)?;
        let most_positions = Divisor::MAX / work_tiles as u32 - Split::OVERHEAD;
        let key_tiles = params.keys.limit.div_ceil(tile_keys).clamp(1, most_positions);
        let splits_keys = !is_invariant && !is_lean && key_tiles > Split::MIN_SHARE;
        let useful = work_tiles as u32
            * if splits_keys {
                (key_tiles + Split::OVERHEAD).div_ceil(Split::MIN_SHARE)
            } else {
                1
            };

        // With a few long work tiles, one block fills an SM's bandwidth and leaves room for PDL.
        let is_light =
            !tiling.is_fp8 && tiling.parts == 1 && block_rows == WARP_ROWS && hardware.has_bulk;
        // Its warps then keep in step, which suits the DRAM, and a long share has room for more stages.
        let is_alone = is_light && work_tiles as u32 * siblings <= hardware.sms;
        let likely_tiles =
            work_tiles * u128::from(siblings) * u128::from(params.keys.most.div_ceil(tile_keys));
        let is_long = likely_tiles >= u128::from(MIN_LONG_SHARE * hardware.sms);
        let most_blocks = if is_alone && is_long { 1 } else { BLOCKS_PER_SM };
        let (per_sm, stages) = pipeline(tiling, values_in_keys, most_blocks, hardware)?;
        let per_sm = if is_mla || is_alone { 1 } else { per_sm };
        let (entry, shared_bytes) = match is_mla {
            true => (MLA[params.is_bf16 as usize], MlaMemory::END),
            false => (entry, tiling.shared_bytes(stages, values_in_keys)),
        };
        let shares = (per_sm * hardware.sms / siblings).clamp(1, useful);
        let stage_bytes = tiling.stage_bytes(values_in_keys);
        let is_whole = |tokens: usize| tokens.is_multiple_of((tiling.keys() / WARPS) as usize);
        let split = Split {
            partials: 0,
            siblings: Divisor::new(siblings),
            tile_heads: Divisor::new(tile_heads),
            tile_rows: Divisor::new(tile_rows as u32),
            block_rows,
            blocks: aligned(shares, work_tiles as u32) * siblings,
            head_tiles,
            most_queries: longest as u32,
            most_positions,
            stages,
            stage_bytes,
            values_offset: if values_in_keys { 0 } else { tiling.key_bytes() },
            has_whole_slabs: checked.page_tokens().is_none_or(is_whole).into(),
            is_streamed: (rows(likely) <= block_rows).into(),
            has_free_warps: (block_rows == WARP_ROWS && !is_alone).into(),
        };
        let (likely_rows, value_dim) = (rows(mean).min(block_rows), params.value_dim);
        Ok(Self {
            entry,
            is_mla,
            tile_keys,
            shared_bytes,
            split,
            splits_keys,
            likely_rows,
            value_dim,
        })
    }

    pub fn workspace_bytes(&self) -> usize {
        let end = self.split.slot_row(2 * self.split.blocks, 0, self.value_dim);
        if self.splits_keys { end as usize } else { 0 }
    }

    pub fn likely_rows_to_merge(&self) -> u32 {
        if self.splits_keys { self.split.blocks * self.likely_rows } else { 0 }
    }

    /// Returns what it does, for the plan's summary.
    pub fn launch(
        &self,
        checked: &mut Checked,
        [_, k, _]: &[Placed; 3],
        hardware: Hardware,
        workspace: u64,
    ) -> String {
        checked.params.split =
            Split { partials: if self.splits_keys { workspace } else { 0 }, ..self.split };
        let (mut params, Split { blocks, block_rows, .. }) = (checked.params, self.split);
        let launch = if self.is_mla {
            params.pages.box_rows = checked.box_rows(self.tile_keys);
            checked.computation.set_maps(vec![k.map(params.dim, params.pages.box_rows)]);
            checked.computation.launch(
                self.entry,
                &HopperParams { common: params, ..Zeroable::zeroed() },
                blocks,
            )
        } else {
            checked.computation.launch(self.entry, &params, blocks)
        };
        (launch.uses_pdl, launch.grid.shared_bytes) = (hardware.has_bulk, self.shared_bytes);
        format!(
            "decode with {} on tiles of {block_rows} packed rows x {}, keys {} {blocks} blocks",
            if self.is_mla { "wgmma" } else { "mma.sync" },
            self.tile_keys,
            if self.splits_keys { "split over" } else { "whole on" },
        )
    }
}
