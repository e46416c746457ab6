"""The buffers that chunks pass through. They are kept, and serve any request."""

import functools
import threading
from collections import defaultdict
from typing import Any, NamedTuple

import torch

import kvferry

_ZERO_BYTES = 16


class Kind(NamedTuple):
    """What a buffer must be to serve in place of another."""

    nbytes: int
    gpu: int | None = None
    is_pinned: bool = False


@functools.cache
def _allocating_stream(gpu: int) -> Any:
    return torch.cuda.Stream(gpu)


def allocate(kind: Kind) -> Any:
    if kind.gpu is None:
        return torch.empty(kind.nbytes, dtype=torch.uint8, device="cpu", pin_memory=kind.is_pinned)
    # On a model's stream, PyTorch would hand out memory that queued work is still using.
    with torch.cuda.stream(_allocating_stream(kind.gpu)):
        return torch.empty(kind.nbytes, dtype=torch.uint8, device=f"cuda:{kind.gpu}")


class Buffers:
    """Those that a transport reads and writes. None is freed, since a peer may know its address."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._free: dict[Kind, list[Any]] = defaultdict(list)

    def take(self, kind: Kind) -> Any:
        with self._lock:
            return self._free[kind].pop() if self._free[kind] else self._make(kind)

    def give_back(self, kind: Kind, buffer: Any) -> None:
        with self._lock:
            self._free[kind].append(buffer)

    def _make(self, kind: Kind) -> Any:
        return allocate(kind)


class Scratch:
    """Where one device holds a chunk unpacked. Its users take turns, and leave no work queued."""

    def __init__(self, gpu: int | None) -> None:
        self.lock, self._gpu = threading.Lock(), gpu
        # A transport waits for these short kernels, so they go ahead of the model's.
        self.stream = None if gpu is None else torch.cuda.Stream(gpu, priority=-1)
        self._memory: dict[tuple[int, int], Any] = {}
        self._zeros = allocate(Kind(_ZERO_BYTES, gpu)).copy_(torch.zeros(_ZERO_BYTES, device="cpu"))

    def memory(self, number: int, nbytes: int) -> Any:
        with self.lock:
            if (number, nbytes) not in self._memory:
                self._memory[number, nbytes] = allocate(Kind(nbytes, self._gpu))
            return self._memory[number, nbytes]

    def plan_zeros(self, rows: Any) -> kvferry.Plan:
        """Zeroes rows of a multiple of 16 bytes. PyTorch's kernel would slow the model's graphs."""
        rows = rows.unflatten(1, (rows.shape[1] // _ZERO_BYTES, _ZERO_BYTES))
        pools = (
            kvferry.Pool(each, "block token dim") for each in (self._zeros.expand_as(rows), rows)
        )
        return kvferry.plan(next(pools), next(pools), range(len(rows)), range(len(rows)))


_scratches: dict[tuple[int | None, bool], Scratch] = {}
_scratches_lock = threading.Lock()


def scratch_of(gpu: int | None, is_sender: bool) -> Scratch:
    """Sending and receiving have one each, so that neither waits for the other."""
    with _scratches_lock:
        if (gpu, is_sender) not in _scratches:
            _scratches[gpu, is_sender] = Scratch(gpu)
        return _scratches[gpu, is_sender]
