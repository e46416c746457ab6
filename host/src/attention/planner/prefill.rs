//! Plans the prefill kernels, which take tiles of one head's queries.

use bytemuck::Zeroable;
use kvferry_kernels::attention::{
    BOUNDED, Broadcast, CHECK_TABLES, GATHERING, HOPPER, HopperParams, LIST_WORK, MASK_KEYS,
    MASK_ROWS, PORTABLE, PREPARE, PackedMask, Schedule, Tiling, UNBOUNDED, Variant, WorkList,
};
use kvferry_kernels::common::divisor::Divisor;

use super::cache_copy::Copying;
use super::operands::Placed;
use super::{AttentionShape, Checked, HELPER_WARPS, MAX_WORK_TILES};
use crate::error::check_range;
use crate::types::launch::Hardware;
use crate::{Error, Result};

const MAX_DIM: u32 = 256;
/// The fixed cost of a tile of keys, as a number of query rows.
const OVERHEAD_ROWS: u32 = 40;
/// In a kernel that gathers, the warp that checks a sequence's pages holds up V meanwhile. With more
/// pages than this, it is quicker to check them beforehand.
const MAX_PAGES_CHECKED_IN_PASSING: usize = 512;

/// The families of prefill kernels.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Portable,
    /// With `wgmma`, and TMA for K and V.
    Mapped,
    /// With `wgmma`, and `cp.async` for K and V.
    Gathering,
}

pub struct Prefill {
    variant: Variant,
    kind: Kind,
    /// If the work is listed on the GPU, sequences of up to this many queries are left out.
    short_queries: Option<usize>,
    /// The most row tiles of one head, in the whole batch.
    row_tiles: usize,
    claims_work: bool,
    /// In the work list, after its header.
    entries: usize,
    /// Of the packed mask: sequences, heads, tiles of rows, and tiles of keys.
    mask_tiles: [usize; 4],
    /// One for each sequence if its tables are checked beforehand, or else none.
    verdicts: usize,
}

impl Checked<'_> {
    /// The family that serves, and why; or else why none does.
    pub(super) fn prefill_kind(
        &self,
        inputs: &[Placed; 3],
        hardware: Hardware,
    ) -> Result<(Kind, &'static str), &'static str> {
        let params = &self.params;
        if params.dim.max(params.value_dim) > MAX_DIM {
            return Err("only the decode kernels take heads of over 256");
        }
        match (self.hopper_obstacle(inputs, hardware), params.fp8 != 0, self.request.bias.is_some())
        {
            (Some(_), true, _) => Err("without wgmma and TMA, only the decode kernel reads FP8"),
            (Some(_), _, true) => Err("without wgmma and TMA, only the decode kernel adds a bias"),
            (Some(why), ..) => Ok((Kind::Portable, why)),
            (None, true, _) => Ok((Kind::Gathering, "FP8 is widened as it is gathered")),
            (None, _, true) => Ok((Kind::Gathering, "the kernel that gathers also adds a bias")),
            _ if self.has_whole_boxes() => Ok((Kind::Mapped, "the GPU has wgmma")),
            _ => Ok((Kind::Gathering, "tensor maps load pages in multiples of 16 tokens")),
        }
    }

    /// Whether the prefill kernel multiplies in bf16. FP8 is widened to f16.
    fn computes_in_bf16(&self) -> bool {
        self.params.is_bf16 != 0 && self.params.fp8 == 0
    }

    /// Whether the kernel can copy the bias as it lies, in chunks of eight keys.
    fn can_stage_bias(&self) -> bool {
        let Broadcast { address, batch, head, row, key, element_bytes, is_bf16 } = self.params.bias;
        let has_own_type = element_bytes == 2 && (is_bf16 != 0) == self.computes_in_bf16();
        let has_chunks = key == 2 && self.request.shape.keys.is_multiple_of(8);
        has_own_type && has_chunks && (address | batch | head | row).is_multiple_of(16)
    }
}

