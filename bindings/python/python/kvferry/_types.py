"""The types of arguments."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeAlias


class Array(Protocol):
    def __dlpack__(self) -> Any: ...


Arrays: TypeAlias = "Array | Sequence[Arrays] | Mapping[Any, Arrays]"
Ids: TypeAlias = Sequence[int] | Array
Span: TypeAlias = range | int | None
Pointers: TypeAlias = "int | Sequence[Pointers]"
