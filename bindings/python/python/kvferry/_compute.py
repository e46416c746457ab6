"""`write`, `attention` and `conv2d`: eager, or as PyTorch's operators under `torch.compile`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from . import _native
from ._frameworks import is_channels_last, is_torch
from ._lifetimes import mark_written
from ._streams import made_current
from ._types import Array, Ids


def _is_compiling(array: Any) -> bool:
    # Unlike `is_torch`, this can be traced with no graph break.
    if not hasattr(array, "__torch_function__"):
        return False
    import torch

    return bool(torch.compiler.is_compiling())


def run(function: Callable[[dict[str, Any]], Any], arguments: dict[str, Any], first: Any) -> Any:
    """Calls a native function, which allocates as the library of `first` does."""
    if (stream := arguments.get("stream")) is None:
        result = function(arguments)
    else:
        with made_current(stream, first):
            result = function(arguments)
    if (out := arguments.get("out")) is not None and is_torch(out):
        mark_written([out])
    return result


def _forward_only(name: str, result: Any, inputs: tuple[Any, ...]) -> Any:
    for each in inputs:
        if each is not None and getattr(each, "requires_grad", False) and is_torch(each):
            return _ops().forward_only(name, result, inputs)
    return result


@functools.cache
def _ops() -> Any:
    """A layer's weights require gradients in every call, and an import statement is slow."""
    from . import ops

    return ops


def write(
    pool: _native.Pool,
    layer: int,
    k: Array,
    v: Array | None,
    slots: Ids,
    k_scale: float | Array | None = None,
    v_scale: float | Array | None = None,
    *,
    stream: object = None,
) -> _native.Work | None:
    """Writes token `i` of `k` and `v` to slot `slots[i]` of one layer of a pool, in one launch.

    `k` and `v` are `[tokens, heads, dim]` on the pool's GPU, with any strides, and `v` is None for
    a pool with no kv axis, such as MLA's. A slot of -1 is skipped. Slots on the GPU are read when
    the work runs, and one that is out of range is skipped and reported as a fault of the `Work`.

    Into a pool of float8_e4m3fn or float8_e5m2, each value is divided by its scale and rounded, and
    saturates. A scale is a number, or float32 on the GPU with one entry or one for each head.

    It runs on `stream`, by default the current one. Under `torch.compile` it returns None, and the
    next call on any pool raises its fault.
    """
    if _is_compiling(k):
        from . import ops

        arguments = {"layer": layer, "k": k, "v": v, "slots": slots, "stream": stream}
        ops.trace(ops.trace_write, dict(arguments, pool=pool, k_scale=k_scale, v_scale=v_scale))
        return None
    return _native.write(pool, layer, k, v, slots, k_scale, v_scale, stream)


