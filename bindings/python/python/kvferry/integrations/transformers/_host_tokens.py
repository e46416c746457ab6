"""One layer's tokens on the host, and their way to and from the GPU.

A row holds one token of one sequence: its K, then its V. Rows are only ever appended, so a step
sends just its new tokens to the host, and reordering beams moves nothing.
"""

from typing import Any, NamedTuple

import numpy as np
import torch

import kvferry

_VECTOR_BYTES = 16


class SideStream:
    """For loads that overlap the model."""

    def __init__(self, device: Any) -> None:
        self._gpu, self._event = device.index, torch.Event(device)
        self._stream = torch.cuda.Stream(device)

    def after_current(self) -> Any:
        self._event.record(torch.accelerator.current_stream(self._gpu))
        self._event.wait(self._stream)
        return self._stream


class Fetched(NamedTuple):
    """A layer on the GPU, with room for `tokens`. `work` may be filling it."""

    buffer: Any
    tokens: int
    work: kvferry.Work | None


def allocate(*shape: int, **settings: Any) -> Any:
    """Whether or not this is inference mode, it can be used outside it, and counts its writes."""
    with torch.inference_mode(False):
        return torch.empty(shape, **settings)


def wait_for_stores(device: Any) -> None:
    """Tokens may still be on their way to the host."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


class HostTokens:
    def __init__(self, keys: Any, values: Any) -> None:
        self.device, self.batch, self.tokens = keys.device, len(keys), 0
        # The type, heads, dim and place in a row of K and of V.
        self._halves: list[tuple[Any, int, int, int]] = []
        self._row_bytes = 0
        for states in (keys, values):
            _, heads, _, dim = states.shape
            self._halves.append((states.dtype, heads, dim, self._row_bytes))
            self._row_bytes += -(-heads * dim * states.itemsize // _VECTOR_BYTES) * _VECTOR_BYTES
        self._dtype, self._width = keys.dtype, self._row_bytes // keys.itemsize
        self._allocate(0)
        # Token after token. It is a range, and so one DMA, until sequences are reordered.
        self._rows: Any = range(0)

    @property
    def nbytes(self) -> int:
        return len(self._rows) * self._row_bytes

    host_bytes = nbytes

    def _allocate(self, rows: int) -> None:
        # PyTorch rounds pinned memory up to a power of two anyway.
        nbytes = 1 << ((rows + rows // 8 + self.batch) * self._row_bytes).bit_length()
        self._capacity, self._used = nbytes // self._row_bytes, 0
        is_pinned = self.device.type == "cuda"
        self._memory = allocate(
            self._capacity, self._width, dtype=self._dtype, pin_memory=is_pinned
        )
        self._pool: kvferry.Pool | None = None
        self._is_loaded = False

    def __getstate__(self) -> dict[str, Any]:
        """Only its tokens, since the rest of its memory may hold those of other requests."""
        wait_for_stores(self.device)
        memory = self._memory[torch.as_tensor(self._row_ids())]
        for dtype, heads, dim, offset in self._halves:
            end = offset + heads * dim * dtype.itemsize
            memory.view(torch.uint8)[:, end : end + -end % _VECTOR_BYTES] = 0
        # The `map_location` of `torch.load` moves a tensor, but not a device.
        device = torch.empty(0, device=self.device)
        return vars(self) | {"device": device, "_memory": memory, "_rows": None, "_pool": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, device=state["device"].device)
        self._used, self._is_loaded = len(self._memory), True
        self._rows = range(self._used)

    def _pin_loaded(self) -> None:
        """This waits for the first use, because `torch.load` may fill its tensors last of all."""
        loaded = self._memory[: self._used]
        self._allocate(len(loaded))
        self._memory[: len(loaded)] = loaded
        self._used = len(loaded)

    def __deepcopy__(self, _: Any) -> "HostTokens":
        fetched = self.fetch(0)
        twin = HostTokens(*self.views(fetched, 0, 0))
        twin.store(fetched, 0, self.tokens)
        return twin

    def fetch(self, room: int, side: SideStream | None = None) -> Fetched:
        """Starts to load all tokens, into new memory that has room for `room` more.

        The memory belongs to the current stream, which must wait for the work before it is freed.
        """
        if self._is_loaded:
            self._pin_loaded()
        rows, tokens, work = self._rows, self.tokens + room, None
        buffer = allocate(tokens * self.batch, self._width, dtype=self._dtype, device=self.device)
        # That follows the memory's last user, and the step that wrote the last rows.
        stream = side and side.after_current()
        if not isinstance(rows, range):
            self._pool = self._pool or kvferry.Pool(self._memory, "block dim")
            pool = kvferry.Pool.from_raw(
                buffer.data_ptr(),
                "block dim",
                buffer.shape,
                itemsize=buffer.itemsize,
                gpu=self.device.index,
            )
            work = kvferry.transfer(self._pool, pool, rows, range(len(rows)), stream=stream)
        elif stream is not None:
            start = self._memory.data_ptr() + rows.start * self._row_bytes
            work = kvferry.copy_raw([start], [buffer.data_ptr()], self.nbytes, stream)
        elif rows:
            # For one run on the current stream, PyTorch's copy costs the host least.
            buffer[: len(rows)].copy_(self._memory[rows.start : rows.stop], non_blocking=True)
        return Fetched(buffer, tokens, work)

    def views(self, fetched: Fetched, first: int, end: int) -> list[Any]:
        """Those tokens' K and V, as `[batch, heads, tokens, dim]`."""
        views = []
        for dtype, heads, dim, offset in self._halves:
            typed = fetched.buffer if dtype is self._dtype else fetched.buffer.view(dtype)
            row = self._row_bytes // dtype.itemsize
            shape, strides = (self.batch, heads, end - first, dim), (row, dim, self.batch * row, 1)
            views.append(
                typed.as_strided(
                    shape, strides, first * self.batch * row + offset // dtype.itemsize
                )
            )
        return views

    def store(self, fetched: Fetched, first: int, end: int) -> None:
        """Comes to hold those tokens of `fetched`, of which the first `tokens` are its own."""
        start = max(first, self.tokens)
        self.keep(min(first, self.tokens), self.tokens)
        if self._used + (end - start) * self.batch > self._capacity:
            if fetched.work is not None:
                # A raw copy does not keep the old memory alive.
                fetched.work.wait()
            # All is on the GPU now, so rows that nothing uses any more are left behind.
            self._allocate((end - first) * self.batch)
            start, self._rows = first, range(0)
        used = self._used + (end - start) * self.batch
        new = fetched.buffer[start * self.batch : end * self.batch]
        self._memory[self._used : used].copy_(new, non_blocking=True)
        if isinstance(self._rows, range):
            self._rows = range(self._used - len(self._rows), used)
        else:
            self._rows = np.concatenate([self._rows, np.arange(self._used, used)])
        self._used, self.tokens = used, end - first

    def keep(self, first: int, end: int) -> None:
        self._rows, self.tokens = self._rows[first * self.batch : end * self.batch], end - first
        if isinstance(self._rows, range):
            self._used = self._rows.stop

    def _row_ids(self) -> Any:
        rows = self._rows
        return np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows

    def select(self, sequences: Any) -> None:
        """`sequences` indexes the batch, on the host."""
        rows = self._row_ids().reshape(self.tokens, self.batch)[:, sequences]
        self._rows, self.batch = rows.ravel(), rows.shape[1]
