"""Puts kvferry in place of the two transfer methods of SGLang's MHA and MLA host pools."""

import logging
from collections.abc import Callable
from typing import Any

from sglang.srt.mem_cache.pool_host.base import HostKVCache
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from .._compatibility import IncompatibleEngine, check_parameters
from . import chosen_codec
from ._codec_hooks import codec_hooks
from ._packed_pages import POOLS, packed_pages
from ._packed_transfers import PackedTransfers
from ._transfers import Transfers

_LOAD, _BACKUP = "load_to_device_per_layer", "backup_from_device_all_layer"
_logger = logging.getLogger(__package__)


def add_hooks() -> None:
    hooks: list[tuple[Any, str, Callable[..., Any], Any]] = [
        (MHATokenToKVPoolHost, "__init__", _attach(Transfers.of_mha), HookType.AFTER),
        (MLATokenToKVPoolHost, "__init__", _attach(Transfers.of_mla), HookType.AFTER),
        (HostKVCache, "destroy", _destroy, HookType.AROUND),
    ]
    indices = "self, device_pool, host_indices, device_indices"
    for owner in POOLS:
        check_parameters("sglang", owner, _LOAD, f"{indices}, layer_id, io_backend, is_draft")
        check_parameters("sglang", owner, _BACKUP, f"{indices}, io_backend")
        hooks += [
            (owner, _LOAD, _load, HookType.AROUND),
            (owner, _BACKUP, _backup, HookType.AROUND),
        ]
    check_parameters("sglang", HostKVCache, "destroy", "self")
    if chosen_codec():
        hooks += codec_hooks()
    for owner, name, hook, kind in hooks:
        HookRegistry.register(f"{owner.__module__}.{owner.__name__}.{name}", hook, kind)


def _attach(make: Callable[[Any], Transfers | None]) -> Callable[..., None]:
    def after_init(_: None, pool: Any, *_arguments: Any, **_keywords: Any) -> None:
        packed = packed_pages(pool)
        try:
            has_layers = getattr(pool, "device_kv_buffers", pool.kv_buffer is not None)
            pool._kvferry = PackedTransfers(pool, packed) if packed and has_layers else make(pool)
        except AttributeError as error:
            raise IncompatibleEngine("sglang", f"a host pool has no {error.name}") from error
        if pool._kvferry is not None:
            _logger.info(
                "kvferry: codec %s, the %s host pool holds %s tokens",
                *(packed.codec if packed else "none", pool.pool_label, f"{pool.logical_size:,}"),
            )

    return after_init


def _destroy(original: Callable[[Any], None], pool: Any) -> None:
    transfers, pool._kvferry = getattr(pool, "_kvferry", None), None
    try:
        if transfers is not None:
            transfers.finish()
    finally:
        original(pool)


def _load(
    original: Callable[..., None],
    pool: Any,
    device_pool: Any,
    host_indices: Any,
    device_indices: Any,
    layer_id: int,
    io_backend: str,
    *,
    is_draft: bool = False,
) -> None:
    if pool._kvferry is None:
        original(
            pool, device_pool, host_indices, device_indices, layer_id, io_backend, is_draft=is_draft
        )
    else:
        pool._kvferry.load(host_indices, device_indices, layer_id, is_draft)


def _backup(
    original: Callable[..., None],
    pool: Any,
    device_pool: Any,
    host_indices: Any,
    device_indices: Any,
    io_backend: str,
) -> None:
    if pool._kvferry is None:
        original(pool, device_pool, host_indices, device_indices, io_backend)
    else:
        pool._kvferry.backup(host_indices, device_indices)
