"""The specs inside vLLM's planner, connector and scheduler."""

import importlib.metadata
import logging
import time
from unittest import mock

import pytest
import torch
import vllm_setup
from vllm_engine import TOKENS, Engine, attention, latent, make_config, mamba, named
from vllm_setup import KVFERRY

from kvferry.integrations.vllm._copies import Rows

pytestmark = pytest.mark.usefixtures("one_rank")
IS_035 = importlib.metadata.version("vllm").startswith("0.35")
needs_036 = pytest.mark.skipif(IS_035, reason="NOT RUN: vLLM 0.35 lacks this")
TIERS = KVFERRY | {"spec_name": "KvferryTieringSpec"}
CODECS = ["lossless", "int8", "int4"]
# The relative error of a block of normal values: at least, and at most.
ERRORS = {None: (0, 0), "lossless": (0, 0), "int8": (0.002, 0.015), "int4": (0.03, 0.11)}
GAINS = {None: 1, "lossless": 1.35, "int8": 2.0, "int4": 2.9}
LLAMA = named([attention()] * 8)


@pytest.fixture
def start(tmp_path):
    engines = []

    def start_engine(stages, settings, **options):
        engines.append(Engine(tmp_path / "model", stages, settings, **options))
        return engines[-1]

    yield start_engine
    for engine in engines:
        engine.shutdown()


def check(errors, codec, blocks=4):
    low, high = ERRORS[codec]
    assert len(errors) == blocks and all(low <= each <= high for each in errors), errors


def gain(start, engine, stages, **options):
    """Over the chunks of vLLM's own spec in the same memory."""
    return engine.spec.num_chunks / start(stages, {}, **options).spec.num_chunks


@pytest.mark.parametrize(
    ("codec", "setting", "least"),
    [
        *((codec, "bfloat16", least) for codec, least in GAINS.items()),
        *[("lossless", "float16", 1.08), ("int8", "float16", 2.0), ("int4", "float16", 2.9)],
        *[("lossless", "fp8", 1.07), ("lossless", "fp8_e5m2", 1.2), ("int4", "fp8", 1.5)],
    ],
)
def test_a_prefix_comes_back_from_the_host_which_holds_more(start, codec, setting, least):
    stages = [named([attention(setting)] * 8)]
    options = {"dtype": setting} if "float" in setting else {"kv_cache_dtype": setting}
    engine = start(stages, KVFERRY | {"codec": codec}, **options)
    check(engine.reload(), codec)
    assert gain(start, engine, stages, **options) >= least


@pytest.mark.parametrize(
    "options",
    [
        *({"layout": each} for each in ("LBHNC", "BLNHC", "BHLNC", "LHBNC")),
        {"layout": "LBNHC", "kernel_tokens": 16},
        {"layout": "LBHNC", "kernel_tokens": 32},
    ],
    ids=str,
)
def test_keys_are_told_from_values_in_every_layout(start, options):
    engine = start([LLAMA], KVFERRY | {"codec": "int4"}, **options)
    check(engine.reload(), "int4")
    rank, name = engine.ranks[0], next(iter(LLAMA))
    rank.page(name, 1).copy_(expected := rank.kv(name, 0))
    assert rank.move(True, [[1]], [9]).success and rank.move(False, [[2]], [9]).success
    keys, values = (rank.page(name, 2) - expected).float().split(128, -1)
    assert keys.std() < 0.05 and 0.08 < values.std() < 0.12


@pytest.mark.parametrize("per_chunk", [1, 2])
@pytest.mark.parametrize("codec", ERRORS)
@pytest.mark.parametrize("settings", [KVFERRY, TIERS], ids=["host", "tiers"])
def test_tensor_parallel_ranks_each_get_their_own_heads(start, settings, codec, per_chunk):
    settings = settings | {"codec": codec, "blocks_per_chunk": per_chunk}
    engine = start([named([attention(heads=1)] * 8)], settings, tp=2)
    check(engine.reload(), codec)


@needs_036
@pytest.mark.parametrize("codec", ERRORS)
def test_uneven_pipeline_stages_agree_on_their_chunks(start, codec):
    layers = list(named([attention(heads=1)] * 6 + [attention(heads=1, window=128)] * 2).items())
    stages = [dict(layers[:3]), dict(layers[3:])]
    engine = start(stages, TIERS | {"codec": codec}, tp=2, blocks=64)
    check(engine.reload(), codec)
    assert len({(rank.spec.num_chunks, rank.spec.kv_bytes_per_chunk) for rank in engine.ranks}) == 1
    # These blocks are small, so rounding their slots up to pages shows.
    assert gain(start, engine, stages, tp=2, blocks=64) >= 0.9 * GAINS[codec]


