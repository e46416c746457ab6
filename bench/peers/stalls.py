"""Whether a transfer waits for other streams, or holds its caller."""

import functools
import statistics
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from caches import Llama, scattered, seconds, share, vllm_layer

import kvferry

ROUNDS = 7


def held_ms(
    call: Callable[[], object], before: Callable[[], object] = lambda: None, rounds: int = ROUNDS
) -> float:
    """The median time until `call` returns."""
    times = []
    for _ in range(rounds):
        before()
        start = time.perf_counter()
        call()
        times.append(1e3 * (time.perf_counter() - start))
        torch.cuda.synchronize()
    return statistics.median(times)


def urgent_load(llama: Llama) -> None:
    """How it fares depends on what its stream did last, so that varies, and the worst counts."""
    urgent, busy = torch.cuda.Stream(), torch.cuda.Stream()

    def move(is_load: bool = True, blocks: int = 16, **options: Any) -> None:
        ids = llama.gpu_ids[:blocks], llama.cpu_ids[:blocks]
        llama.move(is_load, *ids, stream=urgent, **options).wait()

    def plain_copy() -> None:
        with torch.cuda.stream(urgent):
            llama.dma(True, 16)

    earlier: list[Callable[[], object]] = [
        lambda: None,
        move,
        lambda: move(is_load=False),
        lambda: move(blocks=256),
        lambda: move(route="kernel"),
        lambda: move(blocks=1, route="copy_engine"),
        plain_copy,
    ]

    def queue(is_load: bool, first: Callable[[], object]) -> None:
        first()
        torch.cuda.synchronize()
        for _ in range(3):
            llama.move(is_load, llama.gpu_ids[16:], llama.cpu_ids[16:], stream=busy)
        time.sleep(0.005 + np.random.default_rng().random() * 0.002)

    alone = held_ms(move)
    for is_load, name in ((True, "loads"), (False, "offloads")):
        set_ups = [functools.partial(queue, is_load, first) for first in earlier]
        times = [held_ms(move, set_up, rounds=1) for set_up in set_ups * 3]
        median, worst = alone / statistics.median(times), alone / max(times)
        print(
            f"16 blocks beside 4 GB of {name}: {median:.2f} of its speed alone; worst {worst:.2f}"
        )


def by_layer(llama: Llama) -> None:
    llama.check(llama.gpu_ids, llama.cpu_ids, by_layer=True)
    waiter = torch.cuda.Stream()
    for is_load in (False, True):
        move = functools.partial(llama.move, is_load, llama.gpu_ids, llama.cpu_ids, by_layer=True)
        of_link, firsts = share(functools.partial(llama.dma, is_load), move), []
        for _ in range(ROUNDS):
            start, first = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda._sleep(40_000_000)
            start.record()
            work = move(timed=True)
            work.wait_layer(0, waiter)
            first.record(waiter)
            layer_ms = 1e3 * work.elapsed() / llama.LAYERS
            firsts.append(start.elapsed_time(first) / layer_ms)
        first_layer = statistics.median(firsts)
        name = "load" if is_load else "offload"
        print(
            f"By layer, {name}: {of_link:.3f} of the link; first ready at {first_layer:.2f} layers"
        )


def long_queues(llama: Llama) -> None:
    other = kvferry.Pool.like(llama.gpu, buffer=torch.empty_like(llama.host, device="cuda"))
    for source, name in ((llama.gpu, "staged"), (other, "by copy engine")):

        def queue(source: Any = source) -> None:
            for _ in range(8):
                kvferry.transfer(source, llama.cpu, llama.gpu_ids, llama.cpu_ids)

        total = 1e3 * seconds([queue], 1)[0]
        print(f"{total:.0f} ms of transfers, {name}: the caller is held {held_ms(queue):.1f} ms")


def many_slots() -> None:
    gpu = kvferry.Pool([vllm_layer(20_000, 1, 128)], kvferry.order.VLLM_LBNHC)
    cpu, stalled = kvferry.Pool.like(gpu), torch.cuda.Stream()
    slots = [scattered(1 << 18, 16 * 20_000) for _ in range(2)]

    def move(count: int, stream: Any = None) -> None:
        kvferry.transfer_tokens(gpu, cpu, slots[0][:count], slots[1][:count], stream=stream)

    def burst() -> None:
        with torch.cuda.stream(stalled):
            torch.cuda._sleep(300_000_000)
        for _ in range(40):
            move(1 << 17, stalled)

    print(f"262,144 scattered slots: the caller is held {held_ms(lambda: move(1 << 18)):.1f} ms")
    print(f"A call after a burst on a stalled stream: {held_ms(lambda: move(4096), burst):.2f} ms")


def host_threads() -> None:
    def pools(blocks: int) -> list[kvferry.Pool]:
        arrays = (np.ones((32, blocks, 16_384), "u1") for _ in range(2))
        return [kvferry.Pool(array, "layer block dim") for array in arrays]

    def copy(jobs: list[tuple[Any, ...]]) -> None:
        def repeat(job: tuple[Any, ...]) -> None:
            for _ in range(100):
                kvferry.transfer(*job)

        threads = [threading.Thread(target=repeat, args=(job,)) for job in jobs]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    shared, ids = pools(32), scattered(32, 32).reshape(8, 4)
    together = [(*shared, own, own[::-1]) for own in ids]
    apart = [(*pools(32), own, own[::-1]) for own in ids]
    ratio = share(lambda: copy(apart), lambda: copy(together), 5)
    print(f"8 threads on one pair of host pools: {ratio:.2f} of their speed on separate pools")


def main() -> None:
    print(torch.cuda.get_device_name())
    llama = Llama(16_384)
    kvferry.load_kernels()
    kvferry.reserve_staging()
    llama.check(llama.gpu_ids, llama.cpu_ids)
    urgent_load(llama)
    by_layer(llama)
    long_queues(llama)
    many_slots()
    host_threads()


if __name__ == "__main__":
    main()
