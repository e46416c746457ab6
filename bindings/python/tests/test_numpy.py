"""NumPy to NumPy, which needs no GPU."""

import ast
import ctypes
import inspect
import itertools
import pathlib
import subprocess
import sys
import threading
import time
import weakref

import ml_dtypes
import numpy as np
import pytest

import kvferry

PAGED = "kv block token head dim"
UNIVERSAL = "block head layer kv token dim"


def noise(*shape, dtype=np.uint16, seed=0):
    count = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return (
        np.random.default_rng(seed).integers(256, size=count, dtype="u1").view(dtype).reshape(shape)
    )


def rows(count=4):
    src, dst = noise(count, 8), np.zeros((count, 8), np.uint16)
    return src, dst, kvferry.Pool(src, "block dim"), kvferry.Pool(dst, "block dim")


@pytest.mark.parametrize(
    "dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16, np.float16, np.float32, np.float64]
)
def test_offloads_every_element_type(dtype):
    layers = [noise(2, 6, 4, 3, 8, dtype=dtype, seed=seed) for seed in range(5)]
    host = noise(4, 3, 5, 2, 4, 8, dtype=dtype, seed=9)
    expected = host.copy()
    expected[[2, 0]] = np.stack(layers)[:, :, [5, 1]].transpose(2, 4, 0, 1, 3, 5)
    work = kvferry.transfer(
        kvferry.Pool(layers, PAGED), kvferry.Pool(host, UNIVERSAL), [5, 1], [2, 0]
    )
    work.wait()
    assert host.tobytes() == expected.tobytes()
    assert (work.route, work.nbytes) == ("cpu", host.nbytes // 2)
    assert "because" in str(work)


def test_layers_and_heads_choose_a_part():
    src, dst = noise(2, 4, 4, 8), noise(2, 4, 2, 8, seed=1)
    pools = [kvferry.Pool(array, "block layer head dim") for array in (src, dst)]
    expected = dst.copy()
    expected[0, 1:3], expected[1, :1] = src[1, 1:3, 2:], src[0, 3:, :2]
    kvferry.transfer(
        *pools, [1], [0], layers=range(1, 3), src_heads=range(2, 4), dst_heads=range(2)
    )
    kvferry.transfer(
        *pools, [0], [1], src_layers=range(3, 4), dst_layers=range(1), src_heads=range(2)
    )
    assert (dst == expected).all()


@pytest.mark.parametrize("steps", list(itertools.product([1, -1, 2], repeat=3)))
def test_strides_come_from_the_arrays(steps):
    view = tuple(slice(None, None, step) for step in steps)
    src, whole = noise(4, 6, 8)[view], noise(8, 6, 4, seed=1)
    expected = whole.copy()
    expected.T[view] = src
    ids = range(len(src))
    pools = [kvferry.Pool(array, "block head dim") for array in (src, whole.T[view])]
    kvferry.transfer(*pools, ids, ids)
    assert (whole == expected).all()


def test_nested_lists_are_named_before_a_bar():
    parts = [[noise(3, 8, seed=2 * layer + kv) for layer in range(4)] for kv in range(2)]
    src, dst = kvferry.Pool(parts, "kv layer | block dim"), np.zeros((3, 4, 2, 8), np.uint16)
    kvferry.transfer(src, kvferry.Pool(dst, "block layer kv dim"), range(3), range(3))
    assert (dst == np.array(parts).transpose(2, 1, 0, 3)).all()
    assert src.shape == {"block": 3, "layer": 4, "kv": 2, "token": 1, "head": 1, "dim": 8}


def test_tokens_change_block_size_and_skip_padding():
    src, dst = noise(4, 2, 8), np.zeros((1, 8, 8), np.uint16)
    pools = [kvferry.Pool(array, "block token dim") for array in (src, dst)]
    kvferry.transfer_tokens(*pools, [7, 1, 2], [3, -1, 5])
    assert (dst[0, [3, 5]] == src.reshape(8, 8)[[7, 2]]).all()
    assert not dst[0, [0, 1, 2, 4, 6, 7]].any()


@pytest.mark.parametrize(
    "ids",
    [[3, 1], (3, 1), range(3, 0, -2), [np.int64(3), np.uint8(1)], np.arange(4)[::-2]]
    + [np.array([3, 1], dtype) for dtype in "bBhHiIlL"],
)
def test_ids_come_in_any_form(ids):
    src, dst, *pools = rows()
    kvferry.transfer(*pools, ids, range(2))
    assert (dst[:2] == src[[3, 1]]).all() and not dst[2:].any()


def test_empty_work_succeeds():
    _, dst, *pools = rows()
    assert kvferry.transfer(*pools, [], np.array([])).nbytes == 0
    assert not dst.any()


def test_replicated_heads():
    assert kvferry.reshard_heads(2, 1, 4) == [
        (0, rank, range(rank // 2, rank // 2 + 1), range(1)) for rank in range(4)
    ]


@pytest.mark.parametrize(
    ("arguments", "error", "complaint"),
    [
        ({"src_blocks": [0, 4]}, IndexError, "position 1 is 4, but must be from 0 to 3"),
        ({"src_blocks": [0, -1]}, IndexError, "is -1"),
        ({"src_blocks": [0, 2**70]}, IndexError, r"src_blocks\[1\] is 1180"),
        ({"src_blocks": range(2**70)}, IndexError, "src_blocks is range"),
        ({"src_blocks": [0, 1.0]}, TypeError, r"src_blocks\[1\] is of type float"),
        ({"src_blocks": "01"}, TypeError, "must be a list"),
        ({"src_blocks": np.zeros(2)}, TypeError, "must hold integers"),
        ({"src_blocks": np.zeros((2, 1), int)}, ValueError, "has 2 axes"),
        ({"src_blocks": [0]}, ValueError, "must be 1"),
        ({"dst_blocks": [1, 1]}, ValueError, "overlaps"),
        ({"layers": range(2)}, IndexError, "is 2"),
        ({"layers": range(-1, 1)}, IndexError, "start of layers is -1"),
        ({"layers": [0]}, TypeError, "must be a range"),
        ({"src_heads": range(0, 2, 2)}, ValueError, "step must be 1"),
        ({"layers": 1}, IndexError, "layer range is 2"),
        ({"padding_id": -2}, IndexError, "padding_id is -2"),
        ({"src_blocks": np.broadcast_to(0, 2**33)}, kvferry.RangeError, "has 8589934592 entries"),
        ({"max_sms": 0}, ValueError, "max_sms is 0"),
        ({"max_sms": -1}, ValueError, "max_sms is -1"),
        ({"route": "fast"}, ValueError, "`fast`, but must be one of auto, kernel"),
    ],
)
def test_bad_transfers_write_nothing(arguments, error, complaint):
    _, dst, *pools = rows()
    with pytest.raises(error, match=complaint):
        kvferry.transfer(*pools, **{"src_blocks": [0, 1], "dst_blocks": [2, 3], **arguments})
    assert not dst.any()


class OnGpu:
    """An array that says it is on a GPU. Nothing may read it."""

    def __init__(self, gpu):
        self.gpu = gpu

    def __dlpack_device__(self):
        return 2, self.gpu

    def __dlpack__(self, stream=None):
        capsule = noise(4, 8).__dlpack__()
        pointer = ctypes.pythonapi.PyCapsule_GetPointer
        pointer.restype, pointer.argtypes = ctypes.c_size_t, [ctypes.py_object, ctypes.c_char_p]
        (ctypes.c_int * 2).from_address(pointer(capsule, b"dltensor") + 8)[:] = 2, self.gpu
        return capsule


@pytest.mark.parametrize(
    ("arrays", "axes", "error", "complaint"),
    [
        (noise(4, 8), "blocks dim", ValueError, "`blocks`, but must be block, layer"),
        (noise(4, 8), "block head dim", ValueError, "for the arrays is 3, but must be 2"),
        (noise(2, 4, 8), "dim dim dim", ValueError, "names dim is 3"),
        ([[noise(4, 8)]], "block dim", ValueError, "for the lists"),
        ([], "block dim", ValueError, "has 0 entries"),
        (
            [[noise(8)], [noise(8)] * 2],
            "kv layer | dim",
            ValueError,
            "has 2 entries, but must have 1",
        ),
        ([noise(4, 8), noise(5, 8)], "block dim", ValueError, "block in array 1 of the pool is 5"),
        ({"a": noise(4, 8), "b": noise(4, 9)}, "block (kv dim)", ValueError, "in array 'b' of"),
        ([noise(8), noise(9)], "block | dim", ValueError, r"array 1 of the pool has shape \[9"),
        (noise(4, 8), "block (head dim)", ValueError, "given one of them, as in head=8"),
        ([OnGpu(0), OnGpu(1)], "block dim", ValueError, "on GPU 1, but must be like .* on GPU 0"),
        (b"bytes", "dim", TypeError, "an array with __dlpack__"),
        (np.zeros(4, complex), "dim", ValueError, "1, 2, 4 or 8"),
        (np.zeros(4, object), "dim", TypeError, "cannot be shared"),
    ],
)
def test_bad_pools(arrays, axes, error, complaint):
    with pytest.raises(error, match=complaint):
        kvferry.Pool(arrays, axes)


def test_read_only_arrays_are_sources_only():
    src, dst, _, writable = rows()
    src.flags.writeable = False
    read_only = kvferry.Pool(src, "block dim")
    with pytest.raises(ValueError, match="destination pool is read-only; make it from writable"):
        kvferry.transfer(writable, read_only, [0], [0])
    kvferry.transfer(read_only, writable, [0], [0])
    assert (dst[0] == src[0]).all() and src[0].any()


def test_a_pool_keeps_its_arrays_and_then_lets_go():
    array = noise(4, 8).copy()
    watcher, pool = weakref.ref(array), kvferry.Pool(array, "block dim")
    del array
    assert watcher() is not None
    del pool
    assert watcher() is None


def test_other_threads_run_during_a_transfer():
    src, dst = np.ones((2, 1 << 25), "u1"), np.zeros((2, 1 << 26), "u1")
    pools = kvferry.Pool(src, "block dim"), kvferry.Pool(dst[:, ::2], "block dim")
    worker = threading.Thread(target=kvferry.transfer, args=(*pools, range(2), range(2)))
    worker.start()
    # With the GIL held, nobody could see the destination half written.
    saw_a_part = False
    while worker.is_alive():
        saw_a_part |= len(set(dst[:, :: 1 << 22].tobytes())) == 2
        time.sleep(0)
    assert saw_a_part and dst[:, ::2].all()


def test_no_framework_is_imported():
    check = "import kvferry, sys; assert not {'torch', 'cupy', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_stubs_and_docstrings_cover_the_package():
    stubs = ast.parse((pathlib.Path(kvferry.__file__).parent / "_native.pyi").read_text())
    stubbed = {node.name: node for node in stubs.body if hasattr(node, "name")}

    def check(item, node):
        assert item.__doc__, node.name
        if isinstance(node, ast.ClassDef):
            members = {each.name: each for each in node.body}
            for name in (name for name in vars(item) if not name.startswith("_")):
                check(getattr(item, name), members[name])
        elif callable(item):
            names = [argument.arg for argument in node.args.args + node.args.kwonlyargs]
            if node.args.kwarg:
                names += [field.target.id for field in stubbed["_Options"].body]
            assert names == list(inspect.signature(item).parameters)

    for name in kvferry.__all__:
        item = getattr(kvferry, name)
        if item is getattr(kvferry._native, name, None) and callable(item):
            check(item, stubbed[name])
