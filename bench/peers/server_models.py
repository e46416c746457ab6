"""The models that server.py serves: a user's own, or Llama's shapes with random weights."""

from pathlib import Path
from typing import NamedTuple

import tokenizers
import transformers

_VOCABULARY = 32_000
# Layers, width, heads, KV heads, and the width of the MLP. The second is one rank of eight.
SHAPES = {
    "8b": (32, 4096, 32, 8, 14_336),
    "70b-tp8": (80, 8192, 8, 1, 3584),
    "small": (8, 1024, 8, 4, 2048),
}


class Model(NamedTuple):
    path: str
    is_random: bool
    vocabulary: int
    longest: int
    # In 16 bits, as if every layer had full attention. It only sizes the caches.
    token_bytes: int


def _make_random(folder: Path, shape: tuple[int, ...]) -> None:
    layers, width, heads, kv_heads, mlp = shape
    # Mistral without a window is Llama, and under that name vLLM runs its own code for it.
    transformers.MistralConfig(
        architectures=["MistralForCausalLM"],
        num_hidden_layers=layers,
        hidden_size=width,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        intermediate_size=mlp,
        head_dim=128,
        vocab_size=_VOCABULARY,
        max_position_embeddings=1 << 17,
        sliding_window=None,
        dtype="bfloat16",
    ).save_pretrained(folder)
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(_VOCABULARY)}, "w0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    tokenizer.save_pretrained(folder)


def open_model(name: str, scratch: Path) -> Model:
    path = name
    if name in SHAPES:
        path = str(scratch / name)
        _make_random(scratch / name, SHAPES[name])
    config = transformers.AutoConfig.from_pretrained(path).get_text_config()
    if rank := getattr(config, "kv_lora_rank", None):
        elements = rank + config.qk_rope_head_dim
    else:
        heads = config.num_attention_heads
        dim = getattr(config, "head_dim", None) or config.hidden_size // heads
        elements = 2 * dim * (getattr(config, "num_key_value_heads", None) or heads)
    sizes = config.vocab_size, config.max_position_embeddings
    return Model(path, name in SHAPES, *sizes, 2 * elements * config.num_hidden_layers)
