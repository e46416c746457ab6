"""A link over process groups of its own, which two ranks make through their group's store.

The caller's group cannot serve. NCCL has no tags, so any other message could take a chunk's place,
and gloo cannot stop waiting for a message without closing every connection of its group.
"""

import contextlib
import functools
import itertools
import os
import queue
import secrets
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .link import Chunk, Link
from .memory import Buffers

# The calls keep their own time.
_FOREVER = timedelta(days=3650)
_FRAME_BYTES = 1024
# One thread copies all of a connection's bytes, so a second nearly doubles the speed.
_GLOO_CONNECTIONS = 2
_ERROR_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
_environment = threading.Lock()


class _PolledStore(dist.Store):
    """A store's own wait holds its connection, which other threads need to publish their keys."""

    def __init__(self, store: Any, prefix: str, closed: threading.Event) -> None:
        super().__init__()
        self._store, self._closed = dist.PrefixStore(prefix, store), closed

    def set(self, key: str, value: bytes) -> None:
        self._store.set(key, value)

    def get(self, key: str) -> Any:
        self.wait([key])
        return self._store.get(key)

    def wait(self, keys: list[str], timeout: Any = None) -> None:
        _poll(lambda: self._store.check(keys), self._closed, 0.1)

    def clone(self) -> "_PolledStore":
        return self


def _poll(is_done: Callable[[], bool], closed: threading.Event, longest_pause: float) -> None:
    start = time.monotonic()
    while not is_done():
        if closed.wait(min((time.monotonic() - start) / 8, longest_pause)):
            raise ConnectionAbortedError("the link is closed")


class _Gloo:
    def __init__(self, store: Any, name: str, rank: int, closed: threading.Event) -> None:
        self._store, self._peer = _PolledStore(store, name, closed), 1 - rank
        self._group = dist.ProcessGroupGloo(self._store, rank, 2, _FOREVER)

    def send(self, tensor: Any) -> None:
        self._group.send([tensor], self._peer, 0).wait()

    def receive(self, tensor: Any) -> None:
        self._group.recv([tensor], self._peer, 0).wait()

    def close(self) -> None:
        """A wait that times out closes the connection, and so ends every other wait on it."""
        with contextlib.suppress(RuntimeError):
            never_sent = self._group.recv([torch.empty(1, device="cpu")], self._peer, 1)
            never_sent.wait(timedelta(milliseconds=1))


class _Nccl:
    def __init__(self, store: Any, name: str, rank: int, closed: threading.Event) -> None:
        options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        options._timeout, self._peer, self._closed = _FOREVER, 1 - rank, closed
        self._stream = None
        # By default a dead peer ends this process too. A group reads the setting as it is made.
        with _environment:
            before = os.environ.get(_ERROR_HANDLING)
            os.environ[_ERROR_HANDLING] = "0"
            try:
                self._group = dist.ProcessGroupNCCL(dist.PrefixStore(name, store), rank, 2, options)
            finally:
                del os.environ[_ERROR_HANDLING]
                os.environ.update({} if before is None else {_ERROR_HANDLING: before})

    def _move(self, move: Any, tensor: Any) -> None:
        # NCCL's stream follows the current one, which must not be the model's.
        self._stream = self._stream or torch.cuda.Stream(tensor.device)
        with torch.cuda.device(tensor.device), torch.cuda.stream(self._stream):
            work = move([tensor], self._peer, 0)
            _poll(work.is_completed, self._closed, 0.001)

    def send(self, tensor: Any) -> None:
        self._move(self._group.send, tensor)

    def receive(self, tensor: Any) -> None:
        self._move(self._group.recv, tensor)

    def close(self) -> None:
        self._group.abort()


