//! `kvferry.attention`.

use kvferry::{Attention, AttentionShape, DenseMask, Diagonal, Element, Ids, Scale, Tokens};
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::array::{Array, PerAxis};
use crate::errors::{integer, natural, raise};
use crate::frameworks::TABLE;
use crate::ids::{from_array, ids};
use crate::keywords::Keywords;
use crate::tensor::{Call, Tensor};
use crate::torch::Torch;

/// Does the work of `kvferry.attention`, which documents it.
#[pyfunction]
pub fn attention<'py>(arguments: &Bound<'py, PyDict>) -> PyResult<Bound<'py, PyAny>> {
    // 1. Take the arrays, and work the shape out from them.
    let arguments = Keywords::new(arguments)?;
    let (first, stream) = (arguments.required("q"), arguments.optional("stream"));
    let (mut call, q) = Call::new("q", &first, arguments.flag("portable")?, stream.as_ref())?;
    let k = call.tensor("k", &arguments.required("k"))?;
    let v = call.tensor("v", &arguments.required("v"))?;
    let (py, value_dim) = (first.py(), extents(&q).and(extents(&v))?.3);
    let mut out_extents = q.extents.clone();
    out_extents[q.extents.len() - 1] = value_dim;
    let (mut result, out) = match arguments.optional("out") {
        Some(out) => (out.clone(), call.tensor("out", &out)?),
        None => call.allocate("out", &out_extents, None, false)?,
    };
    let inputs = Inputs {
        out,
        mask: call.optional(&arguments, "mask")?,
        bias: call.optional(&arguments, "bias")?,
        query_starts: table(&mut call, &arguments, "cu_seqlens_q")?,
        key_starts: table(&mut call, &arguments, "cu_seqlens_k")?,
        key_lengths: table(&mut call, &arguments, "key_lengths")?,
        block_table: table(&mut call, &arguments, "block_table")?,
        q,
        k,
        v,
    };
    inputs.check()?;
    let shape @ AttentionShape { batch, heads, queries, .. } = inputs.shape(&arguments)?;
    let mut attention = inputs.describe(shape)?;

    // 2. Add the options.
    if let Element::Fp8(format) = inputs.k.element {
        let k_scale = cache_scale(&mut call, &arguments, "k_scale")?;
        attention =
            attention.fp8_cache(format, k_scale, cache_scale(&mut call, &arguments, "v_scale")?);
    } else if arguments.optional("k_scale").or(arguments.optional("v_scale")).is_some() {
        let element = inputs.k.element;
        let message = format!("k_scale or v_scale is given, but k and v hold {element}, not FP8");
        return Err(PyValueError::new_err(message));
    }
    if let Some(sinks) = call.optional(&arguments, "sinks")? {
        if sinks.extents[..] != [heads] {
            return Err(sinks.wrong_shape(format_args!("[{heads}]")));
        }
        sinks.check_rows()?;
        attention = attention.sinks(sinks.memory, sinks.float_element()?);
    }
    if let Some([before, after]) =
        arguments.typed::<[Bound<PyAny>; 2]>("window", "a pair of integers")?
    {
        // As in FlashAttention, -1 leaves a side open.
        let side = |name, keys| integer(name, keys, -1, i64::MAX).map(|keys| keys as usize);
        attention = attention.window(side("window[0]", &before)?, side("window[1]", &after)?);
    }
    if let Some(softcap) = arguments.typed("softcap", "a number")? {
        attention = attention.softcap(softcap);
    }
    if let Some(scale) = arguments.typed("scale", "a number")? {
        attention = attention.scale(scale);
    }
    if arguments.flag("batch_invariant")? {
        attention = attention.batch_invariant();
    }
    if arguments.flag("causal")? {
        attention = attention.causal();
    }
    if arguments.flag("top_left")? {
        attention = attention.diagonal(Diagonal::TopLeft);
    }

    // 3. Allocate what else it writes, and queue it.
    if arguments.flag("return_lse")? {
        let dtype = Some(intern!(py, "float32").as_any());
        let (sums, tensor) =
            call.allocate("the log-sum-exp", &[batch, heads, queries], dtype, false)?;
        attention = attention.log_sum_exp(tensor.memory);
        result = (result, sums).into_pyobject(py)?.into_any();
    }
    if let bytes @ 1.. = attention.workspace_bytes(&call.device).map_err(raise)? {
        // In Q's type, which is the fastest to ask for.
        let (_, workspace) = call.allocate("the workspace", &[bytes.div_ceil(2)], None, false)?;
        attention = attention.workspace(workspace.memory);
    }
    call.submit(arguments.flag("explain")?, |device| Ok(vec![attention.plan(device)?]))
        .map(|()| result)
}

/// The arrays that decide the shape.
struct Inputs {
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    mask: Option<Tensor>,
    bias: Option<Tensor>,
    query_starts: Option<Table>,
    key_starts: Option<Table>,
    key_lengths: Option<Table>,
    block_table: Option<Table>,
}

