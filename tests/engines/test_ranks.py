"""`send` and `receive` between two real processes on loopback, over each transport.

The cases are in two_ranks.py. The caches lie on a GPU if there is one, and then NCCL is tested too.
"""

import base64
import importlib.util
import json
import os
import re
import select
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import kvferry
from kvferry.integrations import distributed
from kvferry.integrations._ranks import calls, link, memory

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
EXAMPLE = ROOT / "bindings/python/examples/disaggregated.py"
SOURCE = (HERE / "two_ranks.py").read_text()
CASES, LAST_CASES, NIXL_CASES = (
    re.findall(rf"^def ({kind}_\w+)", SOURCE, re.M) for kind in ("case", "last", "nixl")
)
LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "UCX_NET_DEVICES": "lo",
    "UCX_TLS": "tcp,cuda" if torch.cuda.is_available() else "tcp",
    "NIXL_LOG_LEVEL": "FATAL",
}
# NIXL's bindings crash if they are loaded after conda-forge's PyTorch, whose protobuf is shared.
NIXL_FIRST = (
    "import nixl_cu13, runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], {}, '__main__')"
)


def start(transport, *arguments, **variables):
    if transport == "nixl" and not importlib.util.find_spec("nixl_cu13"):
        pytest.skip("NOT RUN: NIXL is not installed")
    if transport == "nccl" and not torch.cuda.is_available():
        pytest.skip("NOT RUN: no GPU")
    return subprocess.Popen(
        [sys.executable, *["-c", NIXL_FIRST] * (transport == "nixl"), *map(str, arguments)],
        env=os.environ | LOOPBACK | variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
    )


class Pair:
    def __init__(self, transport, folder):
        # NCCL takes two ranks on one GPU only if they seem to be on different hosts.
        self.ranks = [
            start(transport, HERE / "two_ranks.py", transport, rank, folder, NCCL_HOSTID=f"h{rank}")
            for rank in range(2)
        ]

    def run(self, case):
        """Whether each rank got through it."""
        for rank in self.ranks:
            rank.stdin.write(f"{case}\n".encode())
        return [self._has_passed(rank) for rank in self.ranks]

    @staticmethod
    def _has_passed(rank):
        while select.select([rank.stdout], [], [], 90)[0] and (line := rank.stdout.readline()):
            if line == b"passed\n":
                return True
        return False

    def end(self):
        """The ranks' exit codes."""
        try:
            for rank in self.ranks:
                rank.stdin.close()
            return [rank.wait(30) for rank in self.ranks]
        finally:
            for rank in self.ranks:
                rank.kill()


@pytest.fixture(scope="module", params=["gloo", "nixl", "nccl"])
def transport(request):
    return request.param


@pytest.fixture(scope="module")
def pairs(transport):
    """The cases share a pair, which shows that it stays usable, unless one of them fails."""
    pairs = []
    yield pairs
    assert [pair.end() for pair in pairs] == [[0, 0]] * len(pairs)


def run_shared(case, transport, pairs, folder):
    pair = pairs.pop() if pairs else Pair(transport, folder)
    assert pair.run(case) == [True, True], pair.end()
    pairs.append(pair)


@pytest.mark.parametrize("case", CASES)
def test_between_two_ranks(case, transport, pairs, tmp_path):
    run_shared(case, transport, pairs, tmp_path)


@pytest.mark.parametrize("case", NIXL_CASES)
def test_what_only_nixl_has(case, tmp_path):
    pair = Pair("nixl", tmp_path)
    assert (pair.run(case), pair.end()) == ([True, True], [0, 0])


@pytest.mark.parametrize("case", LAST_CASES)
def test_rank_0_is_killed(case, transport, tmp_path):
    pair = Pair(transport, tmp_path)
    assert (pair.run(case), pair.end()) == ([False, True], [-9, 0])


@pytest.mark.parametrize("name", ["gloo", "nixl"])
def test_four_decode_ranks_get_their_heads(name):
    example = start(name, EXAMPLE, "--backend", name)
    output, _ = example.communicate(timeout=300)
    assert (example.returncode, output.count(b"has its heads")) == (0, 4)


def test_the_manual_s_example_over_nixl(tmp_path):
    page = (ROOT / "docs/distributed.md").read_text()
    (source,) = re.findall(r"^```python nixl\n(.*?)^```", page, re.M | re.S)
    source = source.replace('"cuda"', '"cuda"' if torch.cuda.is_available() else '"cpu"')
    store = f'"gloo", "file://{tmp_path}/store", rank=int(__import__("sys").argv[1]), world_size=2'
    (tmp_path / "example.py").write_text(source.replace('"gloo"', store))
    ranks = [start("nixl", tmp_path / "example.py", rank) for rank in range(2)]
    assert [rank.wait(90) for rank in ranks] == [0, 0]


class Replay(link.Link):
    """A sender of this version of the protocol, from the messages and the chunk that it sent."""

    def __init__(self, **changes):
        super().__init__("the sample", memory.Buffers())
        self.sample = json.loads((ROOT / "tests/samples/ranks-3.json").read_text())
        self.on_message(json.dumps(self.sample["offer"] | changes))

    def _post(self, message):
        self.on_posted()
        self.answer = json.loads(message)
        if self.answer["kind"] == "accept":
            self.on_message(json.dumps(self.sample["chunk"]))

    def _expect(self, chunk):
        chunk.buffer[: chunk.nbytes] = torch.tensor(list(base64.b64decode(self.sample["bytes"])))
        self.on_arrived(chunk.key)

    _push = _close = None


def test_a_sender_of_the_same_version_is_understood_and_no_other():
    cache = torch.zeros(1, 8, 2, 64, dtype=torch.bfloat16)
    kv = kvferry.Pool(cache, "block token kv dim"), [0], 8, None
    with pytest.raises(ValueError, match="protocol is 4 on the sender, but 3 on the receiver"):
        calls.receive(Replay(protocol=4), kv, 17, 5, False)
    calls.receive(sender := Replay(), kv, 17, 5, False)
    assert cache.ravel().equal((torch.arange(1024) / 64).bfloat16())
    assert sender.answer == {
        "kind": "end",
        "serial": sender.sample["offer"]["serial"],
        "error": None,
        "is_withdrawn": False,
    }


def test_a_call_that_meets_a_withdrawn_offer_waits_for_the_next():
    class TimedOut(Replay):
        def _post(self, message):
            if json.loads(message).get("serial") != 1:
                return super()._post(message)
            self.on_posted()
            end = {"kind": "end", "serial": 1, "error": ["TimeoutError", ""], "is_withdrawn": True}
            for each in (end, self.sample["offer"]):
                self.on_message(json.dumps(each))

    cache = torch.zeros(1, 8, 2, 64, dtype=torch.bfloat16)
    kv = kvferry.Pool(cache, "block token kv dim"), [0], 8, None
    calls.receive(TimedOut(serial=1), kv, 17, 5, False)
    assert cache.ravel()[-1] == 16


@pytest.mark.parametrize(
    ("config", "takes_gpu"),
    [("cpu:gloo,cuda:nccl", True), ("cuda:nccl", True), ("cpu:gloo,cuda:gloo", False)],
)
def test_the_back_end_is_chosen_by_device(monkeypatch, config, takes_gpu):
    monkeypatch.setattr(torch.distributed, "get_backend", lambda _: "undefined")
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda _: config)
    assert distributed._takes_gpu(None) == takes_gpu
