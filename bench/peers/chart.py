"""Draws the sweep that server.py measured: chart.py server.json server.svg"""

import json
import sys
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

_MODELS = {"8b": "Llama 8B's shape", "70b-tp8": "one rank of Llama 70B's shape"}
# These can be told apart with any colour vision.
_STYLES = {
    "vllm": ("vLLM's own offloading", "#555555", "s"),
    "lossless": ("kvferry, lossless", "#0072B2", "o"),
    "int8": ("kvferry, int8", "#009E73", "^"),
    "int4": ("kvferry, int4", "#D55E00", "D"),
}


def draw(results: dict[str, Any], path: Path) -> None:
    model = _MODELS.get(results["model"], results["model"])
    plt.rcParams |= {"svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False}
    figure, panel = plt.subplots(figsize=(7, 3.4), layout="constrained")
    for name, rates in results["sweep"].items():
        label, colour, marker = _STYLES[name]
        panel.plot(
            list(map(float, rates)), list(rates.values()), marker=marker, color=colour, label=label
        )
    panel.set(
        title=f"vLLM serving {model}, on an {results['gpu']}",
        xlabel="The sessions' KV, over what the host's memory holds with no codec",
        ylabel="Requests a second",
        ylim=0,
    )
    panel.legend(frameon=False, loc="lower left", ncols=2)
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
