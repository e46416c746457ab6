"""The codecs, against a reader that was written from their specification."""

from pathlib import Path

import numpy as np
import pytest

import kvferry

packed_reader = pytest.importorskip("packed_reader", reason="NOT RUN: ml_dtypes is not installed")
BF16, AXES = packed_reader.BF16, "block layer kv token head dim"
SAMPLES = Path(__file__).parents[3] / "tests/samples"
LOSSY = [(codec, dtype) for codec in ("int8", "int4") for dtype in (BF16, np.float16)]
ALL = [("lossless", BF16), *LOSSY]


def realistic(shape, dtype, seed=0):
    """Each channel has a scale and an offset of its own."""
    random = np.random.default_rng(seed)
    scales, offsets = np.exp(random.normal(size=shape[-1]) / 2), random.normal(size=shape[-1])
    return (random.normal(size=shape) * scales + offsets).astype(dtype)


def pack(values, codec):
    pool = kvferry.Pool(values, AXES)
    buffer = np.full((len(values), pool.block_bytes(codec)), 0xA5, np.uint8)
    packed = kvferry.Pool.like(pool, codec=codec, buffer=buffer)
    kvferry.transfer(pool, packed, range(len(values)), range(len(values)))
    return packed, buffer


def unpack(packed, like):
    values = np.zeros_like(like)
    kvferry.transfer(packed, kvferry.Pool(values, AXES), range(len(like)), range(len(like)))
    return values


def round_trip(values, codec):
    """The specification's reader must agree, given only the bytes in use."""
    packed, buffer = pack(values, codec)
    result = unpack(packed, values)
    for block, own in enumerate(result):
        read = np.array(packed_reader.read(buffer[block, : packed.used_bytes(block)]))
        is_nan = np.isnan(own.astype(np.float32)) & (codec != "lossless")
        assert (read.view(np.uint16) == own.view(np.uint16))[~is_nan].all()
        assert np.isnan(read[is_nan].astype(np.float32)).all()
    return result


def every_pattern(dtype, shuffles):
    bits = np.arange(1 << 16, dtype=np.uint16)
    bits = np.random.default_rng(0).permutation(bits) if shuffles else bits
    return bits.view(dtype).reshape(2, 2, 2, 16, 4, 128)


@np.errstate(invalid="ignore")
def assert_within_bound(values, result, codec):
    """Of shapes whose tiles are whole."""
    exact, found = (
        each.astype(np.float64).reshape(
            *each.shape[:3], -1, 16, each.shape[4], each.shape[5] // 64, 64
        )
        for each in (values, result)
    )
    is_finite = np.isfinite(exact)

    def extreme(sign, axis):
        return sign * np.where(is_finite, sign * exact, -1e39).max(axis, keepdims=True)

    if codec == "int8":
        bound = np.maximum(extreme(1, -1), -extreme(-1, -1)) / 125
        assert np.isnan(found[~is_finite]).all()
    else:
        spans = [extreme(1, axis) - extreme(-1, axis) for axis in (-4, -1)]
        bound = (
            np.where(np.arange(2).reshape(2, 1, 1, 1, 1, 1) == 0, *spans) / 29 + abs(found) / 256
        )
        assert np.isfinite(found).all()
    least = 2**-125 if values.dtype == BF16 else 2**-24
    assert (abs(found - exact) <= bound + least)[is_finite].all()


@pytest.mark.parametrize("shuffles", [False, True])
def test_lossless_keeps_every_pattern(shuffles):
    values = every_pattern(BF16, shuffles)
    assert round_trip(values, "lossless").tobytes() == values.tobytes()


@pytest.mark.parametrize("outliers", range(0, 40, 3))
def test_lossless_with_few_escapes_and_too_many(outliers):
    values, random = np.ones((1, 1, 1, 16, 1, 64), BF16), np.random.default_rng(outliers)
    values.ravel()[random.permutation(1024)[:outliers]] = 2.0 ** -random.integers(20, 99, outliers)
    assert round_trip(values, "lossless").tobytes() == values.tobytes()
    assert pack(values, "lossless")[0].used_bytes(0) == 32 + 1568 + 512 * (outliers > 30)


def test_a_block_that_is_partly_filled_still_shrinks():
    values = realistic((1, 2, 2, 16, 2, 128), BF16)
    values[:, :, :, 3:] = 0
    assert pack(values, "lossless")[0].used_bytes(0) == 2 * 32 + 16 * 1568


@pytest.mark.parametrize("shuffles", [False, True])
@pytest.mark.parametrize(("codec", "dtype"), LOSSY)
def test_every_pattern_keeps_to_the_bound(codec, dtype, shuffles):
    values = every_pattern(dtype, shuffles)
    assert_within_bound(values, round_trip(values, codec), codec)


@pytest.mark.parametrize(("codec", "dtype"), LOSSY)
def test_nan_and_infinity_in_unused_slots_spoil_nothing(codec, dtype):
    values = realistic((1, 1, 2, 16, 2, 64), dtype)
    alone = round_trip(values[:, :, :, :5].copy(), codec)
    values[:, :, :, 5:] = np.resize([np.nan, np.inf, -np.inf], values[:, :, :, 5:].shape)
    result = round_trip(values, codec)
    assert result[:, :, :, :5].tobytes() == alone.tobytes()
    assert_within_bound(values, result, codec)


