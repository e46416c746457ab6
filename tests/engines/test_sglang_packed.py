"""SGLang's host pools with a codec, driven by its transfer engine and its controller's storage."""

import contextlib
import ctypes
import os
import subprocess
import sys
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from sglang_setup import DEVICE, back_up, host_pool, load, mha, mla

# isort: split
from sglang.srt import runtime_context
from sglang.srt.managers import cache_controller
from sglang.srt.mem_cache.hicache_storage import HiCacheFile, HiCacheStorageConfig
from sglang.srt.mem_cache.pool_host.mla import MLAHostAllocation, MLATokenToKVPoolHost
from test_sglang import settle, slots

import kvferry

LAYERS, SLOTS, PAGE = 8, 512, 32
# The relative error of normal values: at least, and at most.
ERRORS = {"lossless": (0, 0), "int8": (0.002, 0.015), "int4": (0.03, 0.11)}
CACHES = {
    "MHA": lambda: mha(LAYERS, SLOTS, PAGE, 2, (128, 128)),
    "heads first": lambda: mha(LAYERS, SLOTS, PAGE, 2, (128, 128), is_head_first=True),
    "K wider than V": lambda: mha(LAYERS, SLOTS, PAGE, 2, (192, 128)),
    "MLA": lambda: mla(range(LAYERS), LAYERS, SLOTS, PAGE),
}


