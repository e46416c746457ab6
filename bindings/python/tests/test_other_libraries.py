"""Arrays of several libraries, whose producers are still running when the transfer is queued."""

import numpy as np
import pytest
from scripts import run_script

import kvferry


@pytest.fixture
def cupy(torch):
    return pytest.importorskip("cupy", reason="NOT RUN: CuPy is not installed")


def pool(array):
    return kvferry.Pool(array, "block dim")


@pytest.mark.parametrize("late", ["torch", "cupy"])
@pytest.mark.parametrize("is_stream_given", [False, True])
def test_each_array_follows_its_own_library_s_stream(torch, cupy, gpu, late, is_stream_given):
    streams = {name: torch.cuda.Stream() for name in ("torch", "cupy", "given")}
    tensors = torch.zeros(2, 1024, device="cuda"), torch.zeros(1, dtype=torch.int64, device="cuda")
    src, ids = tensors if late == "torch" else map(cupy.from_dlpack, tensors)
    arrived = torch.zeros(1, 1024, device="cuda")
    pools = pool(src), pool(cupy.from_dlpack(arrived) if late == "torch" else arrived)

    def fill(value):
        with torch.cuda.stream(streams[late]):
            tensors[0][1].fill_(value), tensors[1].fill_(1)

    # To load a kernel waits for every stream, which would hide a missing wait.
    fill(0), kvferry.load_kernels(), gpu.synchronize()
    tensors[1].zero_(), gpu.synchronize()
    on_cupy = cupy.cuda.ExternalStream(streams["cupy"].cuda_stream)
    with torch.cuda.stream(streams["torch"]), on_cupy:
        gpu.stall(streams[late])
        fill(7)
        kvferry.transfer(*pools, ids, [0], stream=streams["given"] if is_stream_given else None)
    gpu.synchronize()
    assert (arrived == 7).all()


def test_both_libraries_later_work_follows_the_transfer(torch, cupy, gpu):
    src, stream = torch.full((1, 1024), 7.0, device="cuda"), torch.cuda.Stream()
    dst = cupy.zeros((1, 1024), cupy.float32)
    pools = pool(src), pool(dst)
    kvferry.load_kernels(), src.fill_(7), gpu.synchronize()
    with cupy.cuda.ExternalStream(stream.cuda_stream):
        gpu.stall(stream)
        kvferry.transfer(*pools, [0], [0])
        src.fill_(0)
    gpu.synchronize()
    assert (dst.get() == 7).all()


def test_jax_arrays_move_after_the_work_that_produces_them(torch):
    pytest.importorskip("jax", reason="NOT RUN: JAX is not installed")
    run_script(
        """
        import jax, jax.numpy as jnp, pytest, torch, kvferry

        @jax.jit
        def produce(x, value):
            for _ in range(40):
                x = jnp.tanh(x @ x)
            zero = x[0, 0] * 0
            return jnp.full((2, 1024), value + zero, jnp.bfloat16), jnp.full(1, 1 + zero, jnp.int32)

        x, dst = jnp.ones((8192, 8192)), torch.zeros(1, 1024, device="cuda").bfloat16()
        to = kvferry.Pool(dst, "block dim")
        for value, stream in (1, None), (2, None), (3, torch.cuda.Stream()):
            src, ids = produce(x, value)
            assert not src.is_ready()
            kvferry.transfer(kvferry.Pool(src, "block dim"), to, ids, [0], stream=stream).wait()
            assert (dst == value).all()
        with pytest.raises(ValueError, match="read-only"):
            kvferry.transfer(to, kvferry.Pool(src, "block dim"), [0], [0])
        """,
        XLA_PYTHON_CLIENT_PREALLOCATE="false",
    )


def test_any_other_library_is_told_of_the_stream(gpu):
    class Foreign:
        def __init__(self, array):
            self.array, self.streams = array, []

        def __dlpack_device__(self):
            return self.array.__dlpack_device__()

        def __dlpack__(self, stream=None):
            self.streams.append(stream)
            return self.array.__dlpack__()

    arrays = np.ones((1, 8), np.int32), np.zeros((1, 8), np.int32), np.zeros(1, np.int32)
    src, dst, ids = (Foreign(gpu.array(array)) for array in arrays)
    stream = gpu.stream()
    kvferry.transfer(pool(src), pool(dst), ids, [0], stream=stream).wait()
    assert [array.streams for array in (src, dst, ids)] == [[1, stream.cuda_stream]] * 3
    assert (gpu.read(dst.array) == 1).all()


def test_a_lazy_view_is_refused():
    torch = pytest.importorskip("torch", reason="NOT RUN: PyTorch is not installed")
    values = torch.ones(2, 8, dtype=torch.complex64)
    for lazy in values.conj(), values.conj().imag:
        with pytest.raises(TypeError, match="resolve_neg"):
            pool(lazy)


def test_pytorch_may_be_blocked():
    run_script(
        """
        import sys
        sys.modules["torch"] = None
        import numpy as np, kvferry
        rows = np.arange(8, dtype=np.uint8).reshape(2, 4)
        pool = kvferry.Pool(rows, "block dim")
        kvferry.transfer(pool, pool, np.array([1]), [0])
        assert rows[0].tolist() == [4, 5, 6, 7]
        """
    )
