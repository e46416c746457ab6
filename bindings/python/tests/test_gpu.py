"""Transfers on a GPU, real or simulated."""

import time

import numpy as np
import pytest

import kvferry

PAGED = "kv block token head dim"
UNIVERSAL = "block head layer kv token dim"
VALUES = np.random.default_rng(0).random((8, 4096), np.float32)


def rows(gpu):
    """A source on the GPU, NumPy's view of a pinned destination, and the pool of each."""
    src, (pinned, dst) = gpu.array(VALUES), gpu.pinned(np.zeros_like(VALUES))
    pools = kvferry.Pool(src, "block dim"), kvferry.Pool(pinned, "block dim")
    kvferry.transfer(*pools, [0], [0]).wait()
    dst[0] = 0
    return src, dst, pools


@pytest.mark.parametrize("route", ["auto", "kernel", "copy_engine", "staged"])
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "bfloat16", "float32"])
def test_out_and_back(gpu, dtype, route):
    if dtype != "float32":
        pytest.importorskip("ml_dtypes", reason="NOT RUN: ml_dtypes is not installed")
    before = np.random.default_rng(1).normal(size=(5, 2, 6, 16, 3, 64)).astype(dtype)
    layers = [gpu.array(layer) for layer in before]
    pinned, seen = gpu.pinned(np.zeros((4, 3, 5, 2, 16, 64), dtype))
    device, host = kvferry.Pool(layers, PAGED), kvferry.Pool(pinned, UNIVERSAL)
    work = kvferry.transfer(device, host, [5, 1], np.array([2, 0]), route=route, max_sms=2)
    work.wait()
    assert route in ("auto", work.route)
    assert seen[[2, 0]].tobytes() == before[:, :, [5, 1]].transpose(2, 4, 0, 1, 3, 5).tobytes()
    assert not seen[[1, 3]].view(np.uint8).any()
    kvferry.transfer(host, device, [2], [3], route=route)
    before[:, :, 3] = before[:, :, 5]
    assert np.stack([gpu.read(layer) for layer in layers]).tobytes() == before.tobytes()


@pytest.mark.parametrize("form", ["object", "handle"])
def test_follows_its_stream_without_waiting(gpu, form):
    src, dst, pools = rows(gpu)
    gpu.write(src, 1)  # Loading the kernel for this would wait for the stall.
    stream = gpu.stream()
    gpu.stall(stream)
    gpu.write(src, 2, stream)
    given = stream if form == "object" else stream.cuda_stream
    work = kvferry.transfer(*pools, [1], [0], stream=given)
    assert not dst.any()
    work.wait()
    assert (dst[0] == 2).all()


def test_a_graph_keeps_its_arrays_and_reads_ids_at_each_replay(gpu):
    src, dst, pools = rows(gpu)
    ids = gpu.array(np.array([1, 2]))
    with gpu.capture() as graph:
        work = kvferry.transfer(*pools, ids, range(2), stream=graph.stream)
        kvferry.transfer(kvferry.Pool(src, "block dim"), pools[1], [7], [7], stream=graph.stream)
    del src, pools
    junk = [gpu.array(np.zeros_like(VALUES)) for _ in range(8)]
    assert not dst.any()

    def replay(chosen):
        gpu.write(ids, chosen)
        gpu.synchronize()
        graph.replay()
        gpu.synchronize()
        work.check_ids()

    for chosen in ([1, 2], [6, 0]):
        replay(chosen)
        assert (dst[[0, 1, 7]] == VALUES[[*chosen, 7]]).all()
    with pytest.raises(IndexError, match="position 1 is 8"):
        replay([0, len(junk)])


def test_arrays_live_until_the_gpu_is_done_and_no_longer(gpu):
    src, dst, pools = rows(gpu)
    stream = gpu.stream()
    time.sleep(0.2)
    gpu.stall(stream)
    # PyTorch cannot be told of a bare handle, so its tensors are held too.
    kvferry.transfer(*pools, range(8), range(8), stream=stream.cuda_stream)
    held = gpu.allocated_bytes()
    del src, pools
    assert gpu.allocated_bytes() == held
    junk = [gpu.array(np.zeros_like(VALUES)) for _ in range(8)]
    gpu.synchronize()
    assert (dst == VALUES).all()
    del junk
    deadline = time.monotonic() + 30
    while gpu.allocated_bytes() >= held:
        assert time.monotonic() < deadline, "the source was never released"
        time.sleep(0.01)


