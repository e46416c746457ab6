"""The backups and loads of a host pool whose pages are packed."""

import contextlib
import logging
from typing import Any

import torch
from sglang.srt.mem_cache.device_pool_info import KVBufferLayout

import kvferry

from .._packing import load_codec_kernels, pool_in_rows
from ._packed_pages import PackedPages
from ._transfers import PADDING_SLOT, Transfers

_logger = logging.getLogger(__package__)


def _paged(layer: Any, page_size: int, is_head_first: bool) -> Any:
    """As [page, token, head, dim]."""
    if is_head_first:
        return layer.transpose(1, 2)
    return layer[: len(layer) // page_size * page_size].unflatten(0, (-1, page_size))


def _device_pool(pool: Any, elements: list[Any]) -> kvferry.Pool:
    size = pool.page_size
    if hasattr(pool, "device_kv_buffers"):
        latents = (each.view(-1, 1, pool.kv_cache_dim) for each in pool.device_kv_buffers)
        layers = [[_paged(latent, size, False)] for latent in latents]
        # A rank may own fewer of the target's layers than its host pool has room for.
        elements = elements[: len(pool._target_layer_indices)] + elements[pool.target_layer_num :]
    else:
        layers = [
            [_paged(half, size, info.buffers.layout == KVBufferLayout.HND) for half in halves]
            for info in pool._buffer_infos
            for halves in zip(info.buffers.k, info.buffers.v, strict=True)
        ]
    # A draft's pool and its target's may differ in size.
    pages = min(len(half) for halves in layers for half in halves)
    typed = [
        [half[:pages].view(element) for half in halves]
        for halves, element in zip(layers, elements, strict=True)
    ]
    return kvferry.Pool(typed, "layer kv | block token head dim")


class PackedTransfers(Transfers):
    """A backup cannot fail in SGLang, so a page that lossless does not shrink is kept unpacked.

    It fills its row, and the rest goes to memory of its own until the page is freed.
    """

    def __init__(self, pool: Any, packed: PackedPages) -> None:
        device, codec = _device_pool(pool, packed.elements), packed.codec
        host = pool_in_rows(device, codec, packed.rows)
        if hasattr(pool, "device_kv_buffers"):
            layers, targets = pool._buffer_index_by_layer, pool._target_layer_indices
        else:
            layers, targets = {i: i for i in range(pool.layer_num)}, range(pool.target_layer_num)
        super().__init__(pool, device, host, {key: (i, i) for key, i in layers.items()}, targets)
        self._packed, self._has_warned = packed, False
        # Each backup that may hold such a page, with its pages on the GPU and on the host.
        self.unconfirmed: list[tuple[kvferry.Work, Any, Any]] = []
        if self._gpu is not None:
            with contextlib.suppress(MemoryError):
                kvferry.reserve_staging(self._gpu)
            load_codec_kernels(device, codec)

    def finish(self) -> None:
        self._packed.overflows.clear()
        super().finish()

    def _pages(self, indices: Any) -> Any:
        slots = self._own_slots(indices).cpu()
        if len(slots) % self._page_size:
            raise ValueError(f"there are {len(slots)} indices, but a codec needs whole pages")
        slots = slots.view(-1, self._page_size)
        pages = slots[:, 0] // self._page_size
        is_whole = (slots == pages[:, None] * self._page_size + torch.arange(self._page_size)).all(
            1
        )
        if not (is_whole | (slots == PADDING_SLOT).all(1)).all():
            first, *_, last = slots[~is_whole][0].tolist()
            raise ValueError(
                f"a page's indices go from {first} to {last}, but a codec needs whole pages"
            )
        return pages

    def backup(self, host_indices: Any, device_indices: Any) -> None:
        self._raise_faults()
        on_device, on_host = self._pages(device_indices), self._pages(host_indices)
        self._packed.drop_overflows(host_indices)
        if (work := self._pack(on_device, on_host)) is None:
            self._keep_unpacked(on_device, on_host)
        elif self._packed.codec == "lossless":
            self.unconfirmed.append((work, on_device, on_host))

    def _pack(self, on_device: Any, on_host: Any) -> kvferry.Work | None:
        """None if it is already known that a page did not fit."""
        try:
            work = kvferry.transfer(self._device, self._host, on_device, on_host)
            # Once asked, a work keeps its fault to itself.
            work.done()
        except kvferry.DoesNotFit:
            return None
        return work

    def confirm(self, work: kvferry.Work, on_device: Any, on_host: Any) -> None:
        """Waits for a backup. Its pages must not be reused on the GPU until this has returned."""
        try:
            work.wait()
        except kvferry.DoesNotFit:
            self._keep_unpacked(on_device, on_host)

    def _keep_unpacked(self, on_device: Any, on_host: Any) -> None:
        if not self._has_warned:
            _logger.warning("kvferry: some KV does not shrink as lossless, and is kept unpacked")
        self._has_warned = True
        scratch, row_bytes = kvferry.Pool.like(self._device, 1), self._packed.row_bytes
        whole = torch.from_dlpack(scratch.buffer)[0]
        # A fault names only one page, so each is tried alone.
        for source, page in zip(on_device.tolist(), on_host.tolist(), strict=True):
            try:
                kvferry.transfer(self._device, self._host, [source], [page]).wait()
            except kvferry.DoesNotFit:
                kvferry.transfer(self._device, scratch, [source], [0]).wait()
                self._packed.rows[page, : len(whole)] = whole[:row_bytes]
                self._packed.overflows[page] = whole[row_bytes:].clone()

    def _plan_loads(self, host_indices: Any, device_indices: Any, _: int) -> list[kvferry.Plan]:
        on_device, on_host = self._pages(device_indices), self._pages(host_indices)
        overflows, sources = self._packed.overflows, [(self._host, on_host, on_device)]
        if overflows and (is_unpacked := torch.isin(on_host, torch.tensor(list(overflows)))).any():
            pages = on_host[is_unpacked].tolist()
            scratch = kvferry.Pool.like(self._device, len(pages))
            for whole, page in zip(torch.from_dlpack(scratch.buffer), pages, strict=True):
                whole[:] = torch.cat([self._packed.rows[page], overflows[page]])[: len(whole)]
            sources = [
                (self._host, on_host[~is_unpacked], on_device[~is_unpacked]),
                (scratch, torch.arange(len(pages)), on_device[is_unpacked]),
            ]
        return [
            kvferry.plan(host, self._device, *ids, by_layer=True, padding_id=PADDING_SLOT)
            for host, *ids in sources
        ]