def pages_of(info, dtype=torch.bfloat16):
    """Each layer's K and V, or its latent, as [page, all the rest]."""
    layers = info.buffers if isinstance(info.buffers, tuple) else info.buffers.k + info.buffers.v
    return [layer.view(dtype).view(SLOTS // PAGE, -1) for layer in layers]


def check(info, found, source, codec, dtype=torch.bfloat16):
    pages = torch.cat([layer.float() for layer in pages_of(info, dtype)], 1)
    errors = (pages[found] - pages[source]).norm(dim=1) / pages[source].norm(dim=1)
    assert all(ERRORS[codec][0] <= each <= ERRORS[codec][1] for each in errors), errors


def store(pool, on_host, on_device):
    back_up(
        pool, slots(PAGE, *on_host), slots(PAGE, *on_device).to(DEVICE)
    ).finish_event.synchronize()


def restore(pool, on_host, on_device, **options):
    load(pool, *(slots(PAGE, *each).to(DEVICE) for each in (on_host, on_device)), LAYERS, **options)
    settle()


@pytest.fixture
def make():
    pools = []

    def make_pool(info, codec, layout="page_first", **settings):
        pools.append(host_pool(info, SLOTS, layout, codec, **settings))
        return pools[-1]

    yield make_pool
    for pool in pools:
        pool.destroy()


def cache_types(target, draft=None):
    return mock.patch.multiple(
        runtime_context,
        get_model=lambda: SimpleNamespace(kv_cache_dtype=target),
        get_spec=lambda: SimpleNamespace(speculative_draft_kv_cache_dtype=draft),
    )


@pytest.mark.parametrize("codec", ERRORS)
@pytest.mark.parametrize("kind", CACHES)
def test_pages_come_back_layer_by_layer(make, kind, codec):
    info = CACHES[kind]()
    pool, layers = make(info, codec), pages_of(info)[:LAYERS]
    before = [layer.clone() for layer in layers]

    def on_layer_done(done):
        settle()
        changed = [not new.equal(old) for new, old in zip(layers, before, strict=True)]
        assert changed == [layer <= done for layer in range(LAYERS)]

    store(pool, [9, 2, 3], [4, 7, 1])
    restore(pool, [9, 2, 3], [8, 5, 6], on_layer_done=on_layer_done)
    check(info, [8, 5, 6], [4, 7, 1], codec)


def tokens_held(make, info, codec, **sizes):
    pool = make(info, codec, host_token_capacity=None, device_capacity_tokens=8192, **sizes)
    return pool.size, pool.kv_buffer.nbytes


@pytest.mark.parametrize("sizes", [{"host_size": 0.06}, {"host_to_device_ratio": 1.0}], ids=str)
@pytest.mark.parametrize(("codec", "gain"), [("lossless", 1.35), ("int8", 2.0), ("int4", 2.9)])
def test_the_same_memory_holds_more(make, sizes, codec, gain):
    info = CACHES["MHA"]()
    (plain, plain_bytes), (held, nbytes) = (
        tokens_held(make, info, c, **sizes) for c in ("", codec)
    )
    assert held >= gain * plain and nbytes <= 1.01 * plain_bytes


@pytest.mark.parametrize(
    ("setting", "dtype"), [("auto", torch.float8_e4m3fn), ("fp8_e5m2", torch.float8_e5m2)]
)
@pytest.mark.parametrize("codec", ["lossless", "int4"])
def test_fp8_is_packed_as_its_own_format(make, codec, setting, dtype):
    info = mha(LAYERS, SLOTS, PAGE, 2, (128, 128), dtype)
    with cache_types(setting):
        pool, plain = make(info, codec), make(info, "")
    store(pool, [2], [4])
    restore(pool, [2], [5])
    check(info, [5], [4], codec, dtype)
    assert plain.size_per_token / pool.size_per_token >= (1.5 if codec == "int4" else 1.02)


def test_a_draft_layer_has_its_own_format(make):
    types = torch.float8_e4m3fn, torch.float8_e5m2
    target, draft = (
        mha(n, SLOTS, PAGE, 2, (128, 128), t) for n, t in zip((LAYERS, 1), types, strict=True)
    )
    with cache_types("fp8_e4m3", "fp8_e5m2"):
        pool = make(target, "int4", draft_buffer_infos=[draft])
    store(pool, [2], [4])
    restore(pool, [2], [5])
    pool.load_to_device_per_layer(
        None, slots(PAGE, 2), slots(PAGE, 5), LAYERS, "kernel", is_draft=True
    )
    settle()
    for info, dtype in zip((target, draft), types, strict=True):
        check(info, [5], [4], "int4", dtype)


def test_a_rank_with_some_layers_and_tokens_and_one_that_only_counts_agree(make):
    info, sizes = (
        mla(range(4, 6), 8, SLOTS, PAGE),
        {"target_layer_num": 3, "dcp_size": 2, "dcp_rank": 1},
    )
    sizes |= {"host_token_capacity": None, "host_size": 0.01}
    pool = make(info, "int8", **sizes)
    back_up(pool, slots(2 * PAGE, 2), slots(2 * PAGE, 4).to(DEVICE)).finish_event.synchronize()
    load(pool, slots(2 * PAGE, 2), slots(2 * PAGE, 1).to(DEVICE), 8)
    settle()
    check(info, [1], [4], "int8")
    geometry = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "kv_cache_dim": 576}
    counted = MLAHostAllocation(dtype=torch.bfloat16, size_per_token=3 * 1152, **geometry)
    sizes |= {"device_capacity_tokens": SLOTS, "start_layer": 0, "end_layer": 0}
    with mock.patch.dict(os.environ, KVFERRY_SGLANG_CODEC="int8"):
        counter = MLATokenToKVPoolHost(
            counted, 1.0, page_size=2 * PAGE, layout="page_first", **sizes
        )
    assert counter.size == pool.size


def scramble(info, *pages):
    """Exponents that are all over the place do not shrink."""
    for layer in pages_of(info):
        layer[list(pages)] *= (2.0 ** torch.randint(-50, 50, layer[:1].shape)).to(layer)


@pytest.mark.parametrize("is_late", [False, True])
def test_a_page_that_does_not_shrink_comes_back_too(make, is_late):
    info = CACHES["MHA"]()
    pool = make(info, "lossless")
    scramble(info, 7)
    on_host = pool.alloc(3 * PAGE)
    if is_late:
        # With no GPU a fault is never late, so this work stands in for one that has it.
        real = pool._kvferry._pack

        def pack(*pages):
            del pool._kvferry._pack
            with contextlib.suppress(kvferry.DoesNotFit):
                if work := real(*pages):
                    work.wait()
            return mock.Mock(**{"wait.side_effect": kvferry.DoesNotFit("", 1)})

        pool._kvferry._pack = pack
    event = back_up(pool, on_host, slots(PAGE, 4, 7, 1).to(DEVICE)).finish_event
    while not event.query():
        pass
    assert list(pool._kvferry_pages.overflows) == [1]
    restore(pool, [0, 1, 2], [8, 5, 6])
    assert all(layer[[8, 5, 6]].equal(layer[[4, 7, 1]]) for layer in pages_of(info))
    pool.free(on_host)
    assert not pool._kvferry_pages.overflows
    store(pool, [1], [2])
    restore(pool, [1], [9])
    check(info, [9], [2], "lossless")


def test_a_backups_event_lives_while_it_is_waited_for(make):
    pool, kind = make(CACHES["MHA"](), "lossless"), torch.get_device_module(DEVICE).Event
    with mock.patch.object(kind, "synchronize", autospec=True) as synchronize:
        store(pool, [2], [4])
    assert isinstance(synchronize.call_args.args[0], kind)


def test_a_load_of_only_pages_that_did_not_shrink(make):
    info = CACHES["MLA"]()
    pool = make(info, "lossless")
    scramble(info, 4, 7)
    store(pool, [2, 3], [4, 7])
    restore(pool, [3, 2], [5, 6])
    assert all(layer[[6, 5]].equal(layer[[4, 7]]) for layer in pages_of(info))


def controller_of(pool, folder, codec):
    with mock.patch.dict(
        os.environ, KVFERRY_SGLANG_CODEC=codec, SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR=str(folder)
    ):
        name = cache_controller.storage_model_name("model", pool, torch.bfloat16)
        is_mla = isinstance(pool, MLATokenToKVPoolHost)
        backend = HiCacheFile(HiCacheStorageConfig(0, 1, 0, 1, 0, 1, is_mla, False, True, name))
    controller = object.__new__(cache_controller.HiCacheController)
    vars(controller).update(storage_backend=backend, storage_host_pool=pool, page_size=PAGE)
    controller.storage_stop_event = threading.Event()
    controller.page_set_func = controller._generic_page_set
    return controller


def write(controller, keys, pages):
    operation = cache_controller.StorageOperation(slots(PAGE, *pages), [], hash_value=keys)
    controller._page_backup(operation)
    return operation.completed_tokens // PAGE


@pytest.mark.parametrize("codec", ERRORS)
@pytest.mark.parametrize("kind", CACHES)
def test_pages_go_through_files_to_another_server(make, tmp_path, kind, codec):
    info = CACHES[kind]()
    first, second = (controller_of(make(info, codec), tmp_path, codec) for _ in range(2))
    store(first.storage_host_pool, [2, 3], [4, 7])
    assert write(first, ["a", "b"], [2, 3]) == 2
    running = SimpleNamespace(is_terminated=lambda: False)
    assert second._generic_page_get(running, ["a", "b"], slots(PAGE, 9, 1)) == 2
    restore(second.storage_host_pool, [9, 1], [5, 6])
    check(info, [5, 6], [4, 7], codec)
    assert not controller_of(make(info, ""), tmp_path, "").storage_backend.exists("a")


@pytest.mark.parametrize(("kind", "parts"), [("MHA", 2), ("K wider than V", 2), ("MLA", 1)])
def test_a_back_end_that_copies_by_address(make, kind, parts):
    info = CACHES[kind]()
    first, second = make(info, "int8"), make(info, "int8", "page_first_direct")
    store(first, [2, 3], [4, 7])
    sources, sizes = first.get_page_buffer_meta(slots(PAGE, 2, 3))
    targets, _ = second.get_page_buffer_meta(slots(PAGE, 15, 0))
    assert sizes == [first.get_ksize_per_token() * PAGE] * 2 * parts
    (buffer,) = second.get_hybrid_pool_buffer()
    for target, source, size in zip(targets, sources, sizes, strict=True):
        assert 0 <= target - buffer.data_ptr() <= buffer.nbytes - size
        ctypes.memmove(target, source, size)
    restore(second, [15, 0], [5, 6])
    check(info, [5, 6], [4, 7], "int8")


def test_a_page_that_does_not_shrink_stays_out_of_storage(make, tmp_path):
    info = CACHES["MHA"]()
    controller = controller_of(make(info, "lossless"), tmp_path, "lossless")
    scramble(info, 7)
    store(controller.storage_host_pool, [2, 3], [4, 7])
    assert write(controller, ["b"], [3]) == 0 and write(controller, ["a"], [2]) == 1
    assert not controller.storage_backend.exists("b")


def test_indices_must_be_whole_pages_or_padding(make):
    info = CACHES["MHA"]()
    pool = make(info, "lossless")
    with pytest.raises(ValueError, match="go from 33 to 64, but a codec needs whole pages"):
        pool.backup_from_device_all_layer(None, slots(PAGE, 2), slots(PAGE, 1) + 1, "kernel")
    store(pool, [2, 3, 4], [4, 7, 1])
    padded = torch.cat([torch.zeros(2 * PAGE, dtype=torch.int64), slots(PAGE, 5)])
    load(pool, slots(PAGE, 2, 3, 4), padded.to(DEVICE), LAYERS)
    settle()
    check(info, [5], [1], "lossless")


@pytest.mark.parametrize(
    ("page", "layout", "dtype", "complaint"),
    [
        (1, "page_first", torch.bfloat16, "--page-size is 1, but must be a multiple of 16"),
        (16, "layer_first", torch.bfloat16, "layout is layer_first, but must be page_first or"),
        (
            16,
            "page_first",
            torch.float8_e4m3fn,
            "int8 does not shrink, though lossless and int4 do",
        ),
    ],
)
def test_what_cannot_be_packed_is_refused(make, page, layout, dtype, complaint):
    info = mha(2, SLOTS, page, 2, (128, 128), dtype)
    with cache_types("fp8_e4m3"):
        with pytest.raises(ValueError, match=complaint):
            make(info, "int8", layout)
        assert make(info, "int8", layout, pool_label="draft").kv_buffer.dim() == 5


@pytest.mark.parametrize(("codec", "complaint"), [("int8", ""), ("int3", "is 'int3', but must be")])
def test_the_codec_alone_turns_the_plug_in_on(codec, complaint):
    program = (
        "from kvferry.integrations import sglang as plugin; import sys, unittest.mock as mock;"
        "hooks = sys.modules[plugin.__name__ + '._hooks'] = mock.Mock();"
        "plugin.register(); assert hooks.add_hooks.called"
    )
    environment = os.environ | {"SGLANG_PLUGINS": "", "KVFERRY_SGLANG_CODEC": codec}
    ended = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True)
    assert bool(ended.returncode) == bool(complaint) and complaint in ended.stderr.decode()
