"""What server.py sends to its servers. Each load takes them all, and has them take turns."""

import asyncio
import contextlib
import random
import statistics
import time
from collections.abc import Awaitable, Callable, Iterable
from itertools import pairwise
from typing import Any, NamedTuple

from server_process import Reply, Server

Figures = dict[str, dict[str, Any]]
# A session starts with this many tokens. Each turn adds some, and asks for a short answer.
_SESSION_TOKENS, _TURN_TOKENS, _ANSWER_TOKENS = 4096, 256, 32
# The working sets of the sweep, over the tokens that vLLM's own offloading holds.
_SWEEP = (0.5, 0.9, 1.3, 1.9, 2.8, 4.0)
_LOSSY = ("int8", "int4")


class Sizes(NamedTuple):
    # What vLLM's own offloading holds.
    host_tokens: int
    clients: int
    longest: int
    soak_seconds: float


def _tokens(server: Server, count: int, *seed: Any) -> list[int]:
    # The first ids are often special.
    return random.Random(repr(seed)).choices(range(256, server.model.vocabulary), k=count)


def _ms(seconds: Iterable[float]) -> float:
    return round(1e3 * statistics.median(seconds), 2)


async def _send(server: Server, prompts: list[list[int]], tokens: int, clients: int) -> list[Reply]:
    queue, replies = iter(prompts), []

    async def client() -> None:
        for prompt in queue:
            replies.append(await server.complete(prompt, tokens))

    await asyncio.gather(*(client() for _ in range(clients)))
    return replies


async def reload(servers: list[Server], sizes: Sizes) -> Figures:
    """Compares a load with a hit on the GPU. A recomputed prefix differs in its last bits."""
    figures = {}
    for server in servers:
        prompt = _tokens(server, min(sizes.longest, 8192) + 8, "reload")
        await server.complete(prompt, 1)
        hit = await server.complete(prompt, 16, logprobs=True)
        await server.forget()
        loaded = await server.complete(prompt, 16, logprobs=True)
        is_same = hit.logprobs == loaded.logprobs and len(hit.logprobs) == 16
        if not loaded.cached_tokens or not (is_same or server.name in _LOSSY):
            raise RuntimeError(f"{server.name}: a hit gave {hit}, but a reload gave {loaded}")
        figures[server.name] = {
            "tokens held": int(await server.metric(r'cpu_kv_cache_size_tokens="(\d+)"')),
            "same log-probabilities": is_same,
            "difference in the first": round(abs(hit.logprobs[0] - loaded.logprobs[0]), 4),
        }
    return figures


async def first_token(servers: list[Server], sizes: Sizes) -> Figures:
    prompt = _tokens(servers[0], sizes.longest + 8, "first token")
    times: dict[str, list[tuple[float, float]]] = {server.name: [] for server in servers}
    # vLLM stores a step's blocks during the next, so the prompt is sent twice.
    for server in servers * 2:
        await server.complete(prompt, 1)
    for _ in range(7):
        for server in servers:
            await server.forget()
            loaded, hit = [await server.complete(prompt, 1) for _ in range(2)]
            if loaded.cached_tokens != hit.cached_tokens:
                raise RuntimeError(f"{server.name} loaded only {loaded.cached_tokens} tokens")
            times[server.name].append((loaded.seconds[0], hit.seconds[0]))
    columns = ("from the host, ms", "from the GPU, ms")
    return {
        name: dict(zip(columns, map(_ms, zip(*pairs, strict=True)), strict=True))
        for name, pairs in times.items()
    }


async def _begin(server: Server, sessions: range, clients: int) -> None:
    await _send(server, [_tokens(server, _SESSION_TOKENS, each) for each in sessions], 1, clients)


def _turns(server: Server, sessions: int, turns: int, seed: Any) -> list[list[int]]:
    """In each turn every session speaks once, in a new order."""
    histories, prompts = [_tokens(server, _SESSION_TOKENS, each) for each in range(sessions)], []
    for turn in range(turns):
        for each in random.Random(repr((seed, turn))).sample(range(sessions), sessions):
            histories[each] = histories[each] + _tokens(server, _TURN_TOKENS, seed, turn, each)
            prompts.append(histories[each])
    return prompts


async def _timed(
    server: Server, prompts: list[list[int]], clients: int
) -> tuple[float, list[Reply]]:
    start = time.perf_counter()
    replies = await _send(server, prompts, _ANSWER_TOKENS, clients)
    return time.perf_counter() - start, replies


