"""Packed transfers beside one plain DMA of the unpacked bytes, and beside not packing.

The cache is Llama 70B's at TP4, or at TP2 in FP8, with blocks scattered on both sides. It is filled
with tiles of a real model's KV, which real_kv.py writes.
"""

import argparse
import functools
import statistics
from typing import Any

import torch
from caches import PAGE_TOKENS, Llama, seconds, share
from neighbours import ROUNDS, Model, neighbours

import kvferry

CODECS = ("lossless", "int8", "int4")
OTHER_TYPES = {
    torch.float16: ["lossless"],
    torch.float8_e4m3fn: ["lossless", "int4"],
    torch.float8_e5m2: ["lossless"],
}
LONG, SHORT = (52, 256, 1024), (1, 2, 4, 12)


def fill(llama: Llama, kv: Any) -> None:
    """`kv` is `[layer, kv, head, token, dim]`, with a dim of 64."""
    tiles = kv.cuda().unflatten(3, (-1, PAGE_TOKENS)).transpose(0, 1).flatten(1, 3)
    for layer in llama.layers:
        for half, own in zip(layer.unflatten(3, (2, 2, 64)).unbind(3), tiles, strict=True):
            picks = torch.randint(len(own), (*half.shape[:2], 2), device="cuda")
            half.copy_(own[picks].transpose(2, 3))


def move(llama: Llama, host: kvferry.Pool, is_load: bool, ids: slice, **options: Any) -> Any:
    if is_load:
        return kvferry.transfer(host, llama.gpu, llama.cpu_ids[ids], llama.gpu_ids[ids], **options)
    return kvferry.transfer(llama.gpu, host, llama.gpu_ids[ids], llama.cpu_ids[ids], **options)


def check(llama: Llama, host: kvferry.Pool) -> None:
    last = llama.layers[-1]
    expected = last.float()[llama.gpu_ids]
    bits = last.view(torch.uint8)[llama.gpu_ids]
    move(llama, host, False, slice(None)).wait()
    last.zero_()
    move(llama, host, True, slice(None)).wait()
    if host.codec == "lossless":
        assert last.view(torch.uint8)[llama.gpu_ids].equal(bits)
    else:
        assert (last.float()[llama.gpu_ids] - expected).abs().mean() < 0.1 * expected.abs().mean()


def checked_pool(llama: Llama, kv: Any, codec: str) -> kvferry.Pool:
    """It has as many bytes as the plain one, and prints how much more it holds."""
    fill(llama, kv)
    host = kvferry.Pool.like(llama.gpu, codec=codec, nbytes=llama.host.nbytes)
    check(llama, host)
    holds = host.shape["block"] / len(llama.host)
    print(f"{codec} of {host.dtype} holds {holds:.2f} times as much; spill: {host.spill_bytes()}")
    return host


def within_gpu(llama: Llama, codec: str) -> str:
    """The kernels alone, in GB/s of unpacked bytes."""
    memory = torch.empty(
        len(llama.host), llama.gpu.block_bytes(codec), dtype=torch.uint8, device="cuda"
    )
    packed = kvferry.Pool.like(llama.gpu, codec=codec, buffer=memory)
    times = seconds(
        [functools.partial(move, llama, packed, is_load, slice(None)) for is_load in (False, True)]
    )
    return "{:.0f}, {:.0f}".format(*(llama.device.nbytes / each / 1e9 for each in times))


def both_ways(llama: Llama, host: kvferry.Pool) -> float:
    streams, half = [torch.cuda.Stream() for _ in range(2)], llama.blocks // 2
    halves = slice(half), slice(half, 2 * half)

    def plain() -> None:
        for is_load, stream, ids in zip((False, True), streams, halves, strict=True):
            ends = llama.host[ids], llama.device[ids]
            with torch.cuda.stream(stream):
                ends[is_load].copy_(ends[not is_load], non_blocking=True)

    def packed() -> None:
        for is_load, stream, ids in zip((False, True), streams, halves, strict=True):
            move(llama, host, is_load, ids, stream=stream)

    return share(plain, packed)


def against_dma(llama: Llama, host: kvferry.Pool, blocks: int, **options: Any) -> str:
    ours = functools.partial(move, llama, host, ids=slice(blocks), **options)
    shares = (
        share(functools.partial(llama.dma, is_load, blocks), functools.partial(ours, is_load))
        for is_load in (False, True)
    )
    return "{:.2f}, {:.2f}".format(*shares)


def against_not_packing(llama: Llama, host: kvferry.Pool, blocks: int, **options: Any) -> str:
    def ratio(is_load: bool) -> float:
        plain, ours = (
            functools.partial(move, llama, pool, is_load, slice(blocks), **options)
            for pool in (llama.cpu, host)
        )
        return share(plain, ours, rounds=41)

    return f"{ratio(False):.2f}, {ratio(True):.2f}"


def beside(model: Model, llama: Llama, host: kvferry.Pool, **options: Any) -> str:
    """The model's speeds and then the transfer's, against those with a plain DMA."""

    def ratios(is_load: bool) -> list[float]:
        plain = model.beside(functools.partial(llama.dma, is_load))
        ours = model.beside(functools.partial(move, llama, host, is_load, slice(None), **options))
        return [first / second for first, second in zip(plain, ours, strict=True)]

    # The GPU reaches its power limit during the first round, which would favour whatever ran first.
    _, *rounds = (ratios(False) + ratios(True) for _ in range(1 + ROUNDS))
    medians = map(statistics.median, zip(*rounds, strict=True))
    return "the matmul {0:.2f}, {2:.2f}; the transfer {1:.2f}, {3:.2f}".format(*medians)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kv", help="the file that real_kv.py saved")
    kv, llama = torch.load(parser.parse_args().kv), Llama(max(LONG) * PAGE_TOKENS)
    mib = llama.gpu.block_bytes() / (1 << 20)
    print(f"{torch.cuda.get_device_name()}: speeds out and back, with blocks of {mib} MiB")
    model = Model(neighbours()["matmul"])
    for codec in CODECS:
        host = checked_pool(llama, kv, codec)
        print("  within the GPU, GB/s:", within_gpu(llama, codec))
        for blocks in LONG:
            print(f"  {blocks} blocks, against a DMA:", against_dma(llama, host, blocks))
        print("  by layer:", against_dma(llama, host, max(LONG), by_layer=True))
        print(f"  both ways at once: {both_ways(llama, host):.2f}")
        print("  beside a matmul:", beside(model, llama, host))
        print(
            "  8 layers of a block, against not packing:",
            against_not_packing(llama, host, 1, layers=range(8)),
        )
        for blocks in SHORT:
            print(
                f"  {blocks} blocks, against not packing:", against_not_packing(llama, host, blocks)
            )

    for layer in llama.layers:
        layer.view(torch.int16).random_(-(1 << 15), 1 << 15)
    host = kvferry.Pool.like(llama.gpu, codec="lossless")
    check(llama, host)
    print("lossless, on random bits:", against_dma(llama, host, max(LONG)))

    for dtype, codecs in OTHER_TYPES.items():
        llama = Llama(max(LONG) * PAGE_TOKENS, 4 // dtype.itemsize, dtype)
        for codec in codecs:
            host = checked_pool(llama, kv, codec)
            for blocks in LONG:
                print(f"  {blocks} blocks, against a DMA:", against_dma(llama, host, blocks))
            print("  beside a matmul:", beside(model, llama, host))


if __name__ == "__main__":
    main()
