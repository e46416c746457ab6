"""An offloaded layer hands out copies of its keys and values. An edit of one must not be lost."""

import copy
from typing import Any

import torch

from ._host_tokens import allocate

_NOTHING = allocate(0, device="cpu")
_REMEDY = "edit the states before `update`, or use a DynamicCache"


def _tensors(given: Any) -> list[Any]:
    if isinstance(given, list | tuple):
        return [tensor for each in given for tensor in _tensors(each)]
    return [given] if isinstance(given, torch.Tensor) else []


def _plain(tensor: Any) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.as_subclass(torch.Tensor)


class ReadOnly(torch.Tensor):
    """A write to it or to a view of it raises. Whatever is computed from it is a plain tensor."""

    @staticmethod
    def of(tensor: Any) -> Any:
        # A tensor that is made in inference mode does not count its writes.
        with torch.inference_mode(False):
            return torch.Tensor._make_subclass(ReadOnly, tensor)

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            own = [each for each in _tensors([*args, *kwargs.values()]) if isinstance(each, cls)]
            before = [(each._version, each.data_ptr()) for each in own]
            result = function(*args, **kwargs)
            if before != [(each._version, each.data_ptr()) for each in own]:
                raise RuntimeError(f"an offloaded layer's keys and values are read-only; {_REMEDY}")
            if function is torch.Tensor.numpy or function is torch.Tensor.__array__:
                result.flags.writeable = False
            memory = {each.untyped_storage().data_ptr() for each in own}

            def guarded(each: Any) -> Any:
                is_plain = type(each) is torch.Tensor and each.layout == torch.strided
                is_view = is_plain and each.untyped_storage().data_ptr() in memory
                return cls.of(each) if is_view else each

            if type(result) in (list, tuple):
                return type(result)(map(guarded, result))
            return guarded(result)

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(_plain(self), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # The memory that it views has unused parts, which may hold anything.
        return _plain(self).clone().__reduce_ex__(protocol)


class Watch:
    """Finds out later whether tensors were written to, without keeping their memory.

    It serves those that `update` returns, for which `ReadOnly` would slow every step.
    """

    def __init__(self, tensors: list[Any]) -> None:
        # A detached tensor shares the count of writes, even once its data has been replaced.
        self._counters = [each.detach() for each in tensors]
        for counter in self._counters:
            counter.data = _NOTHING
        self._versions = [counter._version for counter in self._counters]

    def check(self) -> None:
        if self._versions != [counter._version for counter in self._counters]:
            raise RuntimeError(
                "the keys or values that `update` returned were edited in place, which an "
                f"offloaded layer cannot keep; {_REMEDY}"
            )
