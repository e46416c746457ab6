//! Checks an attention's arguments, and turns them into the kernels' parameters.

use std::f32::consts::LOG2_E;

use bytemuck::Zeroable;
use kvferry_kernels::attention::decode::MlaMemory;
use kvferry_kernels::attention::{MAX_TOKENS, Params, UNBOUNDED, WorkTile};
use kvferry_kernels::common::divisor::Divisor;

use super::operands::{Form, Placed, floats};
use super::{Attention, AttentionShape, Diagonal, Tokens, sequences};
use crate::error::{check_equal, check_range};
use crate::exec::compute::Computation;
use crate::{Element, Error, Result, Scale};

/// An attention whose arguments are sound.
pub struct Checked<'a> {
    pub(super) request: Attention<'a>,
    pub(super) computation: Computation<'a>,
    pub(super) params: Params,
    /// Q, K and V; `None` if there is nothing to compute.
    pub(super) inputs: Option<[Placed; 3]>,
    /// Each sequence's queries, if they are in a table on the host.
    pub(super) known_queries: Option<Vec<usize>>,
}

pub fn check_shape(shape: &AttentionShape, value_dim: usize, is_fp8: bool) -> Result<()> {
    let vector = if is_fp8 { 16 } else { 8 };
    for (name, dim, most) in [
        ("the head size", shape.dim, MlaMemory::DIM),
        ("V's head size", value_dim, MlaMemory::VALUE_DIM),
    ] {
        check_range(name, dim, vector, most as usize)?;
        check_equal(format_args!("{name} {dim}, modulo {vector},"), dim % vector, 0)?;
    }
    check_range("the number of KV heads", shape.kv_heads, 1, 1 << 16)?;
    check_range("the number of heads", shape.heads, 0, 1 << 16)?;
    if !shape.heads.is_multiple_of(shape.kv_heads) {
        let expected = format_args!("a multiple of the {} KV heads", shape.kv_heads);
        return Err(Error::invalid("the number of heads", shape.heads, expected));
    }
    check_range("the batch", shape.batch, 0, 1 << 28)?;
    check_range("the number of queries", shape.queries, 0, MAX_TOKENS as usize)?;
    check_range("the number of keys", shape.keys, 0, MAX_TOKENS as usize)
}

fn check_positive(what: &str, value: f32) -> Result<f32> {
    match value > 0.0 && (value * LOG2_E).is_normal() {
        true => Ok(value),
        false => Err(Error::invalid(what, value, "finite and above 0")),
    }
}

impl<'a> Checked<'a> {
    pub fn new(request: Attention<'a>) -> Result<Self> {
        let shape @ AttentionShape { batch, heads, kv_heads, queries, dim, .. } = request.shape;
        check_shape(&shape, request.value_dim, request.fp8.is_some())?;
        request.element.check_is_half("the element type")?;
        let scale =
            check_positive("the scale", request.scale.unwrap_or((dim as f32).sqrt().recip()))?;
        let (scale, softcap) = match request.softcap {
            Some(cap) => (
                check_positive("the soft cap", cap)?,
                check_positive("the scale over the soft cap", scale / cap)?,
            ),
            None => (scale, 0.0),
        };
        let params = Params {
            group: Divisor::new((heads / kv_heads).max(1) as u32),
            dim: dim as u32,
            value_dim: request.value_dim as u32,
            scale: scale * LOG2_E,
            softcap,
            fixed_scales: [1.0; 2],
            batch: batch as u32,
            fp8: request.fp8.map_or(0, |(format, _)| Element::Fp8(format).code()),
            window: request.window.map(|keys| keys.min(UNBOUNDED as usize) as u32),
            is_bottom_right: (request.diagonal == Diagonal::BottomRight).into(),
            is_bf16: (request.element == Element::Bf16).into(),
            ..Params::zeroed()
        };
        let computation = Computation::new();
        let page_tokens = page_tokens(&request)?;
        let mut checked = Self { request, computation, params, inputs: None, known_queries: None };
        if ![batch, heads, queries].contains(&0) {
            checked.place_tensors(page_tokens)?;
            checked.place_extras()?;
        }
        Ok(checked)
    }

    /// The start of its plan's summary.
    pub(super) fn describe(&mut self) {
        let AttentionShape { batch, heads, queries, keys, dim, .. } = self.request.shape;
        self.computation.summary = format!(
            "attention of {batch} x {heads} heads, {queries} queries, {keys} keys, {dim} {}",
            self.request.element
        );
    }

