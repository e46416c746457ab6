"""How the engines' adapters pack a block into a row of the engine's own memory."""

from typing import Any

import torch

import kvferry

CODECS = ("lossless", "int8", "int4")
# The version of the packed format, for the names under which an engine stores its rows.
FORMAT = 2
# The engines keep FP8 as bytes, and have the format only in a setting.
FP8_TYPES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


def takes(codec: str, element: Any) -> bool:
    return element in (torch.bfloat16, torch.float16) or (
        codec != "int8" and element in FP8_TYPES.values()
    )


def spill_of(codec: str | None) -> float | None:
    """The share of a block's tiles that may fail to shrink. Real KV needs under a fiftieth."""
    return 0.1 if codec == "lossless" else None


def packed_bytes(pool: kvferry.Pool, codec: str | None) -> int:
    return pool.block_bytes(codec, spill=spill_of(codec))


def pool_in_rows(pool: kvferry.Pool, codec: str | None, rows: Any) -> kvferry.Pool:
    """A block of `pool` at the start of each row of bytes."""
    buffer = rows[:, : packed_bytes(pool, codec)]
    return kvferry.Pool.like(pool, len(rows), codec, buffer, spill=spill_of(codec))


def load_codec_kernels(pool: kvferry.Pool, codec: str) -> None:
    """Planning loads them, which would otherwise stall the model later."""
    scratch = kvferry.Pool.like(pool, 1, codec, spill=spill_of(codec))
    kvferry.plan(pool, scratch, [0], [0])
    kvferry.plan(scratch, pool, [0], [0])
