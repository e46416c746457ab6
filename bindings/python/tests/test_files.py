"""`save` and `load`."""

import json
from pathlib import Path

import numpy as np
import pytest

import kvferry

packed_reader = pytest.importorskip("packed_reader", reason="NOT RUN: ml_dtypes is not installed")
from caches import AXES, BF16, E4M3, pack, random_bits, realistic, unpack  # noqa: E402

SAMPLES = Path(__file__).parents[3] / "tests/samples"
CODECS = [None, "lossless", "int8", "int4"]
TOKENS = 37


def cache(page, seed=0, dtype=BF16, layers=2, heads=1):
    values = realistic((-(-80 // page), layers, 2, page, heads, 64), dtype, seed)
    return values, kvferry.Pool(values, AXES)


def tokens_of(values, blocks):
    """As `[layer, kv, token, head, dim]`."""
    return np.concatenate(list(values[blocks]), 2)


def parts(path):
    """The header and the tensors' bytes, read as safetensors specifies."""
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:end]), data[end:]


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize(("saved_page", "page"), [(16, 16), (32, 16), (1, 64), (16, 1), (24, 24)])
def test_a_file_loads_into_any_block_size_and_layout(tmp_path, codec, saved_page, page):
    (values, pool), (other, _) = cache(saved_page), cache(page, 1)
    values[0, 0, 0] = values[0, 0, 0] if codec != "lossless" else random_bits(values.shape[3:])
    blocks, ids = np.roll(np.arange(len(values)), 1), np.arange(len(other))[::-1]
    kvferry.save(tmp_path / "kv", pool, blocks, TOKENS, codec)
    expected = tokens_of(other, ids)
    other = np.ascontiguousarray(other.transpose(1, 0, 4, 3, 2, 5))
    assert (
        kvferry.load(tmp_path / "kv", kvferry.Pool(other, "layer block head token kv dim"), ids)
        == TOKENS
    )
    found, sent = (
        tokens_of(other.transpose(1, 0, 4, 3, 2, 5), ids),
        tokens_of(values, blocks)[:, :, :TOKENS],
    )
    assert found[:, :, TOKENS:].tobytes() == expected[:, :, TOKENS:].tobytes()
    if codec in CODECS[:2]:
        assert found[:, :, :TOKENS].tobytes() == sent.tobytes()
    else:
        error = found[:, :, :TOKENS].astype(float) - sent.astype(float)
        assert 0 < error.std() < sent.astype(float).std() * {"int8": 0.015, "int4": 0.1}[codec]
    assert [path.name for path in tmp_path.iterdir()] == ["kv"]


@pytest.mark.parametrize("codec", CODECS)
def test_slots_past_the_tokens_are_not_stored(tmp_path, codec):
    values, pool = cache(16)
    kvferry.save(tmp_path / "first", pool, range(5), TOKENS, codec)
    values[2, :, :, 5:], values[3:] = 7, 9
    kvferry.save(str(tmp_path / "second"), pool, range(3), TOKENS, codec)
    assert parts(tmp_path / "first") == parts(tmp_path / "second")


def test_a_file_names_what_it_holds(tmp_path):
    values, pool = cache(16, dtype=E4M3)
    for codec in ("int4", None):
        kvferry.save(tmp_path / "kv", pool, range(3), TOKENS, codec)
        header, data = parts(tmp_path / "kv")
        assert (
            header["__metadata__"].items()
            >= {
                "kvferry": "1",
                "tokens": "37",
                "codec": codec or "none",
                "cache": "layers 0 to 1: keys of 1 x 64 in e4m3 and values of 1 x 64 in e4m3",
            }.items()
        )
    tensor = header["0.1.values"]
    assert (tensor["dtype"], tensor["shape"]) == ("F8_E4M3", [TOKENS, 1, 64])
    assert (
        data[slice(*tensor["data_offsets"])] == tokens_of(values, range(3))[1, 1, :TOKENS].tobytes()
    )


@pytest.mark.parametrize("codec", [None, "lossless", "int4"])
def test_a_short_or_damaged_file_is_refused_before_anything_is_written(tmp_path, codec):
    path, (values, pool), random = tmp_path / "kv", cache(16, 1), np.random.default_rng(0)
    kvferry.save(path, cache(16)[1], range(3), TOKENS, codec)
    file, before = path.read_bytes(), values.tobytes()
    header_bytes = len(file) - len(parts(path)[1])
    for at in [*range(header_bytes), *random.integers(header_bytes, len(file), 200), len(file) - 1]:
        flipped = bytearray(file)
        flipped[at] ^= 1 << random.integers(8)
        for damaged in (file[:at], flipped):
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match="kv cannot be loaded"):
                kvferry.load(path, pool, range(3))
    assert values.tobytes() == before