def test_host_memory_is_ready_when_nobody_could_wait_for_it(gpu):
    _, _, (device, pinned) = rows(gpu)
    direct, relayed = np.zeros((2, 8, 4096), np.float32)
    gpu.stall()
    kvferry.transfer(device, pinned, range(8), range(8))
    kvferry.transfer(pinned, kvferry.Pool(relayed, "block dim"), range(8), range(8))
    seen = [relayed.copy()]
    gpu.stall()
    backwards = range(7, -1, -1)
    kvferry.transfer(device, kvferry.Pool(direct, "block dim"), backwards, backwards)
    seen.append(direct.copy())
    assert (np.array(seen) == VALUES).all()


def test_a_plan_reads_its_ids_at_each_run_and_can_be_polled(gpu):
    _, dst, pools = rows(gpu)
    ids, stream = gpu.array(np.array([0, 0])), gpu.stream()
    plan = kvferry.plan(*pools, [3, 4], ids, padding_id=0, timed=True)
    for chosen in ([5, 0], [0, 6]):
        gpu.write(ids, chosen)
        gpu.synchronize()
        gpu.stall(stream)
        work = plan.run(stream)
        assert not work.done()
        assert work.elapsed() > 0 and work.done()
    assert (dst[[5, 6]] == VALUES[[3, 4]]).all() and not dst[:5].any()
    with pytest.raises(ValueError, match="pass timed=True"):
        kvferry.transfer(*pools, [3], [5], stream=stream).elapsed()


def test_a_stream_waits_for_just_its_layer(gpu):
    shapes = [(4, 2, 16, 64), (4, 1, 16, 256), (4, 2, 16, 64)]
    values = [np.random.default_rng(2).random(shape, np.float32) for shape in shapes]
    layers = [gpu.array(np.zeros_like(each)) for each in values]
    device, host = (kvferry.Pool(each, kvferry.order.VLLM_LBHNC) for each in (layers, values))
    stored, seen = kvferry.Pool.like(device), gpu.array(np.zeros_like(values[1]))
    kvferry.transfer(host, stored, range(4), range(4))
    # Loading a kernel later would wait for the stall.
    kvferry.load_kernels(gpu.ordinal)
    loads, model = gpu.stream(), gpu.stream()
    reader = kvferry.plan(
        device, kvferry.Pool(seen, "block head token (kv dim)"), range(4), range(4), src_layers=1
    )
    gpu.stall(loads)
    work = kvferry.transfer(stored, device, range(4), range(4), by_layer=True, stream=loads)
    work.wait_layer(1, model)
    assert not work.done()
    reader.run(model).wait()
    assert (gpu.read(seen) == values[1]).all()


def test_a_stream_waits_for_a_whole_transfer(gpu):
    src, dst, pools = rows(gpu)
    seen, stores, model = gpu.array(np.zeros_like(VALUES)), gpu.stream(), gpu.stream()
    reader = kvferry.plan(pools[1], kvferry.Pool(seen, "block dim"), range(8), range(8))
    gpu.stall(stores)
    work = kvferry.transfer(*pools, range(8), range(8), stream=stores)
    work.block_stream(model)
    assert not work.done()
    reader.run(model).wait()
    assert (gpu.read(seen) == VALUES).all()


def test_a_plan_runs_one_layer_and_reports_a_bad_id(gpu):
    values = VALUES.reshape(4, 8, 1024)
    cache, (pinned, _) = gpu.array(np.zeros_like(values)), gpu.pinned(values)
    host, device = (kvferry.Pool(each, "layer block dim") for each in (pinned, cache))
    ids = gpu.array(np.array([5, 8]))
    plan = kvferry.plan(
        host, device, [0, 1], ids, src_layers=range(2), dst_layers=range(2, 4), by_layer=True
    )
    assert plan.run_layer(3) is None
    expected = np.zeros_like(values)
    expected[3, 5] = values[1, 0]
    assert (gpu.read(cache) == expected).all()
    with pytest.raises(IndexError, match="8"):
        plan.check_ids()
    with pytest.raises(IndexError, match="layer is 1, but must be from 2 to 3"):
        plan.run_layer(1)
    with pytest.raises(RuntimeError, match="by_layer=True"):
        kvferry.plan(host, device, [0], [0]).run_layer(0)


