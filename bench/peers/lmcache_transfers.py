"""kvferry beside LMCache's compiled transfers, from call to completion.

The server's transfers are timed on both of vLLM's layouts, since LMCache copies one with the copy
engines and the other with a kernel.
"""

import functools
from typing import Any

import lmcache_setup
import torch
from caches import PAGE_TOKENS, scattered
from engine_cases import LENGTHS, MODELS, Model, compare
from lmcache.v1.memory_allocators.lazy_memory_allocator import LazyMemoryAllocator
from lmcache.v1.multiprocess import object_group_transfer

CHUNK_TOKENS = 256
ROOM = max(LENGTHS) // PAGE_TOKENS + 64


def layers_of(model: Model, layout: str) -> list[Any]:
    page = [PAGE_TOKENS, model.heads][:: 1 if layout == "NHD" else -1] + [2 * model.dim]
    shape = [ROOM, *([PAGE_TOKENS, model.dim] if model.is_mla else page)]
    return [torch.randn(shape, dtype=torch.bfloat16, device="cuda") for _ in range(model.layers)]


def in_server(ops: Any, context: Any, blocks: list[int], chunks: list[Any], is_load: bool) -> None:
    # Patching inside the timed call would cost more than a small transfer.
    object_group_transfer.device_ops = ops
    lmcache_setup.move(context, [blocks], chunks, is_load)


def measure(model: Model, layout: str, allocator: Any) -> None:
    layers, both = layers_of(model, layout), (lmcache_setup.OWN, lmcache_setup.KVFERRY)
    cells: list[list[str]] = [[], []]
    for tokens in LENGTHS:
        chunk_tokens = min(tokens, CHUNK_TOKENS)
        context = lmcache_setup.cache_context(layers, chunk_tokens, layout)
        size = torch.Size([lmcache_setup.chunk_bytes(context)])
        chunks = allocator.batched_allocate(size, torch.uint8, tokens // chunk_tokens)
        blocks = scattered(tokens // PAGE_TOKENS, ROOM).tolist()
        for writer, reader in (both, both[::-1]):
            expected = layers[-1].normal_()[blocks]
            for ops, is_load in ((writer, False), (reader, True)):
                torch.cuda.synchronize()
                in_server(ops, context, blocks, chunks, is_load)
                torch.cuda.synchronize()
                assert layers[-1][blocks].equal(expected)
                layers[-1].zero_()
        for is_load in (False, True):
            own, ours = (
                functools.partial(in_server, ops, context, blocks, chunks, is_load) for ops in both
            )
            cells[is_load].append(compare(own, ours, tokens * model.layers * model.layer_bytes))
        allocator.batched_free(chunks)
    for direction, row in zip(("offload", "load"), cells, strict=True):
        print(f"{model.name:<14}in_server {layout} {direction:<8}", *row)


def main() -> None:
    print(f"{torch.cuda.get_device_name()}: times LMCache's speed at {LENGTHS} tokens")
    assert hasattr(lmcache_setup.OWN, "execute_direct_copy_transfer"), "lmcache.cuda_ops is missing"
    nbytes = max(model.layers * model.layer_bytes for model in MODELS) * max(LENGTHS) + (1 << 28)
    allocator = LazyMemoryAllocator(nbytes, nbytes)
    for model in MODELS:
        for layout in ("NHD",) if model.is_mla else ("NHD", "HND"):
            measure(model, layout, allocator)
    allocator.close()


if __name__ == "__main__":
    main()
