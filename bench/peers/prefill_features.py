"""What each of attention's features costs a prefill of 2 sequences of 4,096 tokens, in bf16."""

from typing import Any

import torch
from caches import normal
from decode import HEADS, KV_HEADS, Call, check, scatter
from graph_timing import microseconds
from torch.nn.attention import SDPBackend, sdpa_kernel

import kvferry

BATCH, TOKENS = 2, 4096
FP8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


def measure(dim: int) -> dict[str, float]:
    """kvferry's speed over that of each case's peer."""
    q, dense = normal(BATCH, HEADS, TOKENS, dim), normal(BATCH, TOKENS, KV_HEADS, 2 * dim)
    bias = normal(BATCH, HEADS, TOKENS, TOKENS)

    def cudnn(mask: Any = None, dtype: Any = torch.bfloat16) -> Call:
        k, v = (
            each.contiguous() for each in dense.to(dtype).bfloat16().transpose(1, 2).chunk(2, -1)
        )

        def call() -> Any:
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                return torch.nn.functional.scaled_dot_product_attention(
                    q, k, v, mask, is_causal=mask is None, enable_gqa=True
                )

        return call

    def ours(page_tokens: int = 16, dtype: Any = torch.bfloat16, **options: Any) -> Call:
        pages, table = scatter(dense, page_tokens)
        k, v = pages.to(dtype).transpose(1, 2).chunk(2, -1)
        return lambda: kvferry.attention(q, k, v, block_table=table, **options)

    cases = {"Causal, against cuDNN": (cudnn(), ours(causal=True))}
    for name, dtype in FP8.items():
        cases[f"An {name} cache"] = (cudnn(dtype=dtype), ours(dtype=dtype, causal=True))
    cases["Pages of 1"] = (cudnn(), ours(1, causal=True))
    cases["A bias"] = (cudnn(bias), ours(bias=bias))
    cases["A bias in f32"] = (cudnn(bias), ours(bias=bias.float()))
    cases["A mask for each head"] = (cudnn(bias > 0), ours(mask=bias > 0))
    for theirs, own in cases.values():
        check([own], theirs(), 0.01)
    cases["A soft cap, against none"] = (ours(causal=True), ours(causal=True, softcap=50))
    cases["Sinks, against none"] = (ours(causal=True), ours(causal=True, sinks=normal(HEADS)))
    times = {name: microseconds(pair, 2) for name, pair in cases.items()}
    return {name: theirs / own for name, (theirs, own) in times.items()}


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, cuDNN {torch.backends.cudnn.version()}")
    columns = {dim: measure(dim) for dim in (64, 128, 256)}
    print("| Case |", *(f"Heads of {dim} |" for dim in columns))
    for name in columns[128]:
        print(f"| {name} |", *(f"{column[name]:.2f} |" for column in columns.values()))


if __name__ == "__main__":
    main()
