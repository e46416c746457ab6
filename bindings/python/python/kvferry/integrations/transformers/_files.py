"""The safetensors file of an `OffloadedCache`. docs/files.md specifies it."""

import json
import os
import tempfile
import zlib
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

_KEY, _VERSION = "kvferry.OffloadedCache", "1"
_SIZES = ("model_type", "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim")


def describe(config: Any, layers: list[Any]) -> dict[str, Any]:
    """What a file must share with the model that it is loaded for."""
    text = config.get_text_config(decoder=True)

    def size(name: str) -> Any:
        if name in (text.per_layer_attributes or ()):
            return [getattr(each, name) for each in text.per_layer_config]
        return getattr(text, name, None)

    windows = [getattr(layer, "sliding_window", None) for layer in layers]
    return {name: size(name) for name in _SIZES} | {"windows": windows}


def _checksum(state: str, tensors: dict[str, Any]) -> str:
    crc = zlib.crc32(state.encode())
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name}={tensor.dtype}{list(tensor.shape)}\n".encode(), crc)
        crc = zlib.crc32(tensor.flatten().view(torch.uint8).numpy(), crc)
    return f"{crc:08x}"


def write(path: Path, state: dict[str, Any], tensors: dict[str, Any]) -> None:
    text = json.dumps(state)
    metadata = {_KEY: _VERSION, "state": text, "crc32": _checksum(text, tensors)}
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        safetensors.torch.save_file(tensors, Path(folder, "cache"), metadata)
        os.replace(Path(folder, "cache"), path)


def read(path: Path, model: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    def refusal(reason: str) -> ValueError:
        return ValueError(f"{path} cannot be loaded: {reason}")

    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in file.keys()}
    except safetensors.SafetensorError as error:
        raise refusal(f"it is not a whole safetensors file ({error})") from error
    if metadata.get(_KEY) != _VERSION:
        raise refusal(
            f"its version of {_KEY} is {metadata.get(_KEY, 'missing')}, but must be {_VERSION}"
        )
    if metadata.get("crc32") != _checksum(metadata.get("state", ""), tensors):
        raise refusal("its checksum is wrong, so it is damaged")
    state = json.loads(metadata["state"])
    for name, value in model.items():
        if state["model"][name] != value:
            raise refusal(f"its model's {name} is {state['model'][name]}, but must be {value}")
    return state, tensors
