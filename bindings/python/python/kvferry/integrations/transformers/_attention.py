"""`kvferry.attention` as one of the attention functions of transformers."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

import kvferry

from ._models import NAME, check_models, make_mask, refusal

# The kernel reads 16 bytes at a time.
_VECTOR = 8
# A model hands down all its keywords. These are for its other parts, or are already in the mask.
_NOT_FOR_ATTENTION = frozenset(
    {
        "cache_position",
        "input_ids",
        "labels",
        "logits_to_keep",
        "num_items_in_batch",
        "position_ids",
        "seq_idx",
        "shift_labels",
        "token_type_ids",
    }
)


def register() -> None:
    check_models()
    AttentionInterface.register(NAME, attention)
    AttentionMaskInterface.register(NAME, make_mask)


def _holds_tensor(given: Any) -> bool:
    if isinstance(given, Mapping):
        given = list(given.values())
    if isinstance(given, list | tuple):
        return any(_holds_tensor(each) for each in given)
    return isinstance(given, torch.Tensor)


def _check_keywords(module: Any, keywords: dict[str, Any]) -> None:
    if keywords.get("output_attentions"):
        raise refusal(module, "output_attentions needs weights, which the kernel never stores")
    for name, given in keywords.items():
        if name not in _NOT_FOR_ATTENTION and _holds_tensor(given):
            raise refusal(module, f"the keyword {name} holds a tensor, which would be ignored")


def _chosen_keys(indices: Any, heads: int, keys: int, block: int = 1) -> Any:
    """The mask for `[batch, queries, chosen]` or `[batch, groups of heads, queries, chosen]`."""
    indices = indices.unsqueeze(1) if indices.dim() == 3 else indices
    blocks = -(-keys // block)
    # An entry that names no block goes to a spare one.
    places = indices.long().masked_fill((indices < 0) | (indices >= blocks), blocks)
    mask = places.new_zeros(*places.shape[:3], blocks + 1, dtype=torch.bool)
    mask.scatter_(3, places, True)
    mask = (mask.repeat_interleave(block, 3) if block > 1 else mask)[..., :keys]
    return mask.repeat_interleave(heads // mask.shape[1], 1) if mask.shape[1] > 1 else mask


def _block_size(module: Any, mask: Any, keywords: dict[str, Any]) -> int:
    block = getattr(getattr(module, "indexer", None), "block_size", None)
    if block is None:
        raise refusal(module, "it gives block_indices, but has no indexer.block_size")
    if mask is None and "cache_position" in keywords:
        raise refusal(module, "it gives block_indices in place of a mask, so padding is lost")
    return int(block)


def _mask_and_bias(given: Any, bias: Any, chosen: list[Any], keys: int) -> tuple[Any, Any]:
    """A mask of floats is additive."""
    mask = None
    if given is not None and given.is_floating_point():
        bias = given[..., :keys] if bias is None else given[..., :keys] + bias
    elif given is not None:
        # The kernel takes the first of three axes for the batch, and never broadcasts keys.
        mask = given[(None,) * (4 - given.dim())][..., :keys].expand(-1, -1, -1, keys)
        mask = mask if mask.stride(3) == 1 else mask.contiguous()
    for each in chosen:
        mask = each if mask is None else mask & each
    return mask, bias


def _is_causal(module: Any, given: bool | None) -> bool:
    is_causal = getattr(module, "is_causal", None) if given is None else given
    if is_causal is None:
        raise refusal(module, "it gives neither a mask nor is_causal")
    return bool(is_causal)


def _for_kernel(states: Any) -> Any:
    """In the type that autocast asks for, and padded or copied if it is not in whole vectors."""
    device = states.device.type
    if torch.is_autocast_enabled(device):
        states = states.to(torch.get_autocast_dtype(device))
    if missing := -states.shape[3] % _VECTOR:
        states = torch.nn.functional.pad(states, (0, missing))
    batch, head, token, channel = states.stride()
    # An offset cannot be traced.
    offset = 0 if torch.compiler.is_compiling() else states.storage_offset()
    if channel != 1 or offset % _VECTOR or batch % _VECTOR or head % _VECTOR or token % _VECTOR:
        return states.clone(memory_format=torch.contiguous_format)
    return states


def attention(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    *,
    position_bias: Any = None,
    softcap: float | None = None,
    sinks: Any = None,
    indices: Any = None,
    block_indices: Any = None,
    **keywords: Any,
) -> tuple[Any, None]:
    sinks = keywords.pop("s_aux", None) if sinks is None else sinks
    _check_keywords(module, keywords)
    if dropout:
        raise refusal(module, f"it asks for a dropout of {dropout}")

    (batch, heads, queries, dim), (keys, value_dim) = query.shape, value.shape[2:]
    chosen = [] if indices is None else [_chosen_keys(indices, heads, keys)]
    if block_indices is not None:
        block = _block_size(module, attention_mask, keywords)
        chosen.append(_chosen_keys(block_indices, heads, keys, block))
    mask, bias = _mask_and_bias(attention_mask, position_bias, chosen, keys)
    # The last query's own key is the last, so a model may drop the queries before it.
    causal = attention_mask is None and queries > 1 and _is_causal(module, is_causal)

    query, key, value = _for_kernel(query), _for_kernel(key), _for_kernel(value)
    out = None
    # Writing in the model's order saves a copy, but a result in `out` can have no backward.
    if not torch.is_grad_enabled():
        out = query.new_empty(batch, queries, heads, value.shape[3]).transpose(1, 2)
    has_query_sinks = sinks is not None and sinks.dim() > 1
    out = kvferry.attention(
        *(query, key, value, mask, causal, dim**-0.5 if scaling is None else scaling),
        bias=bias,
        softcap=softcap,
        sinks=None if sinks is None or has_query_sinks else sinks.contiguous(),
        out=out,
        return_lse=has_query_sinks,
    )
    if has_query_sinks:
        # The kernel has one sink for each head. Any sink leaves the keys this share of the weight.
        out, lse = out
        out = (out * (lse.unsqueeze(3) - sinks).sigmoid()).to(out.dtype)
    out = out if out.shape[3] == value_dim else out[..., :value_dim]
    return out.transpose(1, 2).contiguous(), None
