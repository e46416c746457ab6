import pytest


@pytest.fixture
def torch():
    """PyTorch with a GPU."""
    torch = pytest.importorskip("torch", reason="NOT RUN: PyTorch is not installed")
    if not torch.cuda.is_available():
        pytest.skip("NOT RUN: no GPU")
    torch.manual_seed(0)
    return torch
