"""Runs vLLM's stores and loads."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from vllm.logger import init_logger
from vllm.v1.kv_offload import base
from vllm.v1.kv_offload.pointer_utils import iter_pointer_groups

import kvferry

from ._copies import Copy

# vLLM shows only the loggers below its own.
logger = init_logger("vllm.kvferry")

# What kvferry raises for a bad id, a damaged block, one that does not fit, or a failure of the
# driver.
_FAILURES = (ValueError, RuntimeError, MemoryError)


@dataclass
class _Job:
    number: int
    works: list[kvferry.Work] = field(default_factory=list)
    nbytes: int = 0
    seconds: float = 0.0
    has_failed: bool = False

    def fail(self, error: Exception) -> None:
        if isinstance(error, kvferry.DoesNotFit):
            logger.warning_once("kvferry: some KV does not shrink as lossless, and is not stored")
        else:
            logger.exception("kvferry: job %d failed", self.number)
        self.has_failed = True

    def collect(self, waits: bool) -> bool:
        """Whether every work has ended. One that fails does not end those after it."""
        while self.works:
            work = self.works[0]
            try:
                if not waits and not work.done():
                    return False
                work.wait()
                self.seconds += work.elapsed()
            except _FAILURES as error:
                self.fail(error)
            del self.works[0]
        return True


class Worker(base.OffloadingWorker):
    """vLLM's own worker still maps, pins and frees the host's memory."""

    def __init__(
        self,
        caches: Any,
        own_worker: Any,
        connect: Callable[[], list[list[Copy]]],
        *,
        per_chunk: int,
        chunks: int,
        loads_wait: bool,
    ) -> None:
        """`connect` gives each group's copies. It is called once the host's memory is pinned."""
        self._own_worker, self._connect = own_worker, connect
        self._per_chunk, self._chunks, self._loads_wait = per_chunk, chunks, loads_wait
        tensors = [each.tensor for each in caches.tensors]
        # The address and the stride of each group's first layer, and of its last.
        self._ends = [
            [(tensors[r.tensor_idx].data_ptr(), tensors[r.tensor_idx].stride(0)) for r in ends]
            for ends in (refs[:1] + refs[-1:] for refs in caches.group_data_refs)
        ]
        self._copies: list[list[Copy]] = []
        self._jobs: dict[int, _Job] = {}
        self._stores = self._loads = self._expedited = None
        if tensors[0].is_cuda:
            device = tensors[0].device
            kvferry.load_kernels(device.index)
            # On a GPU that is too full for this, transfers take the kernel route.
            with contextlib.suppress(MemoryError):
                kvferry.reserve_staging(device.index)
            # A request waits for a load, so its short kernels go ahead of the model's.
            streams = (torch.cuda.Stream(device, priority=priority) for priority in (0, -1, -2))
            self._stores, self._loads, self._expedited = streams
        self.is_ready()

    def submit_store(self, job_id: int, device_ptrs: Any, dst_spec: Any) -> bool:
        return self._submit(job_id, device_ptrs, dst_spec.block_ids, True, self._stores)

    def submit_load(
        self, job_id: int, src_spec: Any, device_ptrs: Any, expedited: bool = False
    ) -> bool:
        stream = self._expedited if expedited else self._loads
        return self._submit(job_id, device_ptrs, src_spec.block_ids, False, stream)

    def _blocks(self, group: Any, pointers: Any) -> Any:
        (first, first_stride), (last, last_stride) = self._ends[group.group_idx]
        own = pointers.ptrs[group.dev_ptr_offset :][: group.n_data_refs * group.group_size]
        blocks, offsets = np.divmod(own[: group.group_size] - first, first_stride)
        if offsets.any() or (own[-group.group_size :] != blocks * last_stride + last).any():
            raise ValueError("the device pointers are not those of whole blocks, layer by layer")
        return blocks

    def _plan(self, pointers: Any, chunks: Any, is_store: bool) -> list[tuple[kvferry.Plan, int]]:
        groups = list(iter_pointer_groups(pointers, self._per_chunk))
        if len(chunks) != (needed := sum(group.n_chunks for group in groups)):
            raise ValueError(f"the job names {len(chunks)} chunks, but its blocks fill {needed}")
        if len(wrong := chunks[(chunks < 0) | (chunks >= self._chunks)]):
            raise ValueError(f"a chunk is {wrong[0]}, but must be from 0 to {self._chunks - 1}")
        slots = np.add.outer(chunks.astype(np.int64) * self._per_chunk, np.arange(self._per_chunk))
        plans: list[tuple[kvferry.Plan, int] | None] = []
        for group in groups:
            # A group has blocks and chunks even on a pipeline stage that has none of its layers.
            if copies := self._copies[group.group_idx]:
                ids = self._blocks(group, pointers), slots.ravel()[group.skip :][: group.group_size]
                plans += [copy.plan(*ids, is_store) for copy in copies]
            slots = slots[group.n_chunks :]
        return list(filter(None, plans))

    def _submit(self, job_id: int, pointers: Any, chunks: Any, is_store: bool, stream: Any) -> bool:
        """A failure is reported by `get_finished`, once any part that was queued has ended."""
        job = _Job(job_id)
        try:
            plans = self._plan(pointers, chunks, is_store)
            if stream is not None and (is_store or self._loads_wait):
                # The model may still be writing the blocks, or zeroing them.
                stream.wait_stream(torch.cuda.current_stream(stream.device))
            for plan, nbytes in plans:
                job.works.append(plan.run(stream))
                job.nbytes += nbytes
                # Once asked, a work keeps its fault for `collect`, and fails no other job.
                with contextlib.suppress(*_FAILURES):
                    job.works[-1].done()
        except _FAILURES as error:
            job.fail(error)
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
        """These jobs' blocks are about to be used again, by the model or by a load."""
        for job in filter(None, map(self._jobs.get, job_ids)):
            for work in job.works[-1:]:
                for stream in (None, self._loads, self._expedited):
                    work.block_stream(stream)

    def start_deferred_setup(self) -> None:
        self._own_worker.start_deferred_setup()

    def is_ready(self) -> bool:
        if not self._copies and self._own_worker.is_ready():
            self._copies = self._connect()
        return bool(self._copies)

    def shutdown(self) -> None:
        self.wait(set(self._jobs))
        self._jobs.clear()
        self._copies, self._connect = [], list
        self._own_worker.shutdown()