def test_even_pipeline_stages(start):
    stages = [named([attention()] * 4), named([attention()] * 4, first=4)]
    check(start(stages, KVFERRY | {"codec": "int8"}).reload(), "int8")


@pytest.mark.parametrize(("codec", "least"), [("lossless", 1.35), ("int8", 1.9), ("int4", 2.1)])
def test_mla_keeps_one_copy_for_all_ranks(start, codec, least):
    stages, options = [named([latent()] * 8)], {"tp": 4, "is_mla": True}
    engine = start(stages, KVFERRY | {"codec": codec}, **options)
    errors = engine.reload()
    assert len(errors) == 4 and max(errors) <= ERRORS[codec][1]
    assert engine.spec.replicated_layout and gain(start, engine, stages, **options) >= least


@pytest.mark.parametrize("codec", ["int8", "int4"])
def test_each_layer_is_packed_as_its_own_type(start, codec):
    """The last three are a draft's."""
    settings = ["bfloat16", "bfloat16", "float16", "fp8", "fp8_e5m2"]
    layers = named(attention(each, heads=4 if "fp8" in each else 2) for each in settings)
    rank = start([layers], KVFERRY | {"codec": codec}).ranks[0]
    for name in layers:
        rank.page(name, 1).copy_(rank.kv(name, 0))
    assert rank.move(True, [[1]], [3]).success and rank.move(False, [[2]], [3]).success
    for name, layer in layers.items():
        low, high = ERRORS[None if codec == "int8" and "fp8" in layer.setting else codec]
        assert low <= rank.error(name, 2, 0) <= high + 0.02 * (layer.setting == "fp8_e5m2")


@pytest.mark.parametrize("codec", CODECS)
def test_what_must_not_be_rounded_stays_exact(start, codec):
    layers = named([latent()] * 2) | named([latent(width=128)] * 2, "attn.indexer.k_cache")
    rank = start([layers], KVFERRY | {"codec": codec}, is_mla=True, layout="BLNHC").ranks[0]
    for name in layers:
        rank.page(name, 1).copy_(rank.kv(name, 0))
    assert rank.move(True, [[1]], [3]).success and rank.move(False, [[2]], [3]).success
    for name in layers:
        is_exact = codec == "lossless" or "indexer" in name
        assert (rank.error(name, 2, 0) == 0) == is_exact
        assert rank.page(name, 2)[..., -64:].equal(rank.page(name, 1)[..., -64:])


@pytest.mark.parametrize("codec", CODECS)
def test_a_hybrids_states_stay_exact_and_it_holds_no_less(start, codec):
    page = attention().config.spec.page_size_bytes
    stages = [named([attention()] * 2) | named([mamba(page)] * 2, "mixer")]
    engine = start(stages, KVFERRY | {"codec": codec}, blocks=32)
    rank, groups = engine.ranks[0], engine.ranks[0].cache.kv_cache_groups
    for block, group in enumerate(groups, 1):
        for name in group.layer_names:
            rank.page(name, block).copy_(rank.kv(name, 0))
    assert rank.move(True, [[1], [2]], [3, 5]).success
    assert rank.move(False, [[7], [8]], [3, 5]).success
    for block, group in enumerate(groups, 7):
        for name in group.layer_names:
            check([rank.error(name, block, 0)], None if "mixer" in name else codec, 1)
    assert gain(start, engine, stages, blocks=32) >= 1


@pytest.mark.parametrize("codec", CODECS)
def test_sliding_windows_beside_full_attention(start, codec):
    stages = [named([attention(), attention(window=128)] * 4)]
    engine = start(stages, KVFERRY | {"codec": codec}, blocks=32)
    check(engine.reload(), codec)
    assert gain(start, engine, stages, blocks=32) >= 0.97 * GAINS[codec]


def test_a_cache_that_no_codec_shrinks_holds_what_vllms_would(start):
    stages = [named([attention()] * 2, "state")]
    engine = start(stages, KVFERRY | {"codec": "int4"})
    check(engine.reload(), None)
    assert gain(start, engine, stages) == 1


