"""The codecs, against a reader that was written from their specification."""

from pathlib import Path

import numpy as np
import pytest

import kvferry

packed_reader = pytest.importorskip("packed_reader", reason="NOT RUN: ml_dtypes is not installed")
from caches import ALL, AXES, BF16, E4M3, E5M2, LOSSY, TYPES, bits, pack, realistic, unpack  # noqa: E402

SAMPLES = Path(__file__).parents[3] / "tests/samples"
# Of a key's element against its token's largest, and of a token's values against their length.
BOUNDS = {("int8", 2): (1 / 40, 1 / 15), ("int4", 2): (1 / 10, 0.51), ("int4", 1): (1 / 5, 0.51)}


def floats(values):
    with np.errstate(invalid="ignore"):
        return values.astype(np.float32).astype(np.float64)


def round_trip(values, codec):
    """The specification's reader must agree, given only the bytes in use."""
    packed, buffer = pack(values, codec)
    result = unpack(packed, values)
    for block, own in enumerate(result):
        read = np.array(packed_reader.read(buffer[block, : packed.used_bytes(block)]))
        if codec == "lossless":
            assert read.tobytes() == own.tobytes()
        np.testing.assert_array_equal(floats(read), floats(own))
    return result


@np.errstate(invalid="ignore")
def assert_within_bound(values, result, codec):
    """Of shapes whose dim is a multiple of 64."""
    exact, found = (floats(each).reshape(*each.shape[:-1], -1, 64) for each in (values, result))
    is_finite = np.isfinite(exact).all(-1)
    assert np.isnan(found[~is_finite]).all() and np.isfinite(found[is_finite]).all()
    info = packed_reader.ml_dtypes.finfo(values.dtype)
    rounding = abs(found) * float(info.eps) / 2 + max(float(info.smallest_subnormal), 2.0**-116)
    error = np.maximum(abs(found - exact) - rounding, 0)
    for kv, bound in enumerate(BOUNDS[codec, values.itemsize]):
        errors, sizes = (
            np.linalg.norm(each[:, :, kv], (np.inf, 2)[kv], -1) for each in (error, exact)
        )
        assert (errors <= bound * sizes)[is_finite[:, :, kv]].all()


def every_pattern(dtype, shuffles):
    patterns = np.arange(1 << 16, dtype=np.uint16)
    patterns = np.random.default_rng(0).permutation(patterns) if shuffles else patterns
    return patterns.view(dtype).reshape(-1, 2, 2, 16, 4, 128)


@pytest.mark.parametrize("shuffles", [False, True])
@pytest.mark.parametrize("dtype", TYPES)
def test_lossless_keeps_every_pattern(dtype, shuffles):
    values = every_pattern(dtype, shuffles)
    assert round_trip(values, "lossless").tobytes() == values.tobytes()


@pytest.mark.parametrize("dtype", TYPES)
def test_lossless_with_few_outliers_and_too_many(dtype):
    random, lengths = np.random.default_rng(0), []
    for outliers in [0, 1, 2, 3, 5, 8, 13, 40, 400]:
        values = realistic((1, 1, 2, 16, 1, 64), dtype, outliers)
        places = random.permutation(values.size)[: 2 * outliers]
        bits(values).ravel()[places] = random.integers(1 << 16, size=2 * outliers)
        bits(values).ravel()[random.integers(values.size, size=4)] = 0
        assert round_trip(values, "lossless").tobytes() == values.tobytes()
        lengths.append(pack(values, "lossless")[0].used_bytes(0))
    assert lengths[0] < values.nbytes / 1.08 and lengths[-1] > values.nbytes


def test_lossless_shrinks_channels_of_very_different_sizes():
    values = np.random.default_rng(0).normal(size=(1, 1, 2, 16, 4, 64)) * np.repeat(
        [1, 4, 16, 64], 16
    )
    values = values.astype(BF16)
    assert round_trip(values, "lossless").tobytes() == values.tobytes()
    assert pack(values, "lossless")[0].used_bytes(0) < values.nbytes / 1.4


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("dim", [128, 120])
def test_a_block_that_is_partly_filled_still_shrinks(dtype, dim):
    values = realistic((1, 2, 2, 16, 2, dim), dtype)
    full = pack(values, "lossless")[0].used_bytes(0)
    values[:, :, :, 3:] = 0
    assert pack(values, "lossless")[0].used_bytes(0) == full < values.nbytes


@pytest.mark.parametrize("shuffles", [False, True])
@pytest.mark.parametrize(("codec", "dtype"), LOSSY)
def test_every_pattern_keeps_to_the_bound(codec, dtype, shuffles):
    values = every_pattern(dtype, shuffles)
    assert_within_bound(values, round_trip(values, codec), codec)


