"""LMCache's transfers, with kvferry's plug-in and without, for the tests and the benchmark.

On a GPU, LMCache picks the plug-in itself. With none it cannot, so the operations are taken from
its registry of entry points. LMCache's own are then its PyTorch versions of the compiled kernels.
"""

import contextlib
import os
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cuda":
    os.environ["LMCACHE_DEVICE_BACKEND"] = "kvferry"

from lmcache.lmcache_native import TransferDirection
from lmcache.v1.gpu_connector import gpu_ops
from lmcache.v1.multiprocess import object_group_transfer
from lmcache.v1.platform._device_detect import _build_backend_registry

SPECS = _build_backend_registry()
OWN, KVFERRY = SPECS[DEVICE].get_ops(), SPECS["kvferry"].get_ops()


@contextlib.contextmanager
def using(operations: Any) -> Iterator[None]:
    """As if LMCache's server had started with `operations`."""
    has_direct_copy = hasattr(operations, "execute_direct_copy_transfer")
    with (
        mock.patch.object(gpu_ops, "device_ops", operations),
        mock.patch.object(object_group_transfer, "device_ops", operations),
        mock.patch.object(object_group_transfer, "_HAS_BATCH_MEMCPY_ASYNC", has_direct_copy),
    ):
        yield


def cache_context(layers: list[Any], chunk_tokens: int, layout: str) -> Any:
    """What the server makes of an engine's layers."""
    shared = [SimpleNamespace(to_tensor=lambda layer=layer: layer, close=list) for layer in layers]
    return SPECS[DEVICE].create_cache_context(shared, chunk_tokens, {"kv_layout": layout})


def chunk_bytes(context: Any) -> int:
    return int(context.get_temp_object_group_buffer(0, 0).nbytes)


def move(
    context: Any, blocks: list[list[int]], chunks: list[Any], is_load: bool, skip: int = 0
) -> None:
    """`blocks` has a list for each kernel group, and `skip` counts tokens."""
    with torch.cuda.stream(context.stream) if DEVICE == "cuda" else contextlib.nullcontext():
        context.transfer_object_group(
            context.stage_block_ids(blocks),
            chunks,
            object_group_id=0,
            batch_size=context.max_batch_size,
            skip_first_n_tokens=skip,
            direction=TransferDirection.H2D if is_load else TransferDirection.D2H,
            transfer_key="",
            block_ids_host=blocks,
        )
