"""The accelerator suite on NCCL and XCCL. Ranks share a GPU if there are too few."""

import pytest
import torch
import torch.distributed as dist

from meshcore.testing import check_backend
from meshcore.testing._operations import OPERATIONS
from meshcore_nccl import NcclOptions
from support.accelerator_suite import (
    FOR_TRANSPORTS,
    Faults,
    Groups,
    Kit,
    Shrinking,
    Splitting,
)
from support.on_nccl import NEW_ENGINE, OnNccl
from support.ranks import run


class TestNccl(OnNccl, Kit, Groups, Splitting, Faults, Shrinking):
    split = NcclOptions(high_priority_stream=True, max_ctas=4, split=True)
    keeps_to_its_device = not NEW_ENGINE

    def devices_with_context(self):
        return list(filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count())))

    def keep_stream_busy(self):
        torch.cuda._sleep(2_000_000_000)

    def count_splits(self, native):
        return getattr(native, "comm_split_count", lambda: None)()

    def test_groups_that_are_lazy_keep_their_pairs_apart(self):
        def main(rank):
            mesh = self.mesh(3, backend=NcclOptions(lazy=True, high_priority_stream=True))
            assert mesh.get_group()._get_backend(mesh.device).options.is_high_priority_stream
            comm, t = mesh.comm(), torch.full((2**22,), float(rank), device=mesh.device)
            # A pair connects at its first message.
            for sender, receiver in ((0, 1), (1, 2), (2, 0)):
                if rank in (sender, receiver):
                    if rank == sender:
                        comm.send(t, receiver)
                    else:
                        comm.recv(t.clone(), sender)
            # On one stream, each receive would wait for a send that is queued behind another.
            out = torch.empty_like(t)
            for work in dist.irecv(out, (rank - 1) % 3), dist.isend(t, (rank + 1) % 3):
                work.wait()
            return out[-1].item()

        assert run(3, main, env=self.env(3)) == [2, 0, 1]

    def test_tools_with_the_settings_of_survive(self, monkeypatch):
        monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2")
        checks = ["DDP", "FSDP2 with TP", "barrier", "timeouts", "dead peer"]
        assert not self.assert_conforms(2, checks)

    def test_groups_of_gloo_with_cuda_tensors(self):
        checks = [*OPERATIONS, "barrier", "DDP"]
        results = check_backend("gloo", 2, device_type="cuda", only=checks)
        assert [result.failure for result in results] == [None] * len(checks)


@pytest.mark.skipif(torch.xpu.device_count() < 2, reason="needs two xpu devices")
class TestXccl(Kit):
    backend, device_type = "xccl", "xpu"
    ranks = min(torch.xpu.device_count(), 4)
    unsupported = FOR_TRANSPORTS | {"PREMUL_SUM", "timeouts", "close unblocks", "dead peer"}