@pytest.mark.parametrize(("codec", "dtype"), LOSSY)
def test_a_token_s_error_is_bounded_by_its_own_magnitude(codec, dtype):
    """Tokens and channels of any sizes, with offsets, spikes, and tokens that rotate into one
    channel.
    """
    random, shape = np.random.default_rng(1), (400, 1, 2, 16, 1, 64)
    info = packed_reader.ml_dtypes.finfo(dtype)

    def sizes(*axes):
        own = [extent if axis in (0, *axes) else 1 for axis, extent in enumerate(shape)]
        return 2.0 ** (
            random.uniform(-1, 1, own) * random.choice([0, 1, 4, info.maxexp], (400, 1, 1, 1, 1, 1))
        )

    values = random.uniform(-1, 1, shape) + random.integers(2, size=(400, 1, 1, 1, 1, 64)) * sizes(
        5
    )
    values[:40] = np.sign(values[:40] - 0.5)
    values[40:50] = (packed_reader.ROTATION * packed_reader.SIGNS)[:16, None]
    values[50:80] *= random.random((30, *shape[1:])) < 0.03
    values = values * sizes(3) * sizes(5) ** (np.arange(400) % 2).reshape(-1, 1, 1, 1, 1, 1)
    values = values.clip(-float(info.max), float(info.max)).astype(dtype)
    assert_within_bound(values, unpack(pack(values, codec)[0], values), codec)


def relative_errors(values, codec):
    """Of the keys and of the values of the first 4 tokens."""
    exact, found = (
        floats(each[:, :, :, :4]) for each in (values, unpack(pack(values, codec)[0], values))
    )
    return np.array(
        [
            np.linalg.norm((found - exact)[:, :, kv]) / np.linalg.norm(exact[:, :, kv])
            for kv in (0, 1)
        ]
    )


@pytest.mark.parametrize("stale", [0, 1e-3, 3, 30, 1000, np.inf, np.nan])
@pytest.mark.parametrize("codec", ["int8", "int4"])
def test_stale_slots_do_little_harm(codec, stale):
    values = realistic((8, 2, 2, 16, 2, 64), BF16)
    full = relative_errors(values, codec)
    with np.errstate(invalid="ignore"):
        values[:, :, :, 4:] *= stale
    assert (relative_errors(values, codec) < 1.5 * full).all()


def test_keys_with_large_offsets_keep_their_small_channels():
    values = floats(realistic((8, 1, 2, 16, 2, 64), BF16))
    values[:, :, 0, :, :, 60:] += 200
    values = values.astype(BF16)
    error = floats(round_trip(values, "int8")) - floats(values)
    assert error[:, :, 0, :, :, :60].std() < 0.02


@pytest.mark.parametrize(("codec", "dtype"), LOSSY)
def test_what_is_not_finite_stays_so_and_spoils_no_other_token(codec, dtype):
    values = realistic((1, 1, 2, 16, 2, 64), dtype)
    values[:, :, :, 5:] = 0
    alone = round_trip(values, codec)
    assert not floats(alone[:, :, :, 5:]).any()
    values[:, :, :, 5:, :, 7] = np.resize([np.nan, np.inf, -np.inf], (11, 2))
    result = round_trip(values, codec)
    assert result[:, :, :, :5].tobytes() == alone[:, :, :, :5].tobytes()
    assert np.isnan(floats(result[:, :, :, 5:])).all()


@pytest.mark.parametrize(("codec", "dtype"), ALL)
def test_tiles_that_are_cut_short(codec, dtype):
    values = realistic((2, 2, 2, 31, 2, 123), dtype)
    assert pack(values, codec)[0].used_bytes(0) < values[0].nbytes
    error = floats(round_trip(values, codec)) - floats(values)
    assert error.std() <= floats(values).std() * {"lossless": 0, "int8": 0.015, "int4": 0.1}[codec]


@pytest.mark.parametrize("codec", ["lossless", "int8", "int4"])
def test_blocks_of_one_token_do_not_grow(codec):
    values = realistic((2, 2, 2, 1, 8, 128), BF16)
    assert round_trip(values, codec).tobytes() == values.tobytes()
    assert pack(values, codec)[0].used_bytes(0) < 1.03 * values[0].nbytes


def test_layers_that_share_a_cache_write_it_once():
    values = realistic((1, 2, 2, 16, 1, 64), BF16)
    shared = np.zeros_like(values[:, 0])
    dst = kvferry.Pool([shared, shared], "block kv token head dim")
    kvferry.transfer(pack(values, "lossless")[0], dst, [0], [0])
    assert shared.tobytes() == values[:, 0].tobytes()


