"""Two prefill ranks send a request's KV cache to four decode ranks, which use larger blocks.

Run alone, it starts six processes on loopback. On a cluster, start six with torchrun and pass
`--backend nccl` or `--backend nixl`. Without a GPU, the caches lie in host memory.
"""

import argparse
import os
import tempfile
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing

import kvferry
from kvferry.integrations import distributed

PREFILL_RANKS, DECODE_RANKS = 2, 4
PREFILL_BLOCK, DECODE_BLOCK = 16, 64
LAYERS, KV_HEADS, DIM, TOKENS, CAPACITY, REQUEST = 4, 8, 128, 200, 512, 17
SHARES = kvferry.reshard_heads(KV_HEADS, PREFILL_RANKS, DECODE_RANKS)


class Rank:
    """One rank's paged cache, in which the request's blocks lie scattered."""

    def __init__(self, rank: int, ranks: int, block: int, device: str) -> None:
        heads, blocks = KV_HEADS // ranks, CAPACITY // block
        shape = (blocks, block, heads, 2, DIM)  # The order of vLLM's memory.
        self.layers = [
            torch.zeros(shape, dtype=torch.bfloat16, device=device) for _ in range(LAYERS)
        ]
        self.pool = kvferry.Pool(self.layers, "block token head kv dim")
        self.blocks = torch.randperm(blocks, generator=torch.Generator().manual_seed(rank))
        self.slots = (self.blocks[:, None] * block + torch.arange(block)).flatten()[:TOKENS]
        # Stands in for the model: every rank draws the same cache, and knows its own heads of it.
        whole = torch.randn(LAYERS, TOKENS, KV_HEADS, 2, DIM, generator=torch.manual_seed(0))
        self.request = whole[:, :, rank * heads : (rank + 1) * heads].to(device, torch.bfloat16)


def prefill(rank: int, cache: Rank, transport: Any, peers: list[Any]) -> None:
    for layer, computed in zip(cache.layers, cache.request, strict=True):
        layer.flatten(0, 1)[cache.slots] = computed
    for src_rank, dst_rank, heads, _ in SHARES:
        if src_rank == rank:
            peer = peers[PREFILL_RANKS + dst_rank]
            options = {"request": REQUEST, "heads": heads, "codec": "lossless"}
            transport.send(cache.pool, cache.blocks, TOKENS, peer, **options)


def decode(rank: int, cache: Rank, transport: Any, peers: list[Any]) -> None:
    for src_rank, dst_rank, _, heads in SHARES:
        if dst_rank == rank:
            peer = peers[src_rank]
            transport.receive(cache.pool, cache.blocks, TOKENS, peer, request=REQUEST, heads=heads)
    for layer, computed in zip(cache.layers, cache.request, strict=True):
        expected = torch.zeros_like(layer)
        expected.flatten(0, 1)[cache.slots] = computed
        if not torch.equal(layer, expected):
            raise SystemExit(f"decode rank {rank} has the wrong cache")
    print(f"decode rank {rank} has its heads of {TOKENS} tokens, on {layer.device}\n", end="")


def connect(backend: str) -> tuple[Any, list[Any]]:
    """The module with `send` and `receive`, and what it calls each rank."""
    ranks = list(range(dist.get_world_size()))
    if backend != "nixl":
        return distributed, ranks
    from kvferry.integrations import nixl

    # NIXL leaves it to its users to pass the agents' metadata round.
    agent, metadata = nixl.default_agent(), [b""] * len(ranks)
    dist.all_gather_object(metadata, agent.get_agent_metadata())
    own = dist.get_rank()
    return nixl, [None if i == own else agent.add_remote_agent(metadata[i]) for i in ranks]


def run(rank: int, backend: str, rendezvous: str) -> None:
    device = "cpu"
    if torch.cuda.is_available():
        device = f"cuda:{int(os.environ.get('LOCAL_RANK', rank)) % torch.cuda.device_count()}"
        torch.cuda.set_device(device)
    ranks = PREFILL_RANKS + DECODE_RANKS
    dist.init_process_group(
        backend.replace("nixl", "gloo"), rendezvous, rank=rank, world_size=ranks
    )
    if rank < PREFILL_RANKS:
        prefill(rank, Rank(rank, PREFILL_RANKS, PREFILL_BLOCK, device), *connect(backend))
    else:
        rank -= PREFILL_RANKS
        decode(rank, Rank(rank, DECODE_RANKS, DECODE_BLOCK, device), *connect(backend))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["gloo", "nccl", "nixl"], default="gloo")
    backend = parser.parse_args().backend
    if "RANK" in os.environ:
        run(int(os.environ["RANK"]), backend, "env://")
    else:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("UCX_NET_DEVICES", "lo")
        with tempfile.TemporaryDirectory() as folder:
            arguments = (backend, f"file://{folder}/rendezvous")
            # Forking is safe, since CUDA has not been started, and imports PyTorch only once.
            torch.multiprocessing.start_processes(
                run, arguments, PREFILL_RANKS + DECODE_RANKS, start_method="fork"
            )
