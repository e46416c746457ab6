"""Links over a NIXL agent. Messages are notifications, and a sender writes each chunk."""

import atexit
import base64
import contextlib
import functools
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import torch

from .link import Call, Chunk, Link
from .memory import Buffers, Kind

# Each of our notifications starts with the first, and then has one of the others.
_PREFIX, _MESSAGE, _ARRIVED, _PING = b"kvferry:", b"m", b"a", b"p"
# NIXL learns that a peer has died only by sending to it.
_PING_SECONDS = 0.25
# NIXL cannot be waited for. The pause between two polls grows with the time since the last news.
_SHORTEST_PAUSE, _LONGEST_PAUSE, _IDLE_PAUSE = 50e-6, 1e-3, 50e-3
# UCX does not name a link's transport, but rates TCP at 2.3 GB/s at most, and RDMA and CUDA IPC
# above this. Over TCP it sends GPU memory five times slower than pinned memory.
_LEAST_GPU_BYTES_PER_SECOND = 2.5e9
# Enough that a link's latency hardly counts in its rating. These bytes never move.
_PROBE_BYTES = 1 << 20


class _SharedAgent:
    """Stands between a `nixl_agent` and its bindings, so that its owner's use and ours can mix.

    By default an agent takes no lock, and whoever asks for its notifications gets everyone's.
    """

    def __init__(self, bindings: Any) -> None:
        self._bindings, self._lock = bindings, threading.RLock()
        self._ours: list[tuple[str, bytes]] = []
        self._theirs: dict[str, list[bytes]] = defaultdict(list)

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._bindings, name)

        def locked(*arguments: Any, **keywords: Any) -> Any:
            with self._lock:
                return method(*arguments, **keywords)

        return locked

    def _sort(self, backends: list[Any]) -> None:
        for peer, notifications in self._bindings.getNotifs({}, backends).items():
            for each in notifications:
                if each.startswith(_PREFIX):
                    self._ours.append((peer, each.removeprefix(_PREFIX)))
                else:
                    self._theirs[peer].append(each)

    def getNotifs(self, known: dict[str, list[bytes]], backends: Any = ()) -> Any:
        with self._lock:
            self._sort(list(backends))
            theirs, self._theirs = self._theirs, defaultdict(list)
        return known | {peer: known.get(peer, []) + each for peer, each in theirs.items()}

    def take_ours(self) -> list[tuple[str, bytes]]:
        with self._lock:
            self._sort([])
            ours, self._ours = self._ours, []
        return ours


def _region(buffer: Any, nbytes: int) -> tuple[str, tuple[int, int, int]]:
    kind = "VRAM" if buffer.is_cuda else "DRAM"
    return kind, (buffer.data_ptr(), nbytes, max(buffer.get_device(), 0))


class _Registered(Buffers):
    def __init__(self, agent: Any) -> None:
        super().__init__()
        self._agent = agent
        # What a peer needs to write to each buffer, by its address.
        self.metadata: dict[int, str] = {}

    def _make(self, kind: Kind) -> Any:
        buffer = super()._make(kind)
        with torch.cuda.device_of(buffer):
            registered = self._agent.register_memory(buffer)
        metadata = self._agent.get_partial_agent_metadata(registered)
        self.metadata[buffer.data_ptr()] = base64.b64encode(metadata).decode()
        return buffer


