"""Whole vLLM servers, with vLLM's own offloading and with kvferry's.

    python bench/peers/server.py 8b                        # random weights
    python bench/peers/server.py Qwen/Qwen3-8B -- --kv-cache-dtype fp8

Arguments after `--` go to `vllm serve`. The folder gets each server's log, the figures and a chart.
"""

import argparse
import asyncio
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from server_loads import LOADS, Figures, Sizes
from server_models import SHAPES, Model, open_model
from server_process import SERVERS, Server

VERSION = 1
_LONGEST = 32_768


def _parse() -> tuple[argparse.Namespace, list[str]]:
    own, flags = sys.argv[1:], []
    if "--" in own:
        own, flags = own[: own.index("--")], own[own.index("--") + 1 :]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("model", help=f"a Hugging Face name or folder, or random weights for {', '.join(SHAPES)}")
    add("--servers", nargs="+", choices=SERVERS, default=list(SERVERS))
    add(
        "--loads",
        nargs="+",
        choices=LOADS,
        default=list(LOADS)[:-1],
        help="by default, all but soak",
    )
    add("--at-once", type=int, default=1, help="servers that share the GPU and take turns")
    add("--host-tokens", type=int, default=98_304, help="that the host holds with no codec")
    add(
        "--gpu-tokens",
        type=int,
        default=34_816,
        help="0 leaves it to vLLM, which takes the whole GPU",
    )
    add("--clients", type=int, default=6)
    add("--soak-seconds", type=float, default=180)
    add("--out", type=Path, default=Path("target/server"))
    return parser.parse_args(own), flags


def _print(title: str, figures: Figures) -> None:
    print(f"\n{title:<48}", *(f"{name:>10}" for name in figures))
    for row in next(iter(figures.values()), {}):
        print(f"  {row:<46}", *(f"{each[row]!s:>10}" for each in figures.values()), flush=True)


async def _measure(
    names: list[str], model: Model, options: argparse.Namespace, flags: list[str], results: Any
) -> None:
    longest = min(_LONGEST, model.longest - 1024)
    sizes = Sizes(options.host_tokens, options.clients, longest, options.soak_seconds)
    own = ["--max-model-len", str(longest + 256), "--max-num-seqs", "32"]
    own += ["--max-num-batched-tokens", "8192"]
    if options.gpu_tokens:
        # vLLM asks that its share of the GPU be free, even when it is told the cache's size.
        own += ["--kv-cache-memory-bytes", str(options.gpu_tokens * model.token_bytes)]
        own += ["--gpu-memory-utilization", "0.02"]
    host_bytes = options.host_tokens * model.token_bytes
    servers = [Server(n, model, host_bytes, own + flags, options.out / f"{n}.log") for n in names]
    try:
        await asyncio.gather(*(server.wait_until_ready() for server in servers))
        for load in options.loads:
            figures = await LOADS[load](servers, sizes)
            _print(load, figures)
            results.setdefault(load, {}).update(figures)
            (options.out / "server.json").write_text(json.dumps(results, indent=1) + "\n")
    finally:
        await asyncio.gather(*(server.stop() for server in servers))


def main() -> None:
    options, flags = _parse()
    options.out.mkdir(parents=True, exist_ok=True)
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    gpu = subprocess.check_output(query, text=True).splitlines()[0]
    results = {"version": VERSION, "gpu": gpu, "model": options.model}
    with tempfile.TemporaryDirectory() as scratch:
        model = open_model(options.model, Path(scratch))
        for first in range(0, len(options.servers), options.at_once):
            names = options.servers[first : first + options.at_once]
            asyncio.run(_measure(names, model, options, flags, results))
    if "sweep" in results:
        # The figures are saved by now, in case matplotlib is missing.
        from chart import draw

        draw(results, options.out / "server.svg")


if __name__ == "__main__":
    main()