@pytest.mark.parametrize(
    ("codec", "dtype", "least"),
    [("lossless", BF16, 1.38), ("int8", BF16, 2), ("int4", BF16, 2.95), ("int4", E4M3, 1.6)]
    + [("lossless", dtype, 1.08) for dtype in (np.float16, E4M3, E5M2)],
)
def test_capacity_for_a_rank_of_llama_70b_at_tp8(codec, dtype, least):
    llama = kvferry.Pool(np.zeros((0, 80, 2, 16, 1, 128), dtype), AXES)
    nbytes = 300 * llama.block_bytes()
    held = kvferry.Pool.like(llama, codec=codec, nbytes=nbytes, buffer=np.empty(nbytes, np.uint8))
    assert held.shape["block"] >= 300 * least


@pytest.mark.parametrize("codec", ["lossless", "int8", "int4"])
def test_the_stored_samples_open(codec):
    """Each has layers of every type, and the values that it gave are stored beside it."""
    sample = np.fromfile(SAMPLES / f"packed-{codec}-2.bin", np.uint8)
    expected = np.fromfile(SAMPLES / f"packed-{codec}-2.values", np.uint8)
    read = packed_reader.read(sample)
    arrays = [[np.zeros_like(half)[None] for half in layer] for layer in read]
    pool = kvferry.Pool.join([kvferry.Pool(layer, "kv | block token head dim") for layer in arrays])
    packed = kvferry.Pool.like(pool, codec=codec)
    np.from_dlpack(packed.buffer)[0, : len(sample)] = sample
    kvferry.transfer(packed, pool, [0], [0])
    assert packed.used_bytes(0) == len(sample)
    assert b"".join(half.tobytes() for half in sum(arrays, [])) == expected.tobytes()
    for found, wanted in zip(sum(arrays, []), sum(read, []), strict=True):
        np.testing.assert_array_equal(floats(found[0]), floats(wanted))


def test_the_stored_sample_with_a_spill_area_opens():
    sample = np.fromfile(SAMPLES / "packed-lossless-2-spill.bin", np.uint8)
    expected = np.fromfile(SAMPLES / "packed-lossless-2-spill.values", BF16)
    values = np.zeros((1, 3, 2, 16, 1, 64), BF16)
    pool = kvferry.Pool(values, AXES)
    packed = kvferry.Pool.like(pool, codec="lossless", spill=0.1)
    np.from_dlpack(packed.buffer)[0] = sample
    assert packed.spill_bytes()[0] == 2 * 624
    assert unpack(packed, values).tobytes() == expected.tobytes()
    assert np.array(packed_reader.read(sample, True)).tobytes() == expected.tobytes()


def test_types_are_checked():
    halves = realistic((1, 1, 2, 16, 1, 64), np.float16)
    with pytest.raises(TypeError, match="as int8 holds f32, but must hold bf16 or f16"):
        pack(halves.astype(np.float32), "int8")
    with pytest.raises(
        TypeError, match="holds e4m3, .* would not shrink FP8; lossless and int4 do"
    ):
        pack(halves.astype(E4M3), "int8")
    with pytest.raises(TypeError, match="destination holds bf16, but must hold f16"):
        unpack(pack(halves, "int8")[0], halves.astype(BF16))
    with pytest.raises(TypeError, match="holds 16-bit integers, but must hold f16"):
        unpack(pack(halves, "int8")[0], halves.view(np.int16))


@pytest.mark.parametrize("codec", ["lossless", "int8", "int4"])
def test_a_pytorch_cache_goes_to_the_host_and_back(torch, codec):
    layers = [torch.randn(160, 8, 16, 256, dtype=torch.bfloat16, device="cuda") for _ in range(8)]
    layers[5:] = (
        layers[5].half(),
        layers[6].to(torch.float8_e4m3fn),
        layers[7].to(torch.float8_e5m2),
    )
    on_cpu, ids = [layer.cpu() for layer in layers], torch.randperm(160)
    pools = [kvferry.Pool(each, "block head token (kv dim)") for each in (layers, on_cpu)]
    packed, routes = [kvferry.Pool.like(pool, codec=codec) for pool in pools], set()
    for pool, own in zip(pools, packed, strict=True):
        routes.add(kvferry.transfer(pool, own, ids, range(160)).route)
        kvferry.transfer(own, pool, range(160), ids.flip(0)).wait()
    assert routes == {"staged", "cpu"}
    assert np.array_equal(*(np.from_dlpack(own.buffer) for own in packed))
    for layer, expected in zip(layers, on_cpu, strict=True):
        assert layer.view(torch.uint8).cpu().equal(expected.view(torch.uint8))
    np.from_dlpack(packed[0].buffer)[7, 4] = 3
    with pytest.raises(ValueError, match="the version in the packed block at position 1 is 3"):
        kvferry.transfer(packed[0], pools[0], [0, 7], ids[:2].cuda()).wait()
