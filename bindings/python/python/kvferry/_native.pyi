from collections.abc import Sequence
from typing import Any, final

from ._types import Arrays, Ids, Pointers, Span

VERSION: str
BLOCK_FORMAT: int

@final
class Buffer:
    @property
    def shape(self) -> tuple[int, int]: ...
    @property
    def __array_interface__(self) -> dict[str, Any]: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...

@final
class Pool:
    def __new__(cls, arrays: Arrays, axes: str, **extents: int) -> Pool: ...
    @staticmethod
    def from_raw(
        ptrs: Pointers,
        axes: str,
        shape: Sequence[int],
        *,
        strides: Sequence[int] | None = None,
        itemsize: int | None = None,
        gpu: int | None = None,
    ) -> Pool: ...
    @staticmethod
    def join(pools: Sequence[Pool]) -> Pool: ...
    @staticmethod
    def like(
        pool: Pool, blocks: int | None = None, codec: str | None = None, buffer: object = None
    ) -> Pool: ...
    def block_bytes(self, codec: str | None = None) -> int: ...
    def used_bytes(self, block: int) -> int: ...
    @property
    def codec(self) -> str | None: ...
    @property
    def dtype(self) -> str | None: ...
    @property
    def gpu(self) -> int | None: ...
    @property
    def buffer(self) -> Buffer: ...
    @property
    def _source(self) -> tuple[tuple[Any, ...], tuple[str, ...], tuple[int, ...], str] | None: ...
    @property
    def shape(self) -> dict[str, int]: ...

@final
class Plan:
    @property
    def route(self) -> str: ...
    @property
    def nbytes(self) -> int: ...
    def run(self, stream: object = None) -> Work: ...
    def run_layer(self, layer: int, stream: object = None) -> None: ...
    def check_ids(self) -> None: ...

@final
class Work:
    @property
    def route(self) -> str: ...
    @property
    def nbytes(self) -> int: ...
    def wait(self) -> None: ...
    def done(self) -> bool: ...
    def elapsed(self) -> float: ...
    def block_stream(self, stream: object = None) -> None: ...
    def wait_layer(self, layer: int, stream: object = None) -> None: ...
    def check_ids(self) -> None: ...
    def _log_as_compiled(self) -> None: ...

def transfer(
    src: Pool,
    dst: Pool,
    src_blocks: Ids,
    dst_blocks: Ids,
    *,
    layers: Span = None,
    src_layers: Span = None,
    dst_layers: Span = None,
    src_heads: Span = None,
    dst_heads: Span = None,
    by_layer: bool = False,
    padding_id: int | None = None,
    in_place: bool = False,
    max_sms: int | None = None,
    route: str = "auto",
    timed: bool = False,
    stream: object = None,
) -> Work: ...
def transfer_tokens(
    src: Pool,
    dst: Pool,
    src_slots: Ids,
    dst_slots: Ids,
    *,
    layers: Span = None,
    src_layers: Span = None,
    dst_layers: Span = None,
    src_heads: Span = None,
    dst_heads: Span = None,
    by_layer: bool = False,
    padding_id: int | None = None,
    in_place: bool = False,
    max_sms: int | None = None,
    route: str = "auto",
    timed: bool = False,
    stream: object = None,
) -> Work: ...
def plan(
    src: Pool,
    dst: Pool,
    src_blocks: Ids,
    dst_blocks: Ids,
    *,
    layers: Span = None,
    src_layers: Span = None,
    dst_layers: Span = None,
    src_heads: Span = None,
    dst_heads: Span = None,
    by_layer: bool = False,
    padding_id: int | None = None,
    in_place: bool = False,
    max_sms: int | None = None,
    route: str = "auto",
    timed: bool = False,
    stream: object = None,
) -> Plan: ...
def plan_tokens(
    src: Pool,
    dst: Pool,
    src_slots: Ids,
    dst_slots: Ids,
    *,
    layers: Span = None,
    src_layers: Span = None,
    dst_layers: Span = None,
    src_heads: Span = None,
    dst_heads: Span = None,
    by_layer: bool = False,
    padding_id: int | None = None,
    in_place: bool = False,
    max_sms: int | None = None,
    route: str = "auto",
    timed: bool = False,
    stream: object = None,
) -> Plan: ...
def copy_raw(
    src_ptrs: Ids,
    dst_ptrs: Ids,
    sizes: Ids | int,
    stream: object = None,
    *,
    max_sms: int | None = None,
    route: str = "auto",
    timed: bool = False,
) -> Work: ...
def reshard_heads(
    kv_heads: int, src_ranks: int, dst_ranks: int
) -> list[tuple[int, int, range, range]]: ...
def set_staging_bytes(nbytes: int | None) -> None: ...
def reserve_staging(gpu: int | None = None) -> None: ...
def load_kernels(gpu: int | None = None) -> None: ...
def release_scratch() -> None: ...
def write(*arguments: Any) -> Work: ...
def attention(arguments: dict[str, Any]) -> Any: ...
def conv2d(arguments: dict[str, Any]) -> Any: ...
def imported(name: str) -> Any: ...
def stop_releasing() -> None: ...
