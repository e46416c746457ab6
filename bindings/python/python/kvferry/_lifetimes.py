"""How long arrays must live, and what they must be told.

PyTorch frees GPU memory in stream order, so telling it of our stream is enough: the tensor is then
lent. To hold it until the GPU is done would keep a whole forward pass of activations alive. All
other memory is held.
"""

import ctypes
import functools
import warnings
from typing import Any

from ._frameworks import is_torch
from ._native import imported

_GETTERS = ("aoti_torch_get_data_ptr", "aoti_torch_get_storage_size")
_BUMP_VERSION = "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE"


def _can_be_lent(array: Any) -> bool:
    # Memory that PyTorch only wraps, from DLPack or another process, is not resizable.
    return is_torch(array) and bool(array.is_cuda and array.untyped_storage().resizable())


@functools.cache
def _spend_the_allocators_warning(gpu: int) -> None:
    """cudaMallocAsync warns once if told of a tensor's own stream, which we cannot know."""
    torch = imported("torch")
    if torch.cuda.get_allocator_backend() == "cudaMallocAsync":
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.empty(1, device=f"cuda:{gpu}").record_stream(torch.cuda.current_stream(gpu))


@functools.lru_cache(maxsize=256)
def _current_stream(_handle: int, gpu: int) -> Any:
    """Remembered by its handle, because PyTorch takes microseconds to build the object."""
    _spend_the_allocators_warning(gpu)
    return imported("torch").cuda.current_stream(gpu)


def stream_to_lend_to(stream: Any, handle: int, gpu: int) -> Any:
    """None unless it is PyTorch's own: PyTorch would use any other after it has been destroyed."""
    if stream is None:
        return _current_stream(handle, gpu)
    if not isinstance(stream, imported("torch").cuda.Stream):
        return None
    _spend_the_allocators_warning(gpu)
    return stream


def mark_written(tensors: list[Any]) -> None:
    """Makes autograd refuse a backward pass that saved what has been overwritten."""
    imported("torch").autograd.graph.increment_version(tensors)


@functools.cache
def _address_of(function: str) -> int:
    """Of a function of PyTorch's, or 0. Through Python, 80 layers take longer than a transfer."""
    found = getattr(ctypes.CDLL(imported("torch")._C.__file__), function, 0)
    return ctypes.cast(found, ctypes.c_void_p).value or 0


class Watched:
    """What the native module's guard needs to know of some named arrays."""

    def __init__(self, arrays: list[tuple[str, Any]]) -> None:
        tensors = [(name, array) for name, array in arrays if is_torch(array)]
        by_storage = {array.untyped_storage()._cdata: (name, array) for name, array in tensors}
        self.names = [name for name, _ in by_storage.values()]
        # These keep the storage that the tensors have now.
        self.tensors = [array.detach() for _, array in by_storage.values()]
        self.getters = [_address_of(name) for name in _GETTERS if tensors]
        if 0 in self.getters:
            raise RuntimeError(f"PyTorch lacks one of {_GETTERS}; it must be 2.5 or later")
        # This one is no part of the stable interface, so `mark_written` stands in without it.
        self.bump_version = _address_of(_BUMP_VERSION) if tensors else 0
        # Views share their base's version, and inference tensors have none.
        bases = [array if array._base is None else array._base for _, array in tensors]
        self.versioned = list({id(t): t.detach() for t in bases if not t.is_inference()}.values())
        self.can_be_lent = all(_can_be_lent(array) for _, array in arrays)

        ndarray = getattr(imported("numpy"), "ndarray", ())
        owners = {}
        for name, array in arrays:
            # A proxy can fool `isinstance`, and the guard reads the array's C fields.
            if issubclass(type(array), ndarray):
                while issubclass(type(array.base), ndarray):
                    array = array.base
                owners[id(array)] = (name, array)
        self.names += [name for name, _ in owners.values()]
        self.numpy_arrays = [array for _, array in owners.values()]

    def is_temporary(self) -> bool:
        return self.can_be_lent and bool(imported("torch").cuda.is_current_stream_capturing())
