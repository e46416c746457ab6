"""How the engines' adapters pack a block into a row of the engine's own memory."""

from typing import Any

import torch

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
