"""Shows what each codec does to a model's predictions. It needs transformers, and no GPU.

The cache of a prefix is rounded to bf16, and then packed and unpacked once. The next tokens are
scored against that, and against the bf16 cache. Unless you give texts, they are prose and code from
Python's own library, and tables of numbers that the model has to recall.
"""

import argparse
import copy
import inspect
import pydoc_data.topics
import random
import statistics
import sys
import textwrap
from pathlib import Path
from typing import Any, NamedTuple

import kvferry

try:
    import torch
    import transformers
except ImportError as error:
    raise ImportError("kvferry.quality needs `pip install 'kvferry[transformers]'`") from error

BLOCK_TOKENS = 16
# The room for this many plain blocks gives a pool's capacity to within half a percent.
ROOM_BLOCKS = 200
FP8 = torch.float8_e4m3fn
# The type of the cache, and the codec.
ROWS = {
    "lossless": (torch.bfloat16, "lossless"),
    "int8": (torch.bfloat16, "int8"),
    "int4": (torch.bfloat16, "int4"),
    "a plain FP8 cache": (FP8, None),
    "FP8, lossless": (FP8, "lossless"),
    "FP8, int4": (FP8, "int4"),
}


class Score(NamedTuple):
    holds: float
    spill: float
    divergence: float
    agreement: float


