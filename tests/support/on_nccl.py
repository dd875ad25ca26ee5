"""What the tests on NCCL share, on GPUs and on the CUDA stand-in."""

import time

import pytest
import torch

from meshcore_nccl._engines import uses_new_engine
from support.accelerator_suite import Target

needs_cuda = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a cuda device")
NEW_ENGINE = uses_new_engine()


@needs_cuda
class OnNccl(Target):
    backend, device_type = "nccl", "cuda"

    def env_with(self, size, **variables):
        usual = self.env(size)
        return lambda rank: usual(rank) | variables


def on_separate_hosts(rank):
    """NCCL then uses its network transport, which notices a dead peer."""
    return {"NCCL_HOSTID": f"rank-{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


def fail_device():
    """Fail an assertion on the device, as an index that is out of range does."""
    with pytest.raises(torch.AcceleratorError):  # noqa: PT012
        torch._assert_async(torch.zeros(1, device="cuda"))
        torch.cuda.synchronize()


def wait_for(path):
    """Ranks signal one another by files, which no fault of a group can disturb."""
    while not path.exists():
        time.sleep(0.02)
