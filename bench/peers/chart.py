"""A chart of an offload by kvferry, packed and not, beside the engines' own code.

It times kvferry and a plain copy itself. The engines cannot share a process, so it reads their
times for the same caches from the folder in which figures.sh left them.
"""

import argparse
import functools
import re
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import torch
from caches import Llama, seconds
from engine_cases import LENGTHS, MODELS, Model
from packing import CODECS, check, fill, move

import kvferry

TOKENS = 2048
# The file, and what its row says between the model and the direction.
ENGINES = {
    "vLLM's own": ("vllm_offload", ""),
    "SGLang's own": ("sglang_hicache", ""),
    "LMCache's own": ("lmcache_transfers", "in_server +NHD"),
}
GREY, BLACK, BLUE = "#999999", "#000000", "#0072B2"


def engine_seconds(folder: Path, model: Model, name: str, case: str) -> float:
    text = (folder / f"{name}.txt").read_text()
    (row,) = re.findall(rf"^{model.name} *{case} *offload(.*)", text, re.M)
    return 1e-6 * int(re.findall(r"\((\d+)/", row)[LENGTHS.index(TOKENS)])


def measure(model: Model, kv: Any) -> dict[str, float]:
    llama = Llama(TOKENS, model.heads)
    fill(llama, kv)
    hosts = {"kvferry": llama.cpu}
    hosts |= {f"kvferry, {each}": kvferry.Pool.like(llama.gpu, codec=each) for each in CODECS}
    calls = {"One plain copy (PCIe)": functools.partial(llama.dma, False)}
    for name, host in hosts.items():
        check(llama, host)
        fill(llama, kv)
        calls[name] = functools.partial(move, llama, host, False, slice(None))
    return dict(zip(calls, seconds(list(calls.values()), 21), strict=True))


def main(folder: Path, kv: Any) -> None:
    plt.rcParams |= {"svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False}
    figure, panels = plt.subplots(
        1, 2, sharex=True, sharey=True, figsize=(8, 3), layout="constrained"
    )
    for model, panel in zip(MODELS[:2], panels, strict=True):
        times = {label: engine_seconds(folder, model, *where) for label, where in ENGINES.items()}
        times |= measure(model, kv)
        nbytes = TOKENS * model.layers * model.layer_bytes
        rates = {label: nbytes / time / 1e9 for label, time in times.items()}
        print(
            model.name, *(f"{label}: {rate:.1f} GB/s" for label, rate in rates.items()), sep="\n  "
        )
        bars = panel.barh(
            list(rates), list(rates.values()), color=[GREY] * 3 + [BLACK] + [BLUE] * 4
        )
        panel.bar_label(bars, fmt="%.0f", padding=2)
        panel.set(title=model.name, xlabel="GB/s of KV, before packing")
    panels[0].invert_yaxis()
    figure.suptitle(f"Offloading {TOKENS:,} tokens on an {torch.cuda.get_device_name()}")
    figure.savefig(folder / "offload.svg", metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="what figures.sh wrote; it gets offload.svg")
    parser.add_argument("kv", help="the file that real_kv.py saved")
    arguments = parser.parse_args()
    main(arguments.folder, torch.load(arguments.kv))