@pytest.mark.parametrize("codec", [None, "int8"])
def test_another_model_s_file_is_refused(tmp_path, codec):
    kvferry.save(tmp_path / "kv", cache(16)[1], range(3), TOKENS, codec)
    for (values, pool), blocks, complaint in [
        (cache(16, layers=3), range(3), "its number of layers is 2, but must be 3"),
        (cache(16, heads=2), range(3), "its layer 0 is keys of 1 x 64 .* must be keys of 2 x 64"),
        (cache(16, dtype=np.float16), range(3), "in bf16, but must be keys of 1 x 64 in f16"),
        (cache(16, 1), [0, 1], "the number of blocks is 2, but must be at least 3 for 37 tokens"),
        (cache(16, 1), [0, 1, 5], "a block id is 5, but must be from 0 to 4"),
        (cache(16, 1), [0, 1, 0], "block 0 is named twice"),
    ]:
        before = values.tobytes()
        with pytest.raises(ValueError, match=complaint):
            kvferry.load(tmp_path / "kv", pool, blocks)
        assert values.tobytes() == before


def test_a_failed_save_leaves_the_old_file(tmp_path):
    _, pool = cache(16)
    (tmp_path / "kv").write_bytes(b"old")
    with pytest.raises(ValueError, match="at least 7 for 100 tokens"):
        kvferry.save(tmp_path / "kv", pool, range(5), 100)
    assert (tmp_path / "kv").read_bytes() == b"old"
    with pytest.raises(OSError, match="nowhere"):
        kvferry.save(tmp_path / "nowhere/kv", pool, range(5), 10)
    with pytest.raises(FileNotFoundError, match="nothing"):
        kvferry.load(tmp_path / "nothing", pool, range(5))


@pytest.mark.parametrize("codec", CODECS)
def test_no_tokens(tmp_path, codec):
    kvferry.save(tmp_path / "kv", cache(16)[1], [], 0, codec)
    assert kvferry.load(tmp_path / "kv", cache(8)[1], []) == 0


def test_a_packed_pool_s_blocks_are_not_rounded_again(tmp_path):
    values, pool = cache(16)
    packed, other = pack(values, "int4")[0], kvferry.Pool.like(pool, codec="int4")
    kvferry.save(tmp_path / "kv", packed, [3, 1, 0], TOKENS, "int4")
    assert kvferry.load(tmp_path / "kv", other, range(3)) == TOKENS
    expected, found = unpack(packed, values[:3], [3, 1, 0]), unpack(other, values[:3])
    assert found[:2].tobytes() == expected[:2].tobytes()
    assert not found[2, :, :, 5:].astype(float).any()
    assert (found[2, :, :, :5] - expected[2, :, :, :5]).astype(float).std() < 0.2


def test_a_pool_with_a_spill_area_is_saved_and_loaded_whole(tmp_path):
    values, pool = cache(16)
    values[1] = random_bits(values.shape[1:])
    first, second = (kvferry.Pool.like(pool, codec="lossless", nbytes=1 << 20) for _ in range(2))
    kvferry.transfer(pool, first, range(5), range(5))
    kvferry.save(tmp_path / "kv", first, range(5), 80, "lossless")
    kvferry.load(tmp_path / "kv", second, range(5))
    assert unpack(second, values).tobytes() == values.tobytes()


