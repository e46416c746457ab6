"""The device plug-in, found through its entry point, beside LMCache's own transfers."""

import importlib.metadata
from types import SimpleNamespace

import lmcache_setup
import pytest
import torch
from lmcache.lmcache_native import EngineKVFormat, PageBufferShapeDesc, TransferDirection
from lmcache.v1.memory_allocators.tensor_memory_allocator import TensorMemoryAllocator
from lmcache.v1.platform import _device_detect, torch_ops
from lmcache.v1.platform.base.device_ops import DeviceOps
from lmcache_setup import DEVICE, KVFERRY, OWN, SPECS

LAYERS, BLOCKS, TOKENS, HEADS, DIM, CHUNK_TOKENS = 3, 12, 4, 2, 16, 12
NHD, HND, FLAT = (TOKENS, HEADS, DIM), (HEADS, TOKENS, DIM), (BLOCKS * TOKENS, HEADS, DIM)
# The number of arrays, their shape, and the extents of kv and head.
FORMATS = {
    "NB_NL_TWO_BS_NH_HS": (1, (BLOCKS, LAYERS, 2, *NHD), 2, HEADS),
    "NB_NL_TWO_NH_BS_HS": (1, (BLOCKS, LAYERS, 2, *HND), 2, HEADS),
    "NL_X_TWO_NB_BS_NH_HS": (LAYERS, (2, BLOCKS, *NHD), 2, HEADS),
    "NL_X_TWO_NB_NH_BS_HS": (LAYERS, (2, BLOCKS, *HND), 2, HEADS),
    "NL_X_NB_TWO_BS_NH_HS": (LAYERS, (BLOCKS, 2, *NHD), 2, HEADS),
    "NL_X_NB_TWO_NH_BS_HS": (LAYERS, (BLOCKS, 2, *HND), 2, HEADS),
    "TWO_X_NL_X_NBBS_NH_HS": (2 * LAYERS, FLAT, 2, HEADS),
    "TWO_X_NL_X_NB_BS_NH_HS": (2 * LAYERS, (BLOCKS, *NHD), 2, HEADS),
    "NL_X_NB_BS_HS": (LAYERS, (BLOCKS, TOKENS, DIM), 1, 1),
    "NL_X_NBBS_ONE_HS": (LAYERS, (BLOCKS * TOKENS, 1, DIM), 1, 1),
    "NL_X_NB_BSV_BSS": (LAYERS, (BLOCKS, TOKENS, DIM), 1, 1),
    "NL_X_NB_BS_NH_HS": (LAYERS, (BLOCKS, *NHD), 1, HEADS),
    "NL_X_NB_BS_NH_CS": (LAYERS, (BLOCKS, *NHD), 1, HEADS),
    "NL_X_NB_NH_BS_CS": (LAYERS, (BLOCKS, *HND), 1, HEADS),
    "NL_X_NB_BS_NH_TWO_HS": (LAYERS, (BLOCKS, *NHD), 1, HEADS),
    "NL_X_NB_NH_BS_TWO_HS": (LAYERS, (BLOCKS, *HND), 1, HEADS),
}
IDS = [7, 2, 9, 0, 11, 4]


def random(*shape, device=DEVICE):
    values = torch.randint(1 << 15, shape, dtype=torch.int16, device=device)
    return values.pin_memory() if device != DEVICE else values


def settle():
    if DEVICE == "cuda":
        torch.cuda.synchronize()


