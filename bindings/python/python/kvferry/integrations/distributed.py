"""Sends a request's KV cache to another rank over `torch.distributed`, packed if you wish.

The ranks may differ in layout, block size and tensor-parallel size; `kvferry.reshard_heads` says
which heads go to whom. The layers of a cache must have one shape and type.
"""

import json
from typing import Any

import torch
import torch.distributed as dist

import kvferry

__all__ = ["PeerLost", "receive", "send"]

_PROTOCOL, _GREETING_BYTES = 2, 256
# Whatever the ranks' own blocks are, those on the wire have the tokens of one tile.
_WIRE_TOKENS = 16
_CHUNK_BYTES = 32 << 20


class PeerLost(ConnectionError):
    """The other rank failed. On the receiver, just the first `tokens` have been written."""

    def __init__(self, peer: int, tokens: int, of: int) -> None:
        super().__init__(f"rank {peer} was lost after {tokens} of {of} tokens")
        self.tokens = tokens


class _Request:
    """One rank's side of a request, and the buffers that its chunks pass through."""

    def __init__(
        self, pool: kvferry.Pool, blocks: Any, tokens: int, heads: range | None, group: Any
    ) -> None:
        shape = pool.shape
        if pool.dtype is None or pool.codec is not None:
            raise ValueError(f"the pool is {pool}, but must be made from arrays of one type")
        if not 0 <= tokens <= len(blocks) * shape["token"]:
            raise ValueError(
                f"tokens is {tokens}, but must be from 0 to {len(blocks) * shape['token']}"
            )
        ids = torch.as_tensor(blocks, dtype=torch.int64).cpu()
        if bad := ids[(ids < 0) | (ids >= shape["block"])].tolist():
            raise kvferry.RangeError(
                f"a block id is {bad[0]}, but must be from 0 to {shape['block'] - 1}"
            )
        self.slots = (ids[:, None] * shape["token"] + torch.arange(shape["token"])).ravel()[:tokens]
        self.heads = range(shape["head"]) if heads is None else heads
        self.device = torch.device("cpu" if pool.gpu is None else f"cuda:{pool.gpu}")
        self.wire_device = self.device if dist.get_backend(group) == "nccl" else torch.device("cpu")
        self.terms = {"protocol": _PROTOCOL, "dtype": pool.dtype, "tokens": tokens}
        self.terms |= {name: shape[name] for name in ("layer", "kv", "dim")} | {
            "head": len(self.heads)
        }
        self._block = shape["layer"], shape["kv"], _WIRE_TOKENS, len(self.heads), shape["dim"]
        self._dtype = getattr(torch, pool.dtype)

    def allocate(self, blocks: int | None, codec: str | None) -> None:
        """Room for chunks of `blocks`, or by default for the usual size."""
        block_bytes = max(torch.Size(self._block).numel() * self._dtype.itemsize, 1)
        needed = -(-len(self.slots) // _WIRE_TOKENS)
        self.blocks = blocks or max(min(_CHUNK_BYTES // block_bytes, needed), 1)
        self.rows = torch.empty(self.blocks, *self._block, dtype=self._dtype, device=self.device)
        self.plain = kvferry.Pool(self.rows, "block layer kv token head dim")
        # One is on the wire while the other is packed or unpacked.
        self.buffers = [
            torch.zeros(
                (self.blocks, self.plain.block_bytes(codec)),
                dtype=torch.uint8,
                device=self.wire_device,
                pin_memory=self.wire_device != self.device,
            )
            for _ in range(2)
        ]
        self.wires = [
            kvferry.Pool.like(self.plain, codec=codec, buffer=each) for each in self.buffers
        ]

    def chunks(self) -> list[tuple[Any, range]]:
        """The slots of each, and its blocks on the wire."""
        pieces = self.slots.split(self.blocks * _WIRE_TOKENS) if len(self.slots) else []
        return [(slots, range(-(-len(slots) // _WIRE_TOKENS))) for slots in pieces]

    def greet(self, peer: int, group: Any, is_sender: bool, **own: Any) -> dict[str, Any]:
        """Both ranks learn what the other expects, so both fail if they disagree."""
        text = json.dumps(self.terms | own).encode().ljust(_GREETING_BYTES)
        ours = torch.tensor(list(text), dtype=torch.uint8, device=self.wire_device)
        theirs = torch.empty_like(ours)
        steps = [(dist.send, ours), (dist.recv, theirs)]
        try:
            for step, tensor in steps if is_sender else reversed(steps):
                step(tensor, peer, group)
        except RuntimeError as error:
            raise PeerLost(peer, 0, len(self.slots)) from error
        terms: dict[str, Any] = json.loads(bytes(theirs.tolist()))
        for name, value in self.terms.items():
            if terms.get(name) != value:
                raise ValueError(f"{name} is {terms.get(name)} on rank {peer}, but {value} here")
        return terms


def send(
    pool: kvferry.Pool,
    blocks: Any,
    tokens: int,
    dst: int,
    *,
    heads: range | None = None,
    codec: str | None = None,
    group: Any = None,
) -> int:
    """Sends the first `tokens` of `blocks` to rank `dst`, and returns the bytes of KV on the wire.

    Each chunk is packed while the one before it is being sent.
    """
    request = _Request(pool, blocks, tokens, heads, group)
    request.allocate(None, codec)
    # Planning checks the heads, before the peer has been promised anything.
    gathers = [
        kvferry.plan_tokens(pool, request.plain, slots, range(len(slots)), src_heads=request.heads)
        for slots, _ in request.chunks()
    ]
    request.greet(dst, group, True, codec=codec, blocks=request.blocks)
    sending: list[Any] = []
    sent = nbytes = 0
    for number, (gather, (slots, ids)) in enumerate(zip(gathers, request.chunks(), strict=True)):
        wire = request.wires[number % 2]
        if len(slots) % _WIRE_TOKENS:
            # Else the last chunk's tokens would go along in the empty slots.
            request.rows[ids[-1]].view(torch.uint8).zero_()
        gather.run()
        kvferry.transfer(request.plain, wire, ids, ids).wait()
        width = max(map(wire.used_bytes, ids if codec == "lossless" else ids[:1]))
        chunk = request.buffers[number % 2][: len(ids), :width].contiguous()
        try:
            _wait(sending)
            sent = number * request.blocks * _WIRE_TOKENS
            messages = torch.tensor([width], device=request.wire_device), chunk
            sending = [dist.isend(message, dst, group) for message in messages]
            _wait(sending if number == len(gathers) - 1 else [])
        except RuntimeError as error:
            raise PeerLost(dst, sent, tokens) from error
        nbytes += chunk.nbytes
    return nbytes


def _wait(works: list[Any]) -> None:
    for work in works:
        work.wait()


def receive(
    pool: kvferry.Pool,
    blocks: Any,
    tokens: int,
    src: int,
    *,
    heads: range | None = None,
    group: Any = None,
) -> None:
    """Fills the first `tokens` of `blocks` with what rank `src` sends, in whatever codec it chose.

    A chunk is written only once all of it has arrived and has been unpacked without fault.
    """
    request = _Request(pool, blocks, tokens, heads, group)
    terms = request.greet(src, group, False)
    request.allocate(terms["blocks"], terms["codec"])
    scatters = [
        kvferry.plan_tokens(request.plain, pool, range(len(slots)), slots, dst_heads=request.heads)
        for slots, _ in request.chunks()
    ]
    written, unpacking = 0, None

    def finish() -> None:
        nonlocal written
        if unpacking is not None:
            work, scatter, count = unpacking
            work.wait()
            scatter.run().wait()
            written += count

    for number, (scatter, (slots, ids)) in enumerate(zip(scatters, request.chunks(), strict=True)):
        buffer, width = (
            request.buffers[number % 2],
            torch.zeros(1, dtype=torch.int64, device=request.wire_device),
        )
        try:
            dist.recv(width, src, group)
            chunk = buffer.new_empty(len(ids), int(width))
            dist.recv(chunk, src, group)
        except RuntimeError as error:
            finish()
            raise PeerLost(src, written, tokens) from error
        finish()
        buffer[: len(ids), : chunk.shape[1]] = chunk
        unpacking = (
            kvferry.transfer(request.wires[number % 2], request.plain, ids, ids),
            scatter,
            len(slots),
        )
    finish()
