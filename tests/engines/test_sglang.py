"""The plug-in, loaded by SGLang's loader and driven by SGLang's transfer engine."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from sglang_setup import DEVICE, ENGINE, back_up, host_pool, load, mha, mla, without_kvferry

import kvferry

LAYERS, SLOTS, HEADS, DIM = 3, 256, 2, 64
LAYOUTS = ["layer_first", "page_first", "page_first_direct", "page_head", "page_unified"]
# From each layout's axes to [layer, slot, head, dim].
AXES = {
    "layer_first": lambda each: each,
    "page_first": lambda each: each.transpose(0, 1),
    "page_first_direct": lambda each: each.transpose(0, 1).flatten(1, 2),
    "page_head": lambda each: each.permute(3, 0, 2, 1, 4).flatten(1, 2),
}


def on_host(pool):
    """K and V, or the latent, each as [layer, slot, head, dim]."""
    if hasattr(pool, "kv_lora_rank"):
        is_unified = pool.layout == "page_unified"
        layout = "page_first_direct" if is_unified else pool.layout
        return [AXES[layout](pool.kv_buffer.unsqueeze(3) if is_unified else pool.kv_buffer)]
    if pool.layout == "page_unified":
        return list(pool.kv_buffer.permute(3, 2, 0, 4, 1, 5, 6).flatten(4, 5).flatten(2, 3))
    return [AXES[pool.layout](half) for half in pool.kv_buffer]


def on_device(pool):
    if hasattr(pool, "kv_lora_rank"):
        return [pool.device_kv_buffers]
    return [pool.device_k_buffers, pool.device_v_buffers]


def snapshot(pool):
    return [torch.stack(half).cpu() for half in on_device(pool)]


def slots(page_size, *pages):
    return (torch.tensor(pages)[:, None] * page_size + torch.arange(page_size)).ravel()


def settle():
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def check_round_trip(pool, writer, reader):
    size, layers = pool.page_size, len(on_device(pool)[0])
    host_slots, sources, targets = slots(size, 9, 2, 3), slots(size, 4, 7, 1), slots(size, 8, 5, 6)
    for half in pool.kv_buffer:
        half.zero_()
    expected = snapshot(pool)
    back_up(writer, host_slots, sources.to(DEVICE))
    settle()
    for stored, before in zip(on_host(pool), expected, strict=True):
        assert stored[:, host_slots].equal(before[:, sources])
        assert stored.count_nonzero() == before[:, sources].count_nonzero()

    def on_layer_done(layer):
        settle()
        for half in expected:
            half[layer, targets] = half[layer, sources]
        assert all(map(torch.equal, snapshot(pool), expected))

    load(reader, host_slots.to(DEVICE), targets.to(DEVICE), layers, on_layer_done)


def pool_of(kind, layout, page_size=16):
    if kind == "MLA":
        return host_pool(mla(range(LAYERS), LAYERS, SLOTS, page_size), SLOTS, layout)
    dims = (2 * DIM, DIM) if kind == "K wider than V" else (DIM, DIM)
    groups = {"head_group_num": 2} if layout == "page_unified" else {}
    return host_pool(mha(LAYERS, SLOTS, page_size, HEADS, dims), SLOTS, layout, **groups)


@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize(
    ("kind", "layout"),
    [("MHA", layout) for layout in LAYOUTS]
    + [("MLA", layout) for layout in LAYOUTS if layout != "page_head"]
    + [("K wider than V", layout) for layout in ("page_first", "page_first_direct")],
)
def test_a_backup_and_a_load_layer_by_layer(kind, layout, page_size):
    pool = pool_of(kind, layout, page_size)
    check_round_trip(pool, pool, pool)
    pool.destroy()
    assert pool._kvferry is None


@pytest.mark.skipif(DEVICE != "cuda", reason="NOT RUN: no GPU")
@pytest.mark.parametrize("layout", ["layer_first", "page_first", "page_unified"])
@pytest.mark.parametrize("kind", ["MHA", "MLA"])
def test_each_reads_what_the_other_wrote(kind, layout):
    pool = pool_of(kind, layout)
    check_round_trip(pool, pool, without_kvferry(pool))
    check_round_trip(pool, without_kvferry(pool), pool)
    pool.destroy()


@pytest.mark.skipif(DEVICE != "cuda", reason="NOT RUN: no GPU")
def test_layers_that_take_turns_on_two_streams_keep_their_place_in_sglangs():
    tokens, layers = 4096, 6
    pool = host_pool(mha(layers, tokens + 16, 16, HEADS, (DIM, DIM)), tokens + 16, "layer_first")
    stored, seen = pool.kv_buffer.normal_(), []
    host_slots, targets = (16 + torch.randperm(tokens, device=DEVICE) for _ in range(2))
    # Loads that did not wait for this would be overwritten.
    torch.cuda._sleep(100_000_000)
    for layer in pool.device_k_buffers:
        layer.zero_()
    load(
        pool,
        host_slots,
        targets,
        layers,
        lambda layer: seen.append(pool.device_k_buffers[layer][targets]),
    )
    settle()
    assert all(each.overlaps for each in pool._kvferry._loads.values())
    assert torch.stack(seen).cpu().equal(stored[0][:, host_slots.cpu()])
    assert snapshot(pool)[0][:, targets.cpu()].equal(stored[0][:, host_slots.cpu()])
    pool.destroy()


def test_indices_on_the_host_are_read_again_for_each_load():
    pool = pool_of("MHA", "layer_first", 1)
    host_slots, targets = torch.tensor([3]), torch.tensor([5])
    for slot in (3, 4):
        pool.kv_buffer[:, :, slot], host_slots[0] = slot, slot
        load(pool, host_slots, targets, LAYERS)
        settle()
        assert all((half[:, 5] == slot).all() for half in snapshot(pool))
    with pytest.raises(IndexError, match=f"is {SLOTS}, but must be"):
        pool.load_to_device_per_layer(None, torch.tensor([SLOTS]), targets, 0, "direct")
    pool.destroy()


def test_a_draft_layer_is_loaded_only_as_a_draft():
    target, draft = (mha(layers, SLOTS, 16, HEADS, (DIM, DIM)) for layers in (LAYERS, 1))
    pool = host_pool(target, SLOTS, "page_first", draft_buffer_infos=[draft])
    host_slots, sources, targets = slots(16, 2), slots(16, 4), slots(16, 5).to(DEVICE)
    before = snapshot(pool)[0]
    back_up(pool, host_slots, sources.to(DEVICE))
    settle()
    for is_draft, expected in ((False, targets.cpu()), (True, sources)):
        pool.load_to_device_per_layer(
            None, host_slots.to(DEVICE), targets, LAYERS, "kernel", is_draft=is_draft
        )
        assert draft.buffers.k[0][targets].cpu().equal(before[LAYERS, expected])
    pool.destroy()


def with_draft(kind, draft_slots):
    if kind == "MLA":
        target, draft = mla(range(LAYERS), LAYERS, SLOTS, 16), mla(range(1), 1, draft_slots, 16)
    else:
        target, draft = (
            mha(*sizes, 16, HEADS, (DIM, DIM)) for sizes in ((LAYERS, SLOTS), (1, draft_slots))
        )
    return host_pool(target, SLOTS, "page_first", draft_buffer_infos=[draft])


@pytest.mark.parametrize("draft_slots", [SLOTS // 2, 2 * SLOTS])
@pytest.mark.parametrize("kind", ["MHA", "MLA"])
def test_a_draft_pool_may_differ_in_size_from_its_target(kind, draft_slots):
    pool, shared = with_draft(kind, draft_slots), min(SLOTS, draft_slots)
    layers = [layer for half in on_device(pool) for layer in half]
    expected = [layer.clone() for layer in layers]
    host_slots, sources, targets = slots(16, 2), slots(16, shared // 16 - 1), slots(16, 5)
    back_up(pool, host_slots, sources.to(DEVICE))
    settle()
    indices = host_slots.to(DEVICE), targets.to(DEVICE)
    load(pool, *indices, LAYERS)
    pool.load_to_device_per_layer(None, *indices, LAYERS, "kernel", is_draft=True)
    settle()
    for layer, before in zip(layers, expected, strict=True):
        before[targets] = before[sources]
        assert layer.equal(before)
    with pytest.raises(IndexError, match=f"is {shared}, but must be"):
        pool.backup_from_device_all_layer(None, host_slots, sources + 16, "direct")
    pool.destroy()


@pytest.mark.parametrize("place", sorted({"cpu", DEVICE}))
def test_the_padding_slot_may_repeat(place):
    pool = pool_of("MHA", "layer_first", 1)
    expected, host_slots = snapshot(pool), torch.arange(4, device=place)
    back_up(pool, host_slots, torch.tensor([0, 0, 3, 4], device=place))
    settle()
    load(pool, host_slots, torch.tensor([0, 0, 13, 14], device=place), LAYERS)
    settle()
    for half in expected:
        half[:, 13:15] = half[:, 3:5]
    assert all(map(torch.equal, snapshot(pool), expected))
    pool.destroy()


@pytest.mark.parametrize("layout", ["layer_first", "page_unified"])
def test_empty_indices_move_nothing(layout):
    pool, none = pool_of("MHA", layout), torch.arange(0)
    pool.kv_buffer.zero_()
    expected = snapshot(pool)
    back_up(pool, none, none.to(DEVICE))
    load(pool, none.to(DEVICE), none.to(DEVICE), LAYERS)
    settle()
    assert all(map(torch.equal, snapshot(pool), expected)) and not pool.kv_buffer.any()
    pool.destroy()


CALLS = {
    "backup": lambda pool, page=4: back_up(pool, slots(16, 2), slots(16, page).to(DEVICE)),
    "load": lambda pool, page=4: load(
        pool, slots(16, 2).to(DEVICE), slots(16, page).to(DEVICE), LAYERS
    ),
    "destroy": lambda pool: pool.destroy(),
}


class LateFault:
    """Stands in for a work or a plan with a bad index, which shows once a GPU has run it."""

    nbytes, has_run, is_reported = 0, False, False

    def run_layer(self, layer, stream): ...

    def done(self):
        return self.has_run

    def check_ids(self):
        if self.has_run and not self.is_reported:
            self.is_reported = True
            raise IndexError("a slot is out of range")


@pytest.mark.parametrize("later", CALLS)
@pytest.mark.parametrize("is_followed", [False, True])
@pytest.mark.parametrize("faulty", ["backup", "load"])
def test_a_fault_is_raised_by_the_first_call_after_it(monkeypatch, faulty, is_followed, later):
    pool, fault = pool_of("MHA", "layer_first"), LateFault()
    monkeypatch.setattr(torch.get_device_module(DEVICE).Event, "query", lambda _: fault.has_run)
    # SGLang waits for its streams after an error, and those of the CPU have no such method.
    monkeypatch.setattr(torch.cpu.Stream, "synchronize", lambda _: None, raising=False)
    call = "transfer_tokens" if faulty == "backup" else "plan_tokens"
    with mock.patch.object(kvferry, call, return_value=fault):
        CALLS[faulty](pool)
    if is_followed:
        CALLS[faulty](pool)
    fault.has_run = True
    with pytest.raises(IndexError, match="out of range"):
        CALLS[later](pool)
    assert (pool.kv_buffer is None) == (later == "destroy")
    pool.destroy()


@pytest.mark.skipif(DEVICE != "cuda", reason="NOT RUN: no GPU")
@pytest.mark.parametrize("later", CALLS)
@pytest.mark.parametrize("faulty", ["backup", "load"])
def test_a_bad_index_on_a_busy_gpu_is_raised(faulty, later):
    pool = pool_of("MHA", "page_first")
    CALLS[faulty](pool)
    settle()
    for stream in (ENGINE.device_to_host_stream, ENGINE.host_to_device_stream):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(400_000_000)
    with pytest.raises(IndexError):
        CALLS[faulty](pool, page=SLOTS // 16)
        CALLS[faulty](pool)
        settle()
        CALLS[later](pool)
    pool.destroy()


def test_finished_transfers_are_not_kept():
    pool = pool_of("MHA", "layer_first")
    for call in ["backup", "load"] * 8:
        CALLS[call](pool)
        settle()
    assert len(pool._kvferry._unchecked) == 1
    pool.destroy()


def test_a_rank_that_has_some_layers_and_some_tokens():
    """It has layers 4 and 5 of 8, a spare row on the host before the draft's, and odd tokens."""
    target, draft = mla(range(4, 6), 8, SLOTS, 8), mla(range(1), 1, SLOTS, 8)
    shards = {"layer_shard_enabled": True, "target_layer_num": 3, "dcp_size": 2, "dcp_rank": 1}
    pool = host_pool(target, SLOTS, "page_first", draft_buffer_infos=[draft], **shards)
    pool.kv_buffer.zero_()
    (before,) = snapshot(pool)
    back_up(pool, slots(16, 2), slots(16, 4).to(DEVICE))
    settle()
    (stored,) = on_host(pool)
    assert stored[[0, 1, 3], 16:24].equal(before[:, 32:40]) and not stored[2].any()
    load(pool, slots(16, 2).to(DEVICE), slots(16, 1).to(DEVICE), 8)
    settle()
    before[:2, 8:16] = before[:2, 32:40]
    assert snapshot(pool)[0].equal(before)
    pool.destroy()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_preset_fits_its_layout(layout):
    pool = pool_of("MHA", layout)
    values = torch.randn(SLOTS // 16, LAYERS, 2, 16, HEADS, DIM, dtype=torch.bfloat16)
    preset = kvferry.Pool(
        pool.kv_buffer, getattr(kvferry.order, f"SGLANG_{layout.upper()}"), token=16
    )
    kvferry.transfer(kvferry.Pool(values, kvferry.order.OPERATIONAL), preset, range(16), range(16))
    assert torch.stack(on_host(pool)).equal(values.permute(2, 1, 0, 3, 4, 5).flatten(2, 3))
    pool.destroy()


def start(plugins, version):
    program = f"""
import importlib.metadata as metadata, sys
(entry,) = metadata.entry_points(group="sglang.srt.plugins", name="kvferry")
metadata.version = lambda _: "{version}"
entry.load()()
assert "sglang" not in sys.modules
"""
    environment = os.environ | {"SGLANG_PLUGINS": plugins}
    return subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True
    )


def test_it_does_nothing_until_it_is_named_and_stops_an_untested_sglang():
    assert start("", "2.0.0").returncode == 0
    refused = start("other, kvferry", "2.0.0")
    assert refused.returncode == 1
    assert "tested with sglang 1.0.1, but in the installed 2.0.0" in refused.stderr
