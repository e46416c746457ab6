"""The speed of an unrelated CUDA graph after transfers on a side stream, over its speed before.

A kernel that is launched directly on a side stream slows every graph for the life of the process,
so each case has a process of its own. The control does that with one of PyTorch's kernels. If the
control stays near 1, this machine does not show the effect, and the other figures prove nothing.
"""

import functools
import multiprocessing
import statistics
from collections.abc import Callable
from typing import Any

import torch
from caches import scattered

import kvferry

GRAPH_KERNELS, BLOCKS, MOVED = 1000, 512, 256
CONTROL = "control"
# The other pool's kind, and the options of the transfers to it and back.
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    CONTROL: ("pinned", {}),
    "staged": ("pinned", {"route": "staged"}),
    "kernel": ("pinned", {"route": "kernel"}),
    "copy engine": ("pinned", {"route": "copy_engine"}),
    "by layer": ("pinned", {"by_layer": True}),
    "ids on the GPU": ("pinned", {}),
    "lossless": ("lossless", {}),
    "int8": ("int8", {"route": "kernel"}),
    "int4, by layer": ("int4", {"by_layer": True}),
    "pageable": ("cpu", {}),
    "within the GPU": ("cuda", {}),
    "within the GPU, copy engine": ("cuda", {"route": "copy_engine"}),
}


def replay_ms(graph: Any) -> float:
    torch.cuda.synchronize()
    marks = []
    for _ in range(9):
        graph.replay()
        marks.append(torch.cuda.Event(enable_timing=True))
        marks[-1].record()
    marks[-1].synchronize()
    return float(statistics.median(map(torch.cuda.Event.elapsed_time, marks, marks[1:])))


def round_trip(case: str) -> Callable[[], object]:
    kind, options = CASES[case]
    layers = [torch.randn(BLOCKS, 64, 256, dtype=torch.bfloat16, device="cuda") for _ in range(16)]
    cache = kvferry.Pool(layers, "block token dim")
    if kind in ("cpu", "cuda"):
        memory = torch.zeros(MOVED * cache.block_bytes(), dtype=torch.uint8, device=kind)
        other = kvferry.Pool.like(cache, buffer=memory)
    else:
        other = kvferry.Pool.like(cache, MOVED, codec=None if kind == "pinned" else kind)
    ids = scattered(MOVED, BLOCKS)
    if case == "ids on the GPU":
        ids = torch.from_numpy(ids).cuda()
    return lambda: (
        kvferry.transfer(cache, other, ids, range(MOVED), **options),
        kvferry.transfer(other, cache, range(MOVED), ids, **options),
    )


def measure(case: str) -> None:
    torch.cuda.set_stream(torch.cuda.Stream())
    state, bystander = torch.ones(2, 1024, device="cuda")
    control = functools.partial(bystander.mul_, 1)
    control()
    state.add_(1)
    model, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(model):
        for _ in range(GRAPH_KERNELS):
            state.add_(1)
    transfers = round_trip(case)
    kvferry.load_kernels()

    times = [replay_ms(model)]
    for _ in range(8):
        with torch.cuda.stream(side):
            for _ in range(4):
                control() if case == CONTROL else transfers()
        times.append(replay_ms(model))
    if case == CONTROL:
        print(torch.cuda.get_device_name())
    print(f"{case:<30}{times[0] / statistics.median(times[4:]):.3f}", flush=True)


def main() -> None:
    for case in CASES:
        process = multiprocessing.get_context("fork").Process(target=measure, args=(case,))
        process.start()
        process.join()
        if process.exitcode:
            raise SystemExit(f"{case} failed")


if __name__ == "__main__":
    main()
