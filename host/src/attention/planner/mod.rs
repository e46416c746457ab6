//! Plans an attention: checks it, picks its kernels, and lays out the workspace.

#![forbid(unsafe_code)]

mod cache_copy;
mod checked;
mod decode;
mod operands;
mod prefill;
mod request;
mod sequences;

use kvferry_kernels::WARP_LANES;
use kvferry_kernels::attention::decode::MERGE;
use kvferry_kernels::attention::{HELPER_THREADS, NAIVE, Schedule};

use self::cache_copy::Copying;
pub use self::checked::{Checked, check_shape};
use self::decode::Decode;
use self::operands::Placed;
pub use self::operands::{AttentionShape, DenseMask, Tokens};
use self::prefill::{Kind, Prefill};
pub use self::request::{Attention, Diagonal};
use crate::error::check_range;
use crate::exec::compute::Computation;
use crate::types::launch::Hardware;
use crate::{Error, Memory, Result};

const MAX_WORK_TILES: u128 = 1 << 30;
/// Sequences of up to this many queries are decoded.
const SHORT_QUERIES: usize = 8;
/// The same beside a kernel that gathers. It has no small tiles, so these would leave three
/// quarters of its rows empty.
const SHORT_GATHERED_QUERIES: usize = 32;
/// A smaller box would need more loads for a tile than a warp has lanes.
const MIN_BOX_ROWS: usize = 16;
const HELPER_WARPS: u32 = HELPER_THREADS / WARP_LANES;

/// One kernel or, for a batch of long and short sequences, both.
struct Choice {
    prefill: Option<Prefill>,
    decode: Option<Decode>,
    reason: &'static str,
}

impl Choice {
    /// Where the decode kernel's part of the workspace starts, and where it ends.
    fn workspace(&self) -> [usize; 2] {
        let first = self.prefill.as_ref().map_or(0, Prefill::workspace_bytes);
        match self.decode.as_ref().map_or(0, Decode::workspace_bytes) {
            0 => [first; 2],
            second => [0, second].map(|bytes| first.next_multiple_of(16) + bytes),
        }
    }

    /// The copy of the cache comes last, and takes as much as is left of `room`.
    fn copy(&self, checked: &Checked, room: usize) -> Option<Copying> {
        let prefill = self.prefill.as_ref().filter(|prefill| prefill.gathers());
        prefill.and_then(|_| Copying::new(checked, self.workspace()[1], room))
    }
}

impl<'a> Checked<'a> {
    fn page_tokens(&self) -> Option<usize> {
        self.params.is_paged().then(|| self.params.pages.tokens.get() as usize)
    }

