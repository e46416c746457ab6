"""The two specs, and the checks of their settings."""

from types import SimpleNamespace
from typing import Any

import numpy as np
from vllm.distributed.kv_transfer.kv_connector.v1.offloading import config as connector_config
from vllm.v1.kv_offload import base
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec
from vllm.v1.kv_offload.tiering.spec import TieringOffloadingSpec

from .._compatibility import IncompatibleEngine, check_parameters
from .._packing import CODECS, FP8_TYPES
from ._connector import Engine, registered_views
from ._copies import Copy, Rows, plain_copies
from ._manager import LosslessManager
from ._packing import Packing
from ._worker import Worker, logger

# The log gives the route of a load of this length.
_TYPICAL_TOKENS = 4096


def _check_interface() -> None:
    if missing := ", ".join(sorted(Worker.__abstractmethods__)):
        raise IncompatibleEngine("vllm", f"an offloading worker also needs {missing}")
    pointer_fields = "ptrs, sizes, group_block_counts, group_data_ref_counts, block_indices"
    for owner, name, expected in [
        (base.OffloadingWorker, "submit_store", "self, job_id, device_ptrs, dst_spec"),
        (base.OffloadingWorker, "submit_load", "self, job_id, src_spec, device_ptrs, expedited"),
        (base, "DevicePointers", pointer_fields),
        (base, "CanonicalKVCacheRef", "tensor_idx, page_size_bytes, mapping"),
        (CPUOffloadingSpec, "create_worker", "self, kv_caches"),
        (LosslessManager.__base__, "_complete_store", "self, keys, req_context, success"),
        (LosslessManager.__base__, "_get_load_store_spec", "self, keys, chunks"),
    ]:
        check_parameters("vllm", owner, name, expected)


def _check_codec(codec: Any, config: Any) -> None:
    if codec not in CODECS:
        raise ValueError(f"codec is {codec!r}, but must be 'lossless', 'int8' or 'int4'")
    dtype = config.cache_config.cache_dtype
    if dtype == "auto":
        dtype = str(config.model_config.dtype).removeprefix("torch.")
    if codec == "int8" and dtype in FP8_TYPES:
        raise ValueError(
            f"the cache holds {dtype}, which int8 would not shrink; lossless and int4 do"
        )
    if dtype not in ("bfloat16", "float16", *FP8_TYPES):
        raise ValueError(f"the cache holds {dtype}, but a codec takes bfloat16, float16 or fp8")


def _check_replicas(config: Any) -> None:
    """Ranks that hold the same KV each store a part, and a node has only its own ranks' parts."""
    model, parallel = config.model_config, config.parallel_config
    heads = 1 if model.use_mla else model.get_total_num_kv_heads()
    replicas = parallel.tensor_parallel_size // heads
    if replicas > 1 and parallel.local_world_size % replicas:
        raise ValueError(
            f"canonical_layout is true, but must be false when the {replicas} ranks that hold the "
            f"same KV are not on one node, which has {parallel.local_world_size}"
        )


def _choose_packing(engine: Engine | None, offloading: Any) -> Packing | None:
    if (codec := offloading.extra_config.get("codec")) is None:
        return None
    if engine is None:
        raise IncompatibleEngine("vllm", "a spec with a codec is made outside OffloadingConnector")
    is_uniform = len(offloading.groups) == 1 and engine.config.speculative_config is None
    knows_stages = offloading.parallel.pp_size == 1 or hasattr(engine.cache, "stage_groups")
    if not is_uniform and not knows_stages:
        raise ValueError(
            "a codec with pipeline stages and a draft or several cache groups needs vLLM 0.36, "
            "which tells each stage of the others' layers"
        )
    packing = Packing(codec, engine, offloading)
    return packing if packing.shrinks else None


