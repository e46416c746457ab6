"""`kvferry.attention` as one of the attention functions of transformers."""

from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

import kvferry


def register() -> None:
    AttentionInterface.register("kvferry", attention)
    # It gives bools, or None where `is_causal` says it all.
    AttentionMaskInterface.register("kvferry", sdpa_mask)


def _refuse(what: str) -> ValueError:
    return ValueError(f'attn_implementation="kvferry" does not take {what}; use "sdpa" or "eager"')


def _mask_and_bias(mask: Any, bias: Any, keys: int) -> tuple[Any, Any]:
    """A mask of floats is additive."""
    if mask is None:
        return None, bias
    mask = mask[..., :keys]
    if mask.dtype == torch.bool:
        return mask, bias
    return None, mask if bias is None else mask + bias


def attention(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **keywords: Any,
) -> tuple[Any, None]:
    if keywords.get("head_mask") is not None:
        raise _refuse("head_mask")
    if dropout:
        raise _refuse(f"a dropout of {dropout}")
    if torch.is_grad_enabled() and any(each.requires_grad for each in (query, key, value)):
        raise _refuse("gradients, so needs torch.no_grad()")

    batch, heads, queries, _ = query.shape
    mask, bias = _mask_and_bias(attention_mask, keywords.get("position_bias"), key.shape[2])
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    # With no mask, one query sees every key, and several start at the first, as in SDPA.
    causal = attention_mask is None and bool(is_causal) and queries > 1
    sinks, out = keywords.get("s_aux"), query.new_empty(batch, queries, heads, value.shape[3])
    kvferry.attention(
        *(query, key, value, mask, causal, scaling),
        top_left=causal,
        bias=bias,
        softcap=keywords.get("softcap"),
        sinks=None if sinks is None else sinks.detach(),
        out=out.transpose(1, 2),
    )
    return out, None
