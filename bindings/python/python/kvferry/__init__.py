"""Moves an LLM's KV cache between GPU and host memory and between layouts.

It takes arrays of PyTorch, CuPy and NumPy without copying them, and depends on none of the three.

    gpu = kvferry.Pool(per_layer_tensors, "kv block token head dim")
    cpu = kvferry.Pool(pinned, "block head layer kv token dim")
    kvferry.transfer(gpu, cpu, [7, 3, 12], range(3))
"""

from ._errors import RangeError
from ._native import VERSION as _VERSION
from ._native import (
    Pool,
    Work,
    attention,
    conv2d,
    reshard_heads,
    transfer,
    transfer_tokens,
)

__version__ = _VERSION
__all__ = [
    "Pool",
    "RangeError",
    "Work",
    "attention",
    "conv2d",
    "reshard_heads",
    "transfer",
    "transfer_tokens",
]
