"""A load by layer that a forward pass consumes: the longer of the two alone, over both together.

The load alone is one plain copy of as many bytes. Each layer of the pass waits for its KV, and then
runs two matmuls, sized so that the pass takes some multiple of that copy's time.
"""

import functools
from typing import Any

import numpy as np
import torch
from caches import Llama, seconds

HIDDEN = 4096


class Model:
    def __init__(self, duration: float) -> None:
        self.weights = torch.randn(HIDDEN, HIDDEN, dtype=torch.bfloat16, device="cuda")
        self.states = torch.randn(2, 1024, HIDDEN, dtype=torch.bfloat16, device="cuda")
        rows = 128 * max(1, round(8 * duration / seconds([self.forward], 3)[0]))
        self.states = torch.randn(2, rows, HIDDEN, dtype=torch.bfloat16, device="cuda")

    def forward(self, work: Any = None) -> None:
        first, second = self.states
        for layer in range(Llama.LAYERS):
            if work:
                work.wait_layer(layer)
            torch.matmul(first, self.weights, out=second)
            torch.matmul(first, self.weights.T, out=second)


def overlap(llama: Llama, model: Model, cpu_ids: Any, side: Any) -> float:
    def together() -> None:
        model.forward(llama.move(True, llama.gpu_ids, cpu_ids, by_layer=True, stream=side))

    *alone, both = seconds([functools.partial(llama.dma, True), model.forward, together], 7)
    return max(alone) / both


def main() -> None:
    print(torch.cuda.get_device_name())
    side = torch.cuda.Stream()
    for tokens in (4096, 16_384):
        llama = Llama(tokens)
        hosts = {"scattered": llama.cpu_ids, "consecutive": np.arange(llama.blocks)}
        for cpu_ids in hosts.values():
            llama.check(llama.gpu_ids, cpu_ids, by_layer=True)
        copy = seconds([functools.partial(llama.dma, True)])[0]
        for multiple in (0.5, 1, 2):
            model = Model(multiple * copy)
            cells = (
                f"{name} {overlap(llama, model, ids, side):.2f}" for name, ids in hosts.items()
            )
            print(f"{tokens:6} tokens, a pass of {multiple:3} copies", *cells, sep="  ")


if __name__ == "__main__":
    main()
