from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias, final, type_check_only

@type_check_only
class _Array(Protocol):
    def __dlpack__(self) -> Any: ...

_Arrays: TypeAlias = _Array | Sequence[_Arrays]
_Ids: TypeAlias = Sequence[int] | _Array

VERSION: str

@final
class Pool:
    def __new__(cls, arrays: _Arrays, axes: str) -> Pool: ...
    @property
    def shape(self) -> dict[str, int]: ...

@final
class Work:
    @property
    def route(self) -> str: ...
    @property
    def nbytes(self) -> int: ...
    def wait(self) -> None: ...
    def check_ids(self) -> None: ...

def transfer(
    src: Pool,
    dst: Pool,
    src_blocks: _Ids,
    dst_blocks: _Ids,
    *,
    layers: range | None = None,
    src_layers: range | None = None,
    dst_layers: range | None = None,
    src_heads: range | None = None,
    dst_heads: range | None = None,
    max_sms: int | None = None,
    route: str = "auto",
    stream: object = None,
) -> Work: ...
def transfer_tokens(
    src: Pool,
    dst: Pool,
    src_slots: _Ids,
    dst_slots: _Ids,
    *,
    layers: range | None = None,
    src_layers: range | None = None,
    dst_layers: range | None = None,
    src_heads: range | None = None,
    dst_heads: range | None = None,
    max_sms: int | None = None,
    route: str = "auto",
    stream: object = None,
) -> Work: ...
def reshard_heads(
    kv_heads: int, src_ranks: int, dst_ranks: int
) -> list[tuple[int, int, range, range]]: ...
