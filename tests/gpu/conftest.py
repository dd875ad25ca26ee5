import pytest
import torch


def pytest_collection_modifyitems():
    if not (torch.cuda.device_count() or torch.xpu.device_count()):
        pytest.exit("These tests need a GPU. `make test-device` rehearses them without one.", 1)


@pytest.fixture(scope="session")
def preloaded():
    """Not the compiler's back end, whose import leaves CUDA unusable in forked ranks."""
    return ["torch._dynamo", "meshcore.testing", "support.ranks"]
