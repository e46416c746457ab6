"""All that passes between this process and one other. A transport subclasses it."""

import abc
import json
import math
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from . import errors
from .matching import Id, Matcher
from .memory import Buffers, Kind

PROTOCOL = 3
# The chunks in each direction that may hold a buffer: one is packed, two travel, one is unpacked.
WINDOW = 4
_OUT_OF_STEP = (
    "request is None, but must be an id: an earlier call with none ended before it met the "
    "peer's, so their order no longer pairs them"
)


@dataclass(eq=False)
class Call:
    """One side of a request. Its link's lock guards it."""

    request: Id
    is_sender: bool
    deadline: float = math.inf
    tokens: int = 0
    # Set once its input has been checked, and the peer's call can meet it.
    has_entered: bool = False
    # The sender draws it, so that it names this attempt alone.
    serial: int = 0
    # The receiver gets the sender's offer, and the sender the answer to that.
    terms: dict[str, Any] | None = None
    # What its buffers must be, and the receiver's chunks in order.
    kind: Kind = Kind(0)
    chunks: deque["Chunk"] = field(default_factory=deque)
    moved: int = 0
    # Whether the peer's side is over, and why if it failed.
    peer_has_ended: bool = False
    error: BaseException | None = None
    has_ended: bool = False
    # Its own error, in words. The exception would keep the caller's pool alive.
    failure: list[str] | None = None


@dataclass(eq=False)
class Chunk:
    call: Call
    buffer: Any = None
    # It names the chunk in messages, and its low bits are the stamp of its checksums.
    key: int = 0
    tokens: int = 0
    nbytes: int = 0
    is_exact: bool = False
    # The sender's GPU, if the chunk lies on one.
    gpu: int | None = None
    has_arrived: bool = False

    @property
    def stamp(self) -> int:
        return self.key % (1 << 32)


