"""Two ranks over gloo on loopback, with the caches on a GPU if there is one."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

RANKS = Path(__file__).with_name("two_ranks.py")


@pytest.mark.skipif(
    not importlib.util.find_spec("torch"), reason="NOT RUN: PyTorch is not installed"
)
def test_each_codec_a_disagreement_and_a_sender_that_dies(tmp_path):
    # PyTorch cannot run on the simulated driver.
    env = {name: value for name, value in os.environ.items() if "kvferry_simulator" not in value}
    ranks = [
        subprocess.Popen(
            [sys.executable, RANKS, str(rank), f"file://{tmp_path}/store"],
            env=env | {"GLOO_SOCKET_IFNAME": "lo"},
        )
        for rank in range(2)
    ]
    try:
        assert [rank.wait(120) for rank in ranks] == [7, 0]
    finally:
        for rank in ranks:
            rank.kill()