@pytest.mark.parametrize("codec", CODECS)
def test_a_load_of_a_damaged_block_fails(start, codec):
    rank = start([LLAMA], KVFERRY | {"codec": codec}).ranks[0]
    assert rank.move(True, [[1, 2]], [2, 3]).success
    Rows.of_worker(rank.worker._own_worker)[0].array()[2, 5000] ^= 1
    assert not rank.move(False, [[5]], [2]).success and rank.move(False, [[5]], [3]).success


@pytest.mark.parametrize("per_chunk", [1, 2])
def test_a_packed_load_skips_the_null_block(start, per_chunk):
    rank = start([LLAMA], KVFERRY | {"codec": "lossless", "blocks_per_chunk": per_chunk}).ranks[0]
    name, chunks = next(iter(LLAMA)), range(4 // per_chunk)
    for block in range(1, 5):
        rank.page(name, block).copy_(rank.kv(name, block))
    assert rank.move(True, [[1, 2, 3, 4]], chunks).success
    assert rank.move(False, [[5, 0, 0, 6]], chunks).success
    assert rank.error(name, 5, 1) == rank.error(name, 6, 4) == 0 and not rank.page(name, 0).any()


def noise(rank, name, seed):
    """Finite values whose exponents are all over the place, so that they do not shrink."""
    kv, generator = rank.kv(name, seed), torch.Generator().manual_seed(seed)
    return kv * (2.0 ** torch.randint(-50, 50, kv.shape, generator=generator)).to(kv)


def test_kv_that_does_not_shrink_is_never_loaded_and_others_still_are(start):
    engine = start([LLAMA], KVFERRY | {"codec": "lossless"})
    with mock.patch.object(engine, "compute", noise):
        assert engine.reload(0) == []
    check(engine.reload(1000), "lossless")


@pytest.mark.parametrize("per_chunk", [1, 2])
def test_a_model_whose_kv_never_shrinks_is_cached_unpacked(start, per_chunk):
    settings = {"codec": "lossless", "blocks_per_chunk": per_chunk, "cpu_bytes_to_use": 1 << 24}
    engine = start([named([attention(heads=1)] * 8)], KVFERRY | settings, tp=2)
    check(engine.reload(20000), "lossless")
    engine.compute = noise
    for first in range(3):
        engine.serve(first, 4)
    # Seven prompts nearly fill the 32 blocks that vLLM's own spec would hold.
    firsts = range(1000, 8000, 1000)
    assert not any(engine.serve(first, 4) for first in firsts)

    def error(rank, name, block, seed):
        return float(not rank.page(name, block).equal(noise(rank, name, seed)))

    with mock.patch("vllm_engine.Rank.error", error):
        for first in firsts:
            engine.forget()
            check(engine.serve(first, 4), "lossless")
    assert engine.serve(20000, 4) == []


def host_bytes(engine):
    own = getattr(engine.ranks[0].worker, "_own_worker", engine.ranks[0].worker)
    return [rows.array().tobytes() for rows in Rows.of_worker(own)]


@pytest.mark.parametrize("per_chunk", [1, 2])
@pytest.mark.parametrize(
    ("tp", "heads", "layout"), [(2, 2, "LBNHC"), (2, 2, "LBHNC"), (4, 1, "LBNHC")]
)
def test_the_canonical_layout_has_vllms_bytes(start, tp, heads, layout, per_chunk):
    stages, seen = [named([attention(heads=heads)] * 2)], []
    for settings in ({"spec_name": "TieringOffloadingSpec"}, TIERS):
        settings = settings | {"canonical_layout": True, "blocks_per_chunk": per_chunk}
        engine = start(stages, settings, tp=tp, heads=2 * heads, layout=layout)
        check(engine.reload(), None)
        seen.append(host_bytes(engine))
    assert seen[0] == seen[1]


def on_disk(folder, codec, **settings):
    tier = {"type": "fs", "root_dir": str(folder), "n_read_threads": 1, "n_write_threads": 1}
    return TIERS | {"codec": codec, "secondary_tiers": [tier]} | settings


def store_to_disk(engine, folder, files):
    assert engine.serve(0, 4) == []
    deadline = time.monotonic() + 30
    while len(list(folder.rglob("*.bin"))) < files and time.monotonic() < deadline:
        engine.step({})


def test_a_tier_serves_a_new_engine_but_only_one_with_the_same_codec(start, tmp_path):
    for number, codec in enumerate(ERRORS, 1):
        store_to_disk(start([LLAMA], on_disk(tmp_path, codec)), tmp_path, 4 * number)
        check(start([LLAMA], on_disk(tmp_path, codec)).serve(0, 4), codec)


@needs_036
@pytest.mark.parametrize("codec", ERRORS)
def test_canonical_files_serve_any_number_of_ranks(start, tmp_path, codec):
    def engine(tp):
        stages = [named([attention(heads=max(2 // tp, 1))] * 8)]
        return start(stages, on_disk(tmp_path, codec, canonical_layout=True), tp=tp)

    store_to_disk(writer := engine(4), tmp_path, 4)
    for tp in (1, 2):
        check(engine(tp).serve(0, 4), codec)
    assert gain(start, writer, [LLAMA]) >= 0.98 * GAINS[codec]


@pytest.mark.parametrize("codec", CODECS)
def test_a_codec_with_memory_that_is_set_up_in_the_background(start, codec):
    engine = start([LLAMA], KVFERRY | {"codec": codec, "async_init": True})
    deadline = time.monotonic() + 10
    while not engine.ranks[0].worker.is_ready() and time.monotonic() < deadline:
        time.sleep(0.01)
    engine.step({})
    check(engine.reload(), codec)


def test_the_log_and_the_metrics_give_what_is_packed(start, caplog):
    logging.getLogger("vllm.kvferry").addHandler(caplog.handler)
    engine = start([LLAMA], KVFERRY | {"codec": "int8"}, tp=2, heads=4)
    logging.getLogger("vllm.kvferry").removeHandler(caplog.handler)
    (line,) = {each.getMessage() for each in caplog.records if each.name == "vllm.kvferry"}
    route = "cpu" if vllm_setup.DEVICE == "cpu" else "kernel"
    held = engine.spec.num_chunks * TOKENS
    assert line.startswith(f"kvferry: codec int8, route {route}, the host holds {held:,} tokens")
    unpacked = 2 * 8 * attention().config.spec.page_size_bytes
    assert 0.48 < engine.ranks[0].move(True, [[1, 2]], [0, 1]).transfer_size / unpacked < 0.5


@pytest.mark.parametrize(
    ("layers", "options", "waits"),
    [
        (LLAMA, {}, False),
        (LLAMA, {"role": "kv_producer"}, True),
        # vLLM zeroes new blocks for a cache of mixed types.
        (named([attention(), attention("float16")]), {}, True),
    ],
)
def test_a_load_waits_for_the_model_only_if_it_may_touch_its_blocks(start, layers, options, waits):
    assert start([layers], KVFERRY, **options).ranks[0].worker._loads_wait == waits


REFUSALS = [
    ({"codec": "int3"}, {}, "codec is 'int3', but must be 'lossless', 'int8' or 'int4'"),
    ({"codec": ["int8"]}, {}, r"codec is \['int8'\]"),
    ({"codec": "int8"}, {"kv_cache_dtype": "fp8"}, "holds fp8, .* lossless and int4 do"),
    ({"codec": "lossless"}, {"dtype": "float32"}, "holds float32, but a codec takes"),
    ({"spec_name": "KvFerrySpec"}, {}, "spec_name is 'KvFerrySpec', but must be 'KvferrySpec'"),
    ({"canonical_layout": True}, {}, "must be false unless with KvferryTieringSpec"),
    ({"cpu_bytes_to_use": 0}, {}, "cpu_bytes_to_use is missing"),
    pytest.param({"codek": "int8"}, {}, "keys for KvferrySpec: codek", marks=needs_036),
]


@pytest.mark.parametrize(("settings", "options", "complaint"), REFUSALS)
def test_a_wrong_setting_is_refused_before_the_model_loads(tmp_path, settings, options, complaint):
    settings = KVFERRY | {"cpu_bytes_to_use": 1 << 20} | settings
    with pytest.raises(ValueError, match=complaint):
        make_config(tmp_path, settings, **options)
    child = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}
    children = {"connectors": [child | {"kv_connector_extra_config": settings}]}
    with pytest.raises(ValueError, match=complaint):
        make_config(tmp_path, children, connector="MultiConnector", **options)


def test_memory_for_less_than_a_chunk_is_refused(start):
    with pytest.raises(ValueError, match="cpu_bytes_to_use is 4096, but must be at least the"):
        start([LLAMA], KVFERRY | {"codec": "int8", "cpu_bytes_to_use": 4096})
