"""Timeouts on NCCL while it connects, which blocks the host, under torch's default settings."""

import re
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import meshcore
from meshcore_nccl import NcclOptions
from support.on_nccl import NEW_ENGINE, OnNccl, wait_for
from support.ranks import outcomes, run

LAZY = NcclOptions(lazy=True)


def make_call(comm, name):
    t = torch.ones(comm.size, device="cuda")
    arguments = {"barrier": (), "all_reduce": (t,), "all_to_all": (t.clone(), t)}
    getattr(comm, name)(*arguments.get(name, (t, 1 - comm.rank)))


class TestConnecting(OnNccl):
    @pytest.mark.parametrize(
        ("options", "name", "caller"),
        [
            ("nccl", "barrier", 0),
            ("nccl", "all_reduce", 1),
            ("nccl", "all_to_all", 0),
            ("nccl", "send", 0),
            ("nccl", "recv", 1),
            (LAZY, "all_to_all", 1),
            (LAZY, "send", 0),
            (LAZY, "recv", 1),
        ],
        ids=lambda value: "lazy" if value == LAZY else None,
    )
    def test_a_first_call_times_out(self, options, name, caller, tmp_path):
        def main(rank):
            meshcore.init(backend="nccl")
            mesh = self.mesh(2, backend=options)
            mesh.set_timeout(3)
            if rank == caller:
                with pytest.raises(meshcore.CommTimeoutError, match=name) as raised:
                    make_call(mesh.comm(), name)
                assert raised.value.ranks == (1 - caller,)
                (tmp_path / "failed").touch()
            wait_for(tmp_path / "failed")
            self.mesh(2, backend=options).comm().all_reduce(t := torch.ones(1, device="cuda"))
            return t.item()

        assert run(2, main, env=self.env(2)) == [2, 2]

    def test_a_first_call_on_a_group_of_torch_times_out(self, tmp_path):
        def main(rank):
            meshcore.init(backend="nccl")
            group = dist.new_group(timeout=timedelta(seconds=5))
            comm = meshcore.DeviceMesh.from_group(group, "cuda").comm()
            if rank == 1:
                return wait_for(tmp_path / "never")
            return comm.barrier()

        found = outcomes(2, main, env=self.env(2), unawaited=[1])[0]
        assert isinstance(found.error, meshcore.CommTimeoutError)
        assert found.error.ranks == (1,)

    def test_a_blocking_group_times_out_or_ends_the_process(self, tmp_path):
        def main(rank):
            mesh = self.mesh(2, backend=NcclOptions(blocking=True), timeout=30)
            mesh.set_timeout(3)
            if rank:
                wait_for(tmp_path / "never")
            else:
                mesh.comm().barrier()

        found = outcomes(2, main, env=self.env(2), unawaited=[1], any_code=True)[0]
        assert found.code == (75 if NEW_ENGINE else 1)
        assert re.search(r"rank 1 \(.*\) has not made the call", found.log)

    def test_a_lazy_pair_waits_for_its_own_timeout_and_not_the_worlds(self):
        def main(rank):
            meshcore.init(backend="nccl", timeout=6)
            comm = self.mesh(2, backend=LAZY, timeout=60).comm()
            t = torch.full((1,), float(rank), device="cuda")
            time.sleep(0 if rank else 8)
            if rank:
                comm.recv(t, 0)
            else:
                comm.send(t, 1)
            return t.item()

        assert run(2, main, env=self.env(2)) == [0, 0]

    def test_a_lazy_pair_first_meets_on_the_callers_stream(self):
        def main(rank):
            comm = self.mesh(2, backend=LAZY).comm()
            with torch.cuda.Stream(), torch.inference_mode():
                t = torch.zeros(1, device="cuda")
                if rank == 0:
                    torch.cuda._sleep(2_000_000_000)
                    t.fill_(7)
                if rank:
                    comm.recv(t, 0)
                else:
                    comm.send(t, 1)
                return t.item()

        assert run(2, main, env=self.env(2)) == [7, 7]
