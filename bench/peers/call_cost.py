"""The cost of a call from Python. `bench transfer --job planning` is Rust's."""

import functools
import statistics
import time
from collections.abc import Callable

import torch
from caches import PAGE_TOKENS, Llama, normal, seconds, vllm_layer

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


def eager() -> None:
    """Work so small that the host is what takes the time."""
    functional = torch.nn.functional
    q, one, k = normal(1, 8, 128, 128), normal(1, 8, 1, 128), normal(1, 8, 2048, 128)
    x, w = normal(1, 64, 32, 32), normal(64, 64, 3, 3)
    last = [each.contiguous(memory_format=torch.channels_last) for each in (x, w)]
    pool = kvferry.Pool([vllm_layer(64, 8, 128)], kvferry.order.VLLM_LBNHC)
    rows, new, slots = normal(1024, 8, 128), normal(16, 8, 128), torch.arange(16, device="cuda")
    sdpa, call = functional.scaled_dot_product_attention, functools.partial
    cases = {
        "Prefill": (call(sdpa, q, q, q), call(kvferry.attention, q, q, q)),
        "Decode": (call(sdpa, one, k, k), call(kvferry.attention, one, k, k)),
        "conv2d, channels_last": (call(functional.conv2d, *last), call(kvferry.conv2d, *last)),
        "conv2d, contiguous": (call(functional.conv2d, x, w), call(kvferry.conv2d, x, w)),
        "write, against index_copy_": (
            call(rows.index_copy_, 0, slots, new),
            call(kvferry.write, pool, 0, new, new, slots),
        ),
    }
    print("| Eager call | PyTorch, us | kvferry, us | Ratio |")
    for name, (theirs, ours) in cases.items():
        first, second = microseconds({"theirs": theirs, "ours": ours}).values()
        print(f"| {name} | {first:.1f} | {second:.1f} | {first / second:.2f} |")


def transfers() -> None:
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
    transfers()
    eager()