class GroupLink(Link):
    """Messages have one connection, and chunks have others for each direction and pair of devices.

    Each connection has a thread, since a wait on it can be neither polled nor interrupted.
    """

    def __init__(self, store: Any, rank: int, peer: int, buffers: Buffers) -> None:
        super().__init__(f"rank {peer}", buffers)
        self._store, self._ranks = dist.PrefixStore("kvferry", store), (rank, peer)
        self._closed, self._has_met = threading.Event(), threading.Event()
        self._connections: dict[str, _Gloo | _Nccl] = {}
        self._jobs: dict[str, queue.SimpleQueue[Callable[[], None] | None]] = {}
        self._threads: list[threading.Thread] = []
        self._gloo_turns = itertools.cycle(range(_GLOO_CONNECTIONS))
        self._later("read", self._read)

    def _later(self, thread: str, job: Callable[[], None]) -> None:
        """The jobs of a thread run in order, and one that fails loses the peer."""
        if thread not in self._jobs:
            jobs = self._jobs[thread] = queue.SimpleQueue()
            self._threads.append(threading.Thread(None, self._work, "kvferry", [jobs], daemon=True))
            self._threads[-1].start()
        self._jobs[thread].put(job)

    def _work(self, jobs: "queue.SimpleQueue[Callable[[], None] | None]") -> None:
        try:
            while (job := jobs.get()) and not self._closed.is_set():
                job()
        except Exception as error:
            self.on_lost(error)

    def _meet(self) -> str:
        """Returns a name for just these two links, since a store may hold an earlier run's keys."""
        (rank, peer), own, name = self._ranks, secrets.token_hex(8), ""
        self._store.set(f"{rank} to {peer}", own)

        def has_answered() -> bool:
            nonlocal name
            if not self._store.check([f"{peer} to {rank}"]):
                return False
            latest = "".join(sorted([own, self._store.get(f"{peer} to {rank}").decode()]))
            if name != latest:
                name = latest
                self._store.set(f"{name} {rank}", "met")
            return bool(self._store.check([f"{name} {peer}"]))

        _poll(has_answered, self._closed, 0.1)
        return name

    def _connection(self, use: str, kind: type[_Gloo] | type[_Nccl] = _Gloo) -> _Gloo | _Nccl:
        if use not in self._connections:
            rank = int(self._ranks[0] > self._ranks[1])
            self._connections[use] = kind(self._store, f"{self._name} {use}", rank, self._closed)
            if self._closed.is_set():
                self._connections[use].close()
        return self._connections[use]

    def _read(self) -> None:
        self._name = self._meet()
        connection = self._connection("messages")
        self._has_met.set()
        frame, message = bytearray(_FRAME_BYTES), b""
        while True:
            connection.receive(torch.frombuffer(frame, dtype=torch.uint8))
            # A message is text, and the first zero ends it.
            part, end, _ = frame.partition(b"\0")
            message += part
            if end:
                self.on_message(message)
                message = b""

    def _post(self, message: bytes) -> None:
        def write() -> None:
            self._has_met.wait()
            frames = bytearray(message + bytes(_FRAME_BYTES - len(message) % _FRAME_BYTES))
            for frame in torch.frombuffer(frames, dtype=torch.uint8).split(_FRAME_BYTES):
                self._connections["messages"].send(frame)
            self.on_posted()

        self._later("write", write)

    def _move(self, chunk: Chunk, use: str) -> None:
        connection = self._connection(use, _Gloo if chunk.gpu is None else _Nccl)
        if chunk.call.is_sender:
            connection.send(chunk.buffer[: chunk.nbytes])
            self.on_pushed(chunk.key)
        else:
            connection.receive(chunk.buffer[: chunk.nbytes])
            self.on_arrived(chunk.key)

    def _expect(self, chunk: Chunk) -> str:
        """The place is a connection. Both ranks queue its chunks in the order of the pulls."""
        use = f"chunks from {self._ranks[1]}:{chunk.gpu} to {chunk.call.kind.gpu}"
        if chunk.gpu is None:
            use += f", {next(self._gloo_turns)}"
        self._push(chunk, use)
        return use

    def _push(self, chunk: Chunk, place: str) -> None:
        self._later(place, functools.partial(self._move, chunk, place))

    def _close(self) -> None:
        self._closed.set()
        self._has_met.set()
        for jobs in list(self._jobs.values()):
            jobs.put(None)
        for connection in list(self._connections.values()):
            connection.close()

    def shut_down(self) -> None:
        """A thread that woke inside PyTorch while Python was exiting would abort the process."""
        if self._has_met.is_set():
            self.flush()
        self.on_lost(ConnectionAbortedError("the process group was destroyed"))
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(5)
