"""The host's cost of a transfer from Python. `bench transfer --job planning` is Rust's."""

import statistics
import time
from typing import Any

import torch

import kvferry

LAYERS, ROUNDS = 80, 201


def microseconds(gpu: kvferry.Pool, host: kvferry.Pool, forms: list[Any]) -> list[float]:
    """The median for each form of the ids, taking turns."""
    times: list[list[float]] = [[] for _ in forms]
    for _ in range(ROUNDS):
        for (src, dst), samples in zip(forms, times, strict=True):
            start = time.perf_counter_ns()
            kvferry.transfer(gpu, host, src, dst, route="kernel")
            samples.append((time.perf_counter_ns() - start) / 1e3)
            torch.cuda.synchronize()
    return [statistics.median(samples) for samples in times]


def main() -> None:
    print(f"{torch.cuda.get_device_name()}: microseconds to plan and submit")
    print("blocks   lists   NumPy  PyTorch")
    for blocks in (16, 2048):
        layers = [torch.randn(2, 2 * blocks, 16, device="cuda").half() for _ in range(LAYERS)]
        pinned = torch.empty(2 * blocks, LAYERS, 2, 16, dtype=torch.half, pin_memory=True)
        pools = kvferry.Pool(layers, "kv block dim"), kvferry.Pool(pinned, "block layer kv dim")
        src, dst = (torch.randperm(2 * blocks)[:blocks] for _ in range(2))
        forms = [(src.tolist(), dst.tolist()), (src.numpy(), dst.numpy()), (src, dst)]
        print(f"{blocks:6}", *(f"{median:7.1f}" for median in microseconds(*pools, forms)))


if __name__ == "__main__":
    main()
