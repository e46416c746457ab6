"""What kvferry knows of PyTorch, CuPy and NumPy. It uses one only if the caller has imported it."""

import sys
from typing import Any

_LEGACY_STREAM = 0
_DLPACK_ON_GPU = (2, 13)  # CUDA and managed memory
_DLPACK_NO_SYNC = -1
_USER_DEFINED_DTYPE = 2


def _is_torch(array: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def is_cupy(array: Any) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(array, cupy.ndarray)


def export(array: Any) -> Any:
    """A DLPack capsule, or None if `array` is no array. No stream is made to wait."""
    if _is_torch(array):
        # Unlike __dlpack__, this takes parameters, and tensors on a GPU that is not current.
        try:
            return sys.modules["torch"].utils.dlpack.to_dlpack(array)
        except (BufferError, RuntimeError) as error:
            raise TypeError(f"the tensor cannot be shared through DLPack: {error}") from error
    numpy, stream = sys.modules.get("numpy"), None
    if numpy is not None and isinstance(array, numpy.ndarray):
        # NumPy will not export the bf16 and FP8 that ml_dtypes adds to it.
        if array.dtype.isbuiltin == _USER_DEFINED_DTYPE:
            array = array.view(f"u{array.itemsize}")
    elif not hasattr(array, "__dlpack__"):
        return None
    elif array.__dlpack_device__()[0] in _DLPACK_ON_GPU:
        stream = _DLPACK_NO_SYNC
    try:
        try:
            return array.__dlpack__(stream=stream, max_version=(1, 0))
        except TypeError:
            return array.__dlpack__(stream=stream)
    except BufferError as error:
        raise TypeError(f"the array cannot be shared through DLPack: {error}") from error


def empty(like: Any, shape: list[int], dtype: Any, channels_last: bool) -> Any:
    """A new array beside `like`. `dtype` is a type, its name, or None for that of `like`."""
    dtype = like.dtype if dtype is None else dtype
    shape = [shape[0], *shape[2:], shape[1]] if channels_last else shape
    if _is_torch(like):
        dtype = getattr(sys.modules["torch"], dtype, dtype) if isinstance(dtype, str) else dtype
        tensor = like.new_empty(shape, dtype=dtype)
        return tensor.permute(0, 3, 1, 2) if channels_last else tensor
    if not is_cupy(like):
        raise TypeError(
            f"an array is of type {type(like).__name__}, but must be PyTorch's or CuPy's"
        )
    with like.device:
        array = sys.modules["cupy"].empty(shape, dtype)
    return array.transpose(0, 3, 1, 2) if channels_last else array


def table(name: str, given: Any) -> tuple[Any, list[int]]:
    """The entries of a table in one row, and its shape."""
    if len(getattr(given, "shape", ())) > 0:
        return given.reshape(-1), list(given.shape)
    if not isinstance(given, list | tuple | range):
        raise TypeError(f"{name} is of type {type(given).__name__}, but must be a list or an array")
    rows: list[Any] = list(given)
    if not rows or not isinstance(rows[0], list | tuple):
        return rows, [len(rows)]
    if any(len(row) != len(rows[0]) for row in rows):
        raise ValueError(f"the rows of {name} differ in length; pad them with -1")
    return [entry for row in rows for entry in row], [len(rows), len(rows[0])]


def stream_handle(stream: Any, gpu: int, for_cupy: bool) -> int:
    """The handle of `stream` or, for None, of the current stream on `gpu`."""
    if stream is None:
        return _current_stream(gpu, for_cupy)
    if isinstance(stream, int) and 0 <= stream < 1 << 64:
        return stream
    if hasattr(stream, "cuda_stream"):
        handle, owner = stream.cuda_stream, getattr(stream, "device_index", gpu)
    elif hasattr(stream, "ptr"):
        handle, owner = stream.ptr, getattr(stream, "device_id", gpu)
    elif hasattr(stream, "__cuda_stream__"):
        handle, owner = stream.__cuda_stream__()[1], gpu
    else:
        raise TypeError(f"stream is {stream!r}, but must be a CUDA stream or its handle")
    if owner not in (gpu, -1):
        raise ValueError(f"stream is on GPU {owner}, but must be on GPU {gpu} with the arrays")
    return int(handle)


def _current_stream(gpu: int, for_cupy: bool) -> int:
    if for_cupy:
        return int(sys.modules["cupy"].cuda.get_current_stream(gpu).ptr)
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return _LEGACY_STREAM
    # The public call builds a Stream object, which takes longer than the rest of a transfer.
    fast = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    return int(fast(gpu) if fast else torch.cuda.current_stream(gpu).cuda_stream)