    /// Why `wgmma` and TMA cannot serve these tensors, if they cannot.
    fn hopper_obstacle(&self, mapped: &[Placed], hardware: Hardware) -> Option<&'static str> {
        if !hardware.has_wgmma {
            Some("the portable kernels are in use")
        } else if !mapped.iter().all(Placed::suits_tensor_map) {
            Some("no tensor map can describe an empty tensor or a stride of 0")
        } else {
            None
        }
    }

    /// Whether TMA can load the pages, if there are any.
    fn has_whole_boxes(&self) -> bool {
        self.page_tokens().is_none_or(|tokens| tokens.is_multiple_of(MIN_BOX_ROWS))
    }

    /// The rows that one load of K or V takes, in tiles of `keys`.
    fn box_rows(&self, keys: u32) -> u32 {
        self.page_tokens().map_or(keys, |tokens| keys.min(1 << tokens.trailing_zeros()))
    }

    /// The most queries that all sequences can have together.
    fn all_queries(&self) -> u128 {
        let queries = self.params.queries;
        (u128::from(self.params.batch) * u128::from(queries.limit)).min(match self.is_packed() {
            [false, false] => u128::MAX,
            _ => queries.capacity.into(),
        })
    }

    /// Q, and the output.
    fn is_packed(&self) -> [bool; 2] {
        [self.params.q, self.params.out].map(|view| view.is_packed != 0)
    }

    /// The most queries that a sequence is expected to have.
    fn likely_queries(&self) -> usize {
        let AttentionShape { batch, queries, .. } = self.request.shape;
        match &self.known_queries {
            Some(each) => each.iter().copied().max().unwrap_or(0).max(1),
            None if self.all_queries() <= batch as u128 => 1,
            None => queries.min(self.params.queries.limit as usize).max(1),
        }
    }

    /// `is_lean` does with as little workspace as it can.
    fn choose(&self, inputs: &[Placed; 3], hardware: Hardware, is_lean: bool) -> Result<Choice> {
        let (request, AttentionShape { batch, heads, .. }) = (&self.request, self.request.shape);
        check_range(
            "the number of heads in the batch",
            batch as u128 * heads as u128,
            0,
            MAX_WORK_TILES,
        )?;
        let decode_alone = |reason| {
            let decode = Decode::new(self, inputs, hardware, is_lean, None)?;
            Ok(Choice { prefill: None, decode: Some(decode), reason })
        };
        let longest = match &self.known_queries {
            // A hint must not choose a sequence's kernel then.
            None if request.is_batch_invariant => self.params.queries.limit as usize,
            _ => self.likely_queries(),
        };
        let may_decode = request.tile_rows.is_none() && Decode::takes(batch * heads);
        let (kind, reason) = match (self.prefill_kind(inputs, hardware), request.tile_rows) {
            (Ok(found), _) => found,
            (Err(why), None) => return decode_alone(why),
            (Err(why), Some(rows)) => {
                return Err(Error::invalid("tile_rows", rows, format_args!("unset, since {why}")));
            }
        };
        let short = if kind == Kind::Gathering { SHORT_GATHERED_QUERIES } else { SHORT_QUERIES };
        if may_decode && longest <= short {
            return decode_alone("with few queries, reading K and V once is what counts");
        }

        let is_packed = self.is_packed() == [true; 2];
        let lists_work =
            request.query_table.is_some() && (request.is_batch_invariant || is_packed && !is_lean);
        let is_short = |queries: &usize| (1..=short).contains(queries);
        let has_short = self.known_queries.as_ref().is_none_or(|each| each.iter().any(is_short));
        let is_mixed = may_decode && lists_work && has_short;
        let short_queries = lists_work.then_some(if is_mixed { short } else { 0 });
        let prefill = Prefill::new(self, kind, hardware, is_lean, short_queries)?;
        let decode = is_mixed.then(|| Decode::new(self, inputs, hardware, is_lean, short_queries));
        Ok(Choice { prefill: Some(prefill), decode: decode.transpose()?, reason })
    }

    pub fn workspace_bytes(&self, hardware: Hardware) -> Result<usize> {
        let Some(inputs) = self.inputs else { return Ok(0) };
        let choice = self.choose(&inputs, hardware, false)?;
        Ok(choice.copy(self, usize::MAX).map_or(choice.workspace()[1], |copy| copy.end()))
    }

    pub fn fused(mut self, hardware: Hardware) -> Result<Computation<'a>> {
        self.describe();
        let Some(inputs) = self.inputs else { return Ok(self.computation) };
        let memory = self.request.workspace.unwrap_or(Memory::new_mut::<u8>(&mut []));
        let mut choice = self.choose(&inputs, hardware, false)?;
        if memory.len() < choice.workspace()[1] {
            let reason = "the workspace is shorter than workspace_bytes, so the work is not dealt out evenly";
            choice = Choice { reason, ..self.choose(&inputs, hardware, true)? };
        }
        let ([partials, bytes], copy) = (choice.workspace(), choice.copy(&self, memory.len()));
        let workspace = match copy.map_or(bytes, |copy| copy.end()) {
            0 => 0,
            bytes => self.computation.write("the workspace", memory, bytes as u128, 16)?,
        };

        self.params.schedule = Schedule::new(1, self.request.shape.heads as u32, 1, 1);
        let (mut kernels, mut rows_to_merge) = (Vec::new(), 0);
        if let Some(prefill) = &choice.prefill {
            kernels.push(prefill.launch(&mut self, &inputs, hardware, workspace, copy)?);
        }
        if let Some(decode) = &choice.decode {
            kernels.push(decode.launch(&mut self, &inputs, hardware, workspace + partials as u64));
            rows_to_merge = decode.likely_rows_to_merge();
        }
        // A prefill kernel with no list has a tile for every row of a padded output.
        let pads_itself =
            choice.prefill.is_some_and(|prefill| !prefill.lists_work()) && !self.is_packed()[1];
        let has_padding = self.request.query_table.is_some() && !pads_itself;
        let blocks =
            rows_to_merge.div_ceil(HELPER_WARPS).max(if has_padding { hardware.sms } else { 0 });
        if blocks != 0 {
            let launch = self.computation.launch(MERGE, &self.params, blocks);
            (launch.grid.threads, launch.uses_pdl) = (HELPER_THREADS, hardware.has_bulk);
        }
        self.computation.summary += &format!(": {}", kernels.join("; "));
        self.computation.reason = choice.reason;
        Ok(self.computation)
    }

    /// Three plain kernels, with a 16-bit score for each query and key in `scores`.
    pub fn naive(mut self, scores: Memory<'a>) -> Result<Computation<'a>> {
        let AttentionShape { batch, heads, queries, keys, .. } = self.request.shape;
        let rows = (batch * heads) as u128 * queries as u128;
        self.describe();
        check_range("the number of rows", rows, 0, MAX_WORK_TILES)?;
        if self.inputs.is_some() {
            let params = &mut self.params;
            (params.queries.limit, params.keys.limit) = (params.queries.most, params.keys.most);
            params.scores =
                self.computation.write("the scores", scores, 2 * rows * keys as u128, 2)?;
            params.schedule = Schedule::new(batch as u32, heads as u32, queries as u32, 1);
            for entry in NAIVE {
                self.computation.launch(entry, params, (rows as u32).div_ceil(HELPER_WARPS));
            }
        }
        self.computation.reason = "it was asked for";
        Ok(self.computation)
    }
}
