"""The device operations through which LMCache moves blocks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from lmcache.lmcache_native import TransferDirection
from lmcache.v1.platform.base.device_ops import DeviceOps
from lmcache.v1.platform.devices.cuda.device_ops import CudaDeviceOps

import kvferry

from .._compatibility import check_parameters
from ._layouts import FORMATS, Cache, blocks_of_chunk, chunk_pool, paged_pool


def _is_store(direction: Any) -> bool:
    return int(direction) == int(TransferDirection.D2H)


def _listed(table: Any) -> tuple[int, ...]:
    """Reading a table back from the GPU waits for its stream, so each is read once."""
    if not hasattr(table, "_kvferry_pointers"):
        table._kvferry_pointers = tuple(table.tolist())
    pointers: tuple[int, ...] = table._kvferry_pointers
    return pointers


class KvferryDeviceOps(CudaDeviceOps):
    """LMCache's server takes the direct copy, and its in-process connectors the block transfer."""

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

    def __init__(self) -> None:
        super().__init__()
        self._unchecked: list[kvferry.Work] = []

    @staticmethod
    def check_interface() -> None:
        check_parameters("lmcache", DeviceOps, "bind_native", "self, module")
        check_parameters(
            "lmcache",
            DeviceOps,
            "multi_layer_block_kv_transfer",
            "self, paged_buffer_ptrs_tensor, lmcache_objects_ptrs, block_ids, device, direction, "
            "shape_desc, lmcache_chunk_size, engine_kv_format, skip_prefix_n_blocks",
        )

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
        gpu, is_store = torch.device(device).index, _is_store(direction)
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

        # By slot, so that each chunk is one block of its pool, and one DMA.
        slots = (np.array(blocks)[:, None] * cache.token + np.arange(cache.token)).ravel()
        for at, chunk in enumerate(chunks):
            if skip := chunk.skip_prefix_n_blocks[number]:
                slots[at * tokens :][: min(skip, per_chunk) * cache.token] = -1
        paged = paged_pool(cache, tuple(group.paged_layer_ptrs), gpu)
        stored = chunk_pool(cache, [each.host_ptr + offset for each in chunks], tokens, gpu)
        if is_store:
            return kvferry.plan_tokens(paged, stored, slots, range(len(slots)))
        return kvferry.plan_tokens(stored, paged, range(len(slots)), slots)

    def multi_layer_block_kv_transfer(
        self,
        paged_buffer_ptrs_tensor: Any,
        # LMCache reads this annotation, and passes pinned chunks' addresses if it names no tensor.
        lmcache_objects_ptrs: list[int],
        block_ids: Any,
        device: Any,
        direction: Any,
        shape_desc: Any,
        lmcache_chunk_size: int,
        engine_kv_format: Any,
        skip_prefix_n_blocks: int,
    ) -> None:
        # A block id on the GPU that was out of range shows only now.
        while self._unchecked and self._unchecked[0].done():
            self._unchecked.pop(0).check_ids()
        if skip_prefix_n_blocks < 0:
            raise ValueError(
                f"skip_prefix_n_blocks is {skip_prefix_n_blocks}, but must be 0 or more"
            )
        cache, gpu = Cache.described_by(shape_desc, engine_kv_format), torch.device(device).index
        paged = paged_pool(cache, _listed(paged_buffer_ptrs_tensor), gpu)

        per_chunk, is_store = cache.blocks_in(lmcache_chunk_size), _is_store(direction)
        if len(block_ids) != (needed := per_chunk * len(lmcache_objects_ptrs)):
            raise ValueError(f"there are {len(block_ids)} block ids, but the chunks hold {needed}")
        # Staged transfers would leave the link idle between one chunk and the next.
        route = "kernel" if block_ids.is_cuda else "auto"

        # The ids are on the GPU and cannot become slots, so each chunk is a pool of its own.
        for number, pointer in enumerate(lmcache_objects_ptrs):
            first = number * per_chunk
            places = range(per_chunk)[max(skip_prefix_n_blocks - first, 0) :]
            blocks = block_ids[first + places.start : first + per_chunk]
            stored = blocks_of_chunk(cache, pointer, per_chunk, gpu)
            if is_store:
                work = kvferry.transfer(paged, stored, blocks, places, route=route)
            else:
                work = kvferry.transfer(stored, paged, places, blocks, route=route)
            self._unchecked.append(work)
