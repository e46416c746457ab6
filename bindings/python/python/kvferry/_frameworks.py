"""What kvferry knows of PyTorch, CuPy and NumPy. It uses one only if the caller has imported it."""

import math
import mmap
from typing import Any

from ._errors import RangeError
from ._native import imported

_MAX_IDS = 1 << 28
_DLPACK_ON_GPU = (2, 13)  # CUDA and managed memory
_DLPACK_NO_SYNC = -1
_DLPACK_LEGACY_STREAM = 1
_USER_DEFINED_DTYPE = 2


def is_torch(array: Any) -> bool:
    torch = imported("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def is_cupy(array: Any) -> bool:
    cupy = imported("cupy")
    return cupy is not None and isinstance(array, cupy.ndarray)


def type_name(array: Any) -> str | None:
    """Such as "bfloat16", whichever framework has the array."""
    dtype = getattr(array, "dtype", None)
    return None if dtype is None else str(dtype).removeprefix("torch.")


def export(array: Any) -> tuple[Any, str]:
    """A DLPack capsule of anything but PyTorch's, and the name of its library.

    The capsule is None if `array` is no array. The host waits for no stream.
    """
    numpy, jax, stream, library = imported("numpy"), imported("jax"), None, ""
    if numpy is not None and isinstance(array, numpy.ndarray):
        # NumPy will not export the bf16 and FP8 that ml_dtypes adds to it.
        if array.dtype.isbuiltin == _USER_DEFINED_DTYPE:
            array = array.view(f"u{array.itemsize}")
    elif not hasattr(array, "__dlpack__"):
        return None, library
    elif is_cupy(array):
        stream, library = _DLPACK_NO_SYNC, "cupy"
    else:
        library = "jax" if jax is not None and isinstance(array, jax.Array) else ""
        # Not every library takes the value for no stream.
        stream = _DLPACK_LEGACY_STREAM if array.__dlpack_device__()[0] in _DLPACK_ON_GPU else None
    return _capsule(array, stream), library


def order(array: Any, stream: int) -> None:
    """Has the library of `array` hold `stream` back until the array has been produced."""
    _capsule(array, stream or _DLPACK_LEGACY_STREAM)


def _capsule(array: Any, stream: int | None) -> Any:
    try:
        try:
            return array.__dlpack__(stream=stream, max_version=(1, 0))
        except TypeError:
            return array.__dlpack__(stream=stream)
    except BufferError as error:
        raise TypeError(f"the array cannot be shared through DLPack: {error}") from error


def empty(like: Any, shape: list[int], dtype: Any, channels_last: bool) -> Any:
    """A new CuPy array beside `like`. `dtype` is a type, its name, or None for that of `like`."""
    if not is_cupy(like):
        raise TypeError(
            f"an array is of type {type(like).__name__}, but must be PyTorch's or CuPy's"
        )
    shape = [shape[0], *shape[2:], shape[1]] if channels_last else shape
    with like.device:
        array = imported("cupy").empty(shape, like.dtype if dtype is None else dtype)
    return array.transpose(0, 3, 1, 2) if channels_last else array


def is_channels_last(array: Any) -> bool:
    """As in PyTorch, an array of one pixel is not, and even a lone channel's stride counts."""
    try:
        _, _, height, width = array.shape
        is_inside = (
            array.stride(1) == 1 if hasattr(array, "stride") else array.strides[1] == array.itemsize
        )
    except (AttributeError, ValueError):
        return False
    return bool(is_inside and height * width != 1)


def host_bytes(count: int) -> mmap.mmap:
    """Zeros on pages of their own, which can be registered later."""
    try:
        return mmap.mmap(-1, max(count, 1), mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"{count} bytes of host memory cannot be had: {error}") from error


def table(name: str, given: Any) -> tuple[Any, list[int]]:
    """The entries of a table in one row, and its shape."""
    if len(getattr(given, "shape", ())) > 0:
        _check_count(name, math.prod(given.shape))
        # Unlike reshape, this copies a column, whose entries are not adjacent.
        flat = given.contiguous().view(-1) if is_torch(given) else given.ravel()
        return flat, list(given.shape)
    if not isinstance(given, list | tuple | range):
        raise TypeError(f"{name} is of type {type(given).__name__}, but must be a list or an array")
    _check_count(name, len(given))
    rows: list[Any] = list(given)
    if not rows or not isinstance(rows[0], list | tuple):
        return rows, [len(rows)]
    _check_count(name, len(rows) * len(rows[0]))
    if any(len(row) != len(rows[0]) for row in rows):
        raise ValueError(f"the rows of {name} differ in length; pad them with -1")
    return [entry for row in rows for entry in row], [len(rows), len(rows[0])]


def _check_count(name: str, count: int) -> None:
    if count > _MAX_IDS:
        raise RangeError(f"{name} has {count} entries, but must have at most {_MAX_IDS}")