impl Inputs {
    fn check(&self) -> PyResult<()> {
        let Self { q, k, v, out, mask, .. } = self;
        q.half_element().and(out.check_is_like(q))?;
        if !matches!(k.element, Element::Fp8(_)) {
            k.check_is_like(q)?;
        }
        if self.key_lengths.is_some() && self.key_starts.is_some() {
            return Err(PyValueError::new_err("give key_lengths or cu_seqlens_k, not both"));
        } else if let Some(mask) = mask.as_ref().filter(|mask| mask.element != Element::Integer(1))
        {
            return Err(mask.wrong_type(
                ", but must hold bools. Pass a mask that is added to the scores as bias=, and one of zeros and ones as mask.bool()",
            ));
        }
        v.check_is_like(k)
    }

    fn shape(&self, arguments: &Keywords) -> PyResult<AttentionShape> {
        let Self { q, k, out, .. } = self;
        let (padded_batch, heads, query_tokens, dim) = extents(q)?;
        let (_, kv_heads, key_tokens, _) = extents(k)?;
        let batch = padded_batch
            .or(self.query_starts.as_ref().map(|table| table.extents[0].saturating_sub(1)));
        let batch = batch.ok_or_else(|| {
            PyValueError::new_err("q has 3 axes, so it is packed and needs cu_seqlens_q")
        })?;
        let queries = match (padded_batch, &out.extents[..]) {
            (Some(_), _) => query_tokens,
            (None, &[_, _, tokens, _]) => tokens,
            (None, _) => self.most(arguments, "max_seqlen_q", query_tokens)?,
        };
        let keys = match (
            self.block_table.as_ref().map(|table| &table.extents[..]),
            k.extents.len(),
        ) {
            (None, 4) => key_tokens,
            (None, _) => self.most(arguments, "max_seqlen_k", key_tokens)?,
            (Some(&[rows, pages]), 4) if rows == batch => {
                self.most(arguments, "max_seqlen_k", pages * key_tokens)?
            }
            (Some(found), _) => {
                return Err(PyValueError::new_err(format!(
                    "block_table has the shape {found:?} and k {:?}, but they must have [{batch}, pages] and 4 axes",
                    k.extents
                )));
            }
        };
        Ok(AttentionShape { batch, heads, kv_heads, queries, keys, dim })
    }

    /// The most queries or keys of a packed or paged sequence, which has `room` for them. A mask or a
    /// bias gives an extent, and only otherwise does the bound of this name count, as a hint.
    fn most(&self, arguments: &Keywords, name: &str, room: usize) -> PyResult<usize> {
        let is_queries = name == "max_seqlen_q";
        let of = |tensor: &Option<Tensor>| {
            tensor.as_ref()?.extents.iter().rev().nth(is_queries.into()).copied()
        };
        let of_mask = of(&self.mask).filter(|&extent| extent != 1 || !is_queries);
        let mut bound = arguments.optional(name).map(|bound| natural(name, &bound)).transpose()?;
        // A mask or a bias would make a hint a limit, but the log-sum-exp has the bound's rows.
        if !(is_queries && arguments.flag("return_lse")?) {
            bound = bound
                .filter(|_| self.mask.is_none() && self.bias.is_none())
                .map(|bound| bound.max(1).min(room));
        }
        Ok(of_mask.or(of(&self.bias).filter(|&extent| extent != 1)).or(bound).unwrap_or(room))
    }

    fn describe(&self, shape: AttentionShape) -> PyResult<Attention<'static>> {
        let Self { q, k, v, out, .. } = self;
        let AttentionShape { batch, heads, kv_heads, queries, keys, dim } = shape;
        let (page_tokens, value_dim) = (extents(k)?.2, extents(v)?.3);
        let of_queries = |tensor, dim| tokens(tensor, [batch, heads, queries, dim], false);
        let of_keys = |tensor, dim| match self.block_table {
            Some(_) => tokens(tensor, [k.extents[0], kv_heads, page_tokens, dim], true),
            None => tokens(tensor, [batch, kv_heads, keys, dim], false),
        };
        let inputs = [of_queries(q, dim)?, of_keys(k, dim)?, of_keys(v, value_dim)?];
        let out = of_queries(out, value_dim)?;
        let mut attention = Attention::new(shape, q.element, inputs[0], inputs[1], inputs[2], out)
            .value_dim(value_dim);
        let tables = [&self.query_starts, &self.key_starts, &self.key_lengths, &self.block_table];
        let setters = [
            Attention::query_starts,
            Attention::key_starts,
            Attention::key_lengths,
            Attention::block_table,
        ];
        for (table, set) in tables.into_iter().zip(setters) {
            if let Some(table) = table {
                attention = set(attention, table.entries.clone());
            }
        }
        if let Some(mask) = &self.mask {
            attention = attention.mask(dense_mask(mask, &shape)?);
        }
        if let Some(bias) = &self.bias {
            attention =
                attention.bias(bias.memory, bias.float_element()?, broadcast(bias, &shape)?);
        }
        Ok(attention)
    }
}

