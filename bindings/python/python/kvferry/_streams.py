"""The streams of PyTorch and CuPy, and raw handles."""

import contextlib
from collections.abc import Callable
from typing import Any

from ._frameworks import is_cupy, is_torch
from ._native import imported

_LEGACY_STREAM = 0
_PER_THREAD_STREAM = 2
# Gives PyTorch's current stream on a GPU, once PyTorch has started CUDA.
_torch_stream: Callable[[int], int] | None = None


def handle(stream: Any, gpu: int, for_cupy: bool) -> int:
    """The handle of `stream` or, for None, of the current stream on `gpu`."""
    if stream is None:
        if _torch_stream and not for_cupy:
            return _torch_stream(gpu)
        return _current_stream(gpu, for_cupy)
    if isinstance(stream, int) and 0 <= stream < 1 << 64:
        return stream
    if hasattr(stream, "cuda_stream"):
        raw, owner = stream.cuda_stream, getattr(stream, "device_index", gpu)
    elif hasattr(stream, "ptr"):
        raw, owner = stream.ptr, getattr(stream, "device_id", gpu)
    elif hasattr(stream, "__cuda_stream__"):
        raw, owner = stream.__cuda_stream__()[1], gpu
    else:
        raise TypeError(f"stream is {stream!r}, but must be a CUDA stream or its handle")
    if owner not in (gpu, -1):
        raise ValueError(f"stream is on GPU {owner}, but must be on GPU {gpu} with the arrays")
    return int(raw)


def _current_stream(gpu: int, for_cupy: bool) -> int:
    global _torch_stream
    if for_cupy:
        return int(imported("cupy").cuda.get_current_stream(gpu).ptr)
    torch = imported("torch")
    if torch is None or not torch.cuda.is_initialized():
        return _LEGACY_STREAM
    # The public call builds a Stream object, which takes longer than the rest of a transfer.
    _torch_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    return int(torch.cuda.current_stream(gpu).cuda_stream)


def gpu_of(stream: Any) -> tuple[int | None, int]:
    """The GPU of `stream` or else PyTorch's current one; or None, and a handle that knows it."""
    gpu = getattr(stream, "device_index", getattr(stream, "device_id", -1))
    if gpu != -1:
        return int(gpu), _LEGACY_STREAM
    raw, torch = _LEGACY_STREAM if stream is None else handle(stream, -1, False), imported("torch")
    if raw <= _PER_THREAD_STREAM and torch is not None and torch.cuda.is_initialized():
        return int(torch.cuda.current_device()), raw
    return None, raw


def made_current(stream: Any, array: Any) -> Any:
    """A context in which the framework of `array` allocates and copies on `stream`."""
    if is_torch(array) and array.is_cuda:
        cuda, raw = imported("torch").cuda, handle(stream, array.device.index, False)
        if isinstance(stream, cuda.Stream):
            return cuda.stream(stream)
        if raw == _LEGACY_STREAM:
            return cuda.stream(cuda.default_stream(array.device))
        return cuda.stream(cuda.ExternalStream(raw, array.device))
    if is_cupy(array):
        raw = handle(stream, array.device.id, True)
        return imported("cupy").cuda.ExternalStream(raw, array.device.id)
    return contextlib.nullcontext()
