"""kvferry's offloading worker beside vLLM's own, from the call that submits a job to its result."""

import functools
from typing import Any

import torch
import vllm_setup
from caches import PAGE_TOKENS, scattered, seconds
from engine_cases import LENGTHS, MODELS, Model, compare


def run(worker: Any, job: tuple[Any, Any], is_load: bool) -> None:
    worker.submit_load(0, *job[::-1]) if is_load else worker.submit_store(0, *job)
    worker.wait({0})
    (result,) = worker.get_finished()
    assert result.success


def measure(model: Model) -> None:
    room, layers = max(LENGTHS) // PAGE_TOKENS + 64, range(model.layers)
    caches = vllm_setup.random_caches(
        room, [PAGE_TOKENS * model.layer_bytes] * model.layers, [layers]
    )
    specs = [vllm_setup.make_spec(caches, room, 1, each) for each in ({}, vllm_setup.KVFERRY)]
    workers, last = [spec.get_worker(caches) for spec in specs], caches.tensors[-1].tensor
    cells: list[list[str]] = [[], []]
    for tokens in LENGTHS:
        # A load skips block 0, which is vLLM's null block.
        blocks = (1 + scattered(tokens // PAGE_TOKENS, room - 1)).tolist()
        chunks = scattered(len(blocks), room).tolist()
        job, expected = vllm_setup.job(caches, [blocks], [0], chunks), last[blocks]
        for worker in workers:
            run(worker, job, False)
            last[blocks] = 0
            run(worker, job, True)
            assert last[blocks].equal(expected)
        for is_load in (False, True):
            own, ours = (functools.partial(run, worker, job, is_load) for worker in workers)
            cells[is_load].append(compare(own, ours, tokens * model.layers * model.layer_bytes))
    for direction, row in zip(("offload", "load"), cells, strict=True):
        print(f"{model.name:<14}{direction:<8}", *row)
    host = torch.empty(1 << 30, dtype=torch.int8, pin_memory=True)
    ends = host, torch.empty_like(host, device="cuda")
    plain = seconds(
        [functools.partial(dst.copy_, src, non_blocking=True) for dst, src in (ends, ends[::-1])]
    )
    share = max(LENGTHS) * model.layers * model.layer_bytes / len(host)
    print(
        f"{'':<14}One plain copy of the longest would take",
        *(f"{each * share * 1e6:.0f}" for each in plain),
    )
    for worker in workers:
        worker.shutdown()


def main() -> None:
    print(f"{torch.cuda.get_device_name()}: times vLLM's speed at {LENGTHS} tokens")
    with vllm_setup.one_rank():
        for model in MODELS:
            measure(model)


if __name__ == "__main__":
    main()
