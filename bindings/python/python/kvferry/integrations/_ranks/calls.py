"""`send` and `receive`, over any link."""

import base64
import contextlib
import operator
import time
import zlib
from collections.abc import Iterator
from typing import Any

import kvferry

from .chunks import Request
from .errors import Withdrawn
from .link import PROTOCOL, Call, Link
from .matching import Id
from .memory import Kind

TIMEOUT = 60.0


@contextlib.contextmanager
def _calling(
    link: Link, request: Id, timeout: float | None, start: float, is_sender: bool
) -> Iterator[Call]:
    """Whatever the body raises, the peer's call raises too."""
    if request is not None and not isinstance(request, str):
        if not hasattr(request, "__index__"):
            raise TypeError(f"request is {request!r}, but must be an integer or a string")
        request = operator.index(request)
    call = Call(request, is_sender)
    try:
        if timeout is not None:
            if not timeout > 0:
                raise ValueError(f"timeout is {timeout}, but must be over 0 seconds, or None")
            call.deadline = start + timeout
        yield call
    except BaseException as error:
        link.end(call, error)
        raise
    link.end(call, None)


def _buffers(own: Request, on_gpu: bool) -> Kind:
    if on_gpu:
        return Kind(own.buffer_bytes, own.gpu)
    return Kind(own.buffer_bytes, is_pinned=own.gpu is not None)


def send(
    link: Link,
    kv: tuple[kvferry.Pool, Any, int, Any],
    coding: tuple[str | None, Any],
    request: Id,
    timeout: float | None,
    takes_gpu: bool,
) -> int:
    """`kv` is the pool, the blocks, the tokens and the heads, and `coding` is as for `Request`."""
    with _calling(link, request, timeout, time.monotonic(), is_sender=True) as call:
        # 1. Agree with the receiver.
        own = Request(*kv, *coding, is_sender=True)
        call.tokens = own.tokens
        offer = {
            "tokens": own.tokens,
            "headers": base64.b64encode(zlib.compress(own.wire.headers())).decode(),
            "step": own.step,
            "on_gpu": own.gpu is not None and takes_gpu,
            "probe": link.probe(),
        }
        terms = link.enter(call, offer)
        own.cut(terms["chunk_tokens"], terms["buffer_bytes"])
        call.kind, nbytes = _buffers(own, terms["on_gpu"]), 0

        # 2. Pack each chunk while those before it are on their way.
        for first in own.firsts:
            chunk = link.take(call)
            try:
                chunk.nbytes, chunk.is_exact = own.pack(first, chunk.buffer, chunk.stamp)
            except BaseException:
                link.release(chunk)
                raise
            chunk.tokens, nbytes = own.count(first), nbytes + chunk.nbytes
            link.announce(chunk)
        link.wait(call, lambda: call.peer_has_ended and call.error is None)
    return nbytes


def receive(
    link: Link,
    kv: tuple[kvferry.Pool, Any, int, Any],
    request: Id,
    timeout: float | None,
    takes_gpu: bool,
) -> None:
    start = time.monotonic()
    while True:
        with contextlib.suppress(Withdrawn):
            with _calling(link, request, timeout, start, is_sender=False) as call:
                return _fill(link, call, Request(*kv, is_sender=False), takes_gpu)


def _fill(link: Link, call: Call, own: Request, takes_gpu: bool) -> None:
    # 1. Agree with the sender.
    call.tokens, on_gpu = own.tokens, own.gpu is not None and takes_gpu
    offer = link.enter(call)
    for name, value in (("protocol", PROTOCOL), ("tokens", own.tokens)):
        if offer[name] != value:
            raise ValueError(f"{name} is {offer[name]} on the sender, but {value} on the receiver")
    own.adopt(zlib.decompress(base64.b64decode(offer["headers"])))
    chunk_tokens, buffer_bytes = own.choose_chunk(offer["step"])
    own.cut(chunk_tokens, buffer_bytes)
    on_gpu = on_gpu and offer["on_gpu"] and link.suits_gpus(call, offer["probe"])
    call.kind = _buffers(own, on_gpu)
    link.accept(call, chunk_tokens=chunk_tokens, buffer_bytes=buffer_bytes, on_gpu=on_gpu)

    # 2. Unpack each chunk while those after it are on their way.
    for first in own.firsts:
        chunk = link.next_chunk(call)
        try:
            own.unpack(first, chunk.buffer, chunk.is_exact, chunk.stamp)
        finally:
            link.release(chunk)
        call.moved += own.count(first)
