"""What each codec does to a trained model's predictions. It needs no GPU.

The cache of a prefix is packed and unpacked once. The next tokens are then scored against it, and
against the cache as it was, in f32. The texts are prose and code from Python's own library.
"""

import argparse
import inspect
import pydoc_data.topics
import statistics
import textwrap
from typing import Any

import torch
import transformers

import kvferry

MODEL, PREFIX, SCORED, PAGE_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 1024, 256, 16
AXES = "layer kv head (block token) dim"
TEXTS = [
    *(pydoc_data.topics.topics[name] for name in ("types", "execmodel")),
    *(inspect.getsource(module) for module in (statistics, textwrap)),
]


def prefill(model: Any, tokens: Any) -> Any:
    """`[layer, kv, head, token, dim]`."""
    layers = model(tokens).past_key_values.layers
    return torch.stack([torch.cat([layer.keys, layer.values]) for layer in layers]).bfloat16()


def through(codec: str, kv: Any) -> tuple[Any, int]:
    """The cache after a round trip, and the bytes that were in use."""
    result, blocks = torch.empty_like(kv), range(PREFIX // PAGE_TOKENS)
    src, dst = (kvferry.Pool(each, AXES, token=PAGE_TOKENS) for each in (kv, result))
    packed = kvferry.Pool.like(src, codec=codec)
    kvferry.transfer(src, packed, blocks, blocks)
    kvferry.transfer(packed, dst, blocks, blocks)
    return result, sum(map(packed.used_bytes, blocks))


def predict(model: Any, kv: Any, tokens: Any) -> Any:
    cache = transformers.DynamicCache()
    for layer, (keys, values) in enumerate(kv.float()):
        cache.update(keys[None], values[None], layer)
    return model(tokens, past_key_values=cache).logits[0].log_softmax(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", help="a file for the first prefix's cache, for packing.py")
    path = parser.parse_args().save
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    rows: dict[str, list[tuple[float, float, float]]] = {"lossless": [], "int8": [], "int4": []}
    for number, text in enumerate(TEXTS):
        tokens = tokenizer(text, return_tensors="pt").input_ids[:, : PREFIX + SCORED]
        kv, rest = prefill(model, tokens[:, :PREFIX]), tokens[:, PREFIX:]
        if path and number == 0:
            torch.save(kv, path)
        exact = predict(model, kv, rest)
        for codec, row in rows.items():
            restored, used = through(codec, kv)
            found = predict(model, restored, rest)
            divergence = (exact.exp() * (exact - found)).sum(-1).mean()
            agreement = (found.argmax(-1) == exact.argmax(-1)).float().mean()
            row.append((kv.nbytes / used, float(divergence), float(agreement)))
    print(f"{MODEL}: {len(TEXTS)} texts, with {SCORED} tokens scored after {PREFIX}")
    print("codec     times smaller  mean KL  worst text's KL  same top token")
    for codec, row in rows.items():
        size, divergence, agreement = map(statistics.mean, zip(*row, strict=True))
        worst = max(each[1] for each in row)
        print(f"{codec:<10}{size:13.2f}{divergence:9.5f}{worst:17.5f}{agreement:16.1%}")


if __name__ == "__main__":
    with torch.no_grad():
        main()
