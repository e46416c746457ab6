"""`kvferry.attention` as one of the attention functions of transformers."""

from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

import kvferry

# To ignore one of these would change the result.
_REFUSED = ("softcap", "s_aux", "position_bias", "head_mask")


def register() -> None:
    AttentionInterface.register("kvferry", attention)
    # It gives bools, or None where `is_causal` says it all.
    AttentionMaskInterface.register("kvferry", sdpa_mask)


def _refuse(what: str) -> ValueError:
    return ValueError(f'attn_implementation="kvferry" does not take {what}; use "sdpa" or "eager"')


def _visible(mask: Any, keys: int) -> Any:
    """`[batch, queries, keys]`, true where visible."""
    if mask.dim() != 4 or mask.shape[1] != 1:
        raise _refuse(f"a mask of shape {tuple(mask.shape)}, only [batch, 1, queries, keys]")
    mask = mask[:, 0, :, :keys]
    if mask.dtype == torch.bool:
        return mask
    visible = mask == 0
    if not (visible | (mask <= torch.finfo(mask.dtype).min)).all():
        raise _refuse("an additive mask with values other than 0 and the lowest of its type")
    return visible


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
    for name in _REFUSED:
        if keywords.get(name) is not None:
            raise _refuse(name)
    if dropout:
        raise _refuse(f"a dropout of {dropout}")
    if torch.is_grad_enabled() and any(each.requires_grad for each in (query, key, value)):
        raise _refuse("gradients, so needs torch.no_grad()")

    batch, heads, queries, _ = query.shape
    if attention_mask is None:
        mask = None
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    else:
        mask, is_causal = _visible(attention_mask, key.shape[2]).expand(batch, queries, -1), False
    out = query.new_empty(batch, queries, heads, value.shape[3])
    # With no mask, one query sees every key, and several start at the first, as in SDPA.
    causal = bool(is_causal) and queries > 1
    kvferry.attention(
        query, key, value, mask, causal, scaling, top_left=causal, out=out.transpose(1, 2)
    )
    return out, None
