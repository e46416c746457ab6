//! Plans the prefill kernels, which take tiles of one head's queries.

use bytemuck::Zeroable;
use kvferry_kernels::attention::{
    HOPPER, HopperParams, LIST_WORK, MASK_KEYS, MASK_ROWS, PORTABLE, PREPARE, PackedMask, Schedule,
    Tiling, UNBOUNDED, Variant, WorkList,
};
use kvferry_kernels::common::divisor::Divisor;

use super::operands::Placed;
use super::{AttentionShape, Checked, HELPER_WARPS, MAX_WORK_TILES};
use crate::error::check_range;
use crate::types::launch::Hardware;
use crate::{Error, Result};

const MAX_DIM: u32 = 256;
/// The fixed cost of a tile of keys, as a number of query rows.
const OVERHEAD_ROWS: u32 = 40;

pub struct Prefill {
    variant: Variant,
    is_hopper: bool,
    /// If the work is listed on the GPU, sequences of up to this many queries are left out.
    short_queries: Option<usize>,
    /// The most row tiles of one head, in the whole batch.
    row_tiles: usize,
    claims_work: bool,
    /// In the work list, after its header.
    entries: usize,
    /// Of the packed mask: sequences, tiles of rows, and tiles of keys.
    mask_tiles: [usize; 3],
}

impl Checked<'_> {
    /// Why the prefill kernels cannot serve, if they cannot.
    pub(super) fn prefill_obstacle(&self) -> Option<&'static str> {
        let params = &self.params;
        [
            (params.is_fp8 != 0, "only the decode kernel reads FP8"),
            (
                params.dim.max(params.value_dim) > MAX_DIM,
                "only the decode kernels take heads of over 256",
            ),
            (self.request.bias.is_some(), "only the decode kernel adds a bias"),
            (params.dense.head != 0, "only the decode kernel takes a mask for each head"),
        ]
        .into_iter()
        .find_map(|(holds, why)| holds.then_some(why))
    }
}

impl Prefill {
    pub fn new(
        checked: &Checked,
        inputs: &[Placed; 3],
        hardware: Hardware,
        short_queries: Option<usize>,
    ) -> Result<Self> {
        let AttentionShape { batch, heads, queries, keys, .. } = checked.request.shape;
        let params = &checked.params;
        let is_hopper = checked.hopper_obstacle(inputs, hardware).is_none();
        let resident = hardware.sms as usize * if is_hopper { 1 } else { 2 };
        let variant = pick_variant(checked, is_hopper, resident, short_queries.is_some())?;
        let rows = variant.tiling.rows as usize;
        let padded = |queries: usize| batch as u128 * queries.div_ceil(rows) as u128;
        let row_tiles = short_queries.map_or(padded(queries), |short| {
            let (all, longest) = (checked.all_queries(), params.queries.limit as usize);
            let part_filled = (all / (short as u128 + 1)).min(batch as u128);
            padded(longest).min(all / rows as u128 + part_filled).max(1)
        });
        check_range(
            "the number of tiles of queries",
            row_tiles * heads as u128,
            0,
            MAX_WORK_TILES,
        )?;
        let (row_tiles, work_tiles) = (row_tiles as usize, row_tiles as usize * heads);

        let mask_tiles = match params.is_dense() {
            true => [
                batch,
                queries.next_multiple_of(rows) / MASK_ROWS as usize,
                keys.div_ceil(MASK_KEYS as usize),
            ],
            false => [0; 3],
        };
        let count = mask_tiles.iter().map(|&tiles| tiles as u128).product::<u128>();
        check_range("the number of tiles of the mask", count, 0, MAX_WORK_TILES)?;
        let has_tables =
            checked.request.query_table.is_some() || checked.request.key_table.is_some();
        let is_uneven = has_tables || params.is_dense() || params.window != [UNBOUNDED; 2];
        Ok(Self {
            variant,
            is_hopper,
            short_queries,
            row_tiles,
            claims_work: is_hopper && is_uneven && work_tiles > resident,
            entries: if short_queries.is_some() { work_tiles } else { 0 },
            mask_tiles,
        })
    }

    pub fn lists_work(&self) -> bool {
        self.short_queries.is_some()
    }

    /// The workspace has the list or just its counter, then a dense mask's bits, then its flags.
    /// These are where each of the three ends.
    fn workspace_ends(&self) -> [usize; 3] {
        let tiles: usize = self.mask_tiles.iter().product();
        let list = (1 + self.entries) * WorkList::ENTRY_BYTES as usize;
        let bits = list + tiles * (MASK_ROWS * MASK_KEYS / 8) as usize;
        [list, bits, bits + tiles]
    }

    pub fn workspace_bytes(&self) -> usize {
        let is_needed = self.mask_tiles[0] != 0 || self.claims_work || self.lists_work();
        if is_needed { self.workspace_ends()[2] } else { 0 }
    }