def test_pools_from_addresses_ask_the_driver_where_they_lie(gpu):
    src, (_, dst) = gpu.array(VALUES), gpu.pinned(np.zeros((2, 8, 2048), np.float32))
    halves = [gpu.address(src), gpu.address(src) + 8192]
    raw = {"itemsize": 4, "gpu": gpu.ordinal}
    device = kvferry.Pool.from_raw(halves, "block dim", (8, 2048), strides=(16384, 4), **raw)
    host = kvferry.Pool.from_raw(dst.ctypes.data, "layer block dim", dst.shape, **raw)
    assert f"on GPU {gpu.ordinal}" in repr(device) and "on the host" in repr(host)
    kvferry.transfer(device, host, [6], [1]).wait()
    assert (dst[:, 1].ravel() == VALUES[6]).all() and np.count_nonzero(dst) == 4096
    onward = np.zeros_like(dst)
    kvferry.transfer(host, kvferry.Pool(onward, "layer block dim"), [1], [1])
    assert (onward == dst).all()


@pytest.mark.parametrize(
    ("arguments", "keywords", "complaint"),
    [
        ((0, "block dim", (2, 4)), {}, "null"),
        (([8, -8], "block dim", (2, 4)), {}, "address 1 of ptrs is -8"),
        ((8, "block dim", (2, -4)), {}, r"shape\[1\] is -4"),
        ((8, "block dim", (2, 4, 1)), {}, "axes"),
        ((8, "block dim", (2, 4)), {"strides": [4]}, "strides"),
        ((8, "block dim", (2, 4)), {"itemsize": 3}, "3"),
        ((8, "block token dim", (1 << 30,) * 3), {}, "overflow"),
    ],
)
def test_bad_addresses_and_shapes_are_named(gpu, arguments, keywords, complaint):
    with pytest.raises(ValueError, match=complaint):
        kvferry.Pool.from_raw(*arguments, **keywords)


@pytest.mark.parametrize("on_gpu", [False, True])
def test_compaction_in_place_in_a_graph(gpu, on_gpu):
    expected = np.random.default_rng(3).random((2, 256 * 8, 64), np.float32)
    cache = gpu.array(expected)
    pool = kvferry.Pool(cache, "layer (block token) dim", token=16)
    slots = [(8 * np.arange(256)[:, None] + own).ravel() for own in ([0, 2, 3, 4, 7], range(5))]
    ids = [gpu.array(each) if on_gpu else each for each in slots]
    with gpu.capture() as graph:
        kvferry.transfer_tokens(pool, pool, *ids, in_place=True, stream=graph.stream)
    for _ in range(2):
        graph.replay()
        expected[:, slots[1]] = expected[:, slots[0]]
    gpu.synchronize()
    assert (gpu.read(cache) == expected).all()


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_pointer_for_each_page(gpu, on_gpu):
    values = np.random.default_rng(4).random((80, 40, 1024), np.float32)
    layers, (_, seen) = (
        [gpu.array(each) for each in values],
        gpu.pinned(np.zeros((32, 80, 1024), "f4")),
    )
    blocks, chunks = np.arange(32) * 7 % 40, np.arange(32) * 5 % 32
    sources = np.add.outer([gpu.address(layer) for layer in layers], 4096 * blocks).ravel()
    targets = np.add.outer(seen.ctypes.data + 4096 * np.arange(80), 80 * 4096 * chunks).ravel()
    tables = [gpu.array(table) if on_gpu else table for table in (sources, targets)]
    work = kvferry.copy_raw(*tables, 4096, gpu.stream())
    work.wait()
    assert work.route == ("kernel" if on_gpu else "staged")
    assert (seen[chunks] == values[:, blocks].transpose(1, 0, 2)).all()


def test_a_pool_like_another_may_lie_on_the_gpu(gpu):
    _, _, (device, _) = rows(gpu)
    buffer = gpu.array(np.zeros((2, 4096), np.float32))
    like = kvferry.Pool.like(device, buffer=buffer)
    kvferry.transfer(device, like, [7, 2], range(2))
    assert like.buffer.__dlpack_device__()[0] == 2 and (gpu.read(buffer) == VALUES[[7, 2]]).all()


