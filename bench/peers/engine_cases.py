"""The models and lengths at which each adapter is timed beside its engine's own code."""

from collections.abc import Callable
from typing import NamedTuple

from caches import seconds

LENGTHS = (16, 256, 2048, 32_768)


class Model(NamedTuple):
    name: str
    layers: int
    heads: int
    dim: int
    is_mla: bool = False

    @property
    def layer_bytes(self) -> int:
        """Of one token in bf16."""
        return self.heads * self.dim * (2 if self.is_mla else 4)


MODELS = (
    Model("Llama 70B TP1", 80, 8, 128),
    Model("Llama 70B TP8", 80, 1, 128),
    Model("MLA", 61, 1, 576, is_mla=True),
)


def compare(own: Callable[[], object], ours: Callable[[], object], nbytes: int) -> str:
    """kvferry's speed over the engine's, and both times in microseconds."""
    first, second = seconds([own, ours], rounds=max(3, min(41, (1 << 32) // nbytes | 1)))
    return f"{first / second:6.2f} ({first * 1e6:.0f}/{second * 1e6:.0f})"