class _AgentLink(Link):
    """Only its endpoint's thread sends, which keeps the notifications in order."""

    def __init__(self, endpoint: "Endpoint", name: str) -> None:
        super().__init__(f"agent {name!r}", endpoint.buffers)
        self._endpoint, self._agent, self._name = endpoint, endpoint.agent, name
        self._jobs: deque[Callable[[], None]] = deque()
        self._writes: dict[int, Any] = {}
        self._last_ping = time.monotonic()
        self._suits_gpus: bool | None = None

    def _later(self, job: Callable[..., None], *arguments: Any) -> None:
        self._jobs.append(functools.partial(job, *arguments))
        self._endpoint.wake.set()

    def wait(self, call: Call, is_ready: Callable[[], Any]) -> None:
        # The thread may be in the long pause that it makes while no call waits.
        self._endpoint.wake.set()
        super().wait(call, is_ready)

    def _notify(self, message: bytes) -> None:
        self._agent.send_notif(self._name, _PREFIX + _MESSAGE + message)
        self.on_posted()

    def _post(self, message: bytes) -> None:
        self._later(self._notify, message)

    def _place(self, buffer: Any, nbytes: int) -> Any:
        return *_region(buffer, nbytes), self._endpoint.buffers.metadata[buffer.data_ptr()]

    def _expect(self, chunk: Chunk) -> Any:
        return self._place(chunk.buffer, chunk.nbytes)

    def _push(self, chunk: Chunk, place: Any) -> None:
        self._later(self._write, chunk, place)

    def _prepare_write(self, buffer: Any, nbytes: int, place: Any, notification: bytes) -> Any:
        """Over TCP, a write is about twice as fast as a read."""
        agent, (own_kind, own) = self._agent, _region(buffer, nbytes)
        kind, region, metadata = place
        there = agent.get_xfer_descs([tuple(region)], kind)
        if buffer.is_cuda:
            torch.cuda.set_device(buffer.device)
        if not agent.check_remote_metadata(self._name, there):
            agent.add_remote_agent(base64.b64decode(metadata))
        here = agent.get_xfer_descs([own], own_kind)
        return agent.initialize_xfer("WRITE", here, there, self._name, notification)

    def _write(self, chunk: Chunk, place: Any) -> None:
        arrival = _PREFIX + _ARRIVED + b"%d" % chunk.key
        self._writes[chunk.key] = self._prepare_write(chunk.buffer, chunk.nbytes, place, arrival)
        self._agent.transfer(self._writes[chunk.key])

    def probe(self) -> Any:
        return self._place(self._endpoint.probe, _PROBE_BYTES)

    def suits_gpus(self, call: Call, probe: Any) -> bool:
        if self._suits_gpus is None:
            self._later(self._rate, probe)
            self.wait(call, lambda: self._suits_gpus is not None)
        return bool(self._suits_gpus)

    def _rate(self, probe: Any) -> None:
        """NIXL rates only a write that it has prepared, and only through UCX."""
        agent, write = (
            self._agent,
            self._prepare_write(self._endpoint.probe, _PROBE_BYTES, probe, b""),
        )
        is_ucx = agent.query_xfer_backend(write) == "UCX"
        seconds = agent.estimate_xfer_cost(write)[0] / 1e6 if is_ucx else 0
        write.release()
        with self._lock:
            self._suits_gpus = seconds * _LEAST_GPU_BYTES_PER_SECOND <= _PROBE_BYTES
            self._lock.notify_all()

    def advance(self) -> bool:
        """Does what has been queued, and returns whether there was any news."""
        has_news = bool(self._jobs)
        while self._jobs:
            self._jobs.popleft()()
        for key, write in list(self._writes.items()):
            state = self._agent.check_xfer_state(write)
            if state == "ERR":
                raise ConnectionError("NIXL could not write a chunk")
            if state == "DONE":
                self._writes.pop(key).release()
                self.on_pushed(key)
                has_news = True
        if self.is_busy and time.monotonic() > self._last_ping + _PING_SECONDS:
            self._last_ping = time.monotonic()
            if self._agent.check_remote_metadata(self._name):
                self._agent.send_notif(self._name, _PREFIX + _PING)
        return has_news

    def _close(self) -> None:
        """Should a write of the peer's still land, it can only spoil a checksum."""
        while self._writes:
            with contextlib.suppress(Exception):
                self._writes.popitem()[1].release()


class Endpoint:
    """The links of one agent, and the thread that polls for them all."""

    def __init__(self, agent: Any) -> None:
        self.agent, self.buffers, self.wake = agent, _Registered(agent), threading.Event()
        self._shared = agent.agent = _SharedAgent(agent.agent)
        self.probe = self.buffers.take(Kind(_PROBE_BYTES))
        self._links: dict[str, _AgentLink] = {}
        self._lock, self._is_stopping = threading.Lock(), False
        self._thread = threading.Thread(None, self._poll, "kvferry", daemon=True)
        self._thread.start()
        atexit.register(self._stop)

    def link(self, name: str) -> Link:
        """A peer that was lost may come back under its name, so each use tries it anew."""
        with self._lock:
            if name not in self._links or self._links[name].loss is not None:
                self._links[name] = _AgentLink(self, name)
            return self._links[name]

    def _deliver(self) -> bool:
        notifications = self._shared.take_ours()
        for name, notification in notifications:
            kind, body, link = notification[:1], notification[1:], self.link(name)
            try:
                if kind == _MESSAGE:
                    link.on_message(body)
                elif kind == _ARRIVED:
                    link.on_arrived(int(body))
            except Exception as error:
                link.on_lost(error)
        return any(each != _PING for _, each in notifications)

    def _poll(self) -> None:
        last_news, is_last = time.monotonic(), False
        while not is_last:
            self.wake.clear()
            is_last, has_news = self._is_stopping, self._deliver()
            links = [link for link in list(self._links.values()) if link.loss is None]
            for link in links:
                try:
                    has_news |= link.advance()
                except Exception as error:
                    # A peer that ended well may have said so just before.
                    self._deliver()
                    link.on_lost(error)
            if has_news:
                last_news = time.monotonic()
            elif not is_last:
                longest = _LONGEST_PAUSE if any(link.is_busy for link in links) else _IDLE_PAUSE
                pause = (time.monotonic() - last_news) / 32
                self.wake.wait(min(max(pause, _SHORTEST_PAUSE), longest))

    def _stop(self) -> None:
        self._is_stopping = True
        self.wake.set()
        self._thread.join(5)
