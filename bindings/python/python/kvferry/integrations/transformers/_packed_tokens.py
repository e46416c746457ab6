"""One layer's tokens, packed on the host.

A block holds 16 tokens of one sequence. It is packed once, when it is full, so a lossy codec's
errors do not add up. Until then its tokens stay on the GPU as they are.
"""

from typing import Any

import numpy as np
import torch

import kvferry

from ._host_tokens import Fetched, SideStream, allocate, wait_for_stores

_BLOCK = 16


def _pool_of(halves: list[Any]) -> kvferry.Pool:
    """Each is `[batch, tokens, heads, dim]`."""
    blocks = [half.view(-1, _BLOCK, *half.shape[2:]) for half in halves]
    return kvferry.Pool(blocks, "kv | block token head dim")


class PackedTokens:
    """It has the methods of `HostTokens`."""

    def __init__(self, keys: Any, values: Any, codec: str) -> None:
        self.device, self.batch, self.tokens, self._codec = keys.device, len(keys), 0, codec
        self._tail = [each.transpose(1, 2)[:, :0].clone() for each in (keys, values)]
        model = _pool_of(self._allocate(_BLOCK, batch=1))
        self._block_bytes = model.block_bytes(), model.block_bytes(codec)
        # Each sequence's blocks. Beams share theirs.
        self._ids = np.empty((self.batch, 0), np.int64)
        # The tokens at the start of the first block that a sliding window has left behind.
        self._skipped = 0
        self._memory = torch.empty(0, self._block_bytes[1], dtype=torch.uint8)
        # There is none until it has pinned memory.
        self._pool: Any = None

    def __deepcopy__(self, _: Any) -> "PackedTokens":
        twin = object.__new__(PackedTokens)
        vars(twin).update(vars(self))
        twin._move_to_new_memory(len(self._memory))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """Only the bytes in use, since the others may be those of other requests."""
        self._pin_loaded()
        wait_for_stores(self.device)
        blocks, ids = np.unique(self._ids, return_inverse=True)
        memory = torch.zeros(len(blocks), self._block_bytes[1], dtype=torch.uint8)
        for saved, block in zip(memory, blocks.tolist(), strict=True):
            used = self._pool.used_bytes(block)
            saved[:used] = self._memory[block, :used]
        ids = ids.reshape(self._ids.shape).tolist()
        return vars(self) | {"_memory": memory, "_ids": ids, "_pool": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.device, self._ids = self._tail[0].device, np.array(state["_ids"], np.int64)

    def to_tensors(self) -> dict[str, Any]:
        state, (keys, values) = self.__getstate__(), (each.transpose(1, 2) for each in self._tail)
        # Overflows that no block needs are zeros at the end.
        used = max(map(self._pool.used_bytes, np.unique(self._ids)) if self._ids.size else [0])
        return {
            "keys": keys,
            "values": values,
            "blocks": state["_memory"][:, :used],
            "ids": torch.tensor(state["_ids"], dtype=torch.int64),
            "skipped": torch.tensor(self._skipped),
        }

    def restore(self, tensors: dict[str, Any]) -> None:
        blocks, self._ids, self._skipped = (
            tensors["blocks"],
            tensors["ids"].numpy(),
            int(tensors["skipped"]),
        )
        self._tail = [tensors[name].transpose(1, 2).to(self.device) for name in ("keys", "values")]
        self._memory = torch.nn.functional.pad(blocks, (0, self._block_bytes[1] - blocks.shape[1]))
        self.tokens = self._ids.shape[1] * _BLOCK + self._tail[0].shape[1] - self._skipped

    def _pin_loaded(self) -> None:
        if self._pool is None:
            self._move_to_new_memory(len(self._memory))

    @property
    def nbytes(self) -> int:
        return int(self._ids.size) * self._block_bytes[0]

    @property
    def host_bytes(self) -> int:
        return len(np.unique(self._ids)) * self._block_bytes[1]

    def _allocate(self, tokens: int, batch: int) -> list[Any]:
        return [
            allocate(batch, tokens, *each.shape[2:], dtype=each.dtype, device=self.device)
            for each in self._tail
        ]

    def _move_to_new_memory(self, blocks: int) -> None:
        old, is_pinned = self._memory, self.device.type == "cuda"
        if not blocks:
            return
        if len(old):
            wait_for_stores(self.device)
        self._memory = allocate(blocks, old.shape[1], dtype=old.dtype, pin_memory=is_pinned)
        self._memory[: len(old)] = old
        model = _pool_of(self._allocate(_BLOCK, batch=1))
        self._pool = kvferry.Pool.like(model, codec=self._codec, buffer=self._memory)

    def _free_ids(self, count: int) -> Any:
        is_free = np.ones(len(self._memory), bool)
        is_free[self._ids] = False
        if (missing := count - int(is_free.sum())) > 0:
            # PyTorch rounds pinned memory up to a power of two anyway.
            nbytes = (len(is_free) + missing) * self._block_bytes[1]
            self._move_to_new_memory((1 << nbytes.bit_length()) // self._block_bytes[1])
            return self._free_ids(count)
        return np.flatnonzero(is_free)[:count]

    def _places(self, halves: list[Any], blocks: range) -> Any:
        """The ids of those blocks of each sequence, in the pool of `halves`."""
        return np.add.outer(np.arange(self.batch) * (halves[0].shape[1] // _BLOCK), blocks).ravel()

    def fetch(self, room: int, side: SideStream | None = None) -> Fetched:
        self._pin_loaded()
        blocks, end, work = self._ids.shape[1], self._skipped + self.tokens, None
        halves = self._allocate(((end + room) // _BLOCK + 1) * _BLOCK, self.batch)
        for half, tail in zip(halves, self._tail, strict=True):
            half[:, blocks * _BLOCK : end] = tail
        if self._ids.size:
            ids = self._ids.ravel(), self._places(halves, range(blocks))
            stream = side and side.after_current()
            work = kvferry.transfer(self._pool, _pool_of(halves), *ids, stream=stream)
        return Fetched((halves, self._skipped), self.tokens + room, work)

    def views(self, fetched: Fetched, first: int, end: int) -> list[Any]:
        halves, skipped = fetched.buffer
        return [half[:, skipped + first : skipped + end].transpose(1, 2) for half in halves]

    def store(self, fetched: Fetched, first: int, end: int) -> None:
        halves, skipped = fetched.buffer
        first, end = first + skipped, end + skipped
        kept = range(first // _BLOCK, end // _BLOCK)
        new = range(max(kept.start, self._ids.shape[1]), kept.stop)
        self._ids = self._ids[:, kept.start : kept.stop]
        if new:
            ids = self._free_ids(self.batch * len(new))
            kvferry.transfer(_pool_of(halves), self._pool, self._places(halves, new), ids)
            self._ids = np.hstack([self._ids, ids.reshape(self.batch, -1)])
        self._tail = [half[:, kept.stop * _BLOCK : end].clone() for half in halves]
        self._skipped, self.tokens = first % _BLOCK, end - first

    def keep(self, first: int, end: int) -> None:
        self.store(self.fetch(0), first, end)

    def select(self, sequences: Any) -> None:
        self._ids = self._ids[sequences]
        self._tail = [tail[torch.as_tensor(sequences)] for tail in self._tail]
        self.batch = len(self._ids)
