"""Packed blocks in vLLM's own host memory.

vLLM is told that a block has the size of a packed one. It then counts, maps, shares and pins that
memory as it always does, and its tiers copy the rows with no need to know what they hold.
"""

import dataclasses
from typing import Any

import torch
from vllm.v1.kv_cache_interface import MLAAttentionSpec
from vllm.v1.kv_offload import base

import kvferry

from .._packing import FORMAT, load_codec_kernels, packed_bytes, pool_in_rows
from . import _layers
from ._connector import Engine
from ._copies import Copy, Rows, Writers, slot_rows

# vLLM pads its rows to pages, so slots of whole pages lie evenly from one chunk to the next.
_PAGE_BYTES = 4096
# Both the codecs' kernels and DMAs are fastest from such a boundary.
_ALIGNMENT = 256


def _stage_groups(cache: Any, offloading: Any) -> list[Any]:
    """The offloaded groups of every pipeline stage, so that all ranks agree on a slot's size."""
    stages = [cache.kv_cache_groups]
    if getattr(cache, "global_kv_cache_groups", None):
        stages = [cache.stage_groups(stage.layers) for stage in cache.pipeline_stages]
    return [groups[each.group_id] for groups in stages for each in offloading.groups]


class Packing:
    """How one engine's blocks are packed. The scheduler and each worker work out the same.

    In the canonical layout each head is packed alone, so that any number of ranks can share a slot.
    """

    def __init__(self, codec: str, engine: Engine, offloading: Any) -> None:
        self.codec, self._engine, self._offloading = codec, engine, offloading
        groups = [group for group in _stage_groups(engine.cache, offloading) if group.layer_names]
        specs = [spec for group in groups for spec in group.kv_cache_specs.values()]
        kinds = {(isinstance(spec, MLAAttentionSpec), spec.num_heads) for spec in specs}
        parallel = offloading.parallel
        self._by_head = bool(
            offloading.canonical_layout and parallel.is_parallelism_agnostic and len(kinds) == 1
        )

        # 1. Share out the heads.
        self._heads, self._all_heads, self._first_head, self._writers = 1, 1, 0, Writers()
        if self._by_head:
            ((is_mla, self._heads),) = kinds
            self._all_heads = 1 if is_mla else engine.config.model_config.get_total_num_kv_heads()
            replicas = parallel.tp_size * self._heads // self._all_heads
            self._first_head = parallel.rank // replicas * self._heads
            self._writers = Writers(replicas, parallel.rank % replicas)

        # 2. Size the slot for the group that needs most. A draft may use another FP8 format than
        # its target, and e4m3 needs the more room.
        setting = engine.config.cache_config.cache_dtype
        if setting != "fp8_e5m2" or engine.config.speculative_config is not None:
            setting = "fp8_e4m3"
        sizes = []
        for group in groups:
            layers = {n: (s, _layers.stand_in(s), setting) for n, s in group.kv_cache_specs.items()}
            sizes.append(self._sizes(*self._pool(layers, 1, 0)))
        self._unpacked_bytes = offloading.worker_kv_bytes_per_block // self._heads
        needed = max((packed for packed, _ in sizes), default=0)
        self._bytes = min(-(-needed // _PAGE_BYTES) * _PAGE_BYTES, self._unpacked_bytes)
        self.shrinks = self._bytes % _ALIGNMENT == 0 and any(
            packed < plain for packed, plain in sizes
        )

    def _pool(self, layers: dict[str, Any], blocks: int, head: int) -> tuple[kvferry.Pool, bool]:
        heads = slice(head, head + 1) if self._by_head else slice(None)
        return _layers.pool_of(layers, blocks, self.codec, heads)

    def _sizes(self, pool: kvferry.Pool, has_types: bool) -> tuple[int, int]:
        """A block's bytes as it is to be stored, and unpacked."""
        plain = pool.block_bytes()
        packed = packed_bytes(pool, self.codec) if has_types else plain
        return min(packed, plain), plain

    @property
    def gain(self) -> float:
        return float(self._unpacked_bytes / self._bytes)

    def offloading_config(self) -> Any:
        """vLLM's configuration, for packed blocks."""
        config = self._offloading
        # The tiers name their files by the type, so packed blocks must have one of their own.
        dtype = f"{config.model.dtype}-kvferry{FORMAT}-{self.codec}-{self._bytes}"
        changes = {
            "worker_kv_bytes_per_block": self._heads * self._bytes,
            "model": dataclasses.replace(config.model, dtype=dtype),
        }
        if config.canonical_layout and not self._by_head:
            # Each rank then has slots of its own, as it has for vLLM's layers of unknown layout.
            parallel = dataclasses.replace(config.parallel, is_parallelism_agnostic=False)
            changes |= {"canonical_layout": False, "parallel": parallel}
        return dataclasses.replace(config, **changes)

    def shown_caches(self, caches: Any) -> Any:
        """A cache with one tensor of packed pages, for which vLLM is to make its host memory."""
        size, mapping = self._heads * self._bytes, None
        if self._by_head:
            run = base.CopyRun(0, self._first_head * self._bytes, size, 1, size, size)
            whole = self._all_heads * self._bytes
            mapping = base.CanonicalPageMapping(whole, size, (run,), *self._writers, True)
        pages = torch.empty(0, size, dtype=torch.int8, device=caches.tensors[0].tensor.device)
        refs = [[base.CanonicalKVCacheRef(0, size, mapping)] for _ in caches.group_data_refs]
        return base.CanonicalKVCaches([base.CanonicalKVCacheTensor(pages, size)], refs)

    def device_pools(
        self, views: dict[str, Any], blocks: int
    ) -> list[list[tuple[kvferry.Pool, str | None]]]:
        """For each group, a pool with its codec: one for each head, or one for all."""
        config, groups = self._engine.config, []
        modules = config.compilation_config.static_forward_context
        for each in self._offloading.groups:
            specs, layers = self._engine.cache.kv_cache_groups[each.group_id].kv_cache_specs, {}
            for name, spec in specs.items():
                # A draft's layers have a setting of their own.
                setting = getattr(
                    modules.get(name), "kv_cache_dtype", config.cache_config.cache_dtype
                )
                layers[name] = spec, views[name], setting
            heads = range(self._heads if layers else 0)
            groups.append([self._checked(*self._pool(layers, blocks, head)) for head in heads])
        return groups

    def _checked(self, pool: kvferry.Pool, has_types: bool) -> tuple[kvferry.Pool, str | None]:
        packed, plain = self._sizes(pool, has_types)
        if packed > self._bytes:
            raise ValueError(
                f"a block takes {packed} bytes as {self.codec}, but must fit in the {self._bytes} "
                "that the specs of its layers gave"
            )
        if packed == plain:
            return pool, None
        load_codec_kernels(pool, self.codec)
        return pool, self.codec

    def copies(self, pools: list[tuple[kvferry.Pool, str | None]], rows: Rows) -> list[Copy]:
        copies = []
        for part, slots in slot_rows(rows, self._offloading.cache.blocks_per_chunk, 0):
            for head, (pool, codec) in enumerate(pools, self._first_head):
                own = part._replace(start=part.start + head * self._bytes, width=self._bytes)
                host = pool_in_rows(pool, codec, own.array())
                copies.append(Copy(pool, host, self._writers, slots))
        return copies

    def unpacked_chunks(self, chunks: int) -> int:
        """How many chunks the memory of `chunks` packed ones holds with no codec."""
        return int(chunks * self._bytes // self._unpacked_bytes)

    def unpacked_copies(
        self, pools: list[tuple[kvferry.Pool, str | None]], rows: Rows
    ) -> list[Copy]:
        """For the same memory with no codec. Its chunks are numbered after the packed ones."""
        per_chunk = self._offloading.cache.blocks_per_chunk
        width = self._unpacked_bytes * per_chunk
        whole = Rows(rows.start, width, width, self.unpacked_chunks(rows.chunks))
        ((part, slots),) = slot_rows(whole, per_chunk, rows.chunks)
        return [
            Copy(pool, pool_in_rows(pool, None, part.array()), self._writers, slots)
            for pool, _ in pools
        ]
