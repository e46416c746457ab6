"""Sends a request's KV cache to another process over NVIDIA's NIXL, packed if you wish.

The calls are those of `kvferry.integrations.distributed`, with an agent's name in place of a rank.
Each side must first have added the other's metadata to its agent, with `add_remote_agent`.
"""

import secrets
import threading
from typing import Any

import nixl

import kvferry

from ._compatibility import check_version
from ._ranks import calls
from ._ranks.agents import Endpoint
from ._ranks.errors import PeerLost
from ._ranks.link import Link

__all__ = ["PeerLost", "default_agent", "receive", "send"]

check_version("nixl", is_strict=False)

_lock = threading.RLock()
_endpoints: dict[Any, Endpoint] = {}
_default_agent: Any = None


def default_agent() -> Any:
    """The agent of calls that bring none. It has a random name, no listener and no telemetry."""
    global _default_agent
    with _lock:
        if _default_agent is None:
            config = nixl.nixl_agent_config(enable_listen_thread=False, capture_telemetry=False)
            _default_agent = nixl.nixl_agent(f"kvferry-{secrets.token_hex(8)}", config)
        return _default_agent


def _link(peer: str | bytes, agent: Any, through_host: bool) -> tuple[Link, bool]:
    """The link, and whether chunks may lie on a GPU."""
    # `add_remote_agent` returns the name as bytes.
    name = peer.decode() if isinstance(peer, bytes) else peer
    if not isinstance(name, str):
        raise TypeError(f"the other agent is {peer!r}, but must be its name")
    with _lock:
        agent = default_agent() if agent is None else agent
        if agent not in _endpoints:
            _endpoints[agent] = Endpoint(agent)
    if name == agent.name or not agent.check_remote_metadata(name):
        raise ValueError(
            f"the other agent is {name!r}, but must be one that add_remote_agent added"
        )
    takes_gpu = any("VRAM_SEG" in kinds for kinds in agent.backend_mems.values())
    return _endpoints[agent].link(name), takes_gpu and not through_host


def send(
    pool: kvferry.Pool,
    blocks: Any,
    tokens: int,
    dst: str | bytes,
    *,
    request: int | str | None = None,
    heads: range | None = None,
    codec: str | None = None,
    exact_layers: Any = None,
    timeout: float | None = calls.TIMEOUT,
    agent: Any = None,
    through_host: bool = False,
) -> int:
    """Sends the first `tokens` of `blocks` to the `receive` of agent `dst` with the same `request`.

    It returns once they have all been written there, with the number of bytes on the wire. It
    raises whatever either side refuses, `TimeoutError` after `timeout` seconds, or `PeerLost`.
    Over TCP, NIXL is given pinned memory even if both pools are on GPUs. `through_host`, on either
    side, does the same over any other transport.
    """
    (link, takes_gpu), kv = _link(dst, agent, through_host), (pool, blocks, tokens, heads)
    return calls.send(link, kv, (codec, exact_layers), request, timeout, takes_gpu)


def receive(
    pool: kvferry.Pool,
    blocks: Any,
    tokens: int,
    src: str | bytes,
    *,
    request: int | str | None = None,
    heads: range | None = None,
    timeout: float | None = calls.TIMEOUT,
    agent: Any = None,
    through_host: bool = False,
) -> None:
    """Fills the first `tokens` of `blocks` with what agent `src` sends, in whatever codec it chose.

    A chunk is written only once all of it has arrived and has passed its checksums, and nothing is
    written after the call has ended. It raises as `send` does.
    """
    link, takes_gpu = _link(src, agent, through_host)
    calls.receive(link, (pool, blocks, tokens, heads), request, timeout, takes_gpu)
