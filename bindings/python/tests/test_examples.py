"""The examples, on a GPU if there is one and else on the CPU."""

import importlib.util
import os
import pathlib
import subprocess
import sys

import pytest

EXAMPLES = pathlib.Path(__file__).parent.parent / "examples"


def run(example, *needs):
    for module in needs:
        if importlib.util.find_spec(module) is None:
            pytest.skip(f"NOT RUN: {module} is not installed")
    command = [sys.executable, EXAMPLES / example]
    # PyTorch cannot run on the simulated driver.
    env = {name: value for name, value in os.environ.items() if "kvferry_simulator" not in value}
    output = subprocess.run(
        command, stdout=subprocess.PIPE, text=True, check=True, timeout=600, env=env
    ).stdout
    print(output)
    return output


def test_a_llama_decodes_the_same_after_an_offload():
    assert "the logits are bit-identical" in run("offload_llama.py", "torch", "transformers")
