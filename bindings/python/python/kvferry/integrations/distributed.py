"""Sends a request's KV cache to another rank of a `torch.distributed` group, packed if you wish.

The ranks may differ in layout, block size and tensor-parallel size; `kvferry.reshard_heads` says
which heads go to whom. Any number of threads may call at once, each with its own `request`.
"""

import operator
import threading
import weakref
from typing import Any

import torch.distributed as dist

import kvferry

from ._ranks import calls
from ._ranks.errors import PeerLost
from ._ranks.groups import GroupLink
from ._ranks.memory import Buffers

__all__ = ["PeerLost", "receive", "send"]

_buffers, _lock = Buffers(), threading.Lock()
_links: weakref.WeakKeyDictionary[Any, dict[int, GroupLink]] = weakref.WeakKeyDictionary()


def _link(peer: int, group: Any) -> GroupLink:
    peer, rank = operator.index(peer), dist.get_rank()
    group = dist.group.WORLD if group is None else group
    if dist.get_rank(group) < 0:
        raise ValueError(f"this is rank {rank}, but must be one of the group's")
    with _lock:
        links = _links.setdefault(group, {})
        if peer not in links:
            others = [each for each in dist.get_process_group_ranks(group) if each != rank]
            if peer not in others:
                raise ValueError(f"the other rank is {peer}, but must be one of {others}")
            store = dist.distributed_c10d._get_process_group_store(group)
            links[peer] = GroupLink(store, rank, peer, _buffers)
            weakref.finalize(group, links[peer].shut_down)
        return links[peer]


def _takes_gpu(group: Any) -> bool:
    """`get_backend` may say "undefined", so this reads the back end of each kind of device."""
    return "cuda:nccl" in dist.get_backend_config(group)


def send(
    pool: kvferry.Pool,
    blocks: Any,
    tokens: int,
    dst: int,
    *,
    request: int | str | None = None,
    heads: range | None = None,
    codec: str | None = None,
    exact_layers: Any = None,
    timeout: float | None = calls.TIMEOUT,
    group: Any = None,
) -> int:
    """Sends the first `tokens` of `blocks` to the `receive` on rank `dst` with the same `request`.

    It returns once they have all been written there, with the number of bytes on the wire. It
    raises whatever either side refuses, `TimeoutError` after `timeout` seconds, or `PeerLost`.
    """
    kv, coding = (pool, blocks, tokens, heads), (codec, exact_layers)
    return calls.send(_link(dst, group), kv, coding, request, timeout, _takes_gpu(group))


def receive(
    pool: kvferry.Pool,
    blocks: Any,
    tokens: int,
    src: int,
    *,
    request: int | str | None = None,
    heads: range | None = None,
    timeout: float | None = calls.TIMEOUT,
    group: Any = None,
) -> None:
    """Fills the first `tokens` of `blocks` with what rank `src` sends, in whatever codec it chose.

    A chunk is written only once all of it has arrived and has passed its checksums, and nothing is
    written after the call has ended. It raises as `send` does.
    """
    kv = pool, blocks, tokens, heads
    calls.receive(_link(src, group), kv, request, timeout, _takes_gpu(group))