class Case:
    """A paged cache and two chunks, with the same values each time."""

    def __init__(self, name, padding=0):
        torch.manual_seed(0)
        arrays, shape, kv, heads = FORMATS[name]
        self.format, self.shape = getattr(EngineKVFormat, name), PageBufferShapeDesc()
        fields = {"kv_size": kv, "nl": LAYERS, "nb": BLOCKS, "bs": TOKENS, "nh": heads, "hs": DIM}
        for field, value in (fields | {"element_size": 2, "dtype": torch.int16}).items():
            setattr(self.shape, field, value)
        self.memory = [random(shape[0], 1 + padding, *shape[1:]) for _ in range(arrays)]
        self.arrays = [each[:, 0] for each in self.memory]
        self.shape.block_stride_elems = self.arrays[0].stride(0) if padding else 0
        self.pointers = [each.data_ptr() for each in self.arrays]
        chunk = (kv, LAYERS, CHUNK_TOKENS, heads * DIM)
        self.chunks = [random(*chunk, device="cpu").squeeze(0) for _ in range(2)]
        self.device = self.arrays[0].device

    def by_reference(self, direction, skip):
        arrays = self.arrays[0] if len(self.arrays) == 1 else self.arrays
        rest = self.device, direction, self.shape, CHUNK_TOKENS, self.format, skip
        torch_ops.multi_layer_block_kv_transfer(arrays, self.chunks, IDS, *rest)

    def by_lmcaches_kernel(self, direction, skip):
        tables = [torch.tensor(each, device=DEVICE) for each in (self.pointers, IDS)]
        chunks = [each.data_ptr() for each in self.chunks]
        rest = self.device, direction, self.shape, CHUNK_TOKENS, self.format, skip
        OWN.multi_layer_block_kv_transfer(tables[0], chunks, tables[1], *rest)

    def by_direct_copy(self, direction, skip, ids=IDS, short_by=0):
        group = KVFERRY.DirectCopyGroupSpec(
            self.pointers, self.shape, self.format, CHUNK_TOKENS, 0, ids
        )
        chunks = [
            KVFERRY.DirectCopyObject(
                each.data_ptr(), 0, each.nbytes - short_by, at, [min(max(skip - 3 * at, 0), 3)]
            )
            for at, each in enumerate(self.chunks)
        ]
        KVFERRY.execute_direct_copy_transfer(direction, self.device, 1 << 26, [group], chunks)

    def equals(self, other):
        settle()
        return all(map(torch.equal, self.memory + self.chunks, other.memory + other.chunks))


@pytest.mark.parametrize("skip", [0, 4])
@pytest.mark.parametrize("direction", [TransferDirection.H2D, TransferDirection.D2H])
@pytest.mark.parametrize(
    ("name", "padding"),
    [(name, 0) for name in FORMATS] + [("NL_X_NB_NH_BS_CS", 2), ("NL_X_NB_BSV_BSS", 1)],
)
def test_every_format_moves_the_bytes_that_lmcache_does(name, padding, direction, skip):
    expected, direct = (Case(name, padding) for _ in range(2))
    if hasattr(OWN, "execute_direct_copy_transfer"):
        expected.by_lmcaches_kernel(direction, skip)
    else:
        expected.by_reference(direction, skip)
    assert not expected.equals(direct)
    direct.by_direct_copy(direction, skip)
    assert expected.equals(direct)


def test_transfers_inside_the_engines_process_stay_lmcaches_own():
    assert type(KVFERRY).multi_layer_block_kv_transfer is DeviceOps.multi_layer_block_kv_transfer
    operations = type(KVFERRY)()
    compiled = SimpleNamespace(
        multi_layer_block_kv_transfer=lambda: "LMCache's",
        execute_direct_copy_transfer=lambda: "LMCache's",
    )
    operations.bind_native(compiled)
    assert operations.multi_layer_block_kv_transfer() == "LMCache's"
    assert operations.execute_direct_copy_transfer.__self__ is operations


@pytest.mark.parametrize(
    ("ids", "skip", "loaded"),
    [
        ([0, 0, 0, 0, 10, 11], 0, {0: 4, 10: 5, 11: 6}),
        ([0, 0, 0, 0, 0, 0], 0, {0: 6}),
        ([0, 9, 0, 8, 7, 3], 1, {9: 2, 0: 3, 8: 4, 7: 5, 3: 6}),
        ([-1, -1, -1, -1, 0, 11], 4, {0: 5, 11: 6}),
        ([7, 7, 7, 7, 7, 7], 6, {}),
    ],
)
def test_the_null_block_may_repeat_in_a_load(ids, skip, loaded):
    """`loaded` has each block that changes, and the block whose values it then holds."""
    case, expected = (Case("NL_X_NB_BS_NH_CS") for _ in range(2))
    for each in (case, expected):
        each.by_direct_copy(TransferDirection.D2H, 0, ids=[1, 2, 3, 4, 5, 6])
    case.by_direct_copy(TransferDirection.H2D, skip, ids=ids)
    for layer in expected.arrays:
        layer[list(loaded)] = layer[list(loaded.values())]
    assert case.equals(expected)


def test_no_chunks_move_nothing():
    case, expected = (Case("NL_X_NB_BS_NH_CS") for _ in range(2))
    case.chunks = []
    case.by_direct_copy(TransferDirection.H2D, 0, ids=[])
    settle()
    assert all(map(torch.equal, case.memory, expected.memory))


