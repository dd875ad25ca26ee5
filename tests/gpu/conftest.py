import pytest
import torch


def pytest_collection_modifyitems():
    if not (torch.cuda.device_count() or torch.xpu.device_count()):
        pytest.exit("These tests need a GPU. `make test-nccl` runs them on a stand-in.", 1)


@pytest.fixture(scope="session")
def preloaded():
    """Inductor is left out, because importing it makes CUDA unusable in forked ranks."""
    return ["torch._dynamo", "meshcore.testing", "support.ranks"]
