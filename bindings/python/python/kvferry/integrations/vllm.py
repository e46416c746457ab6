"""vLLM's offloading to the host, moved by kvferry.

In `kv_connector_extra_config`, give `"spec_module_path": "kvferry.integrations.vllm"` and
`"spec_name": "KvferrySpec"`, or `"KvferryTieringSpec"` in place of `TieringOffloadingSpec`.
`KvferrySpec` also takes `"codec"`, which is "lossless" or "int8".
"""

from ._compatibility import IncompatibleEngine, check_parameters, check_version

check_version("vllm")

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from vllm.logger import init_logger
from vllm.v1.kv_offload import base
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec
from vllm.v1.kv_offload.pointer_utils import iter_pointer_groups
from vllm.v1.kv_offload.tiering.spec import TieringOffloadingSpec

import kvferry

from . import _vllm_packing

__all__ = ["KvferrySpec", "KvferryTieringSpec"]

# vLLM shows only the loggers below its own.
_logger = init_logger(f"vllm.{__name__}")

_Pools = tuple[kvferry.Pool, kvferry.Pool]
# vLLM names this block, any number of times, wherever a request needs no KV.
_NULL_BLOCK = 0
# What kvferry raises for a bad id, a damaged block or a failure of the driver.
_FAILURES = (ValueError, RuntimeError, MemoryError)


class _Rows(NamedTuple):
    """Where one tensor's chunks lie on the host, in bytes."""

    start: int
    stride: int
    width: int
    chunks: int


def _host_rows(own_worker: Any) -> list[_Rows]:
    if hasattr(own_worker, "_endpoint"):
        return [_Rows(*rows) for rows in own_worker._endpoint.cpu_rows]
    if hasattr(getattr(own_worker, "_store_handler", None), "cpu_tensors"):
        tensors = own_worker._store_handler.cpu_tensors
        return [_Rows(t.data_ptr(), t.stride(0), t.shape[1], t.shape[0]) for t in tensors]
    raise IncompatibleEngine("vllm", "the offloading worker does not show its host memory")


