"""The memory of a host pool whose pages are packed, and how SGLang's storage back ends see it.

Each page is one row, and holds all that it needs, so a back end can store it as it would any other.
"""

import math
from typing import Any

import torch
from sglang.srt import runtime_context
from sglang.srt.mem_cache.pool_host.common import ALLOC_MEMORY_FUNCS
from sglang.srt.mem_cache.pool_host.mha import AsymmetricMHATokenToKVPoolHost, MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost

import kvferry

from .._packing import FP8_TYPES, packed_bytes, takes
from . import CODEC_SETTING

POOLS = (MHATokenToKVPoolHost, AsymmetricMHATokenToKVPoolHost, MLATokenToKVPoolHost)
# In these, SGLang and its back ends take a page to be contiguous.
_LAYOUTS = ("page_first", "page_first_direct")
_TILE_TOKENS = 16
# Each half of a row then starts on the boundary from which a DMA is fastest.
_ROW_ALIGNMENT = 512
# Pipeline stages differ in layers and must agree on their capacity, so the gain is that of this
# many.
_NOMINAL_LAYERS = 32


def _element(dtype: Any, is_draft: bool) -> Any:
    """SGLang keeps FP8 as bytes, and has the format only in its settings."""
    if dtype != torch.uint8:
        return dtype
    setting = runtime_context.get_spec().speculative_draft_kv_cache_dtype if is_draft else None
    setting = setting or runtime_context.get_model().kv_cache_dtype
    return FP8_TYPES.get("fp8" if setting == "auto" else setting, dtype)


def _obstacle(pool: Any, codec: str, layout: str, page_size: int, element: Any) -> str | None:
    if type(pool) not in POOLS:
        return f"the host pool is a {type(pool).__name__}, but must be a plain MHA or MLA one"
    if getattr(pool, "dsa_kv_cache_store_fp8", False):
        return "the cache holds FP8 with scales in each row, but must hold bf16, f16 or plain FP8"
    if not takes(codec, element):
        others = ", though lossless and int4 do" * takes("int4", element)
        return f"the cache holds {element}, which {codec} does not shrink{others}"
    if page_size % _TILE_TOKENS:
        return f"--page-size is {page_size}, but must be a multiple of {_TILE_TOKENS}"
    if layout not in _LAYOUTS:
        return f"--hicache-mem-layout is {layout}, but must be {' or '.join(_LAYOUTS)}"
    return None


