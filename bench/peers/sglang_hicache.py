"""kvferry beside SGLang's default kernels, through its transfer engine, from call to completion."""

import functools
from typing import Any

import sglang_setup
import torch
from caches import PAGE_TOKENS, scattered
from engine_cases import LENGTHS, MODELS, Model, compare


def slots_of(tokens: int, room: int) -> Any:
    pages = torch.from_numpy(scattered(tokens // PAGE_TOKENS, room // PAGE_TOKENS))
    return (pages[:, None] * PAGE_TOKENS + torch.arange(PAGE_TOKENS)).ravel()


def pools_of(model: Model, room: int) -> tuple[list[Any], Any]:
    """SGLang's and kvferry's, and the last layer on the GPU."""
    if model.is_mla:
        info = sglang_setup.mla(range(model.layers), model.layers, room, PAGE_TOKENS)
    else:
        info = sglang_setup.mha(model.layers, room, PAGE_TOKENS, model.heads, (model.dim,) * 2)
    pool = sglang_setup.host_pool(info, room, "page_first")
    last = info.buffers[-1] if model.is_mla else info.buffers.v[-1]
    return [sglang_setup.without_kvferry(pool), pool], last


def measure(model: Model) -> None:
    room = max(LENGTHS) + 1024
    (pools, last), events = pools_of(model, room), [torch.cuda.Event() for _ in range(model.layers)]
    cells: list[list[str]] = [[], []]
    for tokens in LENGTHS:
        host_slots, device_slots = slots_of(tokens, room), slots_of(tokens, room).cuda()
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
        for writer, reader in (pools, pools[::-1]):
            expected = last.normal_()[device_slots]
            back_up(writer).finish_event.synchronize()
            last.zero_()
            load(reader).finish_event.synchronize()
            assert last[device_slots].equal(expected)
        for row, move in zip(cells, (back_up, load), strict=True):
            own, ours = (functools.partial(move, pool) for pool in pools)
            row.append(compare(own, ours, tokens * model.layers * model.layer_bytes))
    for direction, row in zip(("offload", "load"), cells, strict=True):
        print(f"{model.name:<14}{direction:<8}", *row)
    pools[1].destroy()


def main() -> None:
    print(f"{torch.cuda.get_device_name()}: times SGLang's speed at {LENGTHS} tokens")
    for model in MODELS:
        measure(model)


if __name__ == "__main__":
    main()