@pytest.mark.parametrize("codec", [None, "int4"])
def test_joined_pools_of_several_types(tmp_path, codec):
    def joined(seed):
        arrays = [realistic((3, 16, 576), BF16, seed), random_bits((3, 16, 66), np.int16, seed)]
        return arrays, kvferry.Pool.join([kvferry.Pool(each, "block token dim") for each in arrays])

    (sent, src), (received, dst) = joined(0), joined(1)
    kvferry.save(tmp_path / "kv", src, range(3), 48, codec, exact_layers=[0])
    kvferry.load(tmp_path / "kv", dst, range(3))
    assert [each.tobytes() for each in sent] == [each.tobytes() for each in received]


@pytest.mark.parametrize("codec", CODECS[1:])
def test_a_block_of_format_1_opens_to_the_values_that_its_release_gave(tmp_path, codec):
    sample, values = SAMPLES / f"packed-{codec}-1.bin", np.zeros((2, 2, 2, 8, 1, 64), BF16)
    pool = kvferry.Pool(values, AXES)
    assert kvferry.load(sample, pool, [1, 0]) == 16
    assert tokens_of(values, [1, 0]).tobytes() == sample.with_suffix(".values").read_bytes()
    (tmp_path / "short").write_bytes(sample.read_bytes()[:-1])
    with pytest.raises(ValueError, match="so it was cut short"):
        kvferry.load(tmp_path / "short", pool, [1, 0])

    values = tokens_of(values, [0, 1])[None]
    packed, buffer = pack(values, codec)
    buffer[0, :64] = np.fromfile(sample, np.uint8)[:64]
    with pytest.raises(
        ValueError, match="is 1, but must be 2; `load` opens a file with a block of version 1"
    ):
        unpack(packed, values)


def test_a_bare_block_of_today_s_format_opens(tmp_path):
    values = cache(16)[0][:1]
    (packed, buffer), (other, pool) = pack(values, "int8"), cache(16, 1)
    buffer[0, : packed.used_bytes(0)].tofile(tmp_path / "block")
    assert kvferry.load(tmp_path / "block", pool, [4]) == 16
    assert other[4].tobytes() == unpack(packed, values).tobytes()


@pytest.mark.parametrize("name", ["plain", "lossless"])
def test_the_stored_files_open(name):
    values = np.zeros((1, 2, 2, 16, 1, 64), BF16)
    assert (
        kvferry.load(SAMPLES / f"file-{name}-1.safetensors", kvferry.Pool(values, AXES), [0]) == 11
    )
    expected = np.fromfile(SAMPLES / "packed-lossless-1.values", BF16).reshape(values.shape)
    assert values[:, :, :, :11].tobytes() == expected[:, :, :, :11].tobytes()


@pytest.mark.parametrize("codec", CODECS)
def test_a_gpu_s_cache_is_saved_after_the_work_that_fills_it(torch, tmp_path, codec):
    first, second = (
        torch.zeros(4, 300, 8, page, 256, dtype=torch.bfloat16, device="cuda") for page in (16, 32)
    )
    pools = [
        kvferry.Pool(list(each), "block head token (kv dim)")
        for each in (first, second, torch.zeros_like(first))
    ]
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        torch.cuda._sleep(50_000_000)
        first.normal_()
        kvferry.save(tmp_path / "kv", pools[0], torch.arange(300, device="cuda"), 4799, codec)
    for pool in pools[1:]:
        assert kvferry.load(tmp_path / "kv", pool, range(300)) == 4799
    kvferry.save(tmp_path / "other", pools[1], range(300), 4799)
    kvferry.save(tmp_path / "kv", pools[2], range(300), 4799)
    assert parts(tmp_path / "kv") == parts(tmp_path / "other")
    sent, found = (each.transpose(2, 3).flatten(1, 2)[:, :4799].float() for each in (first, second))
    assert (sent - found).std() <= {"int8": 0.015, "int4": 0.1}.get(codec, 0)
