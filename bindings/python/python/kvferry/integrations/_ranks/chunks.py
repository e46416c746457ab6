"""Cuts one side of a request into chunks, and packs or unpacks each."""

import contextlib
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import kvferry
from kvferry._native import Wire

from .memory import scratch_of

CHUNK_BYTES = 32 << 20
# A chunk grows past the usual size only to hold whole blocks of both pools.
_MAX_CHUNK_BYTES = 1 << 30
# Whatever the pools' own blocks are, those on the wire have the tokens of one tile.
_WIRE_TOKENS = 16


def _block_ids(blocks: Any, tokens: int, shape: dict[str, int], are_written: bool) -> Any:
    """The first of `blocks`, which hold that many tokens."""
    ids = torch.as_tensor(blocks).cpu()
    if ids.dim() != 1 or len(ids) and (ids.is_floating_point() or ids.dtype == torch.bool):
        raise TypeError(f"blocks is {list(ids.shape)} of {ids.dtype}, but must list integers")
    if not 0 <= tokens <= (most := len(ids) * shape["token"]):
        raise kvferry.RangeError(f"tokens is {tokens}, but must be from 0 to {most}")
    ids = ids[: -(-tokens // shape["token"])].long()
    if bad := ids[(ids < 0) | (ids >= shape["block"])].tolist():
        raise kvferry.RangeError(
            f"a block id is {bad[0]}, but must be from 0 to {shape['block'] - 1}"
        )
    distinct, counts = ids.unique(return_counts=True)
    if are_written and (repeated := distinct[counts > 1].tolist()):
        raise ValueError(f"block {repeated[0]} is named twice, but must be named once")
    return ids


class _Step(NamedTuple):
    """A transfer between two pools, the first of which is the nearer to the caller's."""

    plan: Callable[..., kvferry.Plan]
    pools: tuple[kvferry.Pool, kvferry.Pool]
    ids: tuple[Any, Any]
    heads: Any = None

    def outwards(self) -> kvferry.Plan:
        return self.plan(*self.pools, *self.ids, src_heads=self.heads)

    def inwards(self) -> kvferry.Plan:
        return self.plan(*self.pools[::-1], *self.ids[::-1], dst_heads=self.heads)


class Request:
    """The tokens that one call sends or receives."""

    def __init__(
        self,
        pool: kvferry.Pool,
        blocks: Any,
        tokens: int,
        heads: Any,
        *coding: Any,
        is_sender: bool,
    ) -> None:
        """`coding` is the sender's codec, and the layers that it keeps exact."""
        self.wire = Wire(pool, heads, *coding)
        self.gpu, self.tokens = pool.gpu, operator.index(tokens)
        self._pool, self._heads, self._is_sender = pool, heads, is_sender
        self._ids = _block_ids(blocks, self.tokens, pool.shape, not is_sender)
        self._block_tokens, self._moves_tokens = (
            pool.shape["token"],
            self.wire.moves_tokens_of(pool),
        )
        self._wire_tokens = _WIRE_TOKENS if self.wire.has_slots() else self._block_tokens
        if not self.wire.has_slots() and self.tokens % self._block_tokens:
            raise ValueError(
                f"tokens is {tokens}, but must be a multiple of {self._block_tokens}, since the "
                "blocks of the joined pools differ in tokens"
            )
        # Each chunk starts on a multiple of this many tokens.
        self.step = math.lcm(self._wire_tokens, 1 if self._moves_tokens else self._block_tokens)

    def _bytes(self, tokens: int) -> int:
        """Enough for that many tokens in any form."""
        room = max(self.wire.block_bytes(is_exact)[1] for is_exact in (False, True))
        return tokens // self._wire_tokens * room

    def adopt(self, headers: bytes) -> None:
        """Takes on the sender's types and codec, unless its layers are not those of the pool."""
        try:
            self.wire = self.wire.accept(headers)
        except ValueError as error:
            raise ValueError(f"the sender's cache is not the receiver's: {error}") from None

    def choose_chunk(self, other_step: int) -> tuple[int, int]:
        """The tokens in a chunk and the bytes of its buffers, given the other side's `step`."""
        step = math.lcm(self.step, other_step)
        if (nbytes := self._bytes(step)) > _MAX_CHUNK_BYTES:
            raise ValueError(
                f"the {step} tokens that fill blocks of both pools take {nbytes} bytes, but must "
                f"take at most {_MAX_CHUNK_BYTES}"
            )
        steps = max(min(CHUNK_BYTES // nbytes, -(-self.tokens // step)), 1)
        return steps * step, max(CHUNK_BYTES, 1 << (nbytes - 1).bit_length())

    def cut(self, chunk_tokens: int, buffer_bytes: int) -> None:
        """Gets ready for chunks of that many tokens, and plans the first to check it."""
        self.firsts, self._chunk_tokens = range(0, self.tokens, chunk_tokens), chunk_tokens
        self.buffer_bytes, self._scratch = buffer_bytes, scratch_of(self.gpu, self._is_sender)
        # The wire's blocks, and those of a pool that moves only whole ones.
        sizes = [self._wire_tokens, self._block_tokens]
        sizes = sizes[: 1 if self._moves_tokens or not self.wire.has_slots() else 2]
        self._memory = [self._scratch.memory(i, self.buffer_bytes) for i in range(len(sizes))]
        self._plain = [
            self.wire.plain(memory, chunk_tokens // size, size)
            for memory, size in zip(self._memory, sizes, strict=True)
        ]
        first = self._steps(0)[0]
        first.outwards() if self._is_sender else first.inwards()
        self._pool._wait()

    def count(self, first: int) -> int:
        """The tokens of the chunk that starts there."""
        return min(self._chunk_tokens, self.tokens - first)

    def _steps(self, first: int) -> list[_Step]:
        """From the pool to the wire's blocks, unpacked."""
        count, size, rows = self.count(first), self._block_tokens, self._plain[0]
        ids = self._ids[first // size : -(-(first + count) // size)]
        if self._moves_tokens:
            slots = (ids[:, None] * size + torch.arange(size, device="cpu")).ravel()
            slots = slots[first % size :][:count]
            return [
                _Step(kvferry.plan_tokens, (self._pool, rows), (slots, range(count)), self._heads)
            ]
        own = self._plain[-1]
        whole = _Step(kvferry.plan, (self._pool, own), (ids, range(len(ids))), self._heads)
        tokens = _Step(kvferry.plan_tokens, (own, rows), (range(count), range(count)))
        return [whole] if own is rows else [whole, tokens]

    def _zero_last(self, index: int, count: int) -> list[kvferry.Plan]:
        """Zeroes the last block of a pool in the scratch, if `count` tokens leave a part of it."""
        pool = self._plain[index]
        block, rest = divmod(count, pool.shape["token"])
        nbytes = pool.block_bytes()
        rows = self._memory[index][None, block * nbytes :][:, : -(-nbytes // 16) * 16]
        return [self._scratch.plan_zeros(rows)] if rest else []

    def _run(self, plans: list[kvferry.Plan]) -> None:
        """Waits for all that it has queued, even if some of it fails."""
        with contextlib.ExitStack() as waits:
            for plan in plans:
                work = plan.run(self._scratch.stream)
                waits.callback(work.wait)
                # Once asked, a work keeps its fault from other calls on its pools.
                work.done()

    def _on_wire(self, first: int, buffer: Any, *form: Any) -> tuple[kvferry.Pool, range]:
        blocks = range(-(-self.count(first) // self._wire_tokens))
        return self.wire.packed(buffer, len(blocks), *form), blocks

    def pack(self, first: int, buffer: Any, stamp: int) -> tuple[int, bool]:
        """Returns the bytes to send, and whether the chunk went without its codec."""
        # Nothing that earlier chunks left in empty slots, or between the blocks, may go along.
        gather = self._zero_last(0, self.count(first))
        gather += [step.outwards() for step in self._steps(first)]

        def pack(is_exact: bool) -> tuple[int, bool]:
            packed, blocks = self._on_wire(first, buffer, is_exact, stamp)
            used, room = self.wire.block_bytes(is_exact)
            gaps = buffer[: len(blocks) * room].view(-1, room)[:, used:]
            zeros = [self._scratch.plan_zeros(gaps)] if used < room else []
            self._run([*gather, *zeros, kvferry.plan(self._plain[0], packed, blocks, blocks)])
            return len(blocks) * room, is_exact

        with self._scratch.lock:
            try:
                return pack(False)
            except kvferry.DoesNotFit:
                return pack(True)

    def unpack(self, first: int, buffer: Any, is_exact: bool, stamp: int) -> None:
        """Writes nothing to the pool unless all of the chunk is sound."""
        packed, blocks = self._on_wire(first, buffer, is_exact, stamp)
        unpack, steps = kvferry.plan(packed, self._plain[0], blocks, blocks), self._steps(first)
        scatter, count = [step.inwards() for step in reversed(steps)], self.count(first)
        if len(steps) == 2 and count % self._block_tokens:
            # The rest of the last block stays as it is or, since a packed one may never have been
            # written, becomes zeros.
            scatter[:0] = self._zero_last(1, count) if self._pool.codec else [steps[0].outwards()]
        with self._scratch.lock:
            try:
                self._run([unpack])
            except ValueError as error:
                raise ValueError(
                    f"the chunk from token {first} was damaged on its way, or is another's: {error}"
                ) from None
            self._run(scatter)