class KvferrySpec(CPUOffloadingSpec):
    """`CPUOffloadingSpec`, with its settings and, with no codec, its bytes on the host."""

    _manager: Any

    @classmethod
    def check_settings(cls, settings: Any, config: Any) -> None:
        """Refuses all that `config` can tell to be wrong before the model is loaded."""
        _check_interface()
        if hasattr(connector_config, "validate_extra_config"):
            connector_config.validate_extra_config(SimpleNamespace(extra_config=settings))
        if settings.get("canonical_layout") and not issubclass(cls, TieringOffloadingSpec):
            raise ValueError(
                "canonical_layout is true, but must be false unless with KvferryTieringSpec"
            )
        if config is None:
            return
        if settings.get("canonical_layout"):
            _check_replicas(config)
        if settings.get("codec") is not None:
            _check_codec(settings["codec"], config)
        # HiSparse has a default for it.
        if not settings.get("cpu_bytes_to_use") and config.attention_config.hisparse_config is None:
            raise ValueError("cpu_bytes_to_use is missing, but must give the host cache's size")

    def __init__(self, config: Any) -> None:
        engine, has_tiers = Engine.of_caller(), isinstance(self, TieringOffloadingSpec)
        self.check_settings(config.extra_config, engine.config if engine else None)
        self._loads_wait = engine is None or not engine.orders_loads(config)
        self._packing = packing = _choose_packing(engine, config)
        super().__init__(packing.offloading_config() if packing else config)
        if packing and not self.num_chunks:
            raise ValueError(
                f"cpu_bytes_to_use is {self.extra_config['cpu_bytes_to_use']}, but must be at "
                f"least the {self.kv_bytes_per_chunk} bytes of one chunk"
            )
        # Tiers know the size of a row, so with them the cache cannot change to unpacked chunks.
        self._unpacked_chunks = 0
        if packing and packing.codec == "lossless" and not has_tiers:
            self._unpacked_chunks = packing.unpacked_chunks(self.num_chunks)

    @classmethod
    def get_extra_config_keys(cls, extra_config: Any) -> frozenset[str]:
        return frozenset({"codec", *super().get_extra_config_keys(extra_config)})

    def get_manager(self) -> Any:
        if self._manager is None and self._unpacked_chunks:
            self._manager = LosslessManager(super().get_manager(), self._unpacked_chunks)
        return super().get_manager()

    def create_worker(self, kv_caches: Any) -> Worker:
        tensors, packing = [each.tensor for each in kv_caches.tensors], self._packing
        pools = packing.device_pools(registered_views(), len(tensors[0])) if packing else []
        own = super().create_worker(packing.shown_caches(kv_caches) if packing else kv_caches)

        def connect() -> list[list[Copy]]:
            rows = Rows.of_worker(own)
            if packing is None:
                layout = self.blocks_per_chunk, self.config.canonical_layout
                groups = kv_caches.group_data_refs
                copies = [plain_copies(refs, tensors, rows, *layout) for refs in groups]
            else:
                copies = [packing.copies(each, rows[0]) for each in pools]
            if self._unpacked_chunks and packing:
                for group, each in zip(copies, pools, strict=True):
                    group += packing.unpacked_copies(each, rows[0])
            if self.config.parallel.rank == 0:
                self._log(next(copy for group in copies for copy in group))
            return copies

        try:
            return Worker(
                kv_caches,
                own,
                connect,
                per_chunk=self.blocks_per_chunk,
                chunks=self.num_chunks + self._unpacked_chunks,
                loads_wait=self._loads_wait,
            )
        except BaseException:
            own.shutdown()
            raise

    def _log(self, copy: Copy) -> None:
        codec = self.extra_config.get("codec") or "none"
        if self._packing:
            gain = f", {self._packing.gain:.2f} times as many as with no codec"
        else:
            gain = "" if codec == "none" else ", unpacked because no layer would shrink"
        # Blocks in reverse order lie as apart as a busy server's do.
        fitting = min(copy.device.shape["block"] - 1, self.num_chunks)
        blocks = np.arange(min(-(-_TYPICAL_TOKENS // self.tokens_per_block[0]), fitting))
        load = copy.plan(blocks[::-1] + 1, blocks * self.blocks_per_chunk, False)
        chunk_tokens = self.blocks_per_chunk * self.tokens_per_block[0]
        tokens = self.cpu_info.cpu_kv_cache_size_tokens or self.num_chunks * chunk_tokens
        logger.info(
            "kvferry: codec %s, route %s, the host holds %s tokens%s",
            *(codec, load[0].route if load else "none", f"{tokens:,}", gain),
        )


class KvferryTieringSpec(KvferrySpec, TieringOffloadingSpec):
    """`TieringOffloadingSpec`. kvferry serves the host's tier, and vLLM those behind it."""
