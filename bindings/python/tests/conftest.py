import ctypes

import pytest
from driver_gpu import DriverGpu
from torch_gpu import TorchGpu

IS_SIMULATED = hasattr(ctypes.CDLL(None), "kvferry_simulator_tally")


@pytest.fixture
def torch():
    """PyTorch with a GPU."""
    if IS_SIMULATED:
        pytest.skip("NOT RUN: no GPU")
    torch = pytest.importorskip("torch", reason="NOT RUN: PyTorch is not installed")
    if not torch.cuda.is_available():
        pytest.skip("NOT RUN: no GPU")
    torch.manual_seed(0)
    return torch


@pytest.fixture
def gpu(request):
    """A GPU to move bytes on: PyTorch's or, with the simulated driver preloaded, its second."""
    gpu = DriverGpu(1) if IS_SIMULATED else TorchGpu(request.getfixturevalue("torch"), 0)
    yield gpu
    gpu.synchronize()


@pytest.fixture
def other_gpu(request):
    if IS_SIMULATED:
        return DriverGpu(0)
    torch = request.getfixturevalue("torch")
    if torch.cuda.device_count() < 2:
        pytest.skip("NOT RUN: it needs two GPUs")
    return TorchGpu(torch, 1)