def own_texts(tokenizer: Any, prefix: int) -> list[list[int]]:
    topics = pydoc_data.topics.topics
    plain = [
        topics["types"],
        topics["specialnames"],
        *map(inspect.getsource, (statistics, textwrap)),
    ]
    texts = [tokenizer(text, verbose=False).input_ids for text in plain]
    names = sorted({word for word in topics["types"].split() if word.isalpha()})
    for seed in range(2):
        draw = random.Random(seed)
        rows = [f"{name}: {draw.randrange(10**6)}\n" for name in draw.sample(names, len(names))]
        # No row has over 16 tokens, so these are all in the prefix.
        asked = "".join(draw.choices(rows[: prefix // 16 + 1], k=len(rows)))
        table = tokenizer("".join(rows), verbose=False).input_ids[:prefix]
        texts.append(
            table + tokenizer("\n" + asked, add_special_tokens=False, verbose=False).input_ids
        )
    return texts


def cache_name(model: Any) -> str:
    """transformers has renamed it."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def attention_layers(cache: Any) -> list[Any]:
    return [layer for layer in cache.layers if torch.is_tensor(getattr(layer, "keys", None))]


def rounded(states: Any, dtype: Any) -> Any:
    """As an engine stores it, with a scale of 1."""
    return states.bfloat16().clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)


def through(codec: str, halves: list[list[Any]], exact_layers: list[int]) -> tuple[float, float]:
    """Packs and unpacks each `[1, heads, tokens, dim]` in place.

    Returns how many times as much a pool holds, and the share of its spill area that a full one
    uses.
    """
    blocks = -(-max(half.shape[2] for layer in halves for half in layer) // BLOCK_TOKENS)
    padded = [
        [half.new_zeros(half.shape[1], blocks * BLOCK_TOKENS, half.shape[3]) for half in layer]
        for layer in halves
    ]
    pairs = list(zip(sum(halves, []), sum(padded, []), strict=True))
    for half, own in pairs:
        own[:, : half.shape[2]] = half[0]
    pool = kvferry.Pool(padded, "layer kv | head (block token) dim", token=BLOCK_TOKENS)
    room = max(ROOM_BLOCKS, 2 * blocks)
    memory = torch.empty(room * pool.block_bytes(), dtype=torch.uint8)
    settings: dict[str, Any] = {"codec": codec, "exact_layers": exact_layers}
    packed = kvferry.Pool.like(pool, buffer=memory, nbytes=len(memory), **settings)
    held = packed.shape["block"]
    try:
        kvferry.transfer(pool, packed, range(blocks), range(blocks)).wait()
        kvferry.transfer(packed, pool, range(blocks), range(blocks)).wait()
    except kvferry.DoesNotFit:
        # Only lossless does that, and its row will say that the spill area is too small.
        pass
    for half, own in pairs:
        half[0] = own[:, : half.shape[2]]
    used, total = packed.spill_bytes()
    return held / room, used / max(total, 1) * held / blocks


def predict(model: Any, cache: Any, halves: list[list[Any]], tokens: Any) -> Any:
    cache = copy.deepcopy(cache)
    for layer, own in zip(attention_layers(cache), halves, strict=True):
        layer.keys, layer.values = (half.to(layer.keys.dtype) for half in own)
    return model(tokens, **{cache_name(model): cache}).logits[0].float().log_softmax(-1)


def score(model: Any, tokens: list[int], prefix: int, exact_layers: list[int]) -> list[Score]:
    """One for each of `ROWS`."""
    first, rest = torch.tensor([tokens[:prefix]]), torch.tensor([tokens[prefix:]])
    cache = getattr(model(first, use_cache=True), cache_name(model), None)
    if cache is None or not attention_layers(cache):
        raise ValueError(f"{type(model).__name__} keeps no keys and values to pack")

    def stored(dtype: Any) -> list[list[Any]]:
        return [
            [rounded(own.keys, dtype), rounded(own.values, dtype)]
            for own in attention_layers(cache)
        ]

    exact, scores = predict(model, cache, stored(torch.bfloat16), rest), []
    for dtype, codec in ROWS.values():
        halves = stored(dtype)
        holds, spill = through(codec, halves, exact_layers) if codec else (1.0, 0.0)
        found = predict(model, cache, halves, rest)
        divergence = (exact.exp() * (exact - found)).nansum(-1).mean()
        agreement = (found.argmax(-1) == exact.argmax(-1)).float().mean()
        scores.append(Score(holds * 2 / dtype.itemsize, spill, float(divergence), float(agreement)))
    return scores


def run(options: argparse.Namespace) -> None:
    prefix, length = options.prefix, options.prefix + options.scored
    if min(prefix, options.scored) < 1:
        raise ValueError(
            f"--prefix is {prefix} and --scored is {options.scored}, but both must be at least 1"
        )
    given = [path.read_text("utf-8-sig") for path in options.text]
    print(f"Loading {options.model}", file=sys.stderr)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    texts = [tokenizer(text, verbose=False).input_ids for text in given] or own_texts(
        tokenizer, prefix
    )
    for name, tokens in zip(options.text or ["a built-in text"] * len(texts), texts, strict=True):
        if len(tokens) < length:
            raise ValueError(
                f"{name} has {len(tokens)} tokens, but --prefix and --scored need {length}"
            )
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or length
    if length > limit:
        raise ValueError(
            f"--prefix and --scored come to {length} tokens, but the model takes {limit}"
        )

    scores = []
    for number, tokens in enumerate(texts, 1):
        print(f"Scoring text {number} of {len(texts)}", file=sys.stderr)
        scores.append(score(model, tokens[:length], prefix, options.exact_layers))
    print(
        f"{options.model}: {len(texts)} texts, with {options.scored} tokens scored after {prefix}"
    )
    print(
        "cache              times bf16's tokens  KL x 1000  worst text's  same top "
        "token  spill area used"
    )
    for (name, (_, codec)), own in zip(ROWS.items(), zip(*scores, strict=True), strict=True):
        holds, spill, divergence, agreement = map(statistics.fmean, zip(*own, strict=True))
        worst = max(each.divergence for each in own)
        line = (
            f"{name:<19}{holds:19.2f}{1000 * divergence:11.2f}{1000 * worst:14.2f}{agreement:16.1%}"
        )
        print(line + f"{spill:17.1%}" * (codec == "lossless"))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m kvferry.quality", description=__doc__)
    parser.add_argument("model", help="a Hugging Face name, or a folder")
    parser.add_argument(
        "--text", type=Path, nargs="+", default=[], help="files of your own, in UTF-8"
    )
    parser.add_argument("--prefix", type=int, default=768, help="the tokens to pack (768)")
    parser.add_argument(
        "--scored", type=int, default=256, help="the tokens to score after them (256)"
    )
    parser.add_argument(
        "--exact-layers", type=int, nargs="+", default=[], help="layers not to round"
    )
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16"],
        default="float32",
        help=(
            "what the model computes in; bfloat16 needs half the memory, but adds errors of its own"
        ),
    )
    try:
        with torch.no_grad():
            run(parser.parse_args(arguments))
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
