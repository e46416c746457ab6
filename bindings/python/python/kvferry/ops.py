"""Registers `torch.ops.kvferry.write`, `attention`, `conv2d`, `attention_into` and `conv2d_into`.

They are what the functions of the same names become under `torch.compile`, and take the same
arguments, with tensors for tables and `same_padding=True` for `padding="same"`. In place of a pool,
`write` takes the one or two tensors that hold the layer, and their axes. `import kvferry` imports
this module if PyTorch has been imported before it, and so does compiling one of the functions.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from . import _native
from ._compute import gives_channels_last, run, run_conv2d

__all__: list[str] = []

Arguments = dict[str, Any]

_SCALES = "float? k_scale=None, float? v_scale=None, Tensor? k_scales=None, Tensor? v_scales=None"
_ATTENTION = f"""Tensor q, Tensor k, Tensor v, Tensor? mask=None, bool causal=False,
    float? scale=None, SymInt[]? window=None, bool top_left=False, Tensor? cu_seqlens_q=None,
    Tensor? cu_seqlens_k=None, SymInt? max_seqlen_q=None, SymInt? max_seqlen_k=None,
    Tensor? key_lengths=None, Tensor? block_table=None, Tensor? bias=None, float? softcap=None,
    Tensor? sinks=None, {_SCALES}, bool batch_invariant=False, bool portable=False,
    bool explain=False"""
_CONV2D = """Tensor x, Tensor w, Tensor? bias=None, int[2] stride=1, int[2] padding=0,
    int[2] dilation=1, int groups=1, ScalarType? out_dtype=None, bool relu=False,
    bool portable=False, bool explain=False, bool same_padding=False"""
_WRITE = f"Tensor(a!)[] caches, str axes, int layer, Tensor k, Tensor? v, Tensor slots, {_SCALES}"
_TABLES = ("cu_seqlens_q", "cu_seqlens_k", "key_lengths", "block_table", "slots")
_PAIRS = ("stride", "padding", "dilation")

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


def forward_only(name: str, result: Any, arguments: Sequence[Any]) -> Any:
    """Ties `result`, a tensor or a tuple of them, to the arguments that require gradients."""
    inputs = [each for each in arguments if getattr(each, "requires_grad", False)]
    if isinstance(result, tuple):
        return tuple(forward_only(name, each, inputs) for each in result)
    if not (inputs and isinstance(result, torch.Tensor) and torch.is_grad_enabled()):
        return result
    return _ForwardOnly.apply(result, name, *(each for each in inputs if each is not result))


def _no_gradient(arguments: Arguments) -> None:
    name = arguments["name"]
    raise RuntimeError(f"kvferry.{name} is forward only, so no gradient can pass through it")


def _with_autograd(name: str) -> Callable[..., Any]:
    operator, function = getattr(torch.ops.kvferry, name).default, name.removesuffix("_into")

    def call(*arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            result = operator(*arguments)
        if function != name:
            forward_only(function, arguments[0], arguments)
        return forward_only(function, result, arguments)

    return call


def _register(
    schema: str,
    real: Callable[[Arguments], Any],
    fake: Callable[[Arguments], Any],
    computes: bool = True,
) -> None:
    name = _library.define(" ".join(schema.split()))
    parameters = getattr(torch.ops.kvferry, name).default._schema.arguments
    defaults = {parameter.name: parameter.default_value for parameter in parameters}

    def by_name(function: Callable[[Arguments], Any]) -> Callable[..., Any]:
        """The dispatcher leaves out trailing arguments that have their defaults."""
        return lambda *given: function(defaults | dict(zip(defaults, given, strict=False)))

    _library.impl(name, by_name(real), "CompositeExplicitAutograd")
    _library.impl(
        name, _with_autograd(name) if computes else torch.library.fallthrough_kernel, "Autograd"
    )
    torch.library.register_fake(f"kvferry::{name}", by_name(fake), lib=_library)


def _scale(arguments: Arguments, name: str) -> Any:
    """A schema has no argument that is a number or a tensor, so each scale has two."""
    return arguments[name] if arguments[f"{name}s"] is None else arguments[f"{name}s"]


def _write(arguments: Arguments) -> None:
    caches, axes = arguments["caches"], arguments["axes"]
    pool = _native.Pool(caches, f"kv | {axes}") if caches[1:] else _native.Pool(caches[0], axes)
    tokens = (arguments[name] for name in ("layer", "k", "v", "slots"))
    scales = (_scale(arguments, name) for name in ("k_scale", "v_scale"))
    _native.write(pool, *tokens, *scales, None)._log_as_compiled()


def _attention(arguments: Arguments) -> Any:
    scales = {name: _scale(arguments, name) for name in ("k_scale", "v_scale")}
    return run(_native.attention, arguments | scales, arguments["q"])


def _new_output(arguments: Arguments) -> Any:
    return arguments["q"].new_empty(*arguments["q"].shape[:-1], arguments["v"].shape[-1])


def _attention_into(arguments: Arguments) -> Any:
    result = _attention(arguments)
    return result[1] if arguments["return_lse"] else result.new_empty(0, dtype=torch.float32)


def _fake_attention_into(arguments: Arguments) -> Any:
    q, out, most = arguments["q"], arguments["out"], arguments["max_seqlen_q"]
    if not arguments["return_lse"]:
        shape = [0]
    elif q.dim() == 4:
        shape = list(q.shape[:3])
    elif out.dim() == 4:
        shape = list(out.shape[:3])
    else:
        scores = (arguments[name] for name in ("mask", "bias") if arguments[name] is not None)
        rows = [each.shape[-2] for each in scores if each.dim() > 1 and each.shape[-2] != 1]
        batch = arguments["cu_seqlens_q"].shape[0] - 1
        shape = [batch, q.shape[1], [*rows, q.shape[0] if most is None else most][0]]
    return out.new_empty(shape, dtype=torch.float32)


def _conv2d(arguments: Arguments) -> Any:
    return run_conv2d(arguments | ({"padding": "same"} if arguments["same_padding"] else {}))


def _conv2d_into(arguments: Arguments) -> None:
    _conv2d(arguments)


def _fake_conv2d(arguments: Arguments) -> Any:
    x, w, pairs = arguments["x"], arguments["w"], (_pair(arguments[name]) for name in _PAIRS)
    height, width = (
        (side + 2 * padding - dilation * (taps - 1) - 1) // stride + 1
        for side, taps, stride, padding, dilation in zip(
            x.shape[2:], w.shape[2:], *pairs, strict=True
        )
    )
    if arguments["same_padding"]:
        height, width = x.shape[2:]
    if not gives_channels_last(arguments):
        return x.new_empty(x.shape[0], w.shape[0], height, width, dtype=arguments["out_dtype"])
    y = x.new_empty(x.shape[0], height, width, w.shape[0], dtype=arguments["out_dtype"])
    return y.permute(0, 3, 1, 2)


def _pair(given: Any) -> list[int]:
    sides = list(given) if isinstance(given, list | tuple) else [given]
    return sides * 2 if len(sides) == 1 else sides


_register(f"write({_WRITE}) -> ()", _write, lambda _: None, computes=False)
_register(
    "no_gradient(Tensor gradient, str name, SymInt[] shape, ScalarType dtype) -> Tensor",
    _no_gradient,
    lambda given: given["gradient"].new_empty(given["shape"], dtype=given["dtype"]),
    computes=False,
)
_register(f"attention({_ATTENTION}) -> Tensor", _attention, _new_output)
_register(
    f"attention_into(Tensor(a!) out, bool return_lse, {_ATTENTION}) -> Tensor",
    _attention_into,
    _fake_attention_into,
)
_register(f"conv2d({_CONV2D}) -> Tensor", _conv2d, _fake_conv2d)
_register(f"conv2d_into(Tensor(a!) out, {_CONV2D}) -> ()", _conv2d_into, lambda _: None)


def trace(function: Callable[[Arguments], Any], given: Arguments) -> Any:
    """Calls `function` on the stream that was given, with arguments of the operators' types."""
    arguments = {}
    for name, value in given.items():
        is_tensor = isinstance(value, torch.Tensor)
        if name in _TABLES and value is not None and not is_tensor:
            arguments[name] = torch.tensor(value)
        elif name in ("k_scale", "v_scale") and is_tensor:
            arguments[name + "s"] = value
        elif name == "padding" and isinstance(value, str):
            if value not in ("same", "valid"):
                raise ValueError(f'padding is "{value}", but a string must be "same" or "valid"')
            arguments["same_padding"] = value == "same"
        else:
            arguments[name] = _pair(value) if name in _PAIRS else value
    stream = arguments.pop("stream")
    if stream is None:
        return function(arguments)
    with torch.cuda.stream(stream):
        return function(arguments)


def trace_write(arguments: Arguments) -> None:
    source, layer = arguments.pop("pool")._source, arguments.pop("layer")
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
    torch.ops.kvferry.write(list(arrays), axes, layer, **arguments)


def trace_attention(arguments: Arguments) -> Any:
    out, return_lse = arguments.pop("out"), arguments.pop("return_lse")
    if out is None and not return_lse:
        return torch.ops.kvferry.attention(**arguments)
    out = _new_output(arguments) if out is None else out
    lse = torch.ops.kvferry.attention_into(out, return_lse, **arguments)
    return (out, lse) if return_lse else out


def trace_conv2d(arguments: Arguments) -> Any:
    if isinstance(arguments["out_dtype"], str):
        arguments["out_dtype"] = getattr(torch, arguments["out_dtype"])
    out = arguments.pop("out")
    if out is None:
        return torch.ops.kvferry.conv2d(**arguments)
    torch.ops.kvferry.conv2d_into(out, **arguments)
    return out
