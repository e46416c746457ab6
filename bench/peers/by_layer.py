"""A load by layer that a forward pass consumes: the longer of the two alone, over both together.

The model is one rank of Llama 70B at TP4. It prefills some new tokens after a prefix that is on its
way from the host, so each layer waits for its KV, attends to it, and runs the layer's matmuls.
"""

import functools
from typing import Any

import numpy as np
import torch
from caches import PAGE_TOKENS, Llama, normal, seconds

import kvferry

HEADS, DIM, HIDDEN, INNER = 16, 128, 8192, 7168
# The inputs and outputs of the projections: attention's, and then the MLP's.
MATMULS = [(HIDDEN, 20 * DIM), (HEADS * DIM, HIDDEN), (HIDDEN, 2 * INNER), (INNER, HIDDEN)]


class Model:
    def __init__(self, llama: Llama, tokens: int) -> None:
        self.caches = [layer.split(DIM, dim=3) for layer in llama.layers]
        self.table = torch.from_numpy(llama.gpu_ids).int().cuda()[None]
        self.q = normal(1, HEADS, tokens, DIM)
        self.operands = [(normal(tokens, rows), normal(columns, rows)) for rows, columns in MATMULS]
        self.project()
        # As in an engine, the steps between two attentions are a graph.
        self.projections = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.projections):
            self.project()

    def project(self) -> None:
        for states, weights in self.operands:
            torch.nn.functional.linear(states, weights)

    def forward(self, work: kvferry.Work | None = None) -> None:
        for layer, (k, v) in enumerate(self.caches):
            if work:
                work.wait_layer(layer)
            kvferry.attention(self.q, k, v, causal=True, block_table=self.table)
            self.projections.replay()


def measure(llama: Llama, model: Model, cpu_ids: Any, side: Any, rounds: int = 7) -> str:
    load = functools.partial(llama.move, True, llama.gpu_ids, cpu_ids, by_layer=True, stream=side)
    # Each pass follows an idle spell, since a GPU that has just worked hard runs at a lower clock.
    copy = functools.partial(llama.dma, True)
    times = seconds([copy, model.forward, load, lambda: model.forward(load())], rounds)
    copied, computed, loaded, both = (1e3 * each for each in times)
    ratios = (max(alone, computed) / both for alone in (loaded, copied))
    return "{:7.1f}{:7.1f}{:7.1f}{:7.2f}{:13.2f}".format(loaded, computed, both, *ratios)


def main() -> None:
    print(f"{torch.cuda.get_device_name()}: ms; the ratio; and that with a plain copy as the load")
    print("prefix  new  host blocks    load   pass   both  ratio  plain copy")
    side = torch.cuda.Stream()
    for prefix in (4096, 16_384):
        llama = Llama(prefix)
        hosts = {"scattered": llama.cpu_ids, "consecutive": np.arange(prefix // PAGE_TOKENS)}
        for cpu_ids in hosts.values():
            llama.check(llama.gpu_ids, cpu_ids, by_layer=True)
        for tokens in (32, 256, 1024):
            model = Model(llama, tokens)
            for name, cpu_ids in hosts.items():
                print(f"{prefix:6}{tokens:5}  {name:<12}{measure(llama, model, cpu_ids, side)}")


if __name__ == "__main__":
    main()
