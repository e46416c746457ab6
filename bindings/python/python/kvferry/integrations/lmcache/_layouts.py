"""LMCache's descriptions of a paged cache and of its chunks, as pools."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from lmcache.lmcache_native import EngineKVFormat

import kvferry

_NHD, _HND = "token head dim", "head token dim"
# Each block holds its tokens' values and then their scales, which a chunk keeps side by side.
_VALUES_THEN_SCALES, _SCALE_BYTES = "NL_X_NB_BSV_BSS", 4
# Every format that LMCache's CUDA kernel takes. In those with no kv axis, dim holds both.
_AXES = {
    "NB_NL_TWO_BS_NH_HS": f"| block layer kv {_NHD}",
    "NB_NL_TWO_NH_BS_HS": f"| block layer kv {_HND}",
    "NL_X_TWO_NB_BS_NH_HS": f"layer | kv block {_NHD}",
    "NL_X_TWO_NB_NH_BS_HS": f"layer | kv block {_HND}",
    "NL_X_NB_TWO_BS_NH_HS": f"layer | block kv {_NHD}",
    "NL_X_NB_TWO_NH_BS_HS": f"layer | block kv {_HND}",
    "TWO_X_NL_X_NBBS_NH_HS": f"kv layer | block {_NHD}",
    "TWO_X_NL_X_NB_BS_NH_HS": f"kv layer | block {_NHD}",
    "NL_X_NB_BS_HS": f"layer | block {_NHD}",
    "NL_X_NBBS_ONE_HS": f"layer | block {_NHD}",
    "NL_X_NB_BS_NH_HS": f"layer | block {_NHD}",
    "NL_X_NB_BS_NH_CS": f"layer | block {_NHD}",
    "NL_X_NB_NH_BS_CS": f"layer | block {_HND}",
    "NL_X_NB_BS_NH_TWO_HS": f"layer | block {_NHD}",
    "NL_X_NB_NH_BS_TWO_HS": f"layer | block {_HND}",
    _VALUES_THEN_SCALES: f"layer | block {_NHD}",
}
FORMATS = {int(EngineKVFormat.__members__[name]): name for name in _AXES}


class Cache(NamedTuple):
    """One kernel group's paged cache. `dim` and `page_stride` count bytes."""

    format: str
    kv: int
    layer: int
    block: int
    token: int
    head: int
    dim: int
    page_stride: int

    @classmethod
    def described_by(cls, shape: Any, engine_format: Any) -> "Cache":
        if int(engine_format) not in FORMATS:
            raise ValueError(f"the KV format is {engine_format}, but must be one of {list(_AXES)}")
        tokens, heads, dim = shape.bs, shape.nh, shape.hs * shape.element_size
        page_stride = shape.block_stride_elems * shape.element_size or tokens * heads * dim
        extents = shape.kv_size, shape.nl, shape.nb, tokens, heads, dim
        return cls(FORMATS[int(engine_format)], *extents, page_stride)

    def blocks_in(self, chunk_tokens: int) -> int:
        if chunk_tokens <= 0 or chunk_tokens % self.token:
            raise ValueError(
                f"a chunk has {chunk_tokens} tokens, but must have a multiple of {self.token}"
            )
        return chunk_tokens // self.token

    @property
    def token_bytes(self) -> int:
        return self.kv * self.layer * self.head * self.dim

    @property
    def columns(self) -> list[tuple[int, int]]:
        """The start and the width of each part of a chunk's row that the cache keeps apart."""
        if self.format != _VALUES_THEN_SCALES:
            return [(0, self.dim)]
        return [(0, self.dim - _SCALE_BYTES), (self.dim - _SCALE_BYTES, _SCALE_BYTES)]


def _joined(pools: list[kvferry.Pool]) -> kvferry.Pool:
    return pools[0] if len(pools) == 1 else kvferry.Pool.join(pools)


@functools.lru_cache(maxsize=256)
def _packed_strides(extents: tuple[int, ...], innermost: int) -> tuple[int, ...]:
    """Of axes that lie round `innermost` bytes, and then that of a byte."""
    return *(innermost * math.prod(extents[at + 1 :]) for at in range(len(extents))), 1


@functools.lru_cache(maxsize=256)
def paged_pool(cache: Cache, pointers: tuple[int, ...], gpu: int | None) -> kvferry.Pool:
    listed, own = (side.split() for side in _AXES[cache.format].split("|"))
    if len(pointers) < (needed := math.prod(getattr(cache, axis) for axis in listed)):
        raise ValueError(f"there are {len(pointers)} pointers, but {cache.format} needs {needed}")
    pools = []
    for start, width in cache.columns:
        outer, page = (
            tuple(getattr(cache, axis) for axis in axes) for axes in (own[:-3], own[-3:-1])
        )
        strides = _packed_strides(outer, cache.page_stride)[:-1] + _packed_strides(page, width)
        starts: Any = [pointer + start * cache.token for pointer in pointers[:needed]]
        if len(listed) == 2:
            starts = [starts[at : at + cache.layer] for at in range(0, needed, cache.layer)]
        pools.append(
            kvferry.Pool.from_raw(
                starts if listed else starts[0],
                _AXES[cache.format].removeprefix("| "),
                (*outer, *page, width),
                strides=strides,
                gpu=gpu,
            )
        )
    return _joined(pools)


def chunk_pool(cache: Cache, pointers: Sequence[int], tokens: int, gpu: int | None) -> kvferry.Pool:
    """Chunks of `tokens`, each one block."""
    axes, extents = "block | kv layer token head dim", (cache.kv, cache.layer, tokens, cache.head)
    strides = _packed_strides(extents, cache.dim)
    return _joined(
        [
            kvferry.Pool.from_raw(
                [pointer + start for pointer in pointers],
                axes,
                (*extents, width),
                strides=strides,
                gpu=gpu,
            )
            for start, width in cache.columns
        ]
    )
