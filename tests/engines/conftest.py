import pytest
import torch


@pytest.fixture
def numbered():
    """Distinct elements, as [block, layer, kv, token, head, dim]."""
    return torch.arange(3 * 2 * 2 * 16 * 4 * 8, dtype=torch.int16).view(3, 2, 2, 16, 4, 8)


@pytest.fixture(scope="session")
def one_rank():
    import vllm_setup

    with vllm_setup.one_rank():
        yield