impl Prefill {
    pub fn new(
        checked: &Checked,
        kind: Kind,
        hardware: Hardware,
        is_lean: bool,
        short_queries: Option<usize>,
    ) -> Result<Self> {
        let AttentionShape { batch, heads, queries, keys, .. } = checked.request.shape;
        let params = &checked.params;
        let is_hopper = kind != Kind::Portable;
        let resident = hardware.sms as usize * if is_hopper { 1 } else { 2 };
        let mut variant = pick_variant(checked, kind, resident, short_queries.is_some())?;
        if kind == Kind::Mapped && variant.is_bf16 && params.is_bounded() {
            variant = *BOUNDED.iter().find(|own| own.tiling == variant.tiling).unwrap_or(&variant);
        }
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
                if params.dense.head != 0 { heads } else { 1 },
                queries.next_multiple_of(rows) / MASK_ROWS as usize,
                keys.div_ceil(MASK_KEYS as usize),
            ],
            false => [0; 4],
        };
        let count = mask_tiles.iter().map(|&tiles| tiles as u128).product::<u128>();
        check_range("the number of tiles of the mask", count, 0, MAX_WORK_TILES)?;
        let has_tables =
            checked.request.query_table.is_some() || checked.request.key_table.is_some();
        let is_uneven = has_tables || params.is_dense() || params.window != [UNBOUNDED; 2];
        let has_long_table = params.pages.integers.table.is_foreign()
            && checked.page_tokens().is_some_and(|page| keys > page * MAX_PAGES_CHECKED_IN_PASSING);
        Ok(Self {
            variant,
            kind,
            short_queries,
            row_tiles,
            claims_work: is_hopper && is_uneven && work_tiles > resident,
            entries: if short_queries.is_some() { work_tiles } else { 0 },
            mask_tiles,
            verdicts: if kind == Kind::Gathering && has_long_table && !is_lean { batch } else { 0 },
        })
    }

    pub fn gathers(&self) -> bool {
        self.kind == Kind::Gathering
    }

    pub fn lists_work(&self) -> bool {
        self.short_queries.is_some()
    }

    /// The workspace has the list or just its counter, then a dense mask's bits, its flags, and the
    /// verdicts. These are where each of the four ends.
    fn workspace_ends(&self) -> [usize; 4] {
        let tiles: usize = self.mask_tiles.iter().product();
        let list = (1 + self.entries) * WorkList::ENTRY_BYTES as usize;
        let bits = list + tiles * (MASK_ROWS * MASK_KEYS / 8) as usize;
        [list, bits, bits + tiles, bits + tiles + self.verdicts]
    }

    pub fn workspace_bytes(&self) -> usize {
        let is_needed =
            self.mask_tiles[0] != 0 || self.claims_work || self.lists_work() || self.verdicts != 0;
        if is_needed { self.workspace_ends()[3] } else { 0 }
    }

    /// Returns what it does, for the plan's summary.
    pub fn launch(
        &self,
        checked: &mut Checked,
        inputs: &[Placed; 3],
        hardware: Hardware,
        workspace: u64,
        copy: Option<Copying>,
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
        let [bits, flags, verdicts, _] = self.workspace_ends().map(|end| workspace + end as u64);
        if self.verdicts != 0 {
            params.verdicts = verdicts;
            checked.computation.launch(CHECK_TABLES, &params, batch).uses_pdl = true;
        }
        let is_counter_zeroed = self.lists_work() || self.verdicts != 0;
        if params.is_dense() || self.claims_work && !is_counter_zeroed {
            let [_, heads, row_tiles, key_tiles] =
                self.mask_tiles.map(|tiles| Divisor::new(tiles.max(1) as u32));
            params.packed = PackedMask { bits, flags, key_tiles, row_tiles, heads, unused: 0 };
            let blocks = self.mask_tiles.iter().product::<usize>().max(1);
            checked.computation.launch(PREPARE, &params, blocks as u32).uses_pdl =
                hardware.has_bulk;
        }

        let work_tiles = params.schedule.work_tiles;
        let [q, k, v] = inputs;
        let (unit, maps) = match self.kind {
            Kind::Portable => ("mma.sync", Vec::new()),
            Kind::Gathering => {
                params.stages_bias = checked.can_stage_bias().into();
                let mut maps = vec![q.map(params.dim, rows)];
                if let Some(copy) = copy {
                    // Two warps load each tile.
                    let (own, of_keys) = copy.launch(checked, hardware, workspace, tile_keys / 2);
                    params.copy = own;
                    maps.extend(of_keys);
                }
                ("wgmma and cp.async", maps)
            }
            Kind::Mapped => {
                params.pages.box_rows = checked.box_rows(tile_keys);
                let of_keys = |tensor: &Placed, dim| tensor.map(dim, params.pages.box_rows);
                let [k, v] = [of_keys(k, params.dim), of_keys(v, params.value_dim)];
                ("wgmma", vec![q.map(params.dim, rows), k, v])
            }
        };
        if maps.is_empty() {
            checked.computation.launch(entry, &params, work_tiles);
        } else {
            checked.computation.set_maps(maps);
            let params = HopperParams { common: params, ..HopperParams::zeroed() };
            checked.computation.launch(entry, &params, work_tiles.min(hardware.sms)).uses_pdl =
                true;
        }
        let copied = copy.map(|copy| format!(", with up to {} keys copied first", copy.keys()));
        Ok(format!("{unit} on tiles of {rows} x {tile_keys}{}", copied.unwrap_or_default()))
    }
}

/// The smallest head that fits, with the rows that take the fewest waves of `resident` blocks.
fn pick_variant(
    checked: &Checked,
    kind: Kind,
    resident: usize,
    lists_work: bool,
) -> Result<Variant> {
    let AttentionShape { batch, heads, queries, .. } = checked.request.shape;
    let params = &checked.params;
    let fits = |Variant { tiling, is_bf16, .. }: &&Variant| {
        tiling.dim >= params.dim
            && tiling.value_dim >= params.value_dim
            && *is_bf16 == checked.computes_in_bf16()
    };
    let is_allowed = |variant: &&Variant| {
        checked.request.tile_rows.is_none_or(|rows| rows == variant.tiling.rows as usize)
    };
    let variants = match kind {
        Kind::Portable => &PORTABLE[..],
        Kind::Mapped => &HOPPER[..],
        Kind::Gathering => &GATHERING[..],
    };
    let variants = variants.iter().filter(fits);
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
