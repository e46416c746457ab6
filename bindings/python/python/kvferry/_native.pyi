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
def attention(
    q: _Array,
    k: _Array,
    v: _Array,
    mask: _Array | None = None,
    causal: bool = False,
    scale: float | None = None,
    *,
    window: tuple[int, int] | None = None,
    top_left: bool = False,
    cu_seqlens_q: _Ids | None = None,
    cu_seqlens_k: _Ids | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    key_lengths: _Ids | None = None,
    block_table: Sequence[Sequence[int]] | _Array | None = None,
    out: _Array | None = None,
    return_lse: bool = False,
    portable: bool = False,
    explain: bool = False,
) -> Any: ...
def conv2d(
    x: _Array,
    w: _Array,
    bias: _Array | None = None,
    stride: int | tuple[int, int] = 1,
    padding: int | tuple[int, int] = 0,
    dilation: int | tuple[int, int] = 1,
    out_dtype: object = None,
    *,
    relu: bool = False,
    out: _Array | None = None,
    portable: bool = False,
    explain: bool = False,
) -> Any: ...
