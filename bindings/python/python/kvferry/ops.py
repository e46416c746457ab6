"""Registers `torch.ops.kvferry.write`, `attention`, `conv2d`, `attention_into` and `conv2d_into`.

They are what the functions of the same names become under `torch.compile`, and take the same
arguments, with tensors for tables. In place of a pool, `write` takes the one or two tensors that
hold the layer, and their axes. `import kvferry` imports this module if PyTorch has been imported
before it, and so does compiling one of the functions.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from . import _native
from ._compute import run

__all__: list[str] = []

_ATTENTION = """Tensor q, Tensor k, Tensor v, Tensor? mask=None, bool causal=False,
    float? scale=None, SymInt[]? window=None, bool top_left=False, Tensor? cu_seqlens_q=None,
    Tensor? cu_seqlens_k=None, SymInt? max_seqlen_q=None, SymInt? max_seqlen_k=None,
    Tensor? key_lengths=None, Tensor? block_table=None, bool portable=False, bool explain=False,
    Tensor? bias=None, float? softcap=None, Tensor? sinks=None, bool batch_invariant=False,
    float? k_scale=None, float? v_scale=None, Tensor? k_scales=None, Tensor? v_scales=None"""
_CONV2D = """Tensor x, Tensor w, Tensor? bias=None, int[2] stride=1, int[2] padding=0,
    int[2] dilation=1, ScalarType? out_dtype=None, bool relu=False, bool portable=False,
    bool explain=False, int groups=1"""

_WRITE = """Tensor(a!)[] caches, str axes, int layer, Tensor k, Tensor? v, Tensor slots,
    float? k_scale=None, float? v_scale=None, Tensor? k_scales=None, Tensor? v_scales=None"""

_library = torch.library.Library("kvferry", "DEF")


class _ForwardOnly(torch.autograd.Function):  # type: ignore[misc]
    """Ties a result to its inputs, so that a backward pass through it fails."""

    @staticmethod
    def forward(context: Any, result: Any, name: str, *inputs: Any) -> Any:
        context.mark_dirty(result)
        context.name, context.inputs = name, [(each.shape, each.dtype) for each in inputs]
        return result

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, ...]:
        # torch.compile traces this ahead of any backward pass, so only an operator may raise.
        refuse = torch.ops.kvferry.no_gradient
        return None, None, *(refuse(gradient, context.name, *each) for each in context.inputs)


def forward_only(name: str, result: Any, inputs: Sequence[Any]) -> Any:
    """`result` is a tensor or a tuple of them, and `inputs` require gradients."""
    if isinstance(result, tuple):
        return tuple(forward_only(name, each, inputs) for each in result)
    if not isinstance(result, torch.Tensor):
        return result
    return _ForwardOnly.apply(result, name, *(each for each in inputs if each is not result))


def _no_gradient(_: Any, name: str, *__: Any) -> None:
    raise RuntimeError(f"kvferry.{name} is forward only, so no gradient can pass through it")


def _with_autograd(name: str) -> Callable[..., Any]:
    operator, function = getattr(torch.ops.kvferry, name).default, name.removesuffix("_into")

    def call(*arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            result = operator(*arguments)
        inputs = [each for each in arguments if getattr(each, "requires_grad", False)]
        if not (inputs and torch.is_grad_enabled()):
            return result
        if function != name:
            forward_only(function, arguments[0], inputs)
        return forward_only(function, result, inputs)

    return call


def _register(
    schema: str, real: Callable[..., Any], fake: Callable[..., Any], computes: bool = True
) -> None:
    name = _library.define(" ".join(schema.split()))
    defaults = [
        argument.default_value
        for argument in getattr(torch.ops.kvferry, name).default._schema.arguments
    ]

    def with_defaults(function: Callable[..., Any]) -> Callable[..., Any]:
        """The dispatcher leaves out trailing arguments that have their defaults."""
        return lambda *given: function(*given, *defaults[len(given) :])

    _library.impl(name, with_defaults(real), "CompositeExplicitAutograd")
    _library.impl(
        name, _with_autograd(name) if computes else torch.library.fallthrough_kernel, "Autograd"
    )
    torch.library.register_fake(f"kvferry::{name}", with_defaults(fake), lib=_library)


def _split_scales(scales: Any) -> list[Any]:
    """A schema has no argument that is a number or a tensor, so each scale has two."""
    numbers = [None if isinstance(scale, torch.Tensor) else scale for scale in scales]
    return numbers + [scale if isinstance(scale, torch.Tensor) else None for scale in scales]


def _join_scales(split: Any) -> list[Any]:
    return [a if b is None else b for a, b in zip(split[:2], split[2:], strict=True)]


def _write(caches: list[Any], axes: str, *arguments: Any) -> None:
    pool = (
        _native.Pool(caches, f"kv | {axes}") if len(caches) > 1 else _native.Pool(caches[0], axes)
    )
    _native.write(pool, *arguments[:-4], *_join_scales(arguments[-4:]), None)


def _attention(out: Any, return_lse: bool, *arguments: Any) -> Any:
    *inputs, portable, explain, bias, softcap, sinks, is_invariant = arguments[:-4]
    extras = (bias, softcap, sinks, *_join_scales(arguments[-4:]), is_invariant)
    return run(_native.attention, (*inputs, *extras, out, return_lse, portable, explain), out, None)


def _new_output(q: Any, _: Any, v: Any, *__: Any) -> Any:
    return q.new_empty(*q.shape[:-1], v.shape[-1])


def _attention_into(out: Any, return_lse: bool, *arguments: Any) -> Any:
    result = _attention(out, return_lse, *arguments)
    return result[1] if return_lse else out.new_empty(0, dtype=torch.float32)


def _fake_attention_into(out: Any, return_lse: bool, *arguments: Any) -> Any:
    q, _, _, mask, _, _, _, _, starts, _, most, *_ = arguments
    if not return_lse:
        shape = [0]
    elif q.dim() == 4:
        shape = list(q.shape[:3])
    elif out.dim() == 4:
        shape = list(out.shape[:3])
    else:
        scores = (each for each in (mask, arguments[16]) if each is not None and each.dim() > 1)
        rows = [each.shape[-2] for each in scores if each.shape[-2] != 1]
        shape = [starts.shape[0] - 1, q.shape[1], [*rows, q.shape[0] if most is None else most][0]]
    return out.new_empty(shape, dtype=torch.float32)


def _conv2d(out: Any, *arguments: Any) -> Any:
    x, w, bias, *pairs, out_dtype, relu, portable, explain, groups = arguments
    geometry = [_pair(pair) for pair in pairs]
    options = (out_dtype, relu, out, portable, explain, groups)
    return run(_native.conv2d, (x, w, bias, *geometry, *options), out, None)


def _conv2d_into(out: Any, *arguments: Any) -> None:
    _conv2d(out, *arguments)


def _fake_conv2d(x: Any, w: Any, _: Any, *arguments: Any) -> Any:
    *pairs, out_dtype = arguments[:4]
    height, width = (
        (side + 2 * padding - dilation * (taps - 1) - 1) // stride + 1
        for side, taps, stride, padding, dilation in zip(
            x.shape[2:], w.shape[2:], *map(_pair, pairs), strict=True
        )
    )
    return x.new_empty(x.shape[0], height, width, w.shape[0], dtype=out_dtype).permute(0, 3, 1, 2)


def _pair(given: Any) -> list[int]:
    sides = list(given) if isinstance(given, list | tuple) else [given]
    return sides * 2 if len(sides) == 1 else sides


_register(f"write({_WRITE}) -> ()", _write, lambda *_: None, computes=False)
_register(
    "no_gradient(Tensor gradient, str name, SymInt[] shape, ScalarType dtype) -> Tensor",
    _no_gradient,
    lambda gradient, _, shape, dtype: gradient.new_empty(shape, dtype=dtype),
    computes=False,
)
_register(
    f"attention({_ATTENTION}) -> Tensor",
    lambda *arguments: _attention(None, False, *arguments),
    _new_output,
)
_register(
    f"attention_into(Tensor(a!) out, bool return_lse, {_ATTENTION}) -> Tensor",
    _attention_into,
    _fake_attention_into,
)
_register(
    f"conv2d({_CONV2D}) -> Tensor", lambda *arguments: _conv2d(None, *arguments), _fake_conv2d
)
_register(f"conv2d_into(Tensor(a!) out, {_CONV2D}) -> ()", _conv2d_into, lambda *_: None)


def trace(function: Callable[..., Any], arguments: tuple[Any, ...], stream: Any) -> Any:
    if stream is None:
        return function(*arguments)
    with torch.cuda.stream(stream):
        return function(*arguments)


def _table(given: Any) -> Any:
    return given if given is None or isinstance(given, torch.Tensor) else torch.tensor(given)


def trace_write(pool: _native.Pool, layer: int, k: Any, v: Any, slots: Any, *scales: Any) -> None:
    source = pool._source
    if source is None or any(name not in ("layer", "kv") for name in source[1]):
        raise ValueError("a compiled write needs a pool of tensors that lists only layer and kv")
    arrays, listed, lengths, axes = source
    if "layer" in listed:
        layers = lengths[listed.index("layer")]
        if not 0 <= layer < layers:
            raise IndexError(f"the layer is {layer}, but must be from 0 to {layers - 1}")
        each = len(arrays) // layers
        arrays = arrays[layer::layers] if listed[0] == "kv" else arrays[layer * each :][:each]
        layer = 0
    torch.ops.kvferry.write(list(arrays), axes, layer, k, v, _table(slots), *_split_scales(scales))


def trace_attention(*arguments: Any) -> Any:
    inputs, starts, bounds = arguments[:8], arguments[8:10], arguments[10:12]
    lengths, pages, bias, softcap, sinks, k_scale, v_scale, is_invariant = arguments[12:20]
    out, return_lse, portable, explain = arguments[20:]
    tables = (*map(_table, starts), *bounds, _table(lengths), _table(pages))
    extras = (bias, softcap, sinks, is_invariant, *_split_scales((k_scale, v_scale)))
    given = (*inputs, *tables, portable, explain, *extras)
    if out is None and not return_lse:
        return torch.ops.kvferry.attention(*given)
    out = _new_output(*inputs) if out is None else out
    lse = torch.ops.kvferry.attention_into(out, return_lse, *given)
    return (out, lse) if return_lse else out


def trace_conv2d(*arguments: Any) -> Any:
    x, w, bias, stride, padding, dilation, out_dtype, relu, out, *options = arguments
    out_dtype = getattr(torch, out_dtype) if isinstance(out_dtype, str) else out_dtype
    geometry = (_pair(stride), _pair(padding), _pair(dilation))
    if out is None:
        return torch.ops.kvferry.conv2d(x, w, bias, *geometry, out_dtype, relu, *options)
    torch.ops.kvferry.conv2d_into(out, x, w, bias, *geometry, out_dtype, relu, *options)
    return out
