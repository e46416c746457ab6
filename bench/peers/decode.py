"""Decoding from a paged cache beside cuDNN on a dense one, MLA, and batches of mixed lengths.

Each time is that of a graph, with the merge. Calls take turns on copies of the cache that together
are four times the size of L2.
"""

import argparse
import itertools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
from caches import normal
from graph_timing import microseconds
from torch.nn.attention import SDPBackend, sdpa_kernel

import kvferry

HEADS, KV_HEADS, DIM = 32, 8, 128
BATCHES = [(1, 4096), (1, 32768), (1, 131072), (16, 4096), (16, 32768), (128, 4096)]
Call = Callable[[], Any]


def integers(values: Any) -> Any:
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def copies_for(nbytes: int) -> int:
    return -(-4 * int(torch.cuda.get_device_properties().L2_cache_size) // nbytes)


def in_turn(call: Callable[[Any], Any], cache: Any, copies: int) -> Call:
    caches = itertools.cycle([cache, *(cache.clone() for _ in range(copies - 1))])
    return lambda: call(next(caches))


def scatter(dense: Any, page_tokens: int) -> tuple[Any, Any]:
    """`[batch, tokens, ...]` as shuffled pages, and their table."""
    pages = dense.unflatten(1, (-1, page_tokens)).flatten(0, 1)
    table = torch.randperm(len(pages), device="cuda")
    return pages[table.argsort()], table.int().view(len(dense), -1)


def check(calls: Sequence[Call], expected: Any, tolerance: float) -> None:
    for call in calls:
        if not (call() - expected).norm() < tolerance * expected.norm():
            raise SystemExit("a result disagrees with its reference")


def decode(batch: int, keys: int) -> list[float]:
    """cuDNN; then kvferry on pages of 16, on pages of 1, in FP8, and with the portable kernels."""
    q, dense = normal(batch, HEADS, 1, DIM), normal(batch, keys, KV_HEADS, 2 * DIM)
    lengths, copies = integers([keys] * batch), copies_for(dense.nbytes // 2)

    def cudnn(cache: Any) -> Any:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(q, *cache, enable_gqa=True)

    def ours(page_tokens: int, dtype: Any = torch.bfloat16, portable: bool = False) -> Call:
        pages, table = scatter(dense, page_tokens)

        def call(cache: Any) -> Any:
            k, v = cache.transpose(1, 2).chunk(2, -1)
            return kvferry.attention(
                q, k, v, key_lengths=lengths, block_table=table, portable=portable
            )

        return in_turn(call, pages.to(dtype), copies)

    calls = [in_turn(cudnn, torch.stack(dense.transpose(1, 2).chunk(2, -1)).contiguous(), copies)]
    calls += [ours(16), ours(1), ours(16, torch.float8_e4m3fn), ours(16, portable=True)]
    check([*calls[1:3], calls[4]], calls[0](), 0.01)
    check(calls[3:4], calls[0](), 0.06)
    return microseconds(calls, max(copies, 2))


def grouped_queries() -> None:
    print("| Batch, keys | cuDNN, us | kvferry, us | Ratio | Pages of 1 | FP8 | Portable |")
    ratios = []
    for batch, keys in BATCHES:
        cudnn, ours, single, fp8, portable = decode(batch, keys)
        ratios.append(cudnn / ours)
        shares = (cudnn / ours, ours / single, cudnn / fp8, cudnn / portable)
        print(f"| {batch}, {keys} | {cudnn:.1f} | {ours:.1f} |", *(f"{x:.2f} |" for x in shares))
    print(f"Geometric mean: {statistics.geometric_mean(ratios):.2f}")


def flashinfer() -> None:
    """Both read the same pages of 16. FlashInfer's planning, on the host, is not timed."""
    import flashinfer as peer

    print(f"| Batch, keys | FlashInfer {peer.__version__}, us | kvferry, us | Ratio |")
    workspace = torch.zeros(256 << 20, dtype=torch.uint8, device="cuda")
    for batch, keys in BATCHES:
        q, (pages, table) = (
            normal(batch, HEADS, DIM),
            scatter(normal(batch, keys, KV_HEADS, 2 * DIM), 16),
        )
        tables: dict[str, Any] = {"key_lengths": integers([keys] * batch), "block_table": table}
        wrapper = peer.BatchDecodeWithPagedKVCacheWrapper(workspace, use_tensor_cores=True)
        starts, last = integers(range(0, table.numel() + 1, keys // 16)), integers([16] * batch)
        wrapper.plan(starts, table.ravel(), last, HEADS, KV_HEADS, DIM, 16, q_data_type=q.dtype)

        def theirs(cache: Any, q: Any = q, wrapper: Any = wrapper) -> Any:
            return wrapper.run(q, cache.chunk(2, -1))

        def ours(cache: Any, q: Any = q, tables: dict[str, Any] = tables) -> Any:
            k, v = cache.transpose(1, 2).chunk(2, -1)
            return kvferry.attention(q[:, :, None], k, v, **tables)[:, :, 0]

        copies = copies_for(pages.nbytes // 2)
        calls = [in_turn(each, pages, copies) for each in (theirs, ours)]
        check(calls[1:], calls[0](), 0.01)
        first, second = microseconds(calls, max(copies, 2))
        print(f"| {batch}, {keys} | {first:.1f} | {second:.1f} | {first / second:.2f} |")


def latent(batch: int = 64, keys: int = 8192) -> None:
    dense, lengths = normal(batch, keys, 1, 576), integers([keys] * batch)
    pages, table = scatter(dense, 64)
    k, spare, tables = pages.transpose(1, 2), torch.empty_like(pages), {"block_table": table}

    def ours(heads: int, portable: bool = False) -> Call:
        q = normal(batch, heads, 1, 576)

        def call() -> Any:
            return kvferry.attention(
                q, k, k[..., :512], key_lengths=lengths, **tables, portable=portable
            )

        cache = dense[:2, :, 0].float()
        expected = (q[:2, :, 0].float() @ cache.mT / 24).softmax(-1) @ cache[..., :512]
        check([lambda: call()[:2, :, 0]], expected, 0.01)
        return call

    calls = [lambda: spare.copy_(pages), ours(16), ours(128), ours(16, portable=True)]
    copy, few, many, portable = microseconds(calls, 3)
    print(f"MLA, 16 heads: {few:.0f} us, {copy / 2 / few:.2f} of a copy's bandwidth", end="")
    print(f" of {2 * pages.nbytes / copy / 1e3:.0f} GB/s; portable {copy / 2 / portable:.2f}")
    print(
        f"MLA, 128 heads: {many:.0f} us, {batch * keys * 128 * 2 * 1088 / many / 1e6:.0f} TFLOP/s"
    )


def packed(queries: list[int], keys: list[int], is_bounded: bool = True) -> Call:
    """A causal batch on pages of 16, as an engine has it."""
    pages = [-(-length // 16) for length in keys]
    k, v = normal(sum(pages), 16, KV_HEADS, 2 * DIM).transpose(1, 2).chunk(2, -1)
    rows = torch.randperm(sum(pages), device="cuda").int().split(pages)
    q = normal(sum(queries), HEADS, DIM)
    given = {
        "cu_seqlens_q": integers([0, *itertools.accumulate(queries)]),
        "key_lengths": integers(keys),
        "block_table": torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True),
    }
    if is_bounded:
        given |= {"max_seqlen_q": max(queries), "max_seqlen_k": max(keys)}
    return lambda: kvferry.attention(q, k, v, causal=True, **given)


def mixed() -> None:
    for name, queries, keys, short in [
        ("a prefill of 4,096 and 255 sequences of 1", 4096, 4096, 1),
        ("a prefill of 4,096 and 255 decodes on 1,024 keys", 4096, 4096, 1024),
        ("a decode on 128K keys and 255 on 256", 1, 131072, 256),
    ]:
        long, rest = ([queries], [keys]), ([1] * 255, [short] * 255)
        both = [own[:100] + one + own[100:] for one, own in zip(long, rest, strict=True)]
        whole, *parts = microseconds([packed(*each) for each in (both, long, rest)], 3)
        print(
            f"{name}: {whole:.0f} us, {whole / sum(parts):.2f} of {parts[0]:.0f} + {parts[1]:.0f}"
        )
    bounded, free = microseconds([packed([128] * 256, [128] * 256, x) for x in (True, False)], 3)
    print(f"256 sequences of 128 with no bound: {free:.0f} us, {free / bounded:.2f} of with one")


if __name__ == "__main__":
    sections = {each.__name__: each for each in (grouped_queries, latent, mixed, flashinfer)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sections", nargs="*", help=f"some of {', '.join(sections)}; by default, all but the last"
    )
    chosen = parser.parse_args().sections or list(sections)[:-1]
    print(f"{torch.cuda.get_device_name()}, cuDNN {torch.backends.cudnn.version()}")
    for section in chosen:
        sections[section]()
