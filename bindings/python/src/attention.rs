//! `kvferry.attention`.

use kvferry::{Attention, AttentionShape, DenseMask, Diagonal, Ids, Scale, Tokens};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::Object;
use crate::errors::{integer, natural, raise};
use crate::frameworks::TABLE;
use crate::ids::ids;
use crate::tensor::{Call, Tensor};

/// Does the work of `kvferry.attention`, which documents it.
#[pyfunction]
#[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
pub fn attention<'py>(
    q: Object<'_, 'py>,
    k: Object<'_, 'py>,
    v: Object<'_, 'py>,
    mask: Option<Object<'_, 'py>>,
    causal: bool,
    scale: Option<f32>,
    window: Option<[Bound<PyAny>; 2]>,
    top_left: bool,
    cu_seqlens_q: Option<Object<'_, 'py>>,
    cu_seqlens_k: Option<Object<'_, 'py>>,
    max_seqlen_q: Option<Object>,
    max_seqlen_k: Option<Object>,
    key_lengths: Option<Object<'_, 'py>>,
    block_table: Option<Object<'_, 'py>>,
    bias: Option<Object<'_, 'py>>,
    softcap: Option<f32>,
    sinks: Option<Object<'_, 'py>>,
    k_scale: Option<Object<'_, 'py>>,
    v_scale: Option<Object<'_, 'py>>,
    batch_invariant: bool,
    out: Option<Bound<'py, PyAny>>,
    return_lse: bool,
    portable: bool,
    explain: bool,
    stream: Option<Object<'_, 'py>>,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, (mut call, q)) = (q.py(), Call::new("q", q, portable, stream)?);
    let (k, v) = (call.tensor("k", k)?, call.tensor("v", v)?);
    let ((padded_batch, heads, query_tokens, dim), value_dim) = (extents(&q)?, extents(&v)?.3);
    let out_extents = [&q.extents[..q.extents.len() - 1], &[value_dim]].concat();
    let out = out.map_or_else(|| call.allocate(&out_extents, py.None(), false), Ok)?;
    let (written, element) = (call.tensor("out", &out)?, q.half_element()?);
    if key_lengths.is_some() && cu_seqlens_k.is_some() {
        return Err(PyValueError::new_err("give key_lengths or cu_seqlens_k, not both"));
    }
    let mask = mask.map(|mask| call.tensor("mask", mask)).transpose()?;
    if let Some(mask) = mask.as_ref().filter(|mask| !mask.has_flags) {
        return Err(mask.wrong_type(
            ", but must hold bools. Pass a mask that is added to the scores as bias=, and one of zeros and ones as mask.bool()",
        ));
    }
    let bias = bias.map(|bias| call.tensor("bias", bias)).transpose()?;
    let query_starts = table(&mut call, "cu_seqlens_q", cu_seqlens_q)?;
    let key_starts = table(&mut call, "cu_seqlens_k", cu_seqlens_k)?;
    let key_lengths = table(&mut call, "key_lengths", key_lengths)?;
    let block_table = table(&mut call, "block_table", block_table)?;

    let (_, kv_heads, key_tokens, _) = extents(&k)?;
    let batch =
        padded_batch.or(query_starts.as_ref().map(|table| table.extents[0].saturating_sub(1)));
    let batch = batch.ok_or_else(|| {
        PyValueError::new_err("q has 3 axes, so it is packed and needs cu_seqlens_q")
    })?;
    let key_room = match block_table.as_ref().map(|table| &table.extents[..]) {
        None => key_tokens,
        Some(&[rows, pages]) if rows == batch && k.extents.len() == 4 => pages * key_tokens,
        Some(found) => {
            return Err(PyValueError::new_err(format!(
                "block_table has the shape {found:?} and k {:?}, but they must have [{batch}, pages] and 4 axes",
                k.extents
            )));
        }
    };
    let is_paged = block_table.is_some();
    // Whatever is padded gives an extent, and only otherwise does a bound count, as a hint.
    let most = |name, bound: Option<Object>, from_end: usize, room: usize| {
        let of =
            |tensor: &Option<Tensor>| tensor.as_ref()?.extents.iter().rev().nth(from_end).copied();
        let of_mask = of(&mask).filter(|&extent| extent != 1 || from_end == 0);
        let bound = bound.map(|bound| natural(name, bound)).transpose()?;
        // A mask or a bias would make a hint a limit, but the log-sum-exp has the bound's rows.
        let bound = match (return_lse && from_end == 1, mask.is_some() || bias.is_some()) {
            (true, _) => bound,
            (false, has_scores) => {
                bound.filter(|_| !has_scores).map(|bound| bound.max(1).min(room))
            }
        };
        PyResult::Ok(of_mask.or(of(&bias).filter(|&extent| extent != 1)).or(bound).unwrap_or(room))
    };
    let queries = match (q.extents.len(), &written.extents[..]) {
        (4, _) => query_tokens,
        (_, &[_, _, tokens, _]) => tokens,
        _ => most("max_seqlen_q", max_seqlen_q, 1, query_tokens)?,
    };
    let keys = match k.extents.len() == 4 && !is_paged {
        true => key_room,
        false => most("max_seqlen_k", max_seqlen_k, 0, key_room)?,
    };
    let shape = AttentionShape { batch, heads, kv_heads, queries, keys, dim };

    written.check_element(element)?;
    if k.fp8().is_some() {
        v.check_is_like(&k)?;
    } else {
        k.check_element(element).and(v.check_element(element))?;
    }
    let of_queries = |tensor, dim| tokens(tensor, [batch, heads, queries, dim], false);
    let of_keys = |tensor, dim| match is_paged {
        true => tokens(tensor, [k.extents[0], kv_heads, key_tokens, dim], true),
        false => tokens(tensor, [batch, kv_heads, keys, dim], false),
    };
    let inputs = [of_queries(&q, dim)?, of_keys(&k, dim)?, of_keys(&v, value_dim)?];
    let mut attention = Attention::new(
        shape,
        element,
        inputs[0],
        inputs[1],
        inputs[2],
        of_queries(&written, value_dim)?,
    )
    .value_dim(value_dim);
    if let Some(format) = k.fp8() {
        let scales = [
            cache_scale(&mut call, "k_scale", k_scale)?,
            cache_scale(&mut call, "v_scale", v_scale)?,
        ];
        attention = attention.fp8_cache(format, scales[0], scales[1]);
    } else if k_scale.or(v_scale).is_some() {
        return Err(PyValueError::new_err(format!(
            "k_scale or v_scale is given, but k and v hold {element}, not float8_e4m3fn"
        )));
    }
    let setters = [
        Attention::query_starts,
        Attention::key_starts,
        Attention::key_lengths,
        Attention::block_table,
    ];
    for (table, set) in
        [query_starts, key_starts, key_lengths, block_table].into_iter().zip(setters)
    {
        if let Some(table) = table {
            attention = set(attention, table.entries);
        }
    }
    if let Some(mask) = &mask {
        attention = attention.mask(dense_mask(mask, &shape)?);
    }
    if let Some(bias) = &bias {
        attention = attention.bias(bias.memory, bias.element()?, broadcast(bias, &shape)?);
    }
    if let Some(sinks) = sinks.map(|sinks| call.tensor("sinks", sinks)).transpose()? {
        if sinks.extents != [heads] {
            return Err(sinks.wrong_shape(format_args!("[{heads}]")));
        }
        sinks.check_packed(&[0], "make it contiguous")?;
        attention = attention.sinks(sinks.memory, sinks.element()?);
    }
    if let Some([before, after]) = &window {
        // As in FlashAttention, -1 leaves a side open.
        let side = |name, keys| integer(name, keys, -1, i64::MAX).map(|keys| keys as usize);
        attention = attention.window(side("window[0]", before)?, side("window[1]", after)?);
    }
    attention = softcap.into_iter().fold(attention, Attention::softcap);
    attention = if batch_invariant { attention.batch_invariant() } else { attention };
    if let Some(scale) = scale {
        attention = attention.scale(scale);
    }
    attention = if causal { attention.causal() } else { attention };
    attention =
        attention.diagonal(if top_left { Diagonal::TopLeft } else { Diagonal::BottomRight });

    let mut result = out;
    if return_lse {
        let sums = call.allocate(&[batch, heads, queries], "float32", false)?;
        attention = attention.log_sum_exp(call.tensor("the log-sum-exp", &sums)?.memory);
        result = (result, sums).into_pyobject(py)?.into_any();
    }
    if let bytes @ 1.. = attention.workspace_bytes(&call.device).map_err(raise)? {
        let workspace = call.allocate(&[bytes], "uint8", false)?;
        attention = attention.workspace(call.tensor("the workspace", &workspace)?.memory);
    }
    call.submit(explain, |device| attention.plan(device)).map(|()| result)
}

struct Table {
    entries: Ids<'static>,
    extents: Vec<usize>,
}

fn table<'py>(
    call: &mut Call<'_, 'py>,
    name: &str,
    given: Option<Object<'_, 'py>>,
) -> PyResult<Option<Table>> {
    let Some(given) = given else { return Ok(None) };
    let (flat, extents): (Bound<PyAny>, _) = TABLE.call(given.py(), (name, given))?.extract()?;
    let (entries, array) = ids(name, &flat)?;
    array.into_iter().for_each(|array| call.keep(&flat, array));
    Ok(Some(Table { entries, extents }))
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
    tensor.check_packed(&[tensor.extents.len() - 1], "make it contiguous").map(|()| tokens)
}

fn cache_scale<'py>(
    call: &mut Call<'_, 'py>,
    name: &'static str,
    given: Option<Object<'_, 'py>>,
) -> PyResult<Scale<'static>> {
    let Some(given) = given else { return Ok(Scale::Value(1.0)) };
    let (scale, array) = crate::write::scale(name, given)?;
    array.into_iter().for_each(|array| call.keep(given, array));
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
    mask.check_packed(&[mask.extents.len() - 1], "make it contiguous")?;
    Ok(DenseMask::bytes(mask.memory).for_each_head(strides))
}
