"""One `vllm serve` on loopback, and a client for it."""

import asyncio
import contextlib
import json
import os
import re
import socket
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp
import psutil
from server_models import Model

_KVFERRY = {"spec_name": "KvferrySpec", "spec_module_path": "kvferry.integrations.vllm"}
# Each server's settings for the connector, and its environment.
SERVERS: dict[str, tuple[dict[str, str], dict[str, str]]] = {
    "vllm": ({}, {}),
    "blhnc": ({}, {"VLLM_KV_CACHE_LAYOUT": "BLHNC"}),
    "kvferry": (_KVFERRY, {}),
    **{codec: (_KVFERRY | {"codec": codec}, {}) for codec in ("lossless", "int8", "int4")},
}
_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    # This opens the routes that reset the cache and call the worker.
    "VLLM_SERVER_DEV_MODE": "1",
}


@dataclass
class Reply:
    # From the request to each token.
    seconds: list[float] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    cached_tokens: int = 0


class Server:
    def __init__(
        self, name: str, model: Model, host_bytes: int, flags: list[str], log: Path
    ) -> None:
        self.name, self.model, self.log = name, model, log
        settings, environment = SERVERS[name]
        connector = {
            "kv_connector": "OffloadingConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {"cpu_bytes_to_use": host_bytes, **settings},
        }
        # A fixed port might belong to a server of an earlier run.
        with socket.create_server(("127.0.0.1", 0)) as unused:
            port = unused.getsockname()[1]
        command = [
            *(sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model.path),
            *("--host", "127.0.0.1", "--port", str(port), "--disable-uvicorn-access-log"),
            *("--kv-transfer-config", json.dumps(connector), "--enable-prompt-tokens-details"),
            *("--worker-extension-cls", "server_worker.Extension"),
            *(("--load-format", "dummy") if model.is_random else ()),
            *flags,
        ]
        path = os.pathsep.join(
            [str(Path(__file__).parent), *filter(None, [os.getenv("PYTHONPATH")])]
        )
        environment = {**os.environ, **_ENVIRONMENT, **environment, "PYTHONPATH": path}
        with log.open("w") as file:
            self._process = psutil.Popen(command, stdout=file, stderr=file, env=environment)
        self._http = aiohttp.ClientSession(
            f"http://127.0.0.1:{port}",
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            raise_for_status=True,
        )

    async def wait_until_ready(self) -> None:
        while self._process.poll() is None:
            with contextlib.suppress(aiohttp.ClientError):
                async with self._http.get("/health"):
                    break
            await asyncio.sleep(0.25)
        else:
            raise RuntimeError(f"the server {self.name} did not start; see {self.log}")
        if self.model.is_random:
            await self.call_worker("redraw_weights")

    async def stop(self) -> None:
        await self._http.close()
        with contextlib.suppress(psutil.NoSuchProcess):
            family = [self._process, *self._process.children(recursive=True)]
            self._process.terminate()
            for process in (await asyncio.to_thread(psutil.wait_procs, family, 10))[1]:
                process.kill()

    async def _post(self, path: str, **body: Any) -> Any:
        async with self._http.post(path, json=body) as response:
            return await response.json()

    async def call_worker(self, method: str) -> Any:
        return (await self._post("/collective_rpc", method=method))["results"][0]

    async def metric(self, pattern: str) -> float:
        """The number that `pattern` captures in the server's metrics, or 0."""
        async with self._http.get("/metrics") as response:
            found = re.search(pattern, await response.text(), re.MULTILINE)
        return float(found[1]) if found else 0

    async def forget(self, *, on_host_too: bool = False) -> None:
        """Empties the GPU's cache. vLLM refuses that while blocks are in use or being stored."""
        deadline = time.monotonic() + 30
        while not (await self._post(f"/reset_prefix_cache?reset_external={on_host_too}"))[
            "success"
        ]:
            if time.monotonic() > deadline:
                raise TimeoutError(f"the server {self.name} would not reset its cache")
            await asyncio.sleep(0.01)
        await self.call_worker("wipe_cache")

    async def complete(
        self, prompt: list[int], tokens: int, *, logprobs: bool = False, reply: Reply | None = None
    ) -> Reply:
        """A caller that may cancel it passes `reply`, to keep what has arrived."""
        body = {
            "prompt": prompt,
            "max_tokens": tokens,
            "temperature": 0,
            "ignore_eos": True,
            "logprobs": 0 if logprobs else None,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        data, reply = aiohttp.JsonPayload(body), reply or Reply()
        start = time.perf_counter()
        async with self._http.post("/v1/completions", data=data) as response:
            async for line in response.content:
                if not line.startswith(b"data: {"):
                    continue
                event = json.loads(line.removeprefix(b"data: "))
                if "error" in event:
                    raise RuntimeError(f"the server {self.name} failed a request: {event['error']}")
                for choice in event["choices"]:
                    reply.seconds.append(time.perf_counter() - start)
                    reply.logprobs += (choice.get("logprobs") or {}).get("token_logprobs", [])
                if details := (event.get("usage") or {}).get("prompt_tokens_details"):
                    reply.cached_tokens = details["cached_tokens"]
        return reply
