"""Damage, spill areas, and caches whose layers differ."""

import pickle

import numpy as np
import pytest

import kvferry

packed_reader = pytest.importorskip("packed_reader", reason="NOT RUN: ml_dtypes is not installed")
from caches import ALL, AXES, BF16, E4M3, bits, pack, random_bits, realistic, unpack  # noqa: E402

SHAPE = (1, 3, 2, 16, 1, 64)


def stored(codec, dtype, seed):
    """Its lossless tiles have an overflow, and no gap before it."""
    values = realistic(SHAPE, dtype, seed)
    values[0, 0, 0] = random_bits(SHAPE[3:], dtype, seed)
    packed, buffer = pack(values, codec)
    return values, packed, buffer[0, : packed.used_bytes(0)]


def is_refused(plan):
    try:
        plan.run().wait()
    except ValueError as error:
        return "packed block" in str(error)
    return False


@pytest.mark.parametrize(("codec", "dtype"), ALL)
def test_a_flipped_bit_is_refused_anywhere(codec, dtype):
    values, packed, used = stored(codec, dtype, 0)
    plan, random = (
        kvferry.plan(packed, kvferry.Pool(values, AXES), [0], [0]),
        np.random.default_rng(0),
    )
    for at in range(len(used)):
        for bit in range(8) if at < 96 else [random.integers(8)]:
            used[at] ^= 1 << bit
            assert is_refused(plan), (at, bit)
            used[at] ^= 1 << bit
    assert not is_refused(plan)


@pytest.mark.parametrize(("codec", "dtype"), ALL)
def test_a_short_file_over_another_block_is_refused(codec, dtype):
    (values, packed, used), (_, _, file) = (stored(codec, dtype, seed) for seed in (0, 1))
    plan = kvferry.plan(packed, kvferry.Pool(values, AXES), [0], [0])
    differing = np.flatnonzero(used != file)
    assert differing[0] == 16
    for at in differing[:-1]:
        used[at] = file[at]
        assert is_refused(plan), at


@pytest.mark.parametrize("by_layer", [False, True])
def test_nothing_of_an_earlier_block_survives(by_layer):
    packed, later = pack(random_bits(SHAPE), "lossless")[0], realistic(SHAPE)
    pool = kvferry.Pool(later, AXES)
    kvferry.transfer(pool, packed, [0], [0], by_layer=by_layer)
    fresh, copy = (kvferry.Pool.like(pool, codec="lossless") for _ in range(2))
    kvferry.transfer(pool, fresh, [0], [0])
    kvferry.transfer(packed, copy, [0], [0])
    # The padding at the end is never written.
    length = later.nbytes + 96
    assert np.array_equal(*(np.from_dlpack(each.buffer)[0, :length] for each in (fresh, copy)))