struct Table {
    entries: Ids<'static>,
    extents: PerAxis<usize>,
}

fn table<'py>(
    call: &mut Call<'_, 'py>,
    arguments: &Keywords<'py>,
    name: &str,
) -> PyResult<Option<Table>> {
    let Some(given) = arguments.optional(name) else { return Ok(None) };
    if Torch::of(&given)?.is_some() {
        let array = Array::new(name, &given)?;
        if array.gpu.is_some() && array.is_contiguous() && !array.extents.is_empty() {
            let extents = array.extents.clone();
            let (entries, array) = from_array(name, array.flattened())?;
            array.into_iter().for_each(|array| call.keep(&given, array));
            return Ok(Some(Table { entries, extents }));
        }
    }
    let (flat, extents): (Bound<PyAny>, Vec<_>) =
        TABLE.call(given.py(), (name, &given))?.extract()?;
    let (entries, array) = ids(name, &flat)?;
    array.into_iter().for_each(|array| call.keep(&flat, array));
    Ok(Some(Table { entries, extents: extents.into() }))
}

/// Batch, unless it is packed; heads; tokens; and dim.
fn extents(tensor: &Tensor) -> PyResult<(Option<usize>, usize, usize, usize)> {
    match tensor.extents[..] {
        [batch, heads, tokens, dim] => Ok((Some(batch), heads, tokens, dim)),
        [tokens, heads, dim] => Ok((None, heads, tokens, dim)),
        _ => Err(tensor.wrong_shape("[batch, heads, tokens, dim] or [tokens, heads, dim]")),
    }
}

fn tokens(tensor: &Tensor, expected: [usize; 4], is_paged: bool) -> PyResult<Tokens<'static>> {
    let tokens = match (&tensor.extents[..], &tensor.strides[..]) {
        (found, &[outer, head, token, _]) if found == expected => match is_paged {
            true => Tokens::paged(tensor.memory, expected[2], [outer, head, token]),
            false => Tokens::padded_strided(tensor.memory, [outer, head, token]),
        },
        (&[count, heads, dim], &[token, head, _])
            if [heads, dim] == [expected[1], expected[3]] && !is_paged =>
        {
            if count > 1 && token == 0 {
                return Err(PyValueError::new_err(format!(
                    "{} is packed, so its token stride must not be 0",
                    tensor.name
                )));
            }
            Tokens::packed_strided(tensor.memory, [head, token])
        }
        _ => return Err(tensor.wrong_shape(format_args!("{expected:?}, or be packed"))),
    };
    tensor.check_rows().map(|()| tokens)
}

fn cache_scale<'py>(
    call: &mut Call<'_, 'py>,
    arguments: &Keywords<'py>,
    name: &str,
) -> PyResult<Scale<'static>> {
    let Some(given) = arguments.optional(name) else { return Ok(Scale::Value(1.0)) };
    let (scale, array) = crate::write::scale(name, &given)?;
    array.into_iter().for_each(|array| call.keep(&given, array));
    Ok(scale)
}

/// The strides with which a tensor broadcasts to `[batch, heads, queries, keys]`.
fn broadcast(tensor: &Tensor, shape: &AttentionShape) -> PyResult<[usize; 4]> {
    let (scores, mut strides) = ([shape.batch, shape.heads, shape.queries, shape.keys], [0; 4]);
    let mut axes = tensor.extents.iter().rev().zip(scores.into_iter().rev());
    if tensor.extents.len() > 4 || axes.any(|(&own, extent)| own != 1 && own != extent) {
        return Err(tensor.wrong_shape(format_args!("one that broadcasts to {scores:?}")));
    }
    strides[4 - tensor.strides.len()..].copy_from_slice(&tensor.strides);
    Ok(strides)
}

fn dense_mask(mask: &Tensor, shape: &AttentionShape) -> PyResult<DenseMask<'static>> {
    let &AttentionShape { batch, heads, queries, keys, .. } = shape;
    let fits = |own: usize, extent| own == extent || own == 1;
    let strides = match (&mask.extents[..], &mask.strides[..]) {
        (&[outer, rows, columns], &[step, row, _])
            if fits(outer, batch) && fits(rows, queries) && columns == keys =>
        {
            [step, 0, row]
        }
        (&[_, _, _, columns], &[step, head, row, _])
            if columns == keys && broadcast(mask, shape).is_ok() =>
        {
            [step, head, row]
        }
        _ => {
            let expected = format_args!(
                "[{batch}, {queries}, {keys}] or [{batch}, {heads}, {queries}, {keys}]"
            );
            return Err(mask.wrong_shape(expected));
        }
    };
    mask.check_rows()?;
    Ok(DenseMask::bytes(mask.memory).strides(strides))
}
