"""Every Python example in the README and docs/, and the links between the pages.

A page's examples run in order and share their names. With no GPU, "cuda" becomes "cpu", and those
whose fence says `gpu` are not run. One whose fence says `ranks` is a program for two ranks, and
tests/engines/test_ranks.py runs the one whose fence says `nixl`.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
PATHS = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = {str(page.relative_to(ROOT)).removeprefix("docs/"): page for page in PATHS}


def examples(name):
    return re.findall(r"^```python ?(\w*)\n(.*?)^```", PAGES[name].read_text(), re.M | re.S)


def pages_with(kind):
    return [name for name in PAGES if any(own == kind for own, _ in examples(name))]


def run_page(name, kinds, device):
    names = {}
    for kind, source in examples(name):
        if "transformers" in source:
            pytest.importorskip("transformers", reason="NOT RUN: transformers is not installed")
        if kind in kinds:
            exec(compile(source.replace('"cuda"', f'"{device}"'), name, "exec"), names)
    assert "kvferry" in names or "OffloadedCache" in names


@pytest.fixture
def any_torch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return pytest.importorskip("torch", reason="NOT RUN: PyTorch is not installed")


@pytest.mark.parametrize("name", pages_with(""))
def test_on_the_cpu(name, any_torch):
    run_page(name, [""], "cpu")


@pytest.mark.parametrize("name", dict.fromkeys(pages_with("") + pages_with("gpu")))
def test_on_a_gpu(name, any_torch, torch):
    run_page(name, ["", "gpu"], "cuda")


@pytest.mark.parametrize("name", pages_with("ranks"))
def test_on_two_ranks(name, any_torch):
    (source,) = (source for kind, source in examples(name) if kind == "ranks")
    if not any_torch.cuda.is_available():
        source = source.replace('"cuda"', '"cpu"')
    Path("example.py").write_text(source)
    # PyTorch cannot run on the simulated driver.
    env = {name: value for name, value in os.environ.items() if "kvferry_simulator" not in value}
    env |= {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(sys.path)}
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    command = [sys.executable, *torchrun.split(), "example.py"]
    subprocess.run(command, env=env, check=True, timeout=120)


def test_no_example_has_a_fence_that_is_not_run():
    assert {kind for name in PAGES for kind, _ in examples(name)} <= {"", "gpu", "ranks", "nixl"}


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    for path, heading in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", PAGES[name].read_text()):
        target = PAGES[name].parent / path if path else PAGES[name]
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
        anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
        assert heading in ["", *anchors], f"{target.name} has no {heading}"