def test_a_pool_of_some_bytes_holds_what_fits_and_names_what_does_not():
    real, noise = realistic((100, *SHAPE[1:])), random_bits((100, *SHAPE[1:]))
    sources, memory = (
        [kvferry.Pool(each, AXES) for each in (real, noise)],
        np.ones(real.nbytes, np.uint8),
    )
    packed = kvferry.Pool.like(sources[0], codec="lossless", nbytes=real.nbytes, buffer=memory)
    blocks, width = packed.buffer.shape
    used, total = packed.spill_bytes()
    assert blocks == packed.shape["block"] == 138 and used == 0 and total >= real.nbytes / 55
    kvferry.transfer(sources[0], packed, np.arange(blocks) % 100, range(blocks))
    kvferry.transfer(sources[1], packed, [0, 1], [5, 6])
    assert packed.spill_bytes() == (12 * 624, total)
    assert unpack(packed, noise[:2], [5, 6]).tobytes() == noise[:2].tobytes()
    with pytest.raises(ValueError, match="packed block 5 is partly in a spill area"):
        packed.used_bytes(5)

    with pytest.raises(
        kvferry.DoesNotFit, match="block 1\\d of the packed pool was not stored"
    ) as raised:
        for block in range(10, 20):
            kvferry.transfer(sources[1], packed, [block], [block]).wait()
    unfit = pickle.loads(pickle.dumps(raised.value)).block
    assert unfit == block and packed.spill_bytes() == (total, total)
    with pytest.raises(ValueError, match=f"block {unfit} did not fit"):
        unpack(packed, noise[:1], [unfit])
    assert unpack(packed, noise[10:unfit], range(10, unfit)).tobytes() == noise[10:unfit].tobytes()

    # Real KV still fits, and takes the spill area back with nothing left in it.
    kvferry.transfer(sources[0], packed, range(100), range(100))
    assert unpack(packed, real).tobytes() == real.tobytes()
    assert (
        packed.spill_bytes()[0] == 0 and not memory[blocks * width :][: total + total // 156].any()
    )


@pytest.mark.parametrize("dtype", [BF16, E4M3])
def test_a_block_with_its_own_spill_area_depends_on_nothing_else(dtype):
    values = realistic((3, 20, 2, 16, 1, 64), dtype)
    for block, layers in enumerate([0, 2, 8]):
        values[block, :layers] = random_bits((layers, *values.shape[2:]), dtype, block)
    pool = kvferry.Pool(values, AXES)
    width = pool.block_bytes("lossless", spill=0.1)
    assert pool.block_bytes() / width > (1.35 if dtype is BF16 else 1.08)
    rows = np.random.default_rng(0).integers(256, size=(4, width + 64), dtype=np.uint8)
    gaps = rows[:, width:].copy()
    packed = kvferry.Pool.like(pool, codec="lossless", spill=0.1, buffer=rows[:, :width])
    kvferry.transfer(pool, packed, [0, 1], [0, 1])
    used, total = packed.spill_bytes()
    assert used == 4 * (624 if dtype is BF16 else 112) and total >= 4 * used
    with pytest.raises(kvferry.DoesNotFit, match="block 2 "):
        kvferry.transfer(pool, packed, [2], [2]).wait()
    with pytest.raises(ValueError, match="block 2 did not fit"):
        unpack(packed, values[:1], [2])

    rows[3, :width] = rows[1, :width]
    other = kvferry.Pool.like(pool, codec="lossless", spill=0.1, buffer=rows[:, :width])
    kvferry.transfer(pool, other, [0, 0], [1, 2])
    assert unpack(other, values, [0, 3, 2]).tobytes() == values[[0, 1, 0]].tobytes()
    assert other.spill_bytes() == (used, total) and np.array_equal(rows[:, width:], gaps)
    assert np.array(packed_reader.read(rows[3, :width], True)).tobytes() == values[1].tobytes()


def test_a_share_of_tiles_to_spill_is_checked():
    pool = kvferry.Pool(realistic(SHAPE), AXES)
    for share in (-0.1, 1.5, float("nan")):
        with pytest.raises(ValueError, match=f"(?i)spill is {share}, but must be from 0 to 1"):
            kvferry.Pool.like(pool, codec="lossless", spill=share)
    assert pool.block_bytes("lossless", spill=1) == pool.block_bytes("lossless")
    assert pool.block_bytes("int8", spill=0.1) == pool.block_bytes("int8")


def test_what_a_pool_of_some_bytes_refuses():
    pool = kvferry.Pool(realistic(SHAPE), AXES)
    packed, whole = (
        kvferry.Pool.like(pool, codec="lossless", nbytes=1 << 20),
        kvferry.Pool.like(pool, codec="lossless"),
    )
    assert whole.spill_bytes() == pool.spill_bytes() == (0, 0)
    assert kvferry.Pool.like(pool, nbytes=1 << 20).shape["block"] == (1 << 20) // pool.block_bytes()
    with pytest.raises(ValueError, match="two packed pools is a pool with a spill area"):
        kvferry.transfer(whole, packed, [0], [0])
    with pytest.raises(ValueError, match="must not be with blocks"):
        kvferry.Pool.like(pool, 3, nbytes=1 << 20)
    with pytest.raises(ValueError, match="nbytes is 100, but must be from 12288"):
        kvferry.Pool.like(pool, nbytes=100)
    with pytest.raises(ValueError, match="1048576"):
        kvferry.Pool.like(pool, codec="int8", nbytes=1 << 20, buffer=np.zeros(1 << 19, np.uint8))


@pytest.mark.parametrize("codec", [None, "lossless", "int4"])
def test_rows_with_a_stride_of_their_own(codec):
    values = realistic((3, *SHAPE[1:]))
    pool = kvferry.Pool(values, AXES)
    width = pool.block_bytes(codec)
    memory = np.zeros((3, width + 96), np.uint8)
    rows, tight = (
        kvferry.Pool.like(pool, codec=codec, buffer=memory[:, 32:-64]),
        kvferry.Pool.like(pool, codec=codec),
    )
    for each in (rows, tight):
        kvferry.transfer(pool, each, [2, 0, 1], range(3))
    for view in (np.from_dlpack(rows.buffer), np.asarray(rows.buffer), memory[:, 32:-64]):
        assert np.array_equal(view, np.from_dlpack(tight.buffer))
    assert not memory[:, :32].any() and not memory[:, -64:].any()
    assert unpack(rows, values).tobytes() == unpack(tight, values).tobytes()
    with pytest.raises(ValueError, match=f"rows of at least {width} bytes"):
        kvferry.Pool.like(pool, codec=codec, buffer=memory[:, : width - 1])


def mixed(seed):
    """The arrays by name, and their pool."""
    shapes = {
        "keys": (16, 2, 192, BF16),
        "values": (16, 2, 128, BF16),
        "draft keys": (16, 1, 64, np.float16),
        "draft values": (16, 1, 64, np.float16),
        "FP8 keys": (16, 1, 64, E4M3),
        "FP8 values": (16, 1, 64, E4M3),
        "split latent": (16, 1, 512, BF16),
        "split RoPE": (16, 1, 64, BF16),
        "latent": (32, 1, 576, BF16),
        "indexer": (32, 1, 128, BF16),
        "bytes": (16, 1, 132, np.uint8),
        "scales": (16, 2, 1, np.float32),
        "state": (64, 3, 128, BF16),
    }
    arrays = {
        name: abs(realistic((3, *shape[:3]), float, seed)).astype(shape[3])
        for name, shape in shapes.items()
    }
    listed = list(arrays.values())
    layers = kvferry.Pool(
        [listed[at : at + 2] for at in range(0, 8, 2)], "layer kv | block token head dim"
    )
    return arrays, kvferry.Pool.join(
        [layers, *(kvferry.Pool(each, "block token head dim") for each in listed[8:])]
    )


@pytest.mark.parametrize(
    ("codec", "exact_layers", "rounded"),
    [
        ("lossless", None, []),
        ("int8", None, ["keys", "values", "draft keys", "draft values", "split latent", "latent"]),
        ("int4", [0, 3], ["draft keys", "draft values", "FP8 keys", "FP8 values"]),
        ("int4", range(1, 3), ["keys", "values", "split latent", "latent"]),
    ],
)
def test_each_layer_is_packed_as_its_own_type_or_stays_exact(codec, exact_layers, rounded):
    (sent, src), (received, dst) = mixed(0), mixed(1)
    packed = kvferry.Pool.like(src, 2, codec, exact_layers=exact_layers)
    assert packed.block_bytes() == src.block_bytes(codec, exact_layers=exact_layers)
    kvferry.transfer(src, packed, [2], [1])
    kvferry.transfer(packed, dst, [1], [0], by_layer=True)
    assert packed.used_bytes(1) < src.block_bytes()
    read = sum(packed_reader.read(np.from_dlpack(packed.buffer)[1]), [])
    for name, in_block in zip(sent, read, strict=True):
        before, after = sent[name][2], received[name][0]
        assert in_block.tobytes() == after.tobytes()
        assert (before.tobytes() != after.tobytes()) == (name in rounded), name
        error = after.astype(float) - before.astype(float)
        assert np.linalg.norm(error) < 0.11 * np.linalg.norm(before.astype(float))
    assert np.array_equal(
        bits(sent["latent"])[2, ..., 512:], bits(received["latent"])[0, ..., 512:]
    )


def test_a_layer_to_keep_exact_must_exist():
    with pytest.raises(IndexError, match="a layer to keep exact is 4, but must be from 0 to 3"):
        mixed(0)[1].block_bytes("int8", exact_layers=[4])