def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    causal: bool = False,
    scale: float | None = None,
    *,
    window: tuple[int, int] | None = None,
    top_left: bool = False,
    cu_seqlens_q: Ids | None = None,
    cu_seqlens_k: Ids | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    key_lengths: Ids | None = None,
    block_table: Sequence[Sequence[int]] | Array | None = None,
    bias: Array | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    k_scale: float | Array | None = None,
    v_scale: float | Array | None = None,
    batch_invariant: bool = False,
    out: Array | None = None,
    return_lse: bool = False,
    portable: bool = False,
    explain: bool = False,
    stream: object = None,
) -> Any:
    """softmax(q kᵀ * scale) v, fused and forward only, for float16 or bfloat16 on a GPU.

    Tensors are `[batch, heads, tokens, dim]`, or packed as `[tokens, heads, dim]` with
    `cu_seqlens_q` or `cu_seqlens_k`. k and v may have fewer heads than q, and v its own dim. If v
    is the start of k, as in MLA, it is read once. With a `block_table`, `[batch, pages]`, they are
    `[pages, heads, tokens in a page, dim]`. `key_lengths` cuts padded or paged keys short. Strides
    are any multiples of 16 bytes. `max_seqlen_q` and `max_seqlen_k` are hints: the work is dealt
    out by the real lengths.

    k and v may hold either FP8 type, with `k_scale` and `v_scale` as `write` takes them.

    A key is visible if every mask shows it: `mask`, `[batch, queries, keys]` or
    `[batch, heads, queries, keys]` of bools, true where visible; `causal`; and `window`, the keys
    `(before, after)` a query's own, with -1 for no limit. The last query's own key is the last key
    or, with `top_left`, the first query's is the first. A row that sees nothing gives zeros. If a
    table on the GPU gives a sequence a length that does not fit, or a page that does not exist,
    its rows are NaN.

    With a `softcap`, each scaled score x becomes `softcap * tanh(x / softcap)`. Then `bias` is
    added, which broadcasts to `[batch, heads, queries, keys]` and may hold minus infinity. `sinks`
    gives each head one more logit, which has no value.

    Results repeat bit for bit. With `batch_invariant`, a sequence's result is also the same in any
    batch, which slows the decoding of small or uneven batches.

    It returns `out`, by default a new tensor like q with v's dim; with `return_lse`, also the
    float32 log-sum-exp as `[batch, heads, queries]`, where packed queries count up to
    `max_seqlen_q`. It runs on `stream`, by default the current one. `portable` forces the sm_80
    kernels, and `explain` prints which kernels run, and why.
    """
    arguments = {
        "q": q,
        "k": k,
        "v": v,
        "mask": mask,
        "causal": causal,
        "scale": scale,
        "window": window,
        "top_left": top_left,
        "cu_seqlens_q": cu_seqlens_q,
        "cu_seqlens_k": cu_seqlens_k,
        "max_seqlen_q": max_seqlen_q,
        "max_seqlen_k": max_seqlen_k,
        "key_lengths": key_lengths,
        "block_table": block_table,
        "bias": bias,
        "softcap": softcap,
        "sinks": sinks,
        "k_scale": k_scale,
        "v_scale": v_scale,
        "batch_invariant": batch_invariant,
        "out": out,
        "return_lse": return_lse,
        "portable": portable,
        "explain": explain,
        "stream": stream,
    }
    if _is_compiling(q):
        from . import ops

        return ops.trace(ops.trace_attention, arguments)
    result = run(_native.attention, arguments, q)
    return _forward_only("attention", result, (q, k, v, bias, sinks, k_scale, v_scale, out))


def conv2d(
    x: Array,
    w: Array,
    bias: Array | None = None,
    stride: int | tuple[int, int] = 1,
    padding: int | tuple[int, int] | str = 0,
    dilation: int | tuple[int, int] = 1,
    groups: int = 1,
    *,
    out_dtype: object = None,
    relu: bool = False,
    out: Array | None = None,
    portable: bool = False,
    explain: bool = False,
    stream: object = None,
) -> Any:
    """A forward convolution, for float16 or bfloat16 on a GPU, with float32 sums.

    It takes the arguments of `torch.nn.functional.conv2d`: `x` is `[N, C, H, W]` or `[C, H, W]`,
    and `w` `[filters, C / groups, height, width]`. `stride`, `padding` and `dilation` are numbers
    or pairs, and `padding` may also be "same" or "valid". `relu` follows the bias. The kernels
    work in channels_last memory, so an array with any other strides is copied first.

    It returns `out`, by default a new tensor of `out_dtype`, which by default is x's. That is
    channels_last if x or w is, and otherwise contiguous. It runs on `stream`, by default the
    current one. `portable` forces the sm_80 kernels, and `explain` prints which run, and why.
    """
    is_unbatched = getattr(x, "ndim", 4) == 3
    arguments = {
        "x": _as_batch(x) if is_unbatched else x,
        "w": w,
        "bias": bias,
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "groups": groups,
        "out_dtype": out_dtype,
        "relu": relu,
        "out": _as_batch(out) if is_unbatched else out,
        "portable": portable,
        "explain": explain,
        "stream": stream,
    }
    if _is_compiling(x):
        from . import ops

        result = ops.trace(ops.trace_conv2d, arguments)
    else:
        result = _forward_only("conv2d", run_conv2d(arguments), (x, w, bias, out))
    if not is_unbatched:
        return result
    return result[0] if out is None else out


def _as_batch(image: Any) -> Any:
    return None if image is None else image[None]


def gives_channels_last(arguments: dict[str, Any]) -> bool:
    return is_channels_last(arguments["x"]) or is_channels_last(arguments["w"])


def run_conv2d(arguments: dict[str, Any]) -> Any:
    arguments["channels_last"] = gives_channels_last(arguments)
    return run(_native.conv2d, arguments, arguments["x"])
