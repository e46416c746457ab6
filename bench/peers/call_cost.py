"""The cost of a small transfer from Python. `bench transfer --job planning` is Rust's."""

import functools
import statistics
import time
from collections.abc import Callable

import torch
from caches import PAGE_TOKENS, Llama, seconds

import kvferry

ROUNDS, BURST = 41, 16


def microseconds(candidates: dict[str, Callable[[], object]]) -> dict[str, float]:
    """The median time until each returns. They take turns, in bursts that fit the GPU's queue."""
    times: dict[str, list[float]] = {name: [] for name in candidates}
    for _ in range(ROUNDS):
        for name, candidate in candidates.items():
            for _ in range(BURST):
                start = time.perf_counter_ns()
                candidate()
                times[name].append((time.perf_counter_ns() - start) / 1e3)
            torch.cuda.synchronize()
    return {name: statistics.median(samples) for name, samples in times.items()}


def to_completion(candidates: dict[str, Callable[[], object]]) -> dict[str, float]:
    times = seconds(list(candidates.values()), ROUNDS)
    return {name: 1e6 * taken for name, taken in zip(candidates, times, strict=True)}


def main() -> None:
    llama = Llama(1024)
    print(f"{torch.cuda.get_device_name()}: microseconds, and those of Tensor.copy_ over them")
    for blocks in (1, 4, 16, 64):
        for step, direction in ((1, "out"), (-1, "back")):
            pools = [llama.gpu, llama.cpu][::step]
            arrays = [llama.gpu_ids[:blocks], llama.cpu_ids[:blocks]][::step]
            src, dst = [llama.device[:blocks], llama.host[:blocks]][::step]
            forms = {
                "lists": [ids.tolist() for ids in arrays],
                "NumPy": arrays,
                "GPU ids": [torch.from_numpy(ids).cuda() for ids in arrays],
            }
            candidates: dict[str, Callable[[], object]] = {
                "copy_": functools.partial(dst.copy_, src, non_blocking=True),
                "plan.run": kvferry.plan(pools[0], pools[1], *arrays).run,
            }
            for name, ids in forms.items():
                candidates[name] = functools.partial(kvferry.transfer, pools[0], pools[1], *ids)
            for until, timer in (("returned", microseconds), ("done", to_completion)):
                times = timer(candidates)
                cells = (f"{name} {t:6.1f} {times['copy_'] / t:.2f}" for name, t in times.items())
                print(f"{blocks * PAGE_TOKENS:4} tokens {direction:<5}{until:<8}", *cells, sep="  ")


if __name__ == "__main__":
    main()