def test_bad_arguments_for_a_gpu(gpu):
    _, dst, pools = rows(gpu)
    with pytest.raises(TypeError, match="must be a CUDA stream"):
        kvferry.transfer(*pools, [0], [0], stream="default")
    with pytest.raises(TypeError, match="contiguous int32 or int64"):
        kvferry.transfer(*pools, gpu.array(np.zeros(1, np.int16)), [0])
    with pytest.raises(ValueError, match="CPU cannot reach device memory"):
        kvferry.transfer(*pools, [0], [0], route="cpu")
    gpu.synchronize()
    assert not dst.any()


def test_what_belongs_to_another_gpu_is_refused(gpu, other_gpu):
    src, dst, pools = rows(gpu)
    foreign, own, other = other_gpu.array(VALUES), f"GPU {gpu.ordinal}", f"GPU {other_gpu.ordinal}"
    with pytest.raises(ValueError, match=f"ids belongs to {other}, but must belong to {own}"):
        kvferry.transfer(*pools, other_gpu.array(np.zeros(1, np.int32)), [0])
    with pytest.raises(ValueError, match=f"stream is on {other}, but must be on {own}"):
        kvferry.transfer(*pools, [0], [0], stream=other_gpu.stream())
    with pytest.raises(ValueError, match=f"array 1 of the pool has .* on {other}"):
        kvferry.Pool([src, foreign], "block dim")
    gpu.synchronize()
    assert not dst.any() and (other_gpu.read(foreign) == VALUES).all()


def test_one_pinned_pool_serves_two_gpus(gpu, other_gpu):
    _, _, (device, pinned) = rows(gpu)
    arrived = other_gpu.array(np.zeros_like(VALUES))
    kvferry.transfer(device, pinned, range(8), range(7, -1, -1)).wait()
    kvferry.transfer(pinned, kvferry.Pool(arrived, "block dim"), range(8), range(8))
    assert (other_gpu.read(arrived) == VALUES[::-1]).all()


def test_pytorch_runs_on_its_current_stream(torch, gpu):
    src, dst, pools = rows(gpu)
    src.fill_(1)
    with torch.cuda.stream(gpu.stream()):
        gpu.stall()
        src.fill_(2)
        work = kvferry.transfer(*pools, torch.tensor([1]), [0])
    assert not dst.any()
    work.wait()
    assert (dst[0] == 2).all()


def test_cupy_runs_on_its_own_current_stream(torch, gpu):
    cupy = pytest.importorskip("cupy", reason="NOT RUN: CuPy is not installed")
    values = np.arange(4 * 64, dtype=np.float32).reshape(4, 64)
    stream = torch.cuda.Stream()
    with cupy.cuda.ExternalStream(stream.cuda_stream):
        first, src, dst = (cupy.asarray(array) for array in (values, 0 * values, 0 * values))
        pools = kvferry.Pool(src, "block dim"), kvferry.Pool(dst, "block dim")
        ids = cupy.asarray(np.array([3, 2, 1, 0], np.int32))
        kvferry.transfer(*pools, ids, range(4)).wait()
        gpu.stall(stream)
        src.data.copy_from_device_async(first.data, values.nbytes)
        kvferry.transfer(*pools, ids, range(4)).wait()
        assert (dst.get() == values[::-1]).all()


def test_the_staging_cap_can_be_set(gpu):
    values = np.arange(4 * 1024, dtype=np.float32).reshape(4, 1024)
    pinned, seen = gpu.pinned(np.zeros_like(values))
    pools = kvferry.Pool(gpu.array(values), "block dim"), kvferry.Pool(pinned, "block dim")
    with pytest.raises(ValueError, match="nbytes is 1023"):
        kvferry.set_staging_bytes(1023)
    kvferry.set_staging_bytes(4096)
    try:
        with pytest.raises(ValueError, match="a quarter of staging_bytes"):
            kvferry.transfer(*pools, [3, 0], [0, 2], route="staged")
    finally:
        kvferry.set_staging_bytes(None)
    kvferry.transfer(*pools, [3, 0], [0, 2], route="staged").wait()
    kvferry.release_scratch()
    assert (seen[[0, 2]] == values[[3, 0]]).all()
