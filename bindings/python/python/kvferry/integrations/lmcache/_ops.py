"""The device operations through which LMCache's server moves blocks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from lmcache.lmcache_native import TransferDirection
from lmcache.v1.platform.base.device_ops import DeviceOps
from lmcache.v1.platform.devices.cuda.device_ops import CudaDeviceOps

import kvferry

from .._compatibility import check_parameters
from ._layouts import FORMATS, Cache, chunk_pool, paged_pool

# vLLM and SGLang name this block, any number of times, wherever a request needs no KV.
_NULL_BLOCK = 0


def _slots(blocks: Any, is_moved: Any, tokens: int, is_store: bool) -> Any:
    """The slots of `blocks`, with -1 for those that stay as they are."""
    if (lowest := blocks[is_moved].min(initial=0)) < 0:
        raise kvferry.RangeError(f"a block id is {lowest}, but must be 0 or more")
    slots = blocks[:, None] * tokens + np.arange(tokens)
    slots[~is_moved] = -1
    if not is_store:
        # It is still loaded once, because with `--null-block-id -1` it holds real KV.
        slots[np.flatnonzero(is_moved & (blocks == _NULL_BLOCK))[:-1]] = -1
    return slots.ravel()


class KvferryDeviceOps(CudaDeviceOps):
    """kvferry takes the direct copy, which is the server's.

    Inside an engine's process LMCache calls its block transfer, and that stays its own. It passes
    its pointers in GPU memory, and reading them back would cost more than kvferry could gain.
    """

    class DirectCopyGroupSpec(NamedTuple):
        paged_layer_ptrs: Sequence[int]
        shape_desc: Any
        engine_kv_format: Any
        slots_per_chunk: int
        byte_offset_in_object: int
        block_ids: Sequence[int]

    class DirectCopyObject(NamedTuple):
        host_ptr: int
        host_offset: int
        nbytes: int
        chunk_idx: int
        skip_prefix_n_blocks: Sequence[int]

    @staticmethod
    def check_interface() -> None:
        check_parameters("lmcache", DeviceOps, "bind_native", "self, module")

    def bind_native(self, module: object) -> None:
        """Takes all of LMCache's compiled operations, but for those that this class has."""
        super().bind_native(module)
        for name in vars(KvferryDeviceOps):
            self.__dict__.pop(name, None)

    def batch_memcpy_supported(self) -> bool:
        return True

    def direct_copy_format_supported(self, engine_kv_format: Any) -> bool:
        return int(engine_kv_format) in FORMATS

    def execute_direct_copy_transfer(
        self,
        direction: Any,
        device: Any,
        host_buffer_alignment: int,
        group_specs: Sequence[DirectCopyGroupSpec],
        objects: Sequence[DirectCopyObject],
    ) -> None:
        if not objects:
            return
        gpu, is_store = torch.device(device).index, int(direction) == int(TransferDirection.D2H)
        plans = [
            self._plan_group(group, number, objects, is_store, gpu)
            for number, group in enumerate(group_specs)
        ]
        for plan in plans:
            plan.run()

    @staticmethod
    def _plan_group(
        group: DirectCopyGroupSpec,
        number: int,
        chunks: Sequence[DirectCopyObject],
        is_store: bool,
        gpu: int | None,
    ) -> kvferry.Plan:
        cache = Cache.described_by(group.shape_desc, group.engine_kv_format)
        tokens, offset = group.slots_per_chunk, group.byte_offset_in_object
        per_chunk, blocks = cache.blocks_in(tokens), list[int]()
        end = offset + tokens * cache.token_bytes
        for chunk in chunks:
            if chunk.nbytes < end:
                raise ValueError(
                    f"a chunk has {chunk.nbytes} bytes, but group {number} needs {end}"
                )
            blocks += group.block_ids[
                chunk.chunk_idx * per_chunk : (chunk.chunk_idx + 1) * per_chunk
            ]
        if len(blocks) != (needed := len(chunks) * per_chunk):
            raise ValueError(f"group {number} has {len(blocks)} of the {needed} block ids it needs")

        skips = np.array([chunk.skip_prefix_n_blocks[number] for chunk in chunks])
        is_moved = (np.arange(per_chunk) >= skips[:, None]).ravel()
        # By slot, so that each chunk is one block of its pool, and one DMA.
        slots = _slots(np.array(blocks), is_moved, cache.token, is_store)
        paged = paged_pool(cache, tuple(group.paged_layer_ptrs), gpu)
        stored = chunk_pool(cache, [each.host_ptr + offset for each in chunks], tokens, gpu)
        if is_store:
            return kvferry.plan_tokens(paged, stored, slots, range(len(slots)))
        return kvferry.plan_tokens(stored, paged, range(len(slots)), slots)