@pytest.mark.parametrize(("codec", "dtype"), ALL)
def test_tiles_that_are_cut_short(codec, dtype):
    values = realistic((2, 2, 2, 19, 2, 75), dtype)
    error = abs(round_trip(values, codec).astype(float) - values.astype(float)).max()
    assert (
        error
        <= abs(values.astype(float)).max() * {"lossless": 0, "int8": 0.008, "int4": 0.08}[codec]
    )


@pytest.mark.parametrize("codec", ["lossless", "int8", "int4"])
def test_layers_of_two_shapes_joined_with_a_latent_cache(codec):
    def cache(seed):
        shapes = [(2, 192), (2, 128), (1, 64), (1, 64)]
        arrays = [realistic((3, 16, *shape), BF16, seed) for shape in shapes]
        arrays.append(realistic((3, 32, 1, 576), BF16, seed))
        halves = kvferry.Pool([arrays[:2], arrays[2:4]], "layer kv | block token head dim")
        return arrays, kvferry.Pool.join([halves, kvferry.Pool(arrays[4], "block token head dim")])

    (sent, src), (received, dst) = cache(0), cache(1)
    packed = kvferry.Pool.like(src, 2, codec)
    kvferry.transfer(src, packed, [2], [1])
    kvferry.transfer(packed, dst, [1], [0], by_layer=True)
    read = sum(packed_reader.read(np.from_dlpack(packed.buffer)[1]), [])
    for stored, before, after in zip(read, sent, received, strict=True):
        assert stored.tobytes() == after[0].tobytes()
        assert np.allclose(after[0].astype(float), before[2].astype(float), atol=0.8)


def test_layers_that_share_a_cache_write_it_once():
    values = realistic((1, 2, 2, 16, 1, 64), BF16)
    shared = np.zeros_like(values[:, 0])
    dst = kvferry.Pool([shared, shared], "block kv token head dim")
    kvferry.transfer(pack(values, "lossless")[0], dst, [0], [0])
    assert shared.tobytes() == values[:, 0].tobytes()


def test_capacity():
    llama = kvferry.Pool(np.zeros((0, 80, 2, 16, 1, 128), BF16), AXES)
    assert llama.block_bytes() / llama.block_bytes("int8") > 1.9
    assert llama.block_bytes() / llama.block_bytes("int4") > 3


def sample_values():
    """One tile has escapes, and a later one overflows."""
    values = (
        ((np.arange(2 * 2 * 16 * 64) * 37 % 255 - 127) / 16)
        .astype(BF16)
        .reshape(1, 2, 2, 16, 1, 64)
    )
    values[0, 0, 0, 3, 0, :5], values[0, 1, 0, :2] = 2.0**-40, 2.0**-60
    return values


@pytest.mark.parametrize("codec", ["lossless", "int8", "int4"])
def test_the_stored_samples_open(codec):
    values, sample = sample_values(), np.fromfile(SAMPLES / f"packed-{codec}-1.bin", np.uint8)
    packed, buffer = pack(np.zeros_like(values), codec)
    buffer[0, : len(sample)] = sample
    result = unpack(packed, values)
    assert packed.used_bytes(0) == len(sample)
    assert result.tobytes() == np.array(packed_reader.read(sample)).tobytes()
    if codec == "lossless":
        assert result.tobytes() == values.tobytes()
    else:
        assert_within_bound(values, result, codec)


def test_types_are_checked():
    halves = realistic((1, 1, 2, 16, 1, 64), np.float16)
    with pytest.raises(ValueError, match="the type to pack as lossless is f16, but must be bf16"):
        pack(halves, "lossless")
    with pytest.raises(TypeError, match="the pool holds float32, but must hold just bfloat16"):
        pack(halves.astype(np.float32), "int8")
    with pytest.raises(TypeError, match="holds several types"):
        kvferry.Pool(
            [halves[:, 0], halves.view(np.int16)[:, 0].copy()], "block kv token head dim"
        ).block_bytes("int8")
    with pytest.raises(TypeError, match="destination holds bf16, but must hold f16"):
        unpack(pack(halves, "int8")[0], halves.astype(BF16))
    with pytest.raises(TypeError, match="holds 16-bit integers, but must hold f16"):
        unpack(pack(halves, "int8")[0], halves.view(np.int16))


@pytest.mark.parametrize("codec", ["lossless", "int8", "int4"])
def test_a_pytorch_cache_goes_to_the_host_and_back(torch, codec):
    layers = [torch.randn(160, 8, 16, 256, dtype=torch.bfloat16, device="cuda") for _ in range(8)]
    on_cpu, ids = [layer.cpu() for layer in layers], torch.randperm(160)
    pools = [kvferry.Pool(each, "block head token (kv dim)") for each in (layers, on_cpu)]
    packed, routes = [kvferry.Pool.like(pool, codec=codec) for pool in pools], set()
    for pool, own in zip(pools, packed, strict=True):
        routes.add(kvferry.transfer(pool, own, ids, range(160)).route)
        kvferry.transfer(own, pool, range(160), ids.flip(0)).wait()
    assert routes == {"staged", "cpu"}
    assert all(layer.cpu().equal(expected) for layer, expected in zip(layers, on_cpu, strict=True))
    np.from_dlpack(packed[0].buffer)[7, 4] = 2
    with pytest.raises(ValueError, match="the version in the packed block at position 1 is 2"):
        kvferry.transfer(packed[0], pools[0], [0, 7], ids[:2].cuda()).wait()