class Link(abc.ABC):
    """Calls wait on it, and the transport's threads report to its `on_` methods."""

    def __init__(self, peer: str, buffers: Buffers) -> None:
        self.peer, self._buffers, self._lock = peer, buffers, threading.Condition()
        self.loss: BaseException | None = None
        self._matcher = Matcher()
        self._active: set[tuple[bool, Id]] = set()
        self._by_serial: dict[int, Call] = {}
        # Each is for receiving, then for sending.
        self._needs_ids, self._buffers_held = [False, False], [0, 0]
        self._in_flight: tuple[dict[int, Chunk], dict[int, Chunk]] = {}, {}
        # The chunks that the sender has ready, and that wait for a buffer here.
        self._announced: deque[Chunk] = deque()
        self._said = self._posted = 0

    # What a transport provides. The first three are called with the lock held, and must not wait.

    @abc.abstractmethod
    def _post(self, message: bytes) -> None:
        """Sends it after those before it, and then calls `on_posted`."""

    @abc.abstractmethod
    def _expect(self, chunk: Chunk) -> Any:
        """Returns the place for the peer to push it to. Once it has, `on_arrived` is called."""

    @abc.abstractmethod
    def _push(self, chunk: Chunk, place: Any) -> None:
        """Sends its bytes, and then calls `on_pushed`."""

    @abc.abstractmethod
    def _close(self) -> None:
        """Stops using the buffers of a peer that has been lost."""

    def probe(self) -> Any:
        """What the peer's `suits_gpus` needs of this side."""
        return None

    def suits_gpus(self, call: Call, probe: Any) -> bool:
        """Whether a transport that takes GPU memory is also fast with it, on this link."""
        return True

    @property
    def is_busy(self) -> bool:
        return bool(self._active or any(self._buffers_held))

    def _say(self, kind: str, **fields: Any) -> None:
        if self.loss is None:
            self._said += 1
            self._post(json.dumps({"kind": kind, **fields}).encode())

    # The calls' side.

    def wait(self, call: Call, is_ready: Callable[[], Any]) -> None:
        with self._lock:
            while not is_ready():
                if call.error is not None:
                    raise call.error
                if self.loss is not None:
                    raise errors.PeerLost(self.peer, call.moved, call.tokens) from self.loss
                if (left := call.deadline - time.monotonic()) <= 0:
                    raise TimeoutError(
                        f"request {call.request!r} with {self.peer} timed out after {call.moved} "
                        f"of {call.tokens} tokens"
                    )
                self._lock.wait(min(left, threading.TIMEOUT_MAX))

    def enter(self, call: Call, offer: dict[str, Any] | None = None) -> dict[str, Any]:
        """Waits for the peer's call, and returns its terms."""
        with self._lock:
            if call.request is None and self._needs_ids[call.is_sender]:
                raise ValueError(_OUT_OF_STEP)
            if (call.is_sender, call.request) in self._active:
                raise ValueError(
                    f"request is {call.request!r}, as in another call in flight with {self.peer}, "
                    "but each must have an id of its own"
                )
            self._active.add((call.is_sender, call.request))
            call.has_entered = True
            if offer is not None:
                self._offer(call, **offer)
            elif waiting := self._matcher.meet(call.request, call, is_offer=False):
                self._pair(call, waiting)
            self.wait(call, lambda: call.terms and call.error is None)
            return call.terms or {}

    def _offer(self, call: Call, **terms: Any) -> None:
        call.serial = secrets.randbits(63)
        if call.has_entered:
            self._by_serial[call.serial] = call
        self._say("offer", protocol=PROTOCOL, request=call.request, serial=call.serial, **terms)

    def accept(self, call: Call, **terms: Any) -> None:
        with self._lock:
            self._say("accept", serial=call.serial, **terms)

    def take(self, call: Call) -> Chunk:
        """A chunk for the sender to fill, and then to announce or release."""
        with self._lock:
            self.wait(call, lambda: self._buffers_held[True] < WINDOW and not self._is_over(call))
            chunk = Chunk(call, key=secrets.randbits(63), gpu=call.kind.gpu)
            self._hold_buffer(chunk)
            return chunk

    def _is_over(self, call: Call) -> bool:
        return bool(call.error or self.loss) or time.monotonic() > call.deadline

    def announce(self, chunk: Chunk) -> None:
        with self._lock:
            if self.loss is not None:
                return self.release(chunk)
            self._in_flight[True][chunk.key] = chunk
            fields = {name: getattr(chunk, name) for name in ("key", "nbytes", "is_exact", "gpu")}
            self._say("chunk", serial=chunk.call.serial, **fields)

    def next_chunk(self, call: Call) -> Chunk:
        """The receiver's next, for it to unpack and release."""
        with self._lock:
            self.wait(call, lambda: call.chunks and call.chunks[0].has_arrived)
            return call.chunks.popleft()

    def _hold_buffer(self, chunk: Chunk) -> None:
        chunk.buffer = self._buffers.take(chunk.call.kind)
        self._buffers_held[chunk.call.is_sender] += 1

    def release(self, chunk: Chunk) -> None:
        with self._lock:
            self._buffers.give_back(chunk.call.kind, chunk.buffer)
            self._buffers_held[chunk.call.is_sender] -= 1
            self._pull()
            self._lock.notify_all()

    def _pull(self) -> None:
        while self._announced and self._buffers_held[False] < WINDOW and self.loss is None:
            chunk = self._announced.popleft()
            try:
                self._hold_buffer(chunk)
            except Exception as error:
                chunk.call.error = error
                self._say("skip", key=chunk.key)
                continue
            self._in_flight[False][chunk.key] = chunk
            self._say("pull", key=chunk.key, place=self._expect(chunk))

    def end(self, call: Call, error: BaseException | None) -> None:
        """Tells the peer's call how this one ended, even if that has not been made yet."""
        with self._lock:
            call.has_ended, call.failure = True, errors.describe(error) if error else None
            if not call.has_entered:
                return self._refuse(call)
            self._active.remove((call.is_sender, call.request))
            self._by_serial.pop(call.serial, None)
            self._matcher.withdraw(call)
            if call.serial and not call.peer_has_ended:
                # Only a call with an id can be tried again.
                is_withdrawn = call.terms is None and call.request is not None
                self._say("end", serial=call.serial, error=call.failure, is_withdrawn=is_withdrawn)
            if call.request is None and not (call.terms or call.peer_has_ended):
                self._needs_ids[call.is_sender] = True
            self._drop_chunks(call)
            if error is None and not call.is_sender:
                # The process may exit at once, and the sender still waits to hear.
                self.flush()

    def flush(self) -> None:
        """Gives the messages so far a moment to leave."""
        with self._lock:
            said = self._said
            self._lock.wait_for(lambda: self._posted >= said or self.loss, timeout=1)

    def _refuse(self, call: Call) -> None:
        if call.is_sender:
            self._offer(call, error=call.failure)
        elif call.request is not None or not self._needs_ids[False]:
            if offer := self._matcher.meet(call.request, call, is_offer=False, is_refusal=True):
                self._pair(call, offer)

    def _drop_chunks(self, call: Call) -> None:
        """A chunk that is on its way keeps its buffer until it has arrived."""
        for chunk in [each for each in self._announced if each.call is call]:
            self._announced.remove(chunk)
            self._say("skip", key=chunk.key)
        while call.chunks:
            if (chunk := call.chunks.pop()).has_arrived:
                self.release(chunk)

    def _pair(self, call: Call, offer: dict[str, Any]) -> None:
        if call.has_ended:
            self._say("end", serial=offer["serial"], error=call.failure)
        elif "error" in offer:
            call.peer_has_ended, call.error = True, errors.from_peer(self.peer, offer["error"])
        else:
            call.serial, call.terms = offer["serial"], offer
            self._by_serial[call.serial] = call

    # The transport's side.

    def on_message(self, message: bytes) -> None:
        fields = json.loads(message)
        with self._lock:
            if self.loss is None:
                getattr(self, f"_on_{fields.pop('kind')}")(**fields)
            self._lock.notify_all()

    def _on_offer(self, **offer: Any) -> None:
        request = offer["request"]
        if request is None and self._needs_ids[False]:
            error = errors.describe(ValueError(_OUT_OF_STEP))
            return self._say("end", serial=offer["serial"], error=error)
        if call := self._matcher.meet(request, offer, is_offer=True, is_refusal="error" in offer):
            self._pair(call, offer)

    def _on_accept(self, serial: int, **terms: Any) -> None:
        if call := self._by_serial.get(serial):
            call.terms = terms

    def _on_chunk(self, serial: int, **fields: Any) -> None:
        if (call := self._by_serial.get(serial)) is None:
            return self._say("skip", key=fields["key"])
        chunk = Chunk(call, **fields)
        call.chunks.append(chunk)
        self._announced.append(chunk)
        self._pull()

    def _on_pull(self, key: int, place: Any) -> None:
        """The peer's buffer waits for the chunk, so it goes even if its call has ended."""
        if chunk := self._in_flight[True].get(key):
            self._push(chunk, place)

    def _on_skip(self, key: int) -> None:
        if chunk := self._in_flight[True].pop(key, None):
            self.release(chunk)

    def _on_end(self, serial: int, error: list[str] | None, is_withdrawn: bool = False) -> None:
        if call := self._by_serial.get(serial):
            call.peer_has_ended = True
            if error:
                call.error = (
                    errors.Withdrawn() if is_withdrawn else errors.from_peer(self.peer, error)
                )
        for offer in self._matcher.offers():
            if offer["serial"] == serial:
                self._matcher.withdraw(offer)
                self._needs_ids[False] |= offer["request"] is None

    def on_posted(self) -> None:
        with self._lock:
            self._posted += 1
            self._lock.notify_all()

    def on_pushed(self, key: int) -> None:
        with self._lock:
            if chunk := self._in_flight[True].pop(key, None):
                chunk.call.moved += chunk.tokens
                self.release(chunk)

    def on_arrived(self, key: int) -> None:
        with self._lock:
            if chunk := self._in_flight[False].pop(key, None):
                chunk.has_arrived = True
                if chunk.call.has_ended:
                    self.release(chunk)
                self._lock.notify_all()

    def on_lost(self, cause: BaseException) -> None:
        with self._lock:
            if self.loss is not None:
                return
            self.loss = cause
            self._lock.notify_all()
        self._close()
        with self._lock:
            for chunks in self._in_flight:
                while chunks:
                    self.release(chunks.popitem()[1])
