"""Arrays that move or are dropped, and processes that fork or end, with work in flight."""

import os
import signal
import threading

import numpy as np
import pytest
from scripts import run_script

import kvferry


@pytest.fixture
def cpu_torch():
    return pytest.importorskip("torch", reason="NOT RUN: PyTorch is not installed")


def ones():
    return kvferry.Pool(np.ones((4, 1024), np.float32), "block dim")


def test_a_pool_keeps_the_storage_that_a_tensor_gives_up(cpu_torch):
    tensor = cpu_torch.full((4, 1024), 3.0)
    pool = kvferry.Pool(tensor, "block dim")
    tensor.data = cpu_torch.zeros(1)
    others = [cpu_torch.zeros(4, 1024) for _ in range(8)]
    kvferry.transfer(ones(), pool, [0, 1], [0, 1])
    kept = kvferry.Pool.like(pool)
    kvferry.transfer(pool, kept, range(4), range(4))
    assert not any(other.any() for other in others)
    assert cpu_torch.from_dlpack(kept.buffer).view(cpu_torch.float32)[:, 0].tolist() == [1, 1, 3, 3]


@pytest.mark.parametrize(
    "change",
    [
        lambda tensor: tensor.share_memory_(),
        lambda tensor: tensor.resize_(1 << 20),
        lambda tensor: tensor.untyped_storage().resize_(0),
    ],
)
def test_storage_that_has_moved_is_never_touched(cpu_torch, change):
    layers = [cpu_torch.zeros(4, 512) for _ in range(2)]
    pool, other = kvferry.Pool(layers, "block dim"), cpu_torch.zeros(2, 4, 512)
    other = kvferry.Pool(other, "layer block dim")
    plan, joined = kvferry.plan(other, pool, [0], [0]), kvferry.Pool.join([pool])
    change(layers[1])
    for use in (plan.run, lambda: kvferry.transfer(joined, other, [0], [0])):
        with pytest.raises(RuntimeError, match="array 1 of the pool has been moved or resized"):
            use()


def test_a_resized_numpy_array_is_never_touched():
    base = np.zeros(4096, np.float32)
    pool = kvferry.Pool(base.reshape(4, 1024), "block dim")
    base.resize(1 << 22, refcheck=False)
    with pytest.raises(RuntimeError, match="moved or resized"):
        kvferry.transfer(ones(), pool, [0], [0])


def test_autograd_learns_of_an_overwrite(cpu_torch):
    weight, saved = cpu_torch.ones(4, 1024, requires_grad=True), cpu_torch.full((4, 1024), 2.0)
    pool, loss = kvferry.Pool(saved, "block dim"), (weight * saved).sum()
    kvferry.transfer(pool, ones(), [0], [0])
    loss.backward(retain_graph=True)
    kvferry.transfer(ones(), pool, [0], [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with cpu_torch.inference_mode():
        cache = cpu_torch.zeros(4, 1024)
    kvferry.transfer(ones(), kvferry.Pool(cache, "block dim"), [0], [0])
    assert cache[0].all()


def test_a_child_forked_during_a_copy_can_copy():
    run_script("""
        import os, signal, threading, numpy as np, kvferry
        src, dst = np.ones((2, 1 << 24), "u1"), np.zeros((2, 1 << 25), "u1")
        pools = kvferry.Pool(src, "block dim"), kvferry.Pool(dst[:, ::2], "block dim")
        threading.Thread(target=kvferry.transfer, args=(*pools, range(2), range(2))).start()
        while not dst[0, 0]:
            pass
        if (child := os.fork()) == 0:
            signal.alarm(60)
            src[0] = 2
            kvferry.transfer(*pools, [0], [1])
            os._exit(int(not (dst[1, ::2] == 2).all()))
        assert os.waitpid(child, 0)[1] == 0
    """)


def test_the_process_ends_cleanly_while_arrays_are_being_released(gpu):
    is_simulated = hasattr(gpu, "driver")
    make = "DriverGpu(1)" if is_simulated else "TorchGpu(__import__('torch'), 0)"
    # The slow finaliser makes the background thread meet the end of the interpreter.
    for waits in ("work.wait()", "gpu.stall()"):
        result = run_script(f"""
            import time, numpy as np, kvferry
            from driver_gpu import DriverGpu
            from torch_gpu import TorchGpu

            class Slow(np.ndarray):
                def __del__(self, sleep=time.sleep):
                    sleep(0.3)

            gpu, values = {make}, np.ones((8, 4096), np.float32)
            pinned = gpu.pinned(values)[1].view(Slow)
            pools = kvferry.Pool(gpu.array(values), "block dim"), kvferry.Pool(pinned, "block dim")
            work = kvferry.transfer(*pools, range(8), range(8))
            {waits}
            del pinned, pools
            lingering = np.zeros(1).view(Slow), np.zeros(1).view(Slow)
            time.sleep(0.06)
        """)
        assert not result.stderr


def test_ctrl_c_ends_a_wait_and_the_work_goes_on(torch, gpu):
    src, (pinned, seen) = torch.ones(4, 1024, device="cuda"), gpu.pinned(np.zeros((4, 1024), "f4"))
    pools = kvferry.Pool(src, "block dim"), kvferry.Pool(pinned, "block dim")
    kvferry.transfer(*pools, [0], [0]).wait()
    for _ in range(6):
        gpu.stall()
    work = kvferry.transfer(*pools, range(4), range(4))
    threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        work.wait()
    assert not work.done()
    work.wait()
    assert seen.all()


def test_memory_that_is_registered_later_is_used_as_it_now_is(gpu):
    values = np.arange(4 * 1024, dtype=np.float32).reshape(4, 1024)
    src, ids = kvferry.Pool(gpu.array(values), "block dim"), gpu.array(np.arange(4))
    backing = np.zeros(5 * 1024, np.float32)
    host = backing[-backing.ctypes.data % 4096 // 4 :][: 4 * 1024].reshape(4, 1024)
    dst = kvferry.Pool(host, "block dim")
    with pytest.raises(ValueError, match="pageable"):
        kvferry.transfer(src, dst, ids, range(4))
    with gpu.registered(host[:2]), gpu.registered(host[2:]):
        gpu.stall()
        work = kvferry.transfer(src, dst, ids, range(4))
        assert not work.done()
        work.wait()
    assert (host == values).all()
    kvferry.transfer(src, dst, [3], [0])
    assert (host[0] == values[3]).all()