async def chat(servers: list[Server], sizes: Sizes) -> Figures:
    """Sessions that fit in the host's memory, and not in the GPU's."""
    sessions = 2 * sizes.host_tokens // (3 * _SESSION_TOKENS)
    runs: dict[str, list[tuple[float, list[Reply]]]] = {server.name: [] for server in servers}
    for server in servers:
        await server.forget(on_host_too=True)
        await _begin(server, range(sessions), sizes.clients)
    for number, order in enumerate((servers, servers[::-1])):
        prompts = _turns(servers[0], sessions, 3, number)
        for server in order:
            runs[server.name].append(await _timed(server, prompts, sizes.clients))
    figures = {}
    for name, rounds in runs.items():
        replies = [reply for _, each in rounds for reply in each]
        figures[name] = {
            "requests a second": round(len(replies) / sum(seconds for seconds, _ in rounds), 2),
            "between tokens, ms": _ms(b - a for each in replies for a, b in pairwise(each.seconds)),
            "first token, ms": _ms(each.seconds[0] for each in replies),
        }
    return figures


async def sweep(servers: list[Server], sizes: Sizes) -> Figures:
    """Requests a second as the sessions outgrow the host's memory."""
    # These two hold what vLLM's default does, so their curves would be its curve.
    figures: Figures = {each.name: {} for each in servers if each.name not in ("blhnc", "kvferry")}
    servers, begun = [each for each in servers if each.name in figures], 0
    for server in servers:
        await server.forget(on_host_too=True)
    for share in _SWEEP:
        # A session keeps its last turn, and the one that it adds now.
        sessions = int(share * sizes.host_tokens) // (_SESSION_TOKENS + 2 * _TURN_TOKENS)
        prompts = _turns(servers[0], sessions, 1, share)
        for server in servers:
            await _begin(server, range(begun, sessions), sizes.clients)
            seconds, _ = await _timed(server, prompts, sizes.clients)
            figures[server.name][str(share)] = round(sessions / seconds, 2)
        begun = sessions
    return figures


async def _soak(server: Server, sizes: Sizes) -> dict[str, Any]:
    sessions = 5 * sizes.host_tokens // (4 * _SESSION_TOKENS)
    prompts = [_tokens(server, _SESSION_TOKENS + 8, each) for each in range(sessions)]
    expected = [(await server.complete(each, 1, logprobs=True)).logprobs[0] for each in prompts]
    differences: list[float] = []
    cancelled, memory = [], []
    deadline = time.monotonic() + sizes.soak_seconds

    async def client(choose: random.Random) -> None:
        while time.monotonic() < deadline:
            session, reply = choose.randrange(sessions), Reply()
            # Long answers outgrow the GPU's cache, so that vLLM preempts some of them.
            request = server.complete(
                prompts[session], choose.randrange(1, 600), logprobs=True, reply=reply
            )
            is_impatient = choose.random() < 0.4
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(request, choose.expovariate(1) if is_impatient else None)
                is_impatient = False
            cancelled.append(is_impatient)
            differences.extend(abs(first - expected[session]) for first in reply.logprobs[:1])

    async def watch() -> None:
        while time.monotonic() < deadline:
            await asyncio.sleep(sizes.soak_seconds / 6)
            memory.append(await server.call_worker("memory_mib"))

    await asyncio.gather(watch(), *(client(random.Random(i)) for i in range(3 * sizes.clients)))
    return {
        "requests": len(cancelled),
        "cancelled": sum(cancelled),
        "preempted": int(await server.metric(r"^vllm:num_preemptions_total\S* (\S+)")),
        "GB loaded": round(await server.metric(r"^vllm:kv_offload_load_bytes\w*\S* (\S+)") / 1e9),
        "worst difference in the first log-probability": round(max(differences), 4),
        **{f"{key} MiB": [each[key] for each in memory] for key in memory[0]},
    }


async def soak(servers: list[Server], sizes: Sizes) -> Figures:
    """Cancels and preempts requests. It is not timed, so the servers run side by side.

    Batches change the last bits of a result, so read each difference beside vLLM's own.
    """
    figures = await asyncio.gather(*(_soak(server, sizes) for server in servers))
    return {server.name: each for server, each in zip(servers, figures, strict=True)}


LOADS: dict[str, Callable[[list[Server], Sizes], Awaitable[Figures]]] = {
    load.__name__: load for load in (reload, first_token, chat, sweep, soak)
}
