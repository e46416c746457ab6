"""Faults that show only as the work runs."""

import numpy as np
import pytest

import kvferry

DAMAGE = "the version in the packed block at position 0 is 9"


@pytest.fixture
def pools(gpu):
    """A cache, and a packed pool whose block 0 is good and whose block 1 is damaged."""
    cache = kvferry.Pool(gpu.array(np.ones((2, 16, 64), np.float16)), "block token dim")
    packed = kvferry.Pool.like(cache, codec="int8")
    kvferry.transfer(cache, packed, [0, 1], [0, 1]).wait()
    np.from_dlpack(packed.buffer)[1, 4] = 9
    return cache, packed


@pytest.mark.parametrize("question", ["done", "elapsed", "wait", "check_ids"])
def test_every_question_raises_the_fault(gpu, pools, question):
    cache, packed = pools
    work = kvferry.transfer(packed, cache, [1], [0], stream=gpu.stream())
    work.block_stream()
    gpu.synchronize()
    with pytest.raises(ValueError, match=DAMAGE):
        getattr(work, question)()
    kvferry.transfer(packed, cache, [0], [0]).wait()


def test_if_nobody_asks_the_next_call_on_either_pool_raises(gpu, pools):
    cache, packed = pools
    for call in (lambda: kvferry.transfer(cache, cache, [0], [1]), lambda: packed.used_bytes(0)):
        work = kvferry.transfer(packed, cache, [1], [0])
        gpu.synchronize()
        with pytest.raises(ValueError, match=f"was not checked: {DAMAGE}"):
            call()
        call()
        with pytest.raises(ValueError, match=DAMAGE):
            work.wait()


def test_each_run_of_a_plan_has_its_own_fault(gpu, pools):
    cache, packed = pools
    plan = kvferry.plan(packed, cache, [0], [0])
    good = plan.run()
    gpu.synchronize()
    np.from_dlpack(packed.buffer)[0, 4] = 9
    bad = plan.run()
    gpu.synchronize()
    good.wait()
    with pytest.raises(ValueError, match=DAMAGE):
        bad.wait()


def test_used_bytes_follows_the_queued_work(gpu, pools):
    cache, packed = pools
    stream = gpu.stream()
    gpu.stall(stream)
    kvferry.transfer(cache, packed, [0], [1], stream=stream)
    assert packed.used_bytes(1) == packed.used_bytes(0)
