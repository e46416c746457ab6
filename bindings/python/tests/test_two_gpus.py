"""From one GPU to another. The suite runs with peer access, and runs this file again without."""

import os

import numpy as np
import pytest
from scripts import run_script

import kvferry

VALUES = np.arange(8 * 64, dtype=np.int32).reshape(8, 64)
ONES, IDS = np.ones_like(VALUES), ([5, 1, 2], [0, 7, 3])
ROUTES = {"staged"} if os.getenv("KVFERRY_PEER_ACCESS") == "0" else {"kernel", "staged"}


@pytest.fixture(params=["there", "back"])
def ends(request, gpu, other_gpu):
    """The source's GPU and the destination's, their arrays, and their pools."""
    gpus = (gpu, other_gpu)[:: 1 if request.param == "there" else -1]
    arrays = [own.array(0 * VALUES) for own in gpus]
    yield gpus, arrays, [kvferry.Pool(array, "block dim") for array in arrays]
    other_gpu.synchronize()


def arrived():
    expected = 0 * VALUES
    expected[IDS[1]] = VALUES[IDS[0]]
    return expected


def test_both_current_streams_are_followed(ends):
    (first, second), (src, dst), pools = ends
    first.stall()
    first.write(src, VALUES)
    work = kvferry.transfer(*pools, *IDS)
    first.write(src, ONES)
    first.synchronize()
    assert (second.read(dst) == arrived()).all()
    assert work.route in ROUTES and "peer access" in repr(work)


@pytest.mark.parametrize("side", range(2))
def test_the_stream_may_be_of_either_gpu(ends, side):
    gpus, (src, dst), pools = ends
    gpus[0].stall()
    gpus[0].write(src, VALUES)
    work = kvferry.transfer(*pools, *IDS, stream=gpus[side].stream())
    work.block_stream()
    gpus[0].write(src, ONES)
    gpus[0].synchronize()
    assert (gpus[1].read(dst) == arrived()).all()


def test_a_stream_of_the_source_can_wait_for_it(ends):
    gpus, (src, dst), pools = ends
    gpus[0].write(src, VALUES)
    writer = gpus[0].stream()
    kvferry.transfer(*pools, *IDS, stream=gpus[1].stream()).block_stream(writer)
    gpus[0].write(src, ONES, writer)
    gpus[0].synchronize()
    assert (gpus[1].read(dst) == arrived()).all()


def test_the_source_may_be_dropped_at_once(gpu, other_gpu):
    dst, stream = gpu.array(0 * VALUES), gpu.stream()
    gpu.stall(stream)
    src = kvferry.Pool(other_gpu.array(VALUES), "block dim")
    work = kvferry.transfer(src, kvferry.Pool(dst, "block dim"), *IDS, stream=stream)
    del src
    other_gpu.array(ONES)
    work.wait()
    assert (gpu.read(dst) == arrived()).all()


def test_copy_raw_follows_both_too(ends):
    gpus, arrays, _ = ends
    gpus[0].stall()
    gpus[0].write(arrays[0], VALUES)
    pointers = [
        own.address(array) + 256 * np.array(ids)
        for own, array, ids in zip(gpus, arrays, IDS, strict=True)
    ]
    assert kvferry.copy_raw(*pointers, 256).route in ROUTES
    gpus[0].write(arrays[0], ONES)
    gpus[0].synchronize()
    assert (gpus[1].read(arrays[1]) == arrived()).all()


def test_all_of_it_without_peer_access(other_gpu):
    source = (
        f"import pytest; exit(pytest.main([{__file__!r}, '-pno:cacheprovider', '-knot all_of']))"
    )
    run_script(source, KVFERRY_PEER_ACCESS="0")
