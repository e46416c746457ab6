"""SGLang's pools, with kvferry loaded as its plug-in, for the tests and the benchmark.

`sgl_kernel`, which is compiled, is stubbed. SGLang's default transfers do not need it: they are
kernels that it compiles on first use. So are the parts that its controller imports for
models and their caches on the GPU, which need many packages.
"""

import os
import sys
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
os.environ["SGLANG_PLUGINS"] = "kvferry"
_UNUSED = """arg_groups.model_overrides configs.model_config mem_cache.base_prefix_cache
    mem_cache.memory_pool mem_cache.page_interleave_pool mem_cache.pool_host.page_interleave"""
for _name in ("sgl_kernel", "sgl_kernel.kvcacheio", *(f"sglang.srt.{n}" for n in _UNUSED.split())):
    sys.modules[_name] = mock.MagicMock(__spec__=SimpleNamespace(name=_name))

from sglang.srt.plugins import load_plugins

# The hooks for a codec are added only if one is set. `host_pool` then sets one for each pool.
with mock.patch.dict(os.environ, KVFERRY_SGLANG_CODEC="lossless"):
    load_plugins()

from sglang.srt.mem_cache import device_pool_info as infos
from sglang.srt.mem_cache.l2_transfer import L2Transfer, L2TransferEngine
from sglang.srt.mem_cache.pool_host.mha import get_mha_host_pool_cls
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost

ENGINE = L2TransferEngine("kernel")


def _layers(count: int, dtype: Any, *shape: int) -> tuple[tuple[Any, ...], Any]:
    """SGLang keeps FP8 as bytes."""
    stored = torch.uint8 if dtype.itemsize == 1 else dtype
    layers = tuple(torch.randn(shape, device=DEVICE).to(dtype).view(stored) for _ in range(count))
    return layers, torch.tensor(
        [each.data_ptr() for each in layers], dtype=torch.uint64, device=DEVICE
    )


def mha(
    layers: int,
    slots: int,
    page_size: int,
    heads: int,
    dims: tuple[int, int],
    dtype: Any = torch.bfloat16,
    is_head_first: bool = False,
) -> Any:
    rows = (slots // page_size, heads, page_size) if is_head_first else (slots, heads)
    (keys, key_table), (values, value_table) = (_layers(layers, dtype, *rows, dim) for dim in dims)
    buffers = infos.KVBuffers(
        k=keys,
        v=values,
        k_data_ptrs=key_table,
        v_data_ptrs=value_table,
        layout=infos.KVBufferLayout.HND if is_head_first else infos.KVBufferLayout.NHD,
    )
    return infos.MHABufferInfo(
        buffers=buffers,
        page_size=page_size,
        head_num=heads,
        head_dim=dims[0],
        v_head_dim=dims[1],
        dtype=keys[0].dtype,
        device=keys[0].device,
    )


def mla(owned: range, of_layers: int, slots: int, page_size: int) -> Any:
    latents, table = _layers(len(owned), torch.bfloat16, slots, 1, 576)
    return infos.MLABufferInfo(
        buffers=latents,
        data_ptrs=table,
        layer_indices=tuple(owned),
        device_layer_num=of_layers,
        page_size=page_size,
        kv_lora_rank=512,
        qk_rope_head_dim=64,
        kv_cache_dim=576,
        dtype=torch.bfloat16,
        device=latents[0].device,
    )


def host_pool(info: Any, slots: int, layout: str, codec: str = "", **settings: Any) -> Any:
    if isinstance(info, infos.MLABufferInfo):
        kind = MLATokenToKVPoolHost
        settings = {"target_layer_num": len(info.buffers)} | settings
    else:
        kind = get_mha_host_pool_cls(info)
    page_size = info.page_size * settings.get("dcp_size", 1)
    sizes = {"device_capacity_tokens": slots - 1, "host_token_capacity": slots}
    settings = {"host_to_device_ratio": 1.0, "host_size": 0, **sizes, **settings}
    with mock.patch.dict(os.environ, KVFERRY_SGLANG_CODEC=codec):
        return kind(
            info,
            page_size=page_size,
            layout=layout,
            pin_memory=DEVICE == "cuda",
            start_layer=0,
            end_layer=0,
            **settings,
        )


def without_kvferry(pool: Any) -> Any:
    """The same memory, behind SGLang's own methods with no hook around them."""
    names = ("load_to_device_per_layer", "backup_from_device_all_layer")
    kind = type(
        "Own", (type(pool),), {name: getattr(type(pool), name).__wrapped__ for name in names}
    )
    twin: Any = object.__new__(kind)
    vars(twin).update(vars(pool))
    return twin


def back_up(pool: Any, host_slots: Any, device_slots: Any) -> Any:
    """The indices lie where SGLang's controller puts them."""
    on_host = (
        host_slots
        if pool.can_use_write_back_jit or pool.layout == "page_unified"
        else host_slots.to(DEVICE)
    )
    return ENGINE.submit_device_to_host([L2Transfer(pool, None, on_host, device_slots)])


def load(
    pool: Any, host_slots: Any, device_slots: Any, layers: int, on_layer_done: Any = None
) -> Any:
    transfers = [L2Transfer(pool, None, host_slots, device_slots)]
    return ENGINE.submit_host_to_device(
        transfers, transfer_layer_id_max=layers, on_layer_done=on_layer_done
    )
