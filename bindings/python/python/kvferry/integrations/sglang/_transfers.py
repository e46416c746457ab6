"""The backups and loads of one of SGLang's host pools."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from sglang.srt.layers.dcp.layout import maybe_dcp_kernel_indices

import kvferry

from .._compatibility import IncompatibleEngine

_DEVICE_AXES = "(block token) head dim"
# Of K, of V, or of MLA's latent.
_HOST_AXES = {
    "layer_first": "layer (block token) head dim",
    "page_first": "(block token) layer head dim",
    "page_first_direct": "block layer token head dim",
    "page_head": "block head token layer dim",
}
_MLA_HOST_AXES = _HOST_AXES | {"page_unified": "block layer token dim"}
# Layers of this size take turns on two streams, so that one starts while the last one ends. Shorter
# ones wait for the host, and in longer ones the gap does not show. Both streams wait for what came
# before the first layer; between layers SGLang queues only events and other pools' loads.
_OVERLAPPED_LAYER_BYTES = range(1 << 20, 4 << 20)
# SGLang gives this slot of the GPU to no request, and turns every id that has no page into it.
PADDING_SLOT = 0


class _Span(NamedTuple):
    """Layers that are consecutive on both sides."""

    device: range
    host: range


@dataclass
class _Load:
    """SGLang asks for each layer in turn with the same indices, so those are planned once."""

    host_indices: Any
    device_indices: Any
    plans: list[kvferry.Plan]
    stream: Any
    overlaps: bool
    last_layer: int = -1


def _host_axes(known: dict[str, str], layout: str) -> str:
    if layout not in known:
        raise IncompatibleEngine("sglang", f"a host pool has the unknown layout {layout!r}")
    return known[layout]


def _shared_pages(layers: Any, heads: int, dim: int, page_size: int) -> list[Any]:
    """The whole pages that every layer has. A draft's pool and its target's may differ in size."""
    rows = [layer.view(-1, heads, dim) for layer in layers]
    slots = min(map(len, rows)) // page_size * page_size
    return [each[:slots] for each in rows]


class Transfers:
    def __init__(
        self,
        pool: Any,
        device: kvferry.Pool,
        host: kvferry.Pool,
        layers: dict[int, tuple[int, int]],
        target_layers: Any,
    ) -> None:
        """`layers` gives the device's and the host's layer for each of SGLang's layer ids."""
        self._device, self._host, self._target_layers = device, host, frozenset(target_layers)
        self._page_size, self._dcp = pool.page_size, (pool.dcp_size, pool.dcp_rank)
        self._backs_up_pages = pool.layout == "page_unified"
        self._spans: list[_Span] = []
        self._layers: dict[int, tuple[int, int]] = {}
        for layer_id, (on_device, on_host) in layers.items():
            span = _Span(range(on_device, on_device + 1), range(on_host, on_host + 1))
            if self._spans and [side.stop for side in self._spans[-1]] == [on_device, on_host]:
                span = _Span(*(range(side.start, side.stop + 1) for side in self._spans.pop()))
            self._spans.append(span)
            self._layers[layer_id] = len(self._spans) - 1, on_device
        self._loads: dict[tuple[int, bool], _Load] = {}
        # For each backup, and each load that another has replaced: `done` and `check_ids`.
        self._unchecked: deque[tuple[Callable[[], bool], Callable[[], None]]] = deque()
        self._runtime = torch.get_device_module(pool._transfer_device)
        self._gpu, self._streams = pool._transfer_device.index, []
        if pool._transfer_device.type == "cuda":
            kvferry.load_kernels(self._gpu)
            self._streams = [torch.cuda.Stream(self._gpu) for _ in range(2)]
            self._event = torch.Event(pool._transfer_device)

    @classmethod
    def of_mha(cls, pool: Any) -> "Transfers | None":
        """None for a pipeline stage that has no such layer."""
        if not pool.layer_num:
            return None
        keys = _shared_pages(pool.device_k_buffers, pool.head_num, pool.head_dim, pool.page_size)
        values = _shared_pages(
            pool.device_v_buffers, pool.head_num, pool.v_head_dim, pool.page_size
        )
        device = kvferry.Pool([keys, values], f"kv layer | {_DEVICE_AXES}", token=pool.page_size)
        if pool.layout == "page_unified":
            host = kvferry.Pool(pool.kv_buffer, kvferry.order.SGLANG_PAGE_UNIFIED)
        else:
            axes = f"kv | {_host_axes(_HOST_AXES, pool.layout)}"
            host = kvferry.Pool(list(pool.kv_buffer), axes, token=pool.page_size)
        layers = {layer: (layer, layer) for layer in range(pool.layer_num)}
        return cls(pool, device, host, layers, range(pool.target_layer_num))

    @classmethod
    def of_mla(cls, pool: Any) -> "Transfers | None":
        """None for a rank that only counts slots, or has no such layer."""
        if pool._is_dummy or not pool.device_kv_buffers:
            return None
        latents = _shared_pages(pool.device_kv_buffers, 1, pool.kv_cache_dim, pool.page_size)
        device = kvferry.Pool(latents, _DEVICE_AXES, token=pool.page_size)
        axes = _host_axes(_MLA_HOST_AXES, pool.layout)
        host = kvferry.Pool(pool.kv_buffer, axes, token=pool.page_size)
        layers = {
            layer_id: (on_device, pool._host_layer_by_controller[layer_id])
            for layer_id, on_device in pool._buffer_index_by_layer.items()
        }
        return cls(pool, device, host, layers, pool._target_layer_indices)

    def _own_slots(self, indices: Any) -> Any:
        """Under decode context parallelism, the indices name the tokens of every rank."""
        return maybe_dcp_kernel_indices(indices, *self._dcp).contiguous()

    def _raise_faults(self) -> None:
        """A bad index on the GPU shows only once its transfer has run."""
        for _ in range(len(self._unchecked)):
            is_done, check_ids = self._unchecked.popleft()
            if is_done():
                check_ids()
            else:
                self._unchecked.append((is_done, check_ids))
        for load in self._loads.values():
            for plan in load.plans:
                plan.check_ids()

    def finish(self) -> None:
        """Waits for the transfers, which must not outlive the host's memory."""
        self._runtime.synchronize(self._gpu)
        self._raise_faults()

    def backup(self, host_indices: Any, device_indices: Any) -> None:
        self._raise_faults()
        ids = [self._own_slots(device_indices), self._own_slots(host_indices)]
        transfer: Callable[..., kvferry.Work] = kvferry.transfer_tokens
        # Only a whole page is contiguous in this layout, and SGLang backs up nothing less.
        if self._backs_up_pages:
            ids = [slots[:: self._page_size] // self._page_size for slots in ids]
            transfer = kvferry.transfer
        for on_device, on_host in self._spans:
            work = transfer(
                self._device, self._host, *ids, src_layers=on_device, dst_layers=on_host
            )
            self._unchecked.append((work.done, work.check_ids))

    def _plan_loads(self, host_indices: Any, device_indices: Any, span: int) -> list[kvferry.Plan]:
        plan = kvferry.plan_tokens(
            self._host,
            self._device,
            self._own_slots(host_indices),
            self._own_slots(device_indices),
            src_layers=self._spans[span].host,
            dst_layers=self._spans[span].device,
            by_layer=True,
            padding_id=PADDING_SLOT,
        )
        return [plan]

    def load(self, host_indices: Any, device_indices: Any, layer_id: int, is_draft: bool) -> None:
        if not is_draft and layer_id not in self._target_layers:
            return
        span, layer = self._layers[layer_id]
        load = self._loads.get((span, is_draft))
        if (
            load is None
            or load.host_indices is not host_indices
            or load.device_indices is not device_indices
            or layer <= load.last_layer
        ):
            self._raise_faults()
            plans = self._plan_loads(host_indices, device_indices, span)
            if load is not None:
                ended = self._runtime.Event()
                ended.record(load.stream)
                self._unchecked += [(ended.query, plan.check_ids) for plan in load.plans]
            current = self._runtime.current_stream(self._gpu)
            overlaps = plans[0].nbytes // len(self._spans[span].device) in _OVERLAPPED_LAYER_BYTES
            load = self._loads[span, is_draft] = _Load(
                host_indices, device_indices, plans, current, overlaps and bool(self._streams)
            )
            for stream in self._streams if overlaps else ():
                self._event.record(torch.accelerator.current_stream(self._gpu))
                self._event.wait(stream)
        load.last_layer = layer
        stream = self._streams[layer % 2] if load.overlaps else None
        for plan in load.plans:
            plan.run_layer(layer, stream)
        if stream is not None:
            self._event.record(stream)
            self._event.wait(torch.accelerator.current_stream(self._gpu))
