"""32K tokens of Llama 70B between two processes on loopback, beside each transport used directly.

Both caches lie on the GPU, in scattered blocks. Each figure is kvferry's speed over the peer's.
"""

import functools
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import nixl
import numpy as np
import torch
import torch.distributed as dist

import kvferry
from kvferry.integrations import distributed
from kvferry.integrations import nixl as over_nixl

TOKENS, LAYERS, DIM, ROUNDS = 32_768, 80, 128, 3
# The relative error that each codec may leave in normal values.
ERRORS = {None: 0, "lossless": 0, "int8": 0.015}
Move = Callable[[], object]


def swap(value: Any) -> Any:
    values = [None, None]
    dist.all_gather_object(values, value)
    return values[1 - dist.get_rank()]


class Cache:
    """In vLLM's layout, where a page has one layer's K and V. Rank 0 sends, and rank 1 receives."""

    def __init__(self, heads: int, page_tokens: int) -> None:
        self.is_sender, pages = dist.get_rank() == 0, TOKENS // page_tokens
        shape = LAYERS, pages + pages // 4, page_tokens, heads, 2, DIM
        self.array = torch.zeros(shape, dtype=torch.bfloat16, device="cuda")
        self.pool = kvferry.Pool(list(self.array), "block token head kv dim")
        self.blocks = np.random.default_rng(dist.get_rank()).permutation(shape[1])[:pages]
        self.nbytes = self.pool.block_bytes() * pages
        if self.is_sender:
            self.array.normal_()
        self._expected = swap(self._sample())

    def _sample(self) -> Any:
        return self.array[::13, self.blocks[::-29].tolist()].float().cpu()

    def checked(self, move: Move, error: float = 0) -> Move:
        if not self.is_sender:
            self.array.zero_()
        torch.cuda.synchronize()
        seconds(move)
        if not self.is_sender:
            assert (self._sample() - self._expected).norm() <= error * self._expected.norm()
        return move

    def by_kvferry(self, module: Any, peer: Any, codec: str | None, **options: Any) -> Move:
        call = functools.partial(module.send, codec=codec) if self.is_sender else module.receive
        move = functools.partial(call, self.pool, self.blocks, TOKENS, peer, request=1, **options)
        return self.checked(move, ERRORS[codec])


def seconds(move: Move) -> float:
    """Until both ranks are done."""
    dist.barrier()
    start = time.perf_counter()
    move()
    own = time.perf_counter() - start
    return float(max(own, swap(own)))


def compare(title: str, cache: Cache, peers: dict[str, Move], ours: dict[str, Move]) -> None:
    times: dict[str, list[float]] = {name: [] for name in peers | ours}
    for _ in range(ROUNDS):
        for name, move in (peers | ours).items():
            times[name].append(seconds(move))
    speeds = {name: cache.nbytes / statistics.median(own) / 1e9 for name, own in times.items()}
    best = max(speeds[name] for name in peers)
    cells = [f"{name} {speeds[name]:.2f} GB/s" for name in peers]
    cells += [f"{name} {speeds[name] / best:.2f}" for name in ours]
    if cache.is_sender:
        print(f"  {title}: {', '.join(cells)}", flush=True)


class Agent:
    def __init__(self, transports: str) -> None:
        # UCX reads this as each agent is made.
        os.environ["UCX_TLS"] = transports
        self.own = nixl.nixl_agent(f"{transports} {dist.get_rank()}")
        self.peer = self.own.add_remote_agent(swap(self.own.get_agent_metadata()))

    def write(self, memory: Any, starts: Any, nbytes: int) -> Move:
        """Of the pieces of `memory` that start at those offsets. A read is slower."""
        agent, kind = self.own, "VRAM" if memory.is_cuda else "DRAM"
        agent.add_remote_agent(
            swap(agent.get_partial_agent_metadata(agent.register_memory(memory)))
        )
        pieces = np.array([(memory.data_ptr() + each, nbytes, 0) for each in starts], np.uint64)
        here = agent.prep_xfer_dlist("", pieces, kind)
        there = agent.prep_xfer_dlist(self.peer, swap(pieces), kind)
        all_of_them = np.arange(len(pieces), dtype=np.int32)

        def move() -> None:
            if dist.get_rank() == 0:
                handle = agent.make_prepped_xfer("WRITE", here, all_of_them, there, all_of_them)
                state = agent.transfer(handle)
                while state == "PROC":
                    time.sleep(1e-4)
                    state = agent.check_xfer_state(handle)
                assert state == "DONE"
                handle.release()

        return move


def over_gloo(cache: Cache, host: Any) -> None:
    peer = int(cache.is_sender)
    plain = functools.partial(dist.send if cache.is_sender else dist.recv, host, peer)
    ours = {"kvferry": cache.by_kvferry(distributed, peer, None)}
    compare("gloo", cache, {"dist.send from the host": plain}, ours)


def over_tcp(cache: Cache, host: Any, agent: Agent) -> None:
    ours = {
        codec or "plain": cache.by_kvferry(over_nixl, agent.peer, codec, agent=agent.own)
        for codec in ERRORS
    }
    peers = {"one write from the host": agent.write(host, [0], host.nbytes)}
    compare("NIXL over TCP", cache, peers, ours)


def beside_descriptors(cache: Cache, agent: Agent) -> None:
    page, array = cache.array[0, 0], cache.array
    pages = (np.arange(LAYERS)[:, None] * array.shape[1] + cache.blocks).ravel()
    write = agent.write(array, (pages * page.nbytes).tolist(), page.nbytes)
    peers = {"a descriptor for each": cache.checked(write)}
    ours = {"kvferry": cache.by_kvferry(over_nixl, agent.peer, None, agent=agent.own)}
    compare(f"NIXL, {len(pages):,} pages of {len(page)} tokens", cache, peers, ours)


def run(rank: int, folder: str) -> None:
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    tcp, fastest, kept = Agent("tcp,cuda_copy"), Agent("all"), []
    for name, heads in (("TP8", 1), ("TP4", 2)):
        caches = [Cache(heads, page_tokens) for page_tokens in (16, 64)]
        host = torch.randint(256, [caches[0].nbytes], dtype=torch.uint8, device="cuda").cpu()
        # The agents hold this memory's registrations to the end.
        kept.append((caches, host))
        if rank == 0:
            print(f"{torch.cuda.get_device_name()}, {name}: {host.nbytes / 1e9:.2f} GB", flush=True)
        over_gloo(caches[0], host)
        over_tcp(caches[0], host, tcp)
        for cache in caches:
            beside_descriptors(cache, fastest)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.update(GLOO_SOCKET_IFNAME="lo", UCX_NET_DEVICES="lo")
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(run, (scratch,), nprocs=2)
