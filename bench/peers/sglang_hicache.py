"""kvferry beside SGLang's default kernels, through its transfer engine, from call to completion."""

import functools
from typing import Any

import sglang_setup
import torch
from caches import PAGE_TOKENS, scattered
from engine_cases import LENGTHS, MODELS, Model, compare

ROOM = max(LENGTHS) + 1024
# The relative error that each codec may leave in normal values.
ERRORS = {"": 0, "lossless": 0, "int8": 0.015, "int4": 0.11}


def slots_of(tokens: int) -> Any:
    # A load skips the first page, which is SGLang's padding.
    pages = 1 + torch.from_numpy(scattered(tokens // PAGE_TOKENS, ROOM // PAGE_TOKENS - 1))
    return (pages[:, None] * PAGE_TOKENS + torch.arange(PAGE_TOKENS)).ravel()


def cache_of(model: Model, room: int) -> tuple[Any, Any]:
    """The cache on the GPU, and its last layer."""
    if model.is_mla:
        info = sglang_setup.mla(range(model.layers), model.layers, room, PAGE_TOKENS)
        return info, info.buffers[-1]
    info = sglang_setup.mha(model.layers, room, PAGE_TOKENS, model.heads, (model.dim,) * 2)
    return info, info.buffers.v[-1]


def measure(model: Model, codec: str, own: Any, ours: Any, last: Any) -> None:
    events = [torch.cuda.Event() for _ in range(model.layers)]
    cells: list[list[str]] = [[], []]
    for tokens in LENGTHS:
        host_slots, device_slots = slots_of(tokens), slots_of(tokens).cuda()
        back_up = functools.partial(
            sglang_setup.back_up, host_slots=host_slots, device_slots=device_slots
        )
        load = functools.partial(
            sglang_setup.load,
            host_slots=host_slots.cuda(),
            device_slots=device_slots,
            layers=model.layers,
            on_layer_done=lambda layer: events[layer].record(),
        )
        # With no codec the two share their memory, and each reads what the other wrote.
        for writer, reader in ((own, own), (ours, ours)) if codec else ((own, ours), (ours, own)):
            expected = last.normal_()[device_slots].float()
            back_up(writer).finish_event.synchronize()
            last.zero_()
            load(reader).finish_event.synchronize()
            assert (last[device_slots] - expected).norm() <= ERRORS[codec] * expected.norm()
        for row, move in zip(cells, (back_up, load), strict=True):
            first, second = (functools.partial(finish, move, pool) for pool in (own, ours))
            row.append(compare(first, second, tokens * model.layers * model.layer_bytes))
    held = f"{codec or 'none':<9}holds {own.size_per_token / ours.size_per_token:.2f}"
    for direction, row in zip(("offload", "load"), cells, strict=True):
        print(f"{model.name:<14}{held} {direction:<8}", *row, flush=True)


def finish(move: Any, pool: Any) -> None:
    move(pool).finish_event.synchronize()


def main() -> None:
    print(f"{torch.cuda.get_device_name()}: times SGLang's speed at {LENGTHS} tokens")
    for model in MODELS:
        info, last = cache_of(model, ROOM)
        plain = sglang_setup.host_pool(info, ROOM, "page_first")
        for codec in ERRORS:
            pool = sglang_setup.host_pool(info, ROOM, "page_first", codec) if codec else plain
            measure(model, codec, sglang_setup.without_kvferry(plain), pool, last)
            if codec:
                pool.destroy()
        plain.destroy()


if __name__ == "__main__":
    main()
