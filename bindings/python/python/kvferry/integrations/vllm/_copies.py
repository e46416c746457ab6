"""Where a group's blocks lie in vLLM's host memory.

That memory has a row for each chunk, and a chunk has a slot for each of its blocks.
"""

import ctypes
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import kvferry

from .._compatibility import IncompatibleEngine

# vLLM names this block, any number of times, wherever a request needs no KV.
_NULL_BLOCK = 0


class Rows(NamedTuple):
    """Where one tensor's chunks lie on the host, in bytes."""

    start: int
    stride: int
    width: int
    chunks: int

    @classmethod
    def of_worker(cls, own_worker: Any) -> list["Rows"]:
        if hasattr(own_worker, "_endpoint"):
            return [cls(*rows) for rows in own_worker._endpoint.cpu_rows]
        if hasattr(getattr(own_worker, "_store_handler", None), "cpu_tensors"):
            tensors = own_worker._store_handler.cpu_tensors
            return [cls(t.data_ptr(), t.stride(0), t.shape[1], t.shape[0]) for t in tensors]
        raise IncompatibleEngine("vllm", "the offloading worker does not show its host memory")

    def array(self) -> Any:
        """It is made by address, because vLLM cannot unmap a region while a view of it lives."""
        length = max(self.chunks - 1, 0) * self.stride + self.width
        memory = (ctypes.c_uint8 * length).from_address(self.start)
        return np.ndarray((self.chunks, self.width), np.uint8, memory, strides=(self.stride, 1))


class Writers(NamedTuple):
    """Ranks that hold the same KV and share its slots take turns to store it."""

    ranks: int = 1
    own: int = 0


@dataclass(frozen=True)
class Copy:
    """Some of a group's bytes, as a pool on each side."""

    device: kvferry.Pool
    host: kvferry.Pool
    writers: Writers
    # The slots that the host's pool holds, if not all from the first on.
    slots: range | None = None
    # Whether the host's blocks are whole chunks, and so have a token for each slot.
    by_token: bool = False

    def plan(self, blocks: Any, slots: Any, is_store: bool) -> tuple[kvferry.Plan, int] | None:
        """The plan for its part of a job, if it has one, and the bytes that cross PCIe."""
        if is_store and self.writers.ranks > 1:
            is_own = slots % self.writers.ranks == self.writers.own
            blocks, slots = blocks[is_own], slots[is_own]
        if self.slots is not None:
            places, rest = np.divmod(slots - self.slots.start, self.slots.step)
            is_own = (rest == 0) & (places >= 0) & (places < len(self.slots))
            blocks, slots = blocks[is_own], places[is_own]
        if not len(blocks):
            return None
        make: Callable[..., kvferry.Plan] = kvferry.plan_tokens if self.by_token else kvferry.plan
        if is_store:
            plan = make(self.device, self.host, blocks, slots, timed=True)
        else:
            plan = make(self.host, self.device, slots, blocks, padding_id=_NULL_BLOCK, timed=True)
        return plan, len(blocks) * self.host.block_bytes() if self.host.codec else plan.nbytes


class _Run(NamedTuple):
    """Pieces of a page, of `size` bytes each, as vLLM's `CopyRun` gives them."""

    device_offset: int
    host_offset: int
    size: int
    pieces: int
    device_step: int
    host_step: int


def _runs(refs: list[Any], is_canonical: bool) -> list[tuple[int, _Run, Writers]]:
    """Each run with its tensor's number. Layers may share a tensor, and a page may be padded."""
    if not is_canonical:
        sizes: dict[int, int] = defaultdict(int)
        for ref in refs:
            sizes[ref.tensor_idx] = max(sizes[ref.tensor_idx], ref.page_size_bytes)
        return [(i, _Run(0, 0, n, 1, n, n), Writers()) for i, n in sorted(sizes.items())]
    return [
        (
            index,
            _Run(
                *(run.local_offset, run.canonical_offset, run.fragment_size),
                *(run.num_fragments, run.local_stride, run.canonical_stride),
            ),
            Writers(mapping.num_writers, mapping.writer_index),
        )
        for index, mapping in sorted({ref.tensor_idx: ref.mapping for ref in refs}.items())
        for run in mapping.runs
    ]


def plain_copies(
    refs: list[Any], tensors: list[Any], rows: list[Rows], per_chunk: int, is_canonical: bool
) -> list[Copy]:
    """The copies that leave a group's pages where vLLM's own worker would."""
    alike = defaultdict(list)
    for index, run, writers in _runs(refs, is_canonical):
        alike[writers, run[2:], tensors[index].stride(0), rows[index][1:]].append((index, run))

    pools = defaultdict(list)
    for (writers, geometry, block_stride, (stride, width, chunks)), runs in alike.items():
        size, pieces, device_step, host_step = geometry
        views = [
            tensors[index].as_strided(
                (len(tensors[index]), pieces, size),
                (block_stride, device_step, 1),
                tensors[index].storage_offset() + run.device_offset,
            )
            for index, run in runs
        ]
        host = kvferry.Pool.from_raw(
            [rows[index].start + run.host_offset for index, run in runs],
            "block token head dim",
            (chunks, per_chunk, pieces, size),
            strides=(stride, width // per_chunk, host_step, 1),
            gpu=tensors[0].device.index,
        )
        pools[writers].append((kvferry.Pool(views, "block head dim"), host))
    copies = []
    for writers, pairs in pools.items():
        device, host = map(kvferry.Pool.join, zip(*pairs, strict=True))
        copies.append(Copy(device, host, writers, by_token=per_chunk > 1))
    return copies


def slot_rows(rows: Rows, per_chunk: int, first_chunk: int) -> list[tuple[Rows, range]]:
    """The same memory with a row for each slot, and the slots' numbers.

    Other ranks' memory may lie between two chunks, and then only every chunk's first slots are
    evenly spaced, and its second, and so on.
    """
    width, first = rows.width // per_chunk, first_chunk * per_chunk
    end = first + rows.chunks * per_chunk
    if rows.stride == rows.width:
        return [(Rows(rows.start, width, width, end - first), range(first, end))]
    return [
        (rows._replace(start=rows.start + i * width, width=width), range(first + i, end, per_chunk))
        for i in range(per_chunk)
    ]
