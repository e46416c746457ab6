"""The caches of today's models, and the pools that are like them. None of it needs a GPU."""

import mmap
import pathlib
import re
from multiprocessing import shared_memory

import numpy as np
import pytest

import kvferry

ROOT = pathlib.Path(__file__).parents[3]
RANDOM = np.random.default_rng(0)


def noise(*shape, dtype=np.uint16):
    return RANDOM.integers(1, 1 << 15, shape).astype(dtype)


def stored(pool, ids):
    """The bytes of those blocks, as `Pool.like` keeps them."""
    cpu = kvferry.Pool.like(pool, blocks=len(ids))
    kvferry.transfer(pool, cpu, ids, range(len(ids)))
    return np.from_dlpack(cpu.buffer)


def pages(arrays, ids):
    """The documented order, for arrays of [block, token, head, dim] listed by layer and kv."""
    rows = [array[ids].reshape(len(ids), -1).view(np.uint8) for array in arrays]
    return np.concatenate(rows, axis=1)


def halves(layer):
    """K and V of one of vLLM's layers, as [block, token, head, dim]."""
    return np.split(layer.transpose(0, 2, 1, 3), 2, axis=3)


@pytest.mark.parametrize("tokens_first", [True, False])
def test_layers_of_two_shapes_with_k_and_v_in_one_row(tokens_first):
    def layer(heads, dim):
        if tokens_first:
            return noise(6, 4, heads, 2 * dim).transpose(0, 2, 1, 3)
        return noise(6, heads, 4, 2 * dim)

    layers = {f"layers.{n}": layer(*((2, 32) if n % 3 == 2 else (8, 16))) for n in range(6)}
    pool = kvferry.Pool(layers, kvferry.order.VLLM_LBNHC)
    assert pool.shape == {"block": 6, "layer": 6, "kv": 2, "token": 4, "head": 8, "dim": 32}
    expected = pages([half for each in layers.values() for half in halves(each)], [5, 0, 3])
    assert pool.block_bytes() == expected.shape[1]
    assert np.array_equal(stored(pool, [5, 0, 3]), expected)

    kvferry.transfer(kvferry.Pool.like(pool, buffer=expected), pool, [2], [1], layers=2)
    for number, each in enumerate(layers.values()):
        assert np.array_equal(each[1], each[3]) == (number == 2)


def test_keys_wider_than_values_and_a_joined_indexer():
    keys, values = ([noise(5, 4, 2, dim) for _ in range(3)] for dim in (192, 128))
    indexer = [noise(5, 4, 132, dtype=np.uint8) for _ in range(2)]
    wide = kvferry.Pool([keys, values], "kv layer | block token head dim")
    both = kvferry.Pool.join([wide, kvferry.Pool(indexer, kvferry.order.MLA)])
    by_layer = [array for layer in zip(keys, values, strict=True) for array in layer]
    assert np.array_equal(stored(both, [4, 1]), pages(by_layer + indexer, [4, 1]))


def test_an_array_given_twice_is_stored_twice_and_written_once():
    own, shared = noise(2, 3, 4, 1, 8)
    pool = kvferry.Pool([own, shared, shared], "block token head dim")
    assert np.array_equal(stored(pool, [2]), pages([own, shared, shared], [2]))
    block = noise(3, 4, 1, 8)
    kvferry.transfer(kvferry.Pool.like(pool, buffer=block), pool, [0], [1])
    assert np.array_equal([own[1], shared[1]], block[:2])


def test_groups_keywords_and_an_axis_in_two_places():
    values = noise(3, 2, 2, 4, 6, 8)  # block layer kv token head dim
    expected = values.reshape(3, -1).view(np.uint8)[[2, 0]]
    unified = values.reshape(3, 2, 2, 4, 2, 3, 8).transpose(0, 4, 1, 2, 3, 5, 6).copy()
    flat = values.transpose(1, 0, 3, 2, 4, 5).reshape(2, 12, 96)
    for pool in [
        kvferry.Pool(unified, kvferry.order.SGLANG_PAGE_UNIFIED),
        kvferry.Pool(list(flat), "(block token) (kv head dim)", token=4, head=6),
    ]:
        assert np.array_equal(stored(pool, [2, 0]), expected)
    with pytest.raises(ValueError, match="head=5 was given, but the arrays' extent of head is 6"):
        kvferry.Pool(values, kvferry.order.OPERATIONAL, head=5)
    with pytest.raises(TypeError, match="no keyword `heads`"):
        kvferry.Pool(flat, "layer block (head dim)", heads=6)