def _pools_over(rows: list[_Rows], refs: list[Any], tensors: list[Any], per_chunk: int) -> _Pools:
    """A group's layers, and their places in vLLM's host memory. A block is a slot of a chunk."""
    # Layers may share a tensor, and a page may be padded.
    sizes: dict[int, int] = defaultdict(int)
    for ref in refs:
        sizes[ref.tensor_idx] = max(sizes[ref.tensor_idx], ref.page_size_bytes)
    alike = defaultdict(list)
    for index, size in sorted(sizes.items()):
        alike[size, tensors[index].stride(0), rows[index][1:]].append(index)

    device_pools, host_pools = [], []
    for (size, _, (stride, width, chunks)), indices in alike.items():
        device_pools.append(kvferry.Pool([tensors[i][:, :size] for i in indices], "block dim"))
        # By address, because vLLM cannot unmap a region while a view of it lives.
        host_pools.append(
            kvferry.Pool.from_raw(
                [rows[i].start for i in indices],
                "block token dim",
                (chunks, per_chunk, size),
                strides=(stride, width // per_chunk, 1),
                gpu=tensors[0].device.index,
            )
        )
    return kvferry.Pool.join(device_pools), kvferry.Pool.join(host_pools)


class _Group:
    """The layers that share block ids, as a pool on each side."""

    def __init__(self, refs: list[Any], tensors: list[Any], pools: _Pools, per_chunk: int):
        self._per_chunk, (self._device, self._host) = per_chunk, pools
        ends = [tensors[ref.tensor_idx] for ref in (refs[0], refs[-1])]
        self._ends = [(end.data_ptr(), end.stride(0)) for end in ends]

    def plan(self, pointers: Any, chunks: Any, skip: int, is_store: bool) -> kvferry.Plan:
        """`pointers` is [layers, blocks], and `skip` the first block's place in its chunk."""
        (first, first_stride), (last, last_stride) = self._ends
        blocks, offsets = np.divmod(pointers[0] - first, first_stride)
        if offsets.any() or (pointers[-1] != blocks * last_stride + last).any():
            raise ValueError("the device pointers are not those of whole blocks, layer by layer")
        plan: Callable[..., kvferry.Plan] = kvferry.plan
        if self._per_chunk > 1:
            slots = np.add.outer(chunks * self._per_chunk, np.arange(self._per_chunk))
            chunks = slots.ravel()[skip : skip + len(blocks)]
            plan = plan if self._host.codec else kvferry.plan_tokens
        if is_store:
            return plan(self._device, self._host, blocks, chunks, timed=True)
        return plan(self._host, self._device, chunks, blocks, padding_id=_NULL_BLOCK, timed=True)


@dataclass
class _Job:
    number: int
    works: list[kvferry.Work] = field(default_factory=list)
    nbytes: int = 0
    seconds: float = 0.0
    has_failed: bool = False

    def fail(self) -> None:
        _logger.exception("KV offload job %d failed", self.number)
        self.has_failed = True

    def collect(self, waits: bool) -> bool:
        """Whether every work has ended. One that fails does not end those after it."""
        while self.works:
            work = self.works[0]
            try:
                if not waits and not work.done():
                    return False
                work.wait()
                self.nbytes += work.nbytes
                self.seconds += work.elapsed()
            except _FAILURES:
                self.fail()
            del self.works[0]
        return True


class _Worker(base.OffloadingWorker):
    """Unless the host's pool is packed, vLLM's own worker still maps, pins and frees its memory."""

    def __init__(
        self, caches: Any, per_chunk: int, pools: Callable[[list[Any]], _Pools], own_worker: Any
    ) -> None:
        tensors = [each.tensor for each in caches.tensors]
        self._own_worker, self._per_chunk = own_worker, per_chunk
        self._groups = {
            index: _Group(refs, tensors, pools(refs), per_chunk)
            for index, refs in enumerate(caches.group_data_refs)
            if refs
        }
        self._jobs: dict[int, _Job] = {}
        self._stores = self._loads = self._expedited = None
        if tensors[0].is_cuda:
            device = tensors[0].device
            kvferry.load_kernels(device.index)
            self._stores, self._loads = torch.cuda.Stream(device), torch.cuda.Stream(device)
            self._expedited = torch.cuda.Stream(device, priority=-1)

    def submit_store(self, job_id: int, device_ptrs: Any, dst_spec: Any) -> bool:
        return self._submit(job_id, device_ptrs, dst_spec.block_ids, True, self._stores)

    def submit_load(
        self, job_id: int, src_spec: Any, device_ptrs: Any, expedited: bool = False
    ) -> bool:
        stream = self._expedited if expedited else self._loads
        return self._submit(job_id, device_ptrs, src_spec.block_ids, False, stream)

    def _plan(self, pointers: Any, chunks: Any, is_store: bool) -> list[kvferry.Plan]:
        groups = list(iter_pointer_groups(pointers, self._per_chunk))
        if len(chunks) != (needed := sum(group.n_chunks for group in groups)):
            raise ValueError(f"the job names {len(chunks)} chunks, but its blocks fill {needed}")
        plans = []
        for group in groups:
            # A group has blocks and chunks even on a pipeline stage that has none of its layers.
            if group.n_data_refs:
                own = pointers.ptrs[group.dev_ptr_offset :][: group.n_data_refs * group.group_size]
                own, plan = own.reshape(-1, group.group_size), self._groups[group.group_idx].plan
                plans.append(plan(own, chunks[: group.n_chunks], group.skip, is_store))
            chunks = chunks[group.n_chunks :]
        return plans

    def _submit(self, job_id: int, pointers: Any, chunks: Any, is_store: bool, stream: Any) -> bool:
        """A failure is reported by `get_finished`, once any part that was queued has ended."""
        job = _Job(job_id)
        try:
            plans = self._plan(pointers, chunks, is_store)
            if stream is not None:
                # The model may still be writing the blocks, or zeroing them.
                stream.wait_stream(torch.cuda.current_stream(stream.device))
            for plan in plans:
                job.works.append(plan.run(stream))
                # Once asked, a work keeps its fault for `collect`, and fails no other job.
                with contextlib.suppress(*_FAILURES):
                    job.works[-1].done()
        except _FAILURES:
            job.fail()
            if stream is not None:
                # A run that failed halfway gave no `Work` to wait for.
                with contextlib.suppress(RuntimeError):
                    stream.synchronize()
        self._jobs[job_id] = job
        return True

    def get_finished(self) -> list[Any]:
        results = []
        for job_id, job in list(self._jobs.items()):
            if not job.collect(waits=False):
                continue
            del self._jobs[job_id]
            if job.has_failed:
                results.append(base.TransferResult(job_id, False))
            else:
                results.append(base.TransferResult(job_id, True, job.nbytes, job.seconds))
        return results

    def wait(self, job_ids: set[int]) -> None:
        for job in filter(None, map(self._jobs.get, job_ids)):
            job.collect(waits=True)

    def make_compute_wait(self, job_ids: set[int]) -> None:
        for job in filter(None, map(self._jobs.get, job_ids)):
            for work in job.works[-1:]:
                work.block_stream()

    def start_deferred_setup(self) -> None:
        if self._own_worker:
            self._own_worker.start_deferred_setup()

    def is_ready(self) -> bool:
        return not self._own_worker or bool(self._own_worker.is_ready())

    def shutdown(self) -> None:
        self.wait(set(self._jobs))
        self._jobs.clear()
        self._groups.clear()
        if self._own_worker:
            self._own_worker.shutdown()


def _check_interface() -> None:
    if missing := ", ".join(sorted(_Worker.__abstractmethods__)):
        raise IncompatibleEngine("vllm", f"an offloading worker also needs {missing}")
    pointer_fields = "ptrs, sizes, group_block_counts, group_data_ref_counts, block_indices"
    for owner, name, expected in [
        (base.OffloadingWorker, "submit_store", "self, job_id, device_ptrs, dst_spec"),
        (base.OffloadingWorker, "submit_load", "self, job_id, src_spec, device_ptrs, expedited"),
        (base, "DevicePointers", pointer_fields),
        (base, "CanonicalKVCacheRef", "tensor_idx, page_size_bytes, mapping"),
        (CPUOffloadingSpec, "create_worker", "self, kv_caches"),
    ]:
        check_parameters("vllm", owner, name, expected)


class KvferrySpec(CPUOffloadingSpec):
    """`CPUOffloadingSpec`, with its settings and, with no codec, its bytes on the host."""

    def __init__(self, config: Any) -> None:
        _check_interface()
        if config.canonical_layout:
            raise ValueError("canonical_layout is true, but must be false with kvferry's specs")
        self._codec, plain_bytes = (
            config.extra_config.get("codec"),
            config.worker_kv_bytes_per_block,
        )
        if self._codec is None:
            super().__init__(config)
            return
        _vllm_packing.check(config, has_tiers=isinstance(self, TieringOffloadingSpec))
        # vLLM then counts the chunks that fit, in the scheduler and in each worker alike.
        packed_bytes = _vllm_packing.block_bytes(config)
        super().__init__(
            dataclasses.replace(
                config, worker_kv_bytes_per_block=packed_bytes, replicated_layout=False
            )
        )
        _logger.info(
            "The host holds %d chunks packed as %s, in %d bytes a block rather than %d",
            *(self.num_chunks, self._codec, packed_bytes, plain_bytes),
        )

    @classmethod
    def get_extra_config_keys(cls, extra_config: Any) -> frozenset[str]:
        return frozenset({"codec", *super().get_extra_config_keys(extra_config)})

    def create_worker(self, kv_caches: Any) -> _Worker:
        tensors, per_chunk = [each.tensor for each in kv_caches.tensors], self.blocks_per_chunk
        if self._codec is not None:
            packed = _vllm_packing.pools(self.config, tensors, self.num_chunks * per_chunk)
            return _Worker(kv_caches, per_chunk, lambda _: packed, None)
        own = super().create_worker(kv_caches)
        try:
            rows = _host_rows(own)
            return _Worker(
                kv_caches, per_chunk, lambda refs: _pools_over(rows, refs, tensors, per_chunk), own
            )
        except BaseException:
            own.shutdown()
            raise


class KvferryTieringSpec(KvferrySpec, TieringOffloadingSpec):
    """`TieringOffloadingSpec`. kvferry serves the host's tier, and vLLM those behind it."""
