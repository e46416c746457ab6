"""`OffloadedCache` beside the offloading of transformers, in tokens a second and GPU memory.

The models have 8 layers with the attention of the named ones. Their weights are random and their
MLPs small, so that the cache is what is timed. MLA's is as transformers keeps it.
"""

import statistics
import time
from typing import Any

import torch
import transformers
from engine_cases import LENGTHS, MODELS, Model

from kvferry.integrations.transformers import OffloadedCache

LAYERS, STEPS, PROMPT_CHUNK = 8, 9, 2048


def build(model: Model) -> Any:
    sizes = {
        "hidden_size": 1024,
        "intermediate_size": 1024,
        "vocab_size": 1024,
        "num_hidden_layers": LAYERS,
    }
    if model.is_mla:
        heads = {"num_attention_heads": 16, "num_key_value_heads": 16}
        config = transformers.DeepseekV3Config(**sizes, **heads, first_k_dense_replace=LAYERS)
    else:
        heads = {"num_attention_heads": 8 * model.heads, "num_key_value_heads": model.heads}
        config = transformers.LlamaConfig(**sizes, **heads, head_dim=model.dim)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def step(network: Any, cache: Any, tokens: Any) -> tuple[float, int, Any]:
    """Its seconds, the peak of memory so far, and its logits."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    logits = network(tokens, past_key_values=cache, logits_to_keep=1).logits
    torch.cuda.synchronize()
    return time.perf_counter() - start, torch.cuda.max_memory_allocated(), logits.cpu()


def run(network: Any, cache: Any, tokens: Any) -> tuple[float, list[int], Any]:
    """The median seconds of a step, the peaks with the prompt and after it, and the last logits."""
    before, peaks = torch.cuda.memory_allocated(), []
    for pieces in (tokens[:, :-STEPS].split(PROMPT_CHUNK, 1), tokens[:, -STEPS:].split(1, 1)):
        torch.cuda.reset_peak_memory_stats()
        steps = [step(network, cache, piece) for piece in pieces]
        peaks.append(steps[-1][1] - before)
    return statistics.median(each[0] for each in steps), peaks, steps[-1][2]


def measure(model: Model) -> None:
    network, cells = build(model), []
    for length in LENGTHS:
        tokens, runs = torch.randint(1024, (1, length + STEPS), device="cuda"), []
        expected = run(network, transformers.DynamicCache(config=network.config), tokens)[2]
        for _ in range(5 if length < max(LENGTHS) else 1):
            theirs = transformers.DynamicCache(config=network.config, offloading=True)
            own = run(network, theirs, tokens)
            del theirs
            ours = run(network, OffloadedCache(network.config), tokens)
            torch.testing.assert_close(ours[2], expected, atol=0.05, rtol=0.05)
            runs.append(own[0] / ours[0])
        memory = " ".join(f"{new / old:.2f}" for new, old in zip(ours[1], own[1], strict=True))
        is_right = torch.allclose(own[2], expected, atol=0.05, rtol=0.05)
        cells.append(f"{statistics.median(runs):6.2f} ({memory}){' ' if is_right else '*'}")
    print(f"{model.name:<14}", *cells)


def main() -> None:
    print(f"{torch.cuda.get_device_name()}: times the speed of transformers at {LENGTHS} tokens")
    print("In parentheses, its peak of memory over theirs, with the prompt and while decoding")
    print("A * says that theirs did not give the logits of a cache that stays on the GPU")
    # cuDNN would plan anew for every length, which takes longer than a step.
    torch.backends.cuda.enable_cudnn_sdp(False)
    with torch.inference_mode():
        for model in MODELS:
            measure(model)


if __name__ == "__main__":
    main()
