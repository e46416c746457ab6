"""Has SGLang size its host pools for packed pages, and store and free them as such."""

import functools
import pkgutil
import weakref
from collections.abc import Callable
from typing import Any

from sglang.srt.mem_cache.l2_transfer import L2TransferEngine
from sglang.srt.mem_cache.pool_host.base import HostKVCache
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from .._compatibility import IncompatibleEngine
from .._packing import FORMAT
from . import chosen_codec
from ._packed_pages import POOLS, PackedPages, packed_pages
from ._packed_transfers import PackedTransfers

# `PackedPages` has a method for each of these.
_PAGE_METHODS = """get_size_per_token get_ksize_per_token get_mapping_lengths init_kv_buffer
    _initialize_transfer_views prepare_transfer_indices get_hybrid_pool_buffer
    get_contiguous_buf_infos get_data_page get_dummy_flat_data_page set_from_flat_data_page
    get_page_buffer_meta is_stride_page_aligned""".split()
_packed_pools: "weakref.WeakSet[PackedPages]" = weakref.WeakSet()


def codec_hooks() -> list[tuple[Any, str, Callable[..., Any], Any]]:
    """SGLang only logs a hook that it cannot apply, so each target is checked here."""
    hooks: list[tuple[Any, str, Callable[..., Any], Any]] = [
        (HostKVCache, "__init__", _size, HookType.AROUND),
        (HostKVCache, "free", _free, HookType.BEFORE),
        (HostKVCache, "clear", _clear, HookType.BEFORE),
        (L2TransferEngine, "submit_device_to_host", _confirm_when_asked, HookType.AFTER),
    ]
    for name in _PAGE_METHODS:
        # With no owner, the check below names the method.
        owners = [owner for owner in (HostKVCache, *POOLS) if name in vars(owner)] or [HostKVCache]
        hooks += [(owner, name, _if_packed(name), HookType.AROUND) for owner in owners]
    for owner, name, *_ in hooks:
        if not hasattr(owner, name):
            raise IncompatibleEngine("sglang", f"{owner.__name__}.{name} is missing")
    return hooks


@functools.cache
def _hook_controller() -> None:
    """The controller imports much of SGLang, which must not happen before it has its settings."""
    plain = "sglang.srt.managers.cache_controller"
    hybrid = "sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller"
    hooks: list[tuple[str, Callable[..., Any], Any]] = [
        (f"{plain}.storage_model_name", _storage_name, HookType.AFTER),
        (f"{plain}.HiCacheController._page_backup", _store, HookType.AROUND),
        (f"{hybrid}.HybridCacheController._page_backup", _store, HookType.AROUND),
    ]
    for target, hook, kind in hooks:
        before = pkgutil.resolve_name(target)
        HookRegistry.register(target, hook, kind)
        HookRegistry.apply_hooks()
        if pkgutil.resolve_name(target) is before:
            raise IncompatibleEngine("sglang", f"another plug-in has already hooked {target}")


def _if_packed(name: str) -> Callable[..., Any]:
    def method(original: Callable[..., Any], pool: Any, *arguments: Any, **keywords: Any) -> Any:
        if packed := packed_pages(pool):
            return getattr(packed, name)(*arguments, **keywords)
        return original(pool, *arguments, **keywords)

    return method


def _size(original: Callable[..., None], pool: Any, **arguments: Any) -> None:
    packed = None
    if codec := chosen_codec():
        _hook_controller()
        packed = PackedPages.of(pool, codec, arguments) if isinstance(pool, POOLS) else None
    if packed:
        pool._kvferry_pages = packed
        _packed_pools.add(packed)
        # The ratio is of tokens, and is raised so that it asks for the same memory as without a
        # codec.
        arguments["size_per_token"] = packed.get_size_per_token()
        arguments["host_to_device_ratio"] *= packed.gain
    original(pool, **arguments)


def _free(pool: Any, indices: Any) -> None:
    if packed := packed_pages(pool):
        packed.drop_overflows(indices)


def _clear(pool: Any) -> None:
    if packed := packed_pages(pool):
        packed.overflows.clear()


def _storage_name(name: str, *_arguments: Any, **_keywords: Any) -> str:
    """Servers that differ in codec must not find each other's pages."""
    return f"{name}-kvferry{FORMAT}-{codec}" if (codec := chosen_codec()) else name


def _store(original: Callable[[Any, Any], None], controller: Any, operation: Any) -> None:
    """Pages that did not shrink are longer than a row, so their write fails as any other may."""
    parts = [operation, *(getattr(operation, "pool_transfers", None) or ())]
    indices = [part.host_indices for part in parts if part.host_indices is not None]
    pools = [packed for packed in _packed_pools if packed.overflows]
    if not any(page in p.overflows for p in pools for each in indices for page in p.pages_of(each)):
        original(controller, operation)


def _confirm_when_asked(
    completion: Any, _: Any, transfers: list[Any], *_rest: Any, **_keywords: Any
) -> None:
    """SGLang reuses a backup's pages once its event has ended, so the event checks their fit."""
    backups = []
    for transfer in transfers:
        if isinstance(own := getattr(transfer.host_pool, "_kvferry", None), PackedTransfers):
            backups += [(own, each) for each in own.unconfirmed]
            own.unconfirmed.clear()
    if not backups:
        return
    # A weak reference would avoid a cycle, but PyTorch 2.11 leaves those to its events dangling.
    event = completion.finish_event
    own_query, own_synchronize = event.query, event.synchronize

    def synchronize(*_stream: Any, **_keywords: Any) -> None:
        own_synchronize()
        while backups:
            own, backup = backups.pop()
            own.confirm(*backup)
        for name in ("query", "synchronize", "wait"):
            vars(event).pop(name, None)

    def query() -> bool:
        if is_done := bool(own_query()):
            synchronize()
        return is_done

    event.query, event.synchronize, event.wait = query, synchronize, synchronize
