"""Keeps the host cache working for a model whose KV `lossless` cannot shrink."""

from collections.abc import Collection
from typing import Any

from vllm.v1.kv_offload import base
from vllm.v1.kv_offload.cpu.manager import CPUOffloadingManager

from ._worker import logger

# Once this share of the stores fails, an unpacked cache would soon hold more of what is asked for.
_MAX_FAILED_SHARE = 1 / 8


class LosslessManager(CPUOffloadingManager):
    """A block that does not fit its slot fails its store. If many do, the cache goes on unpacked.

    It then waits for its transfers, evicts everything, and hands out the same memory as fewer and
    larger chunks. Those are numbered after the packed ones, so that the workers can tell.
    """

    _num_chunks: int

    def __init__(self, manager: Any, unpacked_chunks: int) -> None:
        """It takes over a new `manager` of vLLM's, whose arguments differ between versions."""
        self.__dict__.update(manager.__dict__)
        self._unpacked_chunks, self._first_chunk, self._is_draining = unpacked_chunks, 0, False
        self._stored = self._failed = 0

    def _complete_store(self, keys: Collection[Any], req_context: Any, success: bool = True) -> Any:
        # The counts start again each time that the cache could have been filled.
        if self._stored >= self._num_chunks:
            self._stored = self._failed = 0
        self._stored += len(keys)
        self._failed += 0 if success else len(keys)
        if self._failed > _MAX_FAILED_SHARE * self._num_chunks and not self._first_chunk:
            self._is_draining = True
        return super()._complete_store(keys, req_context, success)

    def lookup(self, key: Any, req_context: Any) -> Any:
        return base.LookupResult.MISS if self._is_draining else super().lookup(key, req_context)

    def _prepare_store(self, *arguments: Any, **keywords: Any) -> Any:
        self._unpack_if_drained()
        return None if self._is_draining else super()._prepare_store(*arguments, **keywords)

    def _get_load_store_spec(self, keys: Any, chunks: Any) -> Any:
        spec = super()._get_load_store_spec(keys, chunks)
        spec.block_ids += self._first_chunk
        return spec

    def _unpack_if_drained(self) -> None:
        idle = self._num_evictable_cache_chunks
        if not self._is_draining or self._get_num_free_chunks() + idle < self._num_chunks:
            return
        keys = [key for key, _ in self._policy.evict(idle, set()) or ()]
        if keys and self.events is not None:
            self.events.append(base.OffloadingEvent(keys=keys, medium=self.medium, removed=True))
        self.reset_cache()
        self._first_chunk, self._num_chunks = self._num_chunks, self._unpacked_chunks
        self._is_draining = False
        logger.warning(
            "kvferry: lossless does not shrink this model's KV, so the host now holds %d unpacked "
            "chunks in place of %d packed ones",
            *(self._num_chunks, self._first_chunk),
        )