    fn place_tensors(&mut self, page_tokens: Option<usize>) -> Result<()> {
        let Self { request, computation: work, params, .. } = self;
        let AttentionShape { batch, heads, kv_heads, queries, keys, dim } = request.shape;
        let value_dim = request.value_dim;
        let [q, k, v, out] = request.tensors;
        let cached_bytes = if request.fp8.is_some() { 1 } else { 2 };
        let has_padded_keys = k.form == Form::Padded || v.form == Form::Padded;
        let q = q.place("Q", [batch, heads, queries, dim], 2, false, work)?;
        let mut k = k.place("K", [batch, kv_heads, keys, dim], cached_bytes, false, work)?;
        let mut v = v.place("V", [batch, kv_heads, keys, value_dim], cached_bytes, false, work)?;
        let out = out.place("the output", [batch, heads, queries, value_dim], 2, true, work)?;
        [params.q, params.k, params.v, params.out] = [q, k, v, out].map(|placed| placed.view);

        // A sequence may be longer than the shape says, unless something is padded to that.
        let capacity = |pair: [Placed; 2]| pair.iter().filter_map(Placed::capacity).min();
        let (query_table, key_table) = (request.query_table.as_ref(), request.key_table.as_ref());
        let has_padded_scores = request.mask.is_some() || request.bias.is_some();
        let can_refuse = request.log_sum_exp.is_some()
            && query_table.is_some_and(|table| table.entries.memory.is_none());
        let query_limit = match (q.capacity(), out.capacity()) {
            (Some(first), Some(second)) if !has_padded_scores && !can_refuse => first.min(second),
            _ => queries,
        };
        let key_limit = match (page_tokens, &request.block_table) {
            _ if has_padded_keys || has_padded_scores => keys,
            (Some(tokens), Some(table)) => {
                (table.list.len() / batch).saturating_mul(tokens).max(keys)
            }
            _ => capacity([k, v]).unwrap_or(keys),
        };
        let known_keys;
        (params.queries, self.known_queries) = sequences::lengths(
            "query",
            query_table,
            [batch, queries, query_limit],
            capacity([q, out]),
            work,
        )?;
        (params.keys, known_keys) =
            sequences::lengths("key", key_table, [batch, keys, key_limit], capacity([k, v]), work)?;

        if let (Some(page_tokens), Some(table)) = (page_tokens, &request.block_table) {
            // For a length that only the device knows, take the one that uses the fewest keys.
            let unknown = [
                if query_table.is_some() { 1 } else { queries },
                if key_table.is_some() { 0 } else { keys },
            ];
            let needed = |sequence: usize| {
                let known = [&self.known_queries, &known_keys];
                let [queries, keys] = [0, 1].map(|side| {
                    known[side].as_ref().map_or(unknown[side], |each| each[sequence]) as u32
                });
                let work = WorkTile {
                    batch: 0,
                    head: 0,
                    first_row: 0,
                    query_start: 0,
                    queries,
                    key_start: 0,
                    keys,
                };
                if queries == 0 { 0..0 } else { params.used_keys(&work) }
            };
            let count = k.extents[0].min(v.extents[0]);
            (k.extents[0], v.extents[0]) = (count, count);
            params.pages =
                sequences::pages(table, [batch, keys, page_tokens, count], needed, work)?;
        }
        self.inputs = Some([q, k, v]);
        Ok(())
    }

    fn place_extras(&mut self) -> Result<()> {
        let Self { request, computation: work, params, .. } = self;
        let shape @ AttentionShape { batch, heads, kv_heads, queries, .. } = request.shape;
        let by_head = |heads| [(1, 0), (heads, 1), (1, 0), (1, 0)];
        if let Some(mask) = request.mask {
            params.dense = mask.place(&shape, work)?;
        }
        if let Some((memory, element, strides)) = request.bias {
            params.bias = floats("the bias", (memory, element), shape.score_axes(strides), work)?;
        }
        if let Some(sinks) = request.sinks {
            params.sinks = floats("the sinks", sinks, by_head(heads), work)?;
        }
        if let Some((_, scales)) = request.fp8 {
            for (kv, name) in ["the scale of K", "the scale of V"].into_iter().enumerate() {
                match scales[kv] {
                    Scale::Value(value) => params.fixed_scales[kv] = check_positive(name, value)?,
                    Scale::OnDevice(memory) => {
                        let count = if memory.len() == 4 { 1 } else { kv_heads };
                        let what = format_args!("the length of {name}, unless it is one f32,");
                        check_equal(what, memory.len(), 4 * count)?;
                        params.scales[kv] =
                            floats(name, (memory, Element::F32), by_head(count), work)?;
                    }
                }
            }
        }
        if let Some(memory) = request.log_sum_exp {
            let bytes = 4 * (batch * heads) as u128 * queries as u128;
            params.log_sum_exp = work.write("the log-sum-exp", memory, bytes, 4)?;
        }
        Ok(())
    }
}

/// The size of K's and V's pages, if they have any.
fn page_tokens(request: &Attention) -> Result<Option<usize>> {
    let page =
        |tensor: Tokens| if let Form::Paged(tokens) = tensor.form { Some(tokens) } else { None };
    let describe = |page: Option<usize>| {
        page.map_or("not paged".into(), |tokens| format!("in pages of {tokens}"))
    };
    let [q, k, v, out] = request.tensors.map(page);
    for (name, found, expected) in [("Q", q, None), ("the output", out, None), ("V", v, k)] {
        if found != expected {
            return Err(Error::invalid(name, describe(found), describe(expected)));
        }
    }
    match (k, &request.block_table) {
        (None, Some(_)) => Err(Error::invalid("K", "not paged", "paged to use a block table")),
        (Some(_), None) => {
            Err(Error::invalid("the block table", "missing", "given for paged K and V"))
        }
        _ => check_range("the size of a page", k.unwrap_or(1), 1, MAX_TOKENS as usize).map(|()| k),
    }
}
