"""Transfers with PyTorch and CuPy on a GPU."""

import time

import numpy as np
import pytest

import kvferry

PAGED = "kv block token head dim"
UNIVERSAL = "block head layer kv token dim"


def stall(torch):
    """Holds the current stream back for about a third of a second."""
    torch.cuda._sleep(600_000_000)


def rows(torch):
    src = torch.randn(8, 4096, device="cuda")
    dst = torch.zeros(8, 4096, pin_memory=True)
    pools = kvferry.Pool(src, "block dim"), kvferry.Pool(dst, "block dim")
    kvferry.transfer(*pools, [0], [0]).wait()
    return src, dst.zero_(), pools


@pytest.mark.parametrize("route", ["auto", "kernel", "copy_engine", "staged"])
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "bfloat16", "float32"])
def test_out_and_back(torch, dtype, route):
    dtype = getattr(torch, dtype)
    layers = [torch.randn(2, 6, 16, 3, 64, device="cuda").to(dtype) for _ in range(5)]
    pinned = torch.zeros(4, 3, 5, 2, 16, 64).to(dtype).pin_memory()
    gpu, host = kvferry.Pool(layers, PAGED), kvferry.Pool(pinned, UNIVERSAL)
    before = torch.stack([layer.view(torch.uint8) for layer in layers]).cpu()
    work = kvferry.transfer(gpu, host, [5, 1], torch.tensor([2, 0]), route=route, max_sms=2)
    work.wait()
    assert route in ("auto", work.route)
    assert pinned.view(torch.uint8)[[2, 0]].equal(before[:, :, [5, 1]].permute(2, 4, 0, 1, 3, 5))
    assert not pinned.view(torch.uint8)[[1, 3]].any()
    kvferry.transfer(host, gpu, [2], [3], route=route)
    before[:, :, 3] = before[:, :, 5]
    assert torch.stack([layer.view(torch.uint8) for layer in layers]).cpu().equal(before)


@pytest.mark.parametrize("form", ["current", "object", "handle"])
def test_follows_its_stream_without_waiting(torch, form):
    src, dst, pools = rows(torch)
    src.fill_(1)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        stall(torch)
        src.fill_(2)
        if form == "current":
            work = kvferry.transfer(*pools, [1], [0])
    if form != "current":
        work = kvferry.transfer(
            *pools, [1], [0], stream=stream if form == "object" else stream.cuda_stream
        )
    assert not dst.any()
    work.wait()
    assert (dst[0] == 2).all()


def test_a_graph_keeps_its_tensors_and_reads_ids_at_each_replay(torch):
    src, dst, pools = rows(torch)
    ids, graph = torch.tensor([1, 2], device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work = kvferry.transfer(*pools, ids, range(2))
        kvferry.transfer(kvferry.Pool(src, "block dim"), pools[1], [7], [7])
    expected = src.cpu()
    del src, pools
    junk = [torch.zeros(8, 4096, device="cuda") for _ in range(8)]
    assert not dst.any()
    for chosen in ([1, 2], [6, 0]):
        ids.copy_(torch.tensor(chosen))
        graph.replay()
        torch.cuda.synchronize()
        work.check_ids()
        assert dst[[0, 1, 7]].equal(expected[[*chosen, 7]])
    ids[1] = len(junk)
    graph.replay()
    torch.cuda.synchronize()
    with pytest.raises(IndexError, match="position 1 is 8"):
        work.check_ids()


def test_tensors_live_until_the_gpu_is_done_and_no_longer(torch):
    src, dst, pools = rows(torch)
    expected, stream = src.cpu(), torch.cuda.Stream()
    time.sleep(0.2)
    with torch.cuda.stream(stream):
        stall(torch)
        kvferry.transfer(*pools, range(8), range(8))
    held = torch.cuda.memory_allocated()
    del src, pools
    assert torch.cuda.memory_allocated() == held
    junk = [torch.zeros(8, 4096, device="cuda") for _ in range(8)]
    stream.synchronize()
    assert dst.equal(expected)
    del junk
    deadline = time.monotonic() + 30
    while torch.cuda.memory_allocated() >= held:
        assert time.monotonic() < deadline, "the source was never released"
        time.sleep(0.01)


def test_host_memory_is_ready_when_nobody_could_wait_for_it(torch):
    src, _, (gpu, pinned) = rows(torch)
    direct, relayed = np.zeros((2, 8, 4096), np.float32)
    stall(torch)
    kvferry.transfer(gpu, pinned, range(8), range(8))
    kvferry.transfer(pinned, kvferry.Pool(relayed, "block dim"), range(8), range(8))
    seen = [relayed.copy()]
    stall(torch)
    kvferry.transfer(gpu, kvferry.Pool(direct, "block dim"), range(7, -1, -1), range(7, -1, -1))
    seen.append(direct.copy())
    assert (np.array(seen) == src.cpu().numpy()).all()


def test_cupy_runs_on_its_own_current_stream(torch):
    cupy = pytest.importorskip("cupy", reason="NOT RUN: CuPy is not installed")
    values = np.arange(4 * 64, dtype=np.float32).reshape(4, 64)
    stream = torch.cuda.Stream()
    with cupy.cuda.ExternalStream(stream.cuda_stream):
        first, src, dst = (cupy.asarray(array) for array in (values, 0 * values, 0 * values))
        pools = kvferry.Pool(src, "block dim"), kvferry.Pool(dst, "block dim")
        ids = cupy.asarray(np.array([3, 2, 1, 0], np.int32))
        kvferry.transfer(*pools, ids, range(4)).wait()
        with torch.cuda.stream(stream):
            stall(torch)
        src.data.copy_from_device_async(first.data, values.nbytes)
        kvferry.transfer(*pools, ids, range(4)).wait()
        assert (dst.get() == values[::-1]).all()


def test_bad_arguments_for_a_gpu(torch):
    _, dst, pools = rows(torch)
    with pytest.raises(TypeError, match="must be a CUDA stream"):
        kvferry.transfer(*pools, [0], [0], stream="default")
    with pytest.raises(TypeError, match="contiguous int32 or int64"):
        kvferry.transfer(*pools, torch.zeros(1, dtype=torch.int16, device="cuda"), [0])
    with pytest.raises(ValueError, match="CPU cannot reach device memory"):
        kvferry.transfer(*pools, [0], [0], route="cpu")
    torch.cuda.synchronize()
    assert not dst.any()
