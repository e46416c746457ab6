"""The caches, and the timing from call to completion, that the transfer benchmarks share."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

import kvferry

PAGE_TOKENS = 16
RANDOM = np.random.default_rng(0)


def normal(*shape: int) -> Any:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def vllm_layer(blocks: int, heads: int, dim: int) -> Any:
    return normal(blocks, PAGE_TOKENS, heads, 2 * dim).transpose(1, 2)


def scattered(count: int, room: int) -> Any:
    return RANDOM.permutation(room)[:count]


def seconds(candidates: Sequence[Callable[[], object]], rounds: int = 9) -> list[float]:
    """The median of each, from its call until the GPU is idle. They take turns."""
    times: list[list[float]] = [[] for _ in candidates]
    for _ in range(rounds):
        for candidate, own in zip(candidates, times, strict=True):
            torch.cuda.synchronize()
            start = time.perf_counter()
            candidate()
            torch.cuda.synchronize()
            own.append(time.perf_counter() - start)
    return [statistics.median(own) for own in times]


def share(plain: Callable[[], object], ours: Callable[[], object], rounds: int = 9) -> float:
    first, second = seconds([plain, ours], rounds)
    return first / second


class Llama:
    """Llama 70B, by default at TP4, in vLLM's layout, and a host pool. Blocks are scattered."""

    LAYERS = 80

    def __init__(self, tokens: int, heads: int = 2, dtype: Any = torch.bfloat16) -> None:
        self.blocks = tokens // PAGE_TOKENS
        room = self.blocks + self.blocks // 8
        self.layers = [vllm_layer(room, heads, 128).to(dtype) for _ in range(self.LAYERS)]
        self.gpu = kvferry.Pool(self.layers, kvferry.order.VLLM_LBNHC)
        self.cpu = kvferry.Pool.like(self.gpu)
        self.gpu_ids, self.cpu_ids = scattered(self.blocks, room), scattered(self.blocks, room)
        self.host = torch.from_dlpack(self.cpu.buffer)
        self.device = torch.empty_like(self.host[: self.blocks], device="cuda")

    def dma(self, is_load: bool, blocks: int | None = None) -> None:
        """One plain copy of as many bytes."""
        ends = [self.host[: blocks or self.blocks], self.device[:blocks]]
        ends[is_load].copy_(ends[not is_load], non_blocking=True)

    def move(self, is_load: bool, gpu_ids: Any, cpu_ids: Any, **options: Any) -> kvferry.Work:
        if is_load:
            return kvferry.transfer(self.cpu, self.gpu, cpu_ids, gpu_ids, **options)
        return kvferry.transfer(self.gpu, self.cpu, gpu_ids, cpu_ids, **options)

    def check(self, gpu_ids: Any, cpu_ids: Any, **options: Any) -> None:
        """Both ways, against PyTorch's indexing of the last layer."""
        last = self.layers[-1].unflatten(3, (2, 128)).permute(0, 3, 2, 1, 4)
        stored = self.host.view(torch.bfloat16).view(-1, self.LAYERS, *last.shape[1:])[:, -1]
        for is_load in (False, True):
            last.normal_()
            self.move(is_load, gpu_ids, cpu_ids, **options).wait()
            assert last[gpu_ids].cpu().equal(stored[torch.as_tensor(cpu_ids).cpu()])
