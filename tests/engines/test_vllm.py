"""The specs, made by vLLM's factory, beside vLLM's own worker."""

import importlib.metadata
import time
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import vllm_setup
from vllm.v1 import kv_cache_interface
from vllm.v1.kv_offload import base
from vllm_setup import KVFERRY, job, make_spec, random_caches

import kvferry
from kvferry.integrations import vllm as adapter

pytestmark = pytest.mark.usefixtures("one_rank")
needs_gpu = pytest.mark.skipif(vllm_setup.DEVICE != "cuda", reason="NOT RUN: no GPU")

# The pages of the tensors, and the layers of each group.
MODELS = {
    "plain": ([4096] * 3, [[0, 1, 2]]),
    "a latent and an indexer": ([1152, 132] * 3, [range(6)]),
    "groups that overlay one another": ([2048] * 3, [[0, 1, 2], [0, 1], [2, 0]]),
    "padded Mamba state": ([4096] * 2, [[0, 1], [(0, 3000), (1, 3000)]]),
    "layers that share a cache": ([512] * 4, [[0, 1, 1, 3]]),
    "a group on another pipeline stage": ([2048] * 2, [[0, 1], [], [1]]),
}


@pytest.fixture
def start():
    workers = []

    def start_worker(caches, per_chunk=1, settings=KVFERRY, chunks=24):
        workers.append(make_spec(caches, chunks, per_chunk, settings).get_worker(caches))
        return workers[-1]

    yield start_worker
    for worker in workers:
        worker.shutdown()


def host_bytes(worker):
    own = getattr(worker, "_own_worker", worker)
    tensors = (
        own._endpoint._cpu_tensors if hasattr(own, "_endpoint") else own._store_handler.cpu_tensors
    )
    return torch.cat(tensors, dim=1)


def device_bytes(caches):
    return torch.cat([each.tensor for each in caches.tensors], dim=1).cpu()


def finish(worker, *jobs):
    worker.wait(set(jobs))
    return {result.job_id: result for result in worker.get_finished()}


