"""Saves a trained model's KV as `[layer, kv, head, token, dim]`. It needs no GPU."""

import argparse

import torch
import transformers

from kvferry.quality import own_texts

MODEL, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    path = parser.parse_args().path
    tokens = own_texts(transformers.AutoTokenizer.from_pretrained(MODEL), TOKENS)[0][:TOKENS]
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    layers = model(torch.tensor([tokens])).past_key_values.layers
    torch.save(torch.stack([torch.cat([own.keys, own.values]) for own in layers]).bfloat16(), path)


if __name__ == "__main__":
    with torch.no_grad():
        main()
