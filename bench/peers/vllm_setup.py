"""vLLM's offloading specs, made by its own factory, for the tests and the benchmark.

With no GPU its compiled libraries are stubbed. Offloading calls one function of theirs,
`swap_blocks_batch`, which is then `memmove`, and streams and events do nothing.
"""

import contextlib
import ctypes
import importlib.util
import os
import sys
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# These are compiled too, and serve only structured output.
_stubs = ["xgrammar", "llguidance", "llguidance.hf", "llguidance.torch"]
if DEVICE == "cpu":
    os.environ["VLLM_TARGET_DEVICE"] = "cpu"
    _stubs += ["vllm._C", "vllm._C_stable_libtorch", "vllm._moe_C_stable_libtorch"]
for _name in _stubs:
    sys.modules[_name] = mock.MagicMock(__spec__=SimpleNamespace(name=_name))

from vllm import _custom_ops
from vllm.distributed import init_distributed_environment
from vllm.platforms import current_platform
from vllm.v1.kv_offload import base, config
from vllm.v1.kv_offload.cpu.common import CPULoadStoreSpec
from vllm.v1.kv_offload.factory import OffloadingSpecFactory
from vllm.v1.kv_offload.pointer_utils import resolve_device_pointers

KVFERRY = {"spec_name": "KvferrySpec", "spec_module_path": "kvferry.integrations.vllm"}


def _copy_on_cpu(src: Any, dst: Any, sizes: Any, is_src_access_order_any: bool = False) -> None:
    for pair in zip(dst.tolist(), src.tolist(), sizes.tolist(), strict=True):
        ctypes.memmove(*pair)


if DEVICE == "cpu":
    _custom_ops.swap_blocks_batch = _copy_on_cpu


@contextlib.contextmanager
def one_rank() -> Iterator[None]:
    """What a worker's process has around it."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        if DEVICE == "cpu":
            for patch in _cpu_posing_as_gpu():
                stack.enter_context(patch)
        yield


def _cpu_posing_as_gpu() -> list[Any]:
    streams, package = mock.MagicMock(), "vllm.v1.kv_offload.cpu"
    patches = [
        mock.patch.object(type(current_platform), "check_and_update_config"),
        mock.patch("torch.Event", return_value=mock.MagicMock(elapsed_time=lambda _: 1.0)),
        mock.patch("torch.accelerator.current_stream"),
        mock.patch("torch.accelerator.current_device_index"),
        mock.patch("torch.accelerator.set_device_index"),
        mock.patch("torch.cuda.Stream"),
        mock.patch("torch.cuda.stream"),
    ]
    if importlib.util.find_spec(f"{package}.platforms") is None:
        streams.is_rocm.return_value = streams.is_xpu.return_value = False
        modules = ("spec", "gpu_worker")
        patches.append(mock.patch(f"{package}.gpu_worker._relax_stream_capture"))
        return patches + [mock.patch(f"{package}.{m}.current_platform", streams) for m in modules]
    cuda = importlib.import_module(f"{package}.platforms.cuda")
    patches.append(mock.patch.object(cuda, "_relax_stream_capture"))
    runtimes = f"{package}.platforms.factory.DeviceRuntimeFactory._registry"
    return [*patches, mock.patch.dict(runtimes, {current_platform._enum: lambda: cuda.CudaRuntime})]


def random_caches(blocks: int, pages: Sequence[int], groups: Sequence[Sequence[Any]]) -> Any:
    """A group lists its layers, each as its tensor's number or as that and its unpadded size."""

    def tensor(page: int) -> Any:
        values = torch.randint(-128, 128, (blocks, page), dtype=torch.int8, device=DEVICE)
        return base.CanonicalKVCacheTensor(values, page)

    def reference(layer: Any) -> Any:
        return base.CanonicalKVCacheRef(
            *(layer if isinstance(layer, tuple) else (layer, pages[layer]))
        )

    layers = [[reference(layer) for layer in group] for group in groups]
    return base.CanonicalKVCaches([tensor(page) for page in pages], layers)


def make_spec(
    caches: Any,
    chunks: int,
    per_chunk: int,
    settings: dict[str, Any],
    **fields: Any,
) -> Any:
    block_bytes = sum(each.page_size_bytes for each in caches.tensors)
    chunk_bytes = -(-block_bytes * per_chunk // 4096) * 4096
    groups = range(len(caches.group_data_refs))
    return OffloadingSpecFactory.create_spec(
        config.OffloadingConfig(
            groups=tuple(
                config.OffloadingGroupConfig(16, (f"{each}.attn",), each) for each in groups
            ),
            worker_kv_bytes_per_block=block_bytes,
            enable_kv_cache_events=False,
            extra_config={"cpu_bytes_to_use": chunks * chunk_bytes, **settings},
            engine_id=uuid.uuid4().hex,
            model=config.OffloadingModelConfig("model", "bfloat16"),
            cache=config.OffloadingCacheConfig(16, per_chunk),
            parallel=config.OffloadingParallelConfig(0, 1, 1, 1, 1, 1, 1, 0, 1, None, False),
            **fields,
        )
    )


def job(
    caches: Any, blocks: Sequence[Sequence[int]], starts: Sequence[int], chunks: Sequence[int]
) -> tuple[Any, Any]:
    """Both sides of a job. `starts` has the place in its request of each group's first block."""
    flat = [block for group in blocks for block in group]
    on_device = base.GPULoadStoreSpec(flat, [len(group) for group in blocks], starts)
    return resolve_device_pointers(on_device, caches), CPULoadStoreSpec(chunks)
