"""Moves an LLM's KV cache between GPU and host memory and between layouts.

It takes arrays of PyTorch, CuPy and NumPy without copying them, and depends on none of the three.

    gpu = kvferry.Pool(per_layer_tensors, kvferry.order.VLLM_LBNHC)
    cpu = kvferry.Pool.like(gpu, blocks=4096)
    kvferry.transfer(gpu, cpu, [7, 3, 12], range(3))
"""

import atexit as _atexit
import sys as _sys

from . import _native, order
from ._compute import attention, conv2d, write
from ._errors import DoesNotFit, RangeError
from ._native import (
    BLOCK_FORMAT,
    Buffer,
    Plan,
    Pool,
    Work,
    copy_raw,
    load,
    load_kernels,
    plan,
    plan_tokens,
    release_scratch,
    reserve_staging,
    reshard_heads,
    save,
    set_staging_bytes,
    transfer,
    transfer_tokens,
)

__version__ = _native.VERSION
__all__ = [
    "BLOCK_FORMAT",
    "Buffer",
    "DoesNotFit",
    "Plan",
    "Pool",
    "RangeError",
    "Work",
    "attention",
    "conv2d",
    "copy_raw",
    "load",
    "load_kernels",
    "order",
    "plan",
    "plan_tokens",
    "release_scratch",
    "reserve_staging",
    "reshard_heads",
    "save",
    "set_staging_bytes",
    "transfer",
    "transfer_tokens",
    "write",
]

_atexit.register(_native.stop_releasing)
if _sys.modules.get("torch") is not None:
    from . import ops as ops