def test_python_has_every_preset_of_rust():
    source = (ROOT / "host/src/layout/order.rs").read_text()
    for name, order in re.findall(r'pub const (\w+): &str = "(.*)"', source):
        # vLLM hands out a permuted view, whose axes are not in the order of its memory.
        order = order.replace("token head", "head token") if name == "VLLM_LBNHC" else order
        assert re.sub("[()]", "", getattr(kvferry.order, name)) == order


def test_blocks_stored_in_format_1_open():
    rows = [(2, 3), (2, 2), (1, 4), (1, 4), (1, 5), (1, 5)]
    arrays = [np.zeros((2, 2, *row), np.uint16) for row in rows]
    first = kvferry.Pool([arrays[:2], arrays[2:4]], "layer kv | block token head dim")
    pool = kvferry.Pool.join([first, kvferry.Pool(arrays[4:], "block token head dim")])
    with open(ROOT / "tests/samples/block-format-1.bin", "rb") as file:
        on_disk = kvferry.Pool.like(pool, buffer=mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
    kvferry.transfer(on_disk, pool, range(2), range(2))
    for number, array in enumerate(arrays):
        assert np.array_equal(array.ravel(), 1000 * number + np.arange(array.size))
    assert kvferry.BLOCK_FORMAT == 1 and not np.from_dlpack(on_disk.buffer).flags.writeable
    with pytest.raises(ValueError, match="read-only"):
        kvferry.transfer(pool, on_disk, [0], [0])


def test_a_buffer_outlives_its_pool_and_may_be_the_callers():
    values = noise(4, 8)
    pool = kvferry.Pool(values, "block dim")
    seen = stored(pool, [3, 1])
    assert seen.flags.writeable and np.array_equal(seen.view(np.uint16), values[[3, 1]])

    shared = shared_memory.SharedMemory(create=True, size=40)
    shared.unlink()
    like = kvferry.Pool.like(pool, buffer=shared.buf)
    kvferry.transfer(pool, like, [2], [1])
    assert like.buffer.shape == (2, 16) and shared.buf[16:32] == values[2].tobytes()
    assert np.asarray(like.buffer)[1].tobytes() == values[2].tobytes()
    with pytest.raises(BufferError):
        shared.close()
    del like
    shared.close()


@pytest.mark.parametrize(
    ("arguments", "error", "complaint"),
    [
        ({"buffer": bytearray(15)}, ValueError, "1 blocks of 16 bytes is 15"),
        ({"buffer": bytearray(32), "blocks": 3}, ValueError, "is 32, but must be from 48"),
        ({"buffer": noise(4, 16)[:, ::2]}, ValueError, "must be contiguous"),
        ({"buffer": [0]}, TypeError, "buffer is of type list"),
        ({"blocks": 2**31}, kvferry.RangeError, "blocks is 2147483648"),
        ({"codec": "zip"}, ValueError, "the codec is `zip`, but must be"),
    ],
)
def test_bad_pools_like_another(arguments, error, complaint):
    with pytest.raises(error, match=complaint):
        kvferry.Pool.like(kvferry.Pool(noise(4, 8), "block dim"), **arguments)


def test_the_culprit_is_named():
    k, v = noise(2, 3, 4, 2, 8)
    dst = kvferry.Pool(noise(2, 3, 4, 2, 8), "kv block token head dim")
    with pytest.raises(ValueError, match=r"the source's extent of kv \(if it lists K and V"):
        kvferry.transfer(kvferry.Pool([k, v], "block token head dim"), dst, [0], [0])
    flat = noise(100)
    overlapping = kvferry.Pool(
        [flat[at : at + 32].reshape(4, 8) for at in (0, 40, 64)], "block dim"
    )
    src = kvferry.Pool(noise(3, 4, 8), "layer block dim")
    with pytest.raises(ValueError, match="layers 1 and 2 share memory"):
        kvferry.transfer(src, overlapping, range(4), range(4))


def test_two_float_types_are_refused_but_integers_carry_any_bits():
    ml_dtypes = pytest.importorskip("ml_dtypes", reason="NOT RUN: ml_dtypes is not installed")
    src, dst = np.full((1, 8), -0.92, np.float16), np.zeros((1, 8), ml_dtypes.bfloat16)
    pools = [kvferry.Pool(array, "block dim") for array in (src, dst, dst.view(np.uint16))]
    for source in (pools[0], kvferry.Pool.like(pools[0], buffer=src)):
        with pytest.raises(TypeError, match="destination holds bf16, but must hold f16"):
            kvferry.transfer(source, pools[1], [0], [0])
    assert not dst.any()
    kvferry.transfer(pools[0], pools[2], [0], [0])
    assert dst.tobytes() == src.tobytes()


def test_the_types_of_each_layer_must_match():
    ml_dtypes = pytest.importorskip("ml_dtypes", reason="NOT RUN: ml_dtypes is not installed")
    types = [np.float16, ml_dtypes.bfloat16]
    src, dst = [np.ones((1, 8), own) for own in types], [np.zeros((1, 8), own) for own in types]
    mixed, swapped = kvferry.Pool(src, "block dim"), kvferry.Pool(dst[::-1], "block dim")
    for source in (mixed, kvferry.Pool.like(mixed)):
        with pytest.raises(TypeError, match="layer 0 of the destination holds bf16"):
            kvferry.transfer(source, swapped, [0], [0])
    assert not any(layer.any() for layer in dst)
    kvferry.transfer(mixed, swapped, [0], [0], src_layers=0, dst_layers=1)
    assert dst[0].all() and mixed.dtype is None


def test_a_null_block_and_compaction_in_place():
    src, dst = noise(10, 8), noise(10, 8)
    expected = dst.copy()
    expected[[9, 4]] = src[[3, 4]]
    pools = [kvferry.Pool(array, "block dim") for array in (src, dst)]
    work = kvferry.transfer(*pools, range(5), [0, 0, 0, 9, 4], padding_id=0)
    assert np.array_equal(dst, expected) and work.nbytes == 32
    expected[:5] = dst[[0, 2, 3, 4, 7]]
    kvferry.transfer_tokens(pools[1], pools[1], [0, 2, 3, 4, 7], range(5), in_place=True)
    assert np.array_equal(dst, expected)


def test_a_plan_runs_again_and_again():
    src, dst = noise(2, 4, 8), np.zeros((2, 4, 8), np.uint16)
    pools = [kvferry.Pool(array, "layer block dim") for array in (src, dst)]
    plan = kvferry.plan(*pools, [3], [1], by_layer=True, layers=1)
    assert (plan.route, plan.nbytes) == ("cpu", 16) and not dst.any()
    for _ in range(2):
        src += 1
        work = plan.run()
        work.wait_layer(1)
        assert work.done() and work.elapsed() >= 0 and np.array_equal(dst[1, 1], src[1, 3])
    with pytest.raises(IndexError, match="layer is 0, but must be from 1 to 1"):
        work.wait_layer(0)
    with pytest.raises(RuntimeError, match="by_layer=True"):
        kvferry.plan_tokens(*pools, [0], [0]).run().wait_layer(0)


def test_raw_pointers():
    src, dst = noise(64, dtype=np.uint8), np.zeros(64, np.uint8)
    sources, targets = src.ctypes.data + np.array([8, 40]), dst.ctypes.data + np.array([32, 0])
    for tables, complaint in [
        ((sources, targets[:1], 4), "dst_ptrs has 1 entries on the host, but must have 2"),
        ((sources, targets, 40), "overlaps the destination of pair"),
        (([0], [int(targets[0])], [1]), "source of pair 0 is null"),
        ((sources, targets, [1, -1]), r"sizes\[1\] is -1"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            kvferry.copy_raw(*tables)
    assert not dst.any()
    work = kvferry.copy_raw(sources.astype(np.uint64), targets.tolist(), np.int32([3, 20]))
    assert work.nbytes == 23 and np.array_equal(
        dst[[*range(20), 32, 33, 34]], src[np.r_[40:60, 8:11]]
    )
    assert not dst[20:32].any() and not dst[35:].any()
