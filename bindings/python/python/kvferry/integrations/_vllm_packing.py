"""Packed host memory for vLLM.

vLLM shows a spec its pages only as bytes, so a page is packed as rows of 64 consecutive elements.
A block id belongs to one cache group at a time, so every group moves the whole block.
"""

from collections import defaultdict
from typing import Any

import torch

import kvferry

_TILE = (16, 64)
_TILE_BYTES = 2 * _TILE[0] * _TILE[1]
_TYPES = {"lossless": ["bfloat16"], "int8": ["bfloat16", "float16"]}


def check(config: Any, has_tiers: bool) -> None:
    codec, dtype = config.extra_config["codec"], config.model.dtype
    if codec not in list(_TYPES):
        why = "; int4 must tell keys from values, which vLLM does not show" * (codec == "int4")
        raise ValueError(f"codec is {codec!r}, but must be 'lossless' or 'int8'{why}")
    if has_tiers:
        raise ValueError("codec is set, but must not be with tiers, which share vLLM's own memory")
    if config.extra_config.get("async_init"):
        raise ValueError("async_init is true, but must be false with a codec")
    if dtype not in _TYPES[codec]:
        raise ValueError(f"the cache holds {dtype}, but {codec} takes {' or '.join(_TYPES[codec])}")
    # Recurrent states and indexers may hold other types than the cache's, and must not be rounded.
    for name in (name for group in config.groups for name in group.layer_names):
        if codec != "lossless" and name.rpartition(".")[2] != "attn":
            raise ValueError(f"{codec} takes only attention layers, which end in .attn, not {name}")


def block_bytes(config: Any) -> int:
    """The most that a packed block takes. One tile more covers a header for each size of page."""
    tiles = -(-int(config.worker_kv_bytes_per_block) // _TILE_BYTES) + 1
    block = torch.empty(1, tiles, *_TILE, dtype=getattr(torch, config.model.dtype))
    return kvferry.Pool(block, "block head token dim").block_bytes(config.extra_config["codec"])


def pools(config: Any, tensors: list[Any], blocks: int) -> tuple[kvferry.Pool, kvferry.Pool]:
    alike = defaultdict(list)
    for tensor in tensors:
        if tensor.shape[1] % _TILE_BYTES:
            raise ValueError(
                f"a page has {tensor.shape[1]} bytes, but a codec needs a multiple of {_TILE_BYTES}"
            )
        rows = tensor.view(getattr(torch, config.model.dtype)).unflatten(1, (-1, _TILE[1]))
        alike[tensor.shape[1], tensor.stride(0)].append(rows)
    # As heads of one layer, the pages share a header.
    device = kvferry.Pool.join(
        [kvferry.Pool(pages, "head | block token dim") for pages in alike.values()]
    )
    host = kvferry.Pool.like(device, blocks=blocks, codec=config.extra_config["codec"])
    if blocks:
        # Planning loads the codec's kernels, which would otherwise stall the model later.
        kvferry.plan(device, host, [0], [0])
        kvferry.plan(host, device, [0], [0])
    return device, host