class PackedPages:
    """Its public methods stand in for the host pool's methods of the same names."""

    def __init__(self, pool: Any, codec: str, page_size: int, elements: list[Any]) -> None:
        self._pool, self.codec, self.elements = pool, codec, elements
        self._page_size, self._is_mla = page_size, isinstance(pool, MLATokenToKVPoolHost)
        # Back ends expect MHA's page in two parts, for K and V. They get the halves of its row.
        self._parts = 1 if self._is_mla else 2
        unit = math.lcm(_ROW_ALIGNMENT, 2 * page_size, getattr(pool, "storage_page_align", 1))
        self.row_bytes = -(-self._page_bytes(elements, codec) // unit) * unit
        nominal = elements[:1] * _NOMINAL_LAYERS
        self.gain = self._page_bytes(nominal, None) / self._page_bytes(nominal, codec)
        # What a row cannot hold of each page that lossless did not shrink, and that is kept
        # unpacked.
        self.overflows: dict[int, Any] = {}

    @classmethod
    def of(cls, pool: Any, codec: str, arguments: dict[str, Any]) -> "PackedPages | None":
        """`arguments` are those of `HostKVCache`. None leaves the pool unpacked."""
        is_draft = arguments.get("pool_label", "").startswith("draft")
        page_size = arguments["page_size"] // arguments.get("dcp_size", 1)
        elements = [
            _element(arguments["dtype"], is_draft or layer >= pool.target_layer_num)
            for layer in range(pool.layer_num)
        ]
        if not elements:
            return None
        if obstacle := _obstacle(pool, codec, arguments["layout"], page_size, elements[0]):
            # A draft's pool is small, and may differ in type from its target's.
            if is_draft:
                return None
            raise ValueError(f"{CODEC_SETTING} is {codec}, and {obstacle}")
        return cls(pool, codec, page_size, elements)

    def _page_bytes(self, elements: list[Any], codec: str | None) -> int:
        """From the sizes alone, since a rank that only counts slots has no cache to ask."""
        pool = self._pool
        heads, *dims = (
            (1, pool.kv_cache_dim)
            if self._is_mla
            else (pool.head_num, pool.head_dim, pool.v_head_dim)
        )
        arrays = [
            [
                torch.empty(1, self._page_size, heads, dim, dtype=element, device="cpu")
                for dim in dims
            ]
            for element in elements
        ]
        return packed_bytes(kvferry.Pool(arrays, "layer kv | block token head dim"), codec)

    @property
    def rows(self) -> Any:
        return self._pool.kv_buffer.view(torch.uint8)

    def pages_of(self, indices: Any) -> list[int]:
        size = self._pool.logical_page_size
        return [int(index) // size for index in indices[::size].tolist()]

    def drop_overflows(self, indices: Any) -> None:
        for page in self.pages_of(indices) if self.overflows else ():
            self.overflows.pop(page, None)

    def _storable(self, indices: Any) -> list[int]:
        pages = self.pages_of(indices)
        if unpacked := self.overflows.keys() & pages:
            raise ValueError(f"page {min(unpacked)} did not shrink, and so cannot go to storage")
        return pages

    def get_size_per_token(self) -> int:
        return self.row_bytes // self._page_size

    def get_ksize_per_token(self) -> int:
        return self.get_size_per_token() // self._parts

    def get_mapping_lengths(self) -> list[int]:
        return [self._pool.page_num * self.row_bytes]

    def init_kv_buffer(self) -> Any:
        pool = self._pool
        return ALLOC_MEMORY_FUNCS[pool._transfer_device.type](
            (pool.page_num, self.row_bytes // pool.dtype.itemsize),
            dtype=pool.dtype,
            device=pool.device,
            pin_memory=pool.pin_memory,
            allocator=pool.allocator,
            registration_granularity_bytes=self.row_bytes,
        )

    def _initialize_transfer_views(self, *_arguments: Any) -> None:
        # With the second, the controller leaves a backup's host indices on the host.
        self._pool.can_use_jit, self._pool.can_use_write_back_jit = False, True

    def prepare_transfer_indices(self, host_indices: Any, device_indices: Any, _: str) -> Any:
        """SGLang calls this on a stream that has no transfers queued, so the wait is short."""
        return host_indices.cpu(), device_indices.cpu()

    def get_hybrid_pool_buffer(self) -> list[Any]:
        return [self._pool.kv_buffer]

    def get_contiguous_buf_infos(self) -> None:
        raise ValueError(
            f"{CODEC_SETTING} is set, but must not be if a peer writes to the host pool"
        )

    def get_data_page(self, index: Any, flat: bool = True) -> Any:
        (page,) = self._storable(torch.as_tensor(index).view(1))
        row = self._pool.kv_buffer[page]
        return row if flat else row.view(self._parts, -1)

    def get_dummy_flat_data_page(self) -> Any:
        pool = self._pool
        return torch.zeros(pool.kv_buffer.shape[1], dtype=pool.dtype, pin_memory=pool.pin_memory)

    def set_from_flat_data_page(self, index: Any, data_page: Any) -> None:
        self.rows[int(index) // self._pool.logical_page_size] = data_page.flatten().view(
            torch.uint8
        )

    def get_page_buffer_meta(self, indices: Any) -> tuple[list[int], list[int]]:
        part, start = self.row_bytes // self._parts, self._pool.kv_buffer.data_ptr()
        pointers = [
            start + page * self.row_bytes + offset
            for page in self._storable(indices)
            for offset in range(0, self.row_bytes, part)
        ]
        return pointers, [part] * len(pointers)

    def is_stride_page_aligned(self, page_size_bytes: int = 4096) -> bool:
        part = self.row_bytes // self._parts
        return not (self._pool.kv_buffer.data_ptr() % page_size_bytes or part % page_size_bytes)


def packed_pages(pool: Any) -> PackedPages | None:
    return getattr(pool, "_kvferry_pages", None)