    /// Returns what it does, for the plan's summary.
    pub fn launch(
        &self,
        checked: &mut Checked,
        inputs: &[Placed; 3],
        hardware: Hardware,
        workspace: u64,
    ) -> Result<String> {
        let AttentionShape { batch, heads, queries, keys, .. } = checked.request.shape;
        let mut params = checked.params;
        let [batch, heads, row_tiles] = [batch, heads, self.row_tiles].map(|count| count as u32);
        let Variant { tiling: Tiling { rows, keys: tile_keys, .. }, entry, .. } = self.variant;
        params.counter = if self.claims_work { workspace } else { 0 };
        if let Some(short_queries) = self.short_queries.map(|queries| queries as u32) {
            params.schedule = Schedule::new(1, heads, row_tiles, 1);
            let (rows, sms) = (Divisor::new(rows), hardware.sms);
            params.list = WorkList { address: workspace, rows, short_queries, sms, unused: 0 };
            let blocks = batch.div_ceil(HELPER_WARPS).min(sms);
            checked.computation.launch(LIST_WORK, &params, blocks).uses_pdl = hardware.has_bulk;
        } else {
            let what = "the most queries in a sequence, with no workspace to list the work in,";
            check_range(what, checked.likely_queries(), 0, queries)?;
            params.queries.limit = params.queries.most;
            checked.params.queries = params.queries;
            let group =
                Schedule::l2_group_heads(&params, keys as u32, row_tiles / batch, hardware.sms);
            params.schedule = Schedule::new(batch, heads, row_tiles / batch, group);
        }
        if params.is_dense() || self.claims_work && !self.lists_work() {
            let [_, row_tiles, key_tiles] =
                self.mask_tiles.map(|tiles| Divisor::new(tiles.max(1) as u32));
            let [bits, flags, _] = self.workspace_ends().map(|end| workspace + end as u64);
            params.packed = PackedMask { bits, flags, key_tiles, row_tiles };
            let blocks = self.mask_tiles.iter().product::<usize>().max(1);
            checked.computation.launch(PREPARE, &params, blocks as u32).uses_pdl =
                hardware.has_bulk;
        }

        let work_tiles = params.schedule.work_tiles;
        if self.is_hopper {
            let (box_rows, [q, k, v]) = (checked.box_rows(tile_keys), inputs);
            params.pages.box_rows = box_rows;
            let maps = [
                q.map(params.dim, rows),
                k.map(params.dim, box_rows),
                v.map(params.value_dim, box_rows),
            ];
            checked.computation.set_maps(maps.into());
            let params = HopperParams { common: params, ..HopperParams::zeroed() };
            checked.computation.launch(entry, &params, work_tiles.min(hardware.sms)).uses_pdl =
                true;
        } else {
            checked.computation.launch(entry, &params, work_tiles);
        }
        let unit = if self.is_hopper { "wgmma" } else { "mma.sync" };
        Ok(format!("{unit} on tiles of {rows} x {tile_keys}"))
    }
}

/// The smallest head that fits, with the rows that take the fewest waves of `resident` blocks.
fn pick_variant(
    checked: &Checked,
    is_hopper: bool,
    resident: usize,
    lists_work: bool,
) -> Result<Variant> {
    let AttentionShape { batch, heads, queries, .. } = checked.request.shape;
    let params = &checked.params;
    let fits = |Variant { tiling, is_bf16, .. }: &&Variant| {
        tiling.dim >= params.dim
            && tiling.value_dim >= params.value_dim
            && *is_bf16 == (params.is_bf16 != 0)
    };
    let is_allowed = |variant: &&Variant| {
        checked.request.tile_rows.is_none_or(|rows| rows == variant.tiling.rows as usize)
    };
    let variants = if is_hopper { &HOPPER[..] } else { &PORTABLE[..] }.iter().filter(fits);
    // Sizes that round up alike stay together, so that each keeps all its choices of rows.
    let dim = params.dim.max(params.value_dim).next_power_of_two().max(64);
    let variants = variants.filter(|variant| variant.tiling.dim <= dim);
    let queries = if lists_work { checked.likely_queries() } else { queries };
    let sequences =
        if lists_work { checked.all_queries().div_ceil(queries as u128) } else { u128::MAX };
    let cost = |Variant { tiling, .. }: &&Variant| {
        let work_tiles = sequences.min(batch as u128)
            * heads as u128
            * queries.div_ceil(tiling.rows as usize) as u128;
        let waves = work_tiles.div_ceil(resident as u128);
        (tiling.dim, waves * u128::from(tiling.rows + OVERHEAD_ROWS))
    };
    variants.clone().filter(is_allowed).min_by_key(cost).copied().ok_or_else(|| {
        let allowed = Vec::from_iter(variants.map(|variant| variant.tiling.rows));
        let rows = checked.request.tile_rows.unwrap_or(0);
        Error::invalid("tile_rows", rows, format_args!("one of {allowed:?}"))
    })
}