def test_bad_input_is_named_and_writes_nothing():
    case, store = Case("NL_X_NB_BS_NH_CS"), TransferDirection.D2H
    for complaint, changes in [
        ("must be from -1 to 47", {"ids": [*IDS[:5], BLOCKS]}),
        ("a block id is -1", {"ids": [*IDS[:5], -1]}),
        ("has 5 of the 6 block ids", {"ids": IDS[:5]}),
        ("a chunk has 2303 bytes, but group 0 needs 2304", {"short_by": 1}),
    ]:
        with pytest.raises(ValueError, match=complaint):
            case.by_direct_copy(store, 0, **changes)
    with pytest.raises(ValueError, match="overlaps"):
        case.by_direct_copy(TransferDirection.H2D, 0, ids=[0, 0, 5, 5, 6, 7])
    case.format = EngineKVFormat.NL_X_TWO_X_NB_BS_NH_HS
    assert not KVFERRY.direct_copy_format_supported(case.format)
    with pytest.raises(ValueError, match="NL_X_TWO_X_NB_BS_NH_HS"):
        case.by_direct_copy(store, 0)
    assert case.equals(Case("NL_X_NB_BS_NH_CS"))


@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_the_servers_transfer_of_a_model_with_two_shapes_of_layer(layout):
    if lmcache_setup.DEVICE == "cuda" and "multi_layer_block_kv_transfer" not in vars(OWN):
        pytest.skip("NOT RUN: LMCache's kernels did not load, and their stand-ins crash on a GPU")
    seen = []
    for operations in (OWN, KVFERRY):
        torch.manual_seed(0)
        pages = [
            (16, heads)[:: 1 if layout == "NHD" else -1] + (dim,)
            for heads, dim in [(2, 64), (4, 128)] * 2
        ]
        layers = [random(BLOCKS, *page).view(torch.bfloat16) for page in pages]
        context = lmcache_setup.cache_context(layers, 32, layout)
        memory = random(1 << 20, device="cpu").view(torch.uint8)
        size = torch.Size([lmcache_setup.chunk_bytes(context)])
        chunks = TensorMemoryAllocator(memory).batched_allocate(size, torch.uint8, 3)
        before = memory.clone()
        settle()
        with lmcache_setup.using(operations):
            lmcache_setup.move(context, [IDS, IDS[::-1]], chunks, is_load=False)
            lmcache_setup.move(context, [[1, 3, 5, 6, 8, 10]] * 2, chunks, is_load=True, skip=48)
        settle()
        assert not memory.equal(before)
        seen.append([memory, *(layer.view(torch.int16) for layer in layers)])
    assert all(map(torch.equal, *seen))


def test_the_server_loads_a_sliding_group_whose_first_blocks_are_null():
    layers = [random(16, 16, HEADS, 64).view(torch.bfloat16) for _ in range(LAYERS)]
    context = lmcache_setup.cache_context(layers, 32, "NHD")
    memory = random(1 << 20, device="cpu").view(torch.uint8)
    size = torch.Size([lmcache_setup.chunk_bytes(context)])
    chunks = TensorMemoryAllocator(memory).batched_allocate(size, torch.uint8, 3)
    expected = torch.stack(layers).view(torch.int16)
    settle()
    with lmcache_setup.using(KVFERRY):
        lmcache_setup.move(context, [[0, 0, 0, 0, 5, 6]], chunks, is_load=False)
        lmcache_setup.move(context, [[0, 0, 0, 0, 13, 14]], chunks, is_load=True)
    settle()
    expected[:, 13:15] = expected[:, 5:7]
    assert torch.stack(layers).view(torch.int16).equal(expected)


def test_it_is_available_only_when_it_is_named(monkeypatch):
    monkeypatch.setattr(type(SPECS["cuda"]), "is_available", lambda _: True)
    monkeypatch.delenv("LMCACHE_DEVICE_BACKEND", raising=False)
    assert _device_detect._detect_device()[1:] == ("cuda", "cuda")
    monkeypatch.setenv("LMCACHE_DEVICE_BACKEND", "kvferry")
    assert _device_detect._detect_device()[1:] == ("cuda", "kvferry")

    monkeypatch.setattr(DeviceOps, "bind_native", lambda self, plan: None)
    with pytest.raises(RuntimeError, match=r"bind_native takes \(self, plan\)"):
        _device_detect._detect_device()
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "0.6.0")
    with pytest.raises(RuntimeError, match="but in the installed 0.6.0"):
        _device_detect._detect_device()