def random_job(random, caches, per_chunk):
    counts = random.integers(0, 6, len(caches.group_data_refs))
    counts[0] += 1
    starts = random.integers(0, 9, len(counts)).tolist()
    blocks = np.split(1 + random.permutation(31)[: counts.sum()], counts.cumsum()[:-1])
    chunks = sum(
        -(-(n + start % per_chunk) // per_chunk)
        for n, start in zip(counts, starts, strict=True)
        if n
    )
    return [each.tolist() for each in blocks], starts, random.permutation(24)[:chunks].tolist()


@pytest.mark.parametrize("per_chunk", [1, 3])
@pytest.mark.parametrize("model", MODELS)
def test_every_byte_is_what_vllms_worker_gives(start, model, per_chunk):
    random, sides = np.random.default_rng(0), []
    for settings in ({}, KVFERRY):
        torch.manual_seed(0)
        caches = random_caches(32, *MODELS[model])
        sides.append((caches, start(caches, per_chunk, settings)))
    assert host_bytes(sides[1][1]).shape[0] == 24
    for number in range(12):
        described, seen = random_job(random, sides[0][0], per_chunk), []
        for caches, worker in sides:
            pointers, chunks = job(caches, *described)
            if number % 3 < 2:
                assert worker.submit_store(number, pointers, chunks)
            else:
                assert worker.submit_load(number, chunks, pointers, expedited=number % 2 == 0)
            result = finish(worker, number)[number]
            assert result.success
            seen.append((host_bytes(worker), device_bytes(caches), result))
        assert seen[0][0].equal(seen[1][0]) and seen[0][1].equal(seen[1][1])
        assert seen[1][0].any() and seen[1][2].transfer_time > 0
        # vLLM copies a shared cache once for each layer.
        assert seen[0][2].transfer_size == seen[1][2].transfer_size or "share" in model


def small_integers(blocks, groups):
    """Each block holds its own id."""
    caches = random_caches(blocks, [4096], groups)
    pages = caches.tensors[0].tensor.view(torch.bfloat16)
    pages[:] = torch.arange(blocks)[:, None]
    return caches, pages


def test_a_group_with_no_layers_here_takes_its_chunks_and_moves_nothing(start):
    caches, pages = small_integers(8, [[], [0]])
    worker = start(caches)
    worker.submit_store(0, *job(caches, [[1, 2], [3]], [0, 0], [4, 5, 6]))
    worker.submit_store(1, *job(caches, [[4], []], [0, 0], [7]))
    worker.make_compute_wait({0, 1})
    results = finish(worker, 0, 1)
    assert results[0].success and results[1] == base.TransferResult(1, True, 0, 0)
    worker.submit_load(2, *job(caches, [[5], [7]], [0, 0], [4, 6])[::-1])
    assert finish(worker, 2)[2].success
    assert (pages.cpu() == torch.tensor([0, 1, 2, 3, 4, 5, 6, 3])[:, None]).all()


@pytest.mark.parametrize("per_chunk", [1, 2])
def test_the_null_block_may_repeat(start, per_chunk):
    caches, pages = small_integers(8, [[0]])
    worker, chunks = start(caches, per_chunk), range(4 // per_chunk)
    worker.submit_store(0, *job(caches, [[1, 0, 0, 2]], [0], chunks))
    assert finish(worker, 0)[0].success
    worker.submit_load(1, *job(caches, [[5, 0, 0, 6]], [0], chunks)[::-1])
    worker.submit_load(2, *job(caches, [[3, 4, 4, 7]], [0], chunks)[::-1])
    results = finish(worker, 1, 2)
    assert results[1].success and not results[2].success
    assert (pages.cpu() == torch.tensor([0, 1, 2, 3, 4, 1, 2, 7])[:, None]).all()


@pytest.mark.parametrize("reporter", ["done", "wait"])
def test_a_job_with_a_late_fault_fails_once_all_of_it_has_ended(start, monkeypatch, reporter):
    caches = random_caches(8, [4096], [[0]])
    worker = start(caches)

    def submit(number):
        """The works are stand-ins, because with no GPU a fault is never late."""
        faulty, slow = (mock.Mock(**{"elapsed.return_value": 1.0}) for _ in range(2))
        getattr(faulty, reporter).side_effect = ValueError("a block is damaged")
        slow.done.return_value = False
        plans = [(mock.Mock(**{"run.return_value": work}), 1) for work in (faulty, slow)]
        monkeypatch.setattr(worker, "_plan", lambda *_: plans)
        worker.submit_load(number, *job(caches, [[1]], [0], [2])[::-1])
        return slow

    slow = submit(0)
    assert not worker.get_finished()
    slow.done.return_value = True
    assert worker.get_finished() == [base.TransferResult(0, False)]

    slow = submit(1)
    assert not worker.get_finished()
    assert finish(worker, 1) == {1: base.TransferResult(1, False)}
    slow.wait.assert_called_once()


@pytest.mark.parametrize(
    ("blocks", "chunks", "shift"),
    [([1, 2], [0, 24], 0), ([1, 32], [0, 1], 0), ([1, 2], [0], 0), ([1, 2], [0, 1], 8)],
)
def test_a_bad_job_is_reported_and_writes_nothing(start, blocks, chunks, shift):
    caches = random_caches(32, [512] * 2, [[0], [1]])
    worker, (pointers, on_host) = (
        start(caches),
        job(caches, [[each] for each in blocks], [0, 0], chunks),
    )
    pointers.ptrs[-1] += np.uint64(shift)
    assert worker.submit_store(7, pointers, on_host)
    assert finish(worker, 7) == {7: base.TransferResult(7, False)}
    assert not host_bytes(worker).any()
    worker.submit_store(8, *job(caches, [[1], [2]], [0, 0], [0, 1]))
    assert finish(worker, 8)[8].success and not worker.get_finished()


def test_the_tiers_behind_the_host_see_what_was_stored():
    caches = random_caches(8, [4096] * 2, [[0, 1]])
    spec = make_spec(caches, 4, 1, KVFERRY | {"spec_name": "KvferryTieringSpec"})
    manager, worker = spec.get_manager(), spec.get_worker(caches)
    worker.submit_store(0, *job(caches, [[5]], [0], [2]))
    assert finish(worker, 0)[0].success
    seen_by_scheduler = np.array(manager.primary_tier.get_kv_memoryview()).reshape(4, -1)
    assert seen_by_scheduler[2].tobytes() == device_bytes(caches)[5].numpy().tobytes()
    worker.shutdown()
    manager.shutdown()


def test_shutdown_ends_the_jobs_and_unmaps_the_region():
    caches = random_caches(8, [4096], [[0]])
    worker = make_spec(caches, 4, 1, KVFERRY).get_worker(caches)
    own = worker._own_worker
    mapping = getattr(own, "_endpoint", own)._mmap_region
    worker.submit_store(0, *job(caches, [[5]], [0], [2]))
    worker.shutdown()
    assert mapping._base is None and not worker.get_finished()


def test_what_it_cannot_do_is_refused_at_start_up(monkeypatch):
    caches = random_caches(8, [4096], [[0]])
    with pytest.raises(ValueError, match="canonical_layout"):
        make_spec(caches, 4, 1, KVFERRY | {"canonical_layout": True}, canonical_layout=True)
    monkeypatch.setattr(base.OffloadingWorker, "submit_store", lambda self, job_id, src, dst: True)
    with pytest.raises(RuntimeError, match=r"submit_store takes \(self, job_id, src, dst\)"):
        make_spec(caches, 4, 1, KVFERRY)
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "0.99.0+cu130")
    with pytest.raises(
        RuntimeError, match="tested with vllm 0.35.0 and 0.36.0, but in the installed 0.99"
    ):
        adapter.check_version("vllm")
    monkeypatch.setenv("KVFERRY_UNTESTED_ENGINE", "1")
    with pytest.warns(UserWarning, match="0.99"):
        adapter.check_version("vllm")


@needs_gpu
def test_jobs_follow_the_model_and_the_model_can_follow_them(start):
    caches = random_caches(8, [4096], [[0]])
    worker, cache = start(caches), caches.tensors[0].tensor
    cache[5].fill_(1)
    torch.cuda._sleep(300_000_000)
    cache[5].fill_(3)
    worker.submit_store(0, *job(caches, [[5]], [0], [2]))
    assert not worker.get_finished()
    worker.make_compute_wait({0})
    cache[5].fill_(4)
    assert finish(worker, 0)[0].success and (host_bytes(worker)[2] == 3).all()


@needs_gpu
def test_an_expedited_load_overtakes_the_others(start):
    caches = random_caches(8, [4096], [[0]])
    worker = start(caches)
    with torch.cuda.stream(worker._loads):
        torch.cuda._sleep(600_000_000)
    worker.submit_load(0, *job(caches, [[1]], [0], [1])[::-1])
    worker.submit_load(1, *job(caches, [[2]], [0], [2])[::-1], expedited=True)
    assert list(finish(worker, 1)) == [1] and list(finish(worker, 0)) == [0]


@needs_gpu
def test_a_region_that_is_pinned_in_the_background(start):
    caches = random_caches(96, [1 << 17] * 4, [range(4)])
    worker = start(caches, settings=KVFERRY | {"async_init": True}, chunks=64)
    assert not worker.is_ready()
    worker.start_deferred_setup()
    while not worker.is_ready():
        time.sleep(0.01)
    worker.submit_store(0, *job(caches, [range(64)], [0], range(64)))
    assert finish(worker, 0)[0].success and host_bytes(worker).equal(device_bytes(caches)[:64])


@pytest.mark.parametrize("name", ["LBNHC", "LBHNC", "BLNHC", "BHLNC"])
def test_the_preset_fits_each_of_vllms_layouts(name, numbered):
    blocks, layers, _, tokens, heads, dim = numbered.shape
    interface, layout = kv_cache_interface, kv_cache_interface.KVCacheLayout[name]
    spec = interface.AttentionSpec(
        block_size=tokens, num_kv_heads=heads, head_size=dim, dtype=torch.int16
    )
    layer_stride, block_stride, *_ = interface.compute_layout_strides(spec, blocks, layers, layout)
    place = SimpleNamespace(
        layers=range(layers), layer_stride=layer_stride, block_stride=block_stride, offset=0
    )
    raw = torch.zeros(blocks * layers * spec.page_size_bytes, dtype=torch.int8)
    views = interface.create_kv_cache_views(raw, spec, blocks, layout, place)
    pool = kvferry.Pool(views, getattr(kvferry.order, f"VLLM_{name}", kvferry.order.VLLM_LBNHC))
    kvferry.transfer(
        kvferry.Pool(numbered, kvferry.order.OPERATIONAL), pool, range(blocks), range(blocks)
    )
    for number, view in enumerate(views):
        keys, values = view.transpose(1, 2).split(dim, dim=-1)
        assert keys.equal(numbered[:, number, 0]) and values.equal(numbered[:, number, 1])
