"""A group's layers as a pool that knows their types, so that a codec packs each as what it is."""

import re
from collections import defaultdict
from typing import Any

import torch
from vllm.v1 import kv_cache_interface as interface

import kvferry

from .._packing import FP8_TYPES, takes

_AXES = "block head token dim"
# Some models keep other state under attention's spec, but not under such a name.
_ATTENTION_NAME = re.compile(r"(^|\.)(attn|attention)(\.\d+)?$")
# MLA's latent is wider than this, and an indexer's keys are not.
_MAX_INDEXER_DIM = 256


def _element(name: str, spec: Any, codec: str, setting: str) -> Any:
    """The type to pack a layer as, or None if its bytes must stay as they are."""
    if type(spec) not in (interface.AttentionSpec, interface.MLAAttentionSpec):
        return None
    modes = interface.KVQuantMode
    has_other_content = spec.state_content_bytes is not None or spec.num_head_slots is not None
    if has_other_content or spec.kv_quant_mode not in (modes.NONE, modes.FP8_PER_TENSOR):
        return None
    is_attention = (
        _ATTENTION_NAME.search(name)
        and spec.tokens_per_state == 1
        and spec.cache_role is not interface.SparseCacheRole.INDEXER
        and (spec.head_size_v or spec.head_size > _MAX_INDEXER_DIM)
    )
    if codec != "lossless" and not is_attention:
        return None
    if spec.dtype == torch.uint8 and spec.kv_quant_mode == modes.FP8_PER_TENSOR:
        element = FP8_TYPES.get(setting)
    else:
        element = spec.dtype
    return element if takes(codec, element) else None


def _whole_blocks(view: Any, blocks: int) -> Any:
    """An attention kernel may see each block as several of its own."""
    split = view.unflatten(0, (blocks, -1))
    _, parts, heads, tokens, _ = split.shape
    if parts == 1 or split.stride(1) == tokens * split.stride(3):
        return split.transpose(1, 2).view(blocks, heads, parts * tokens, -1)
    return split.view(blocks, parts * heads, tokens, -1)


def stand_in(spec: Any) -> Any:
    """One block of a layer, for a process that has to size it and does not hold it."""
    shape = interface.compute_layer_kv_cache_shape_bytes(spec, 1)
    return torch.empty(shape, dtype=torch.uint8, device="cpu")


def pool_of(
    layers: dict[str, tuple[Any, Any, str]], blocks: int, codec: str, heads: slice
) -> tuple[kvferry.Pool, bool]:
    """The pool, and whether `codec` takes any of it. A layer is a spec, a view and a type name."""
    alike, has_types = defaultdict(list), False
    for name, (spec, view, setting) in layers.items():
        content = _whole_blocks(view[:, heads].view(torch.uint8), blocks)
        halves = [content]
        if (element := _element(name, spec, codec, setting)) is not None:
            content, has_types = content.view(element), True
            halves = [content[..., : spec.head_size], content[..., spec.head_size :]]
            halves = halves[: 2 if spec.head_size_v else 1]
        alike[len(halves), content.shape[2], element is None].append(halves)
    pools = [kvferry.Pool(arrays, f"layer kv | {_AXES}") for arrays in alike.values()]
    return kvferry.Pool.join(pools), has_types
