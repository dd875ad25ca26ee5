"""Tests of a backend on an accelerator. Real hardware and the test device run the same ones.

A name holds the part of `make test-gpu` that its test belongs to.
"""

import os
import re
import sys
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor

import meshcore
from meshcore.testing import check_backend
from meshcore.testing._checks import CHECKS
from meshcore.testing._operations import OPERATIONS
from support import elastic_jobs
from support.expect import assert_all_raise
from support.programs import ROOT, execute
from support.ranks import outcomes, run
from support.shrinking import BROKEN, freeze, kill, strike

#: Times on a stand-in mean nothing, so `make test-nccl` asks for one round.
SPEED_ROUNDS = int(os.environ.get("SPEED_ROUNDS", 41))
#: The kit's checks that leave a native backend out.
FOR_TRANSPORTS = frozenset(
    ("tags", "receives from any rank", "uneven lists", "coalesced calls", "sparse tensors")
)
on_2_and_4 = pytest.mark.parametrize("size", [2, 4])


def stall():
    time.sleep(120)


class Target:
    backend: str
    device_type: str
    #: False if the backend's own threads make a context on device 0, in plain torch too.
    keeps_to_its_device = True

    def devices_with_context(self):
        raise NotImplementedError

    def keep_stream_busy(self):
        """For about a second."""
        raise NotImplementedError

    def env(self, size):
        """Ranks share a device if there are too few."""
        sharing = meshcore.get_backend(self.backend).device_sharing_variables
        few = size > torch.get_device_module(self.device_type).device_count()
        return lambda rank: sharing(rank) if few else {}

    def mesh(self, *shape, **how):
        how.setdefault("backend", self.backend)
        return meshcore.init_device_mesh(self.device_type, shape, **how)

    def assert_conforms(self, size, checks):
        results = check_backend(self.backend, size, only=checks)
        assert [result.failure for result in results if result.failure] == []
        return {result.name for result in results if result.status in ("skipped", "unsupported")}


@pytest.mark.timeout(570)
class Kit(Target):
    ranks = 4
    unsupported = FOR_TRANSPORTS

    def test_operations(self):
        assert not self.assert_conforms(self.ranks, OPERATIONS)

    def test_tools_and_behaviour(self):
        checks = [check.name for check in CHECKS if check.name not in OPERATIONS]
        assert self.assert_conforms(self.ranks, checks) == self.unsupported

    def test_tools_on_two_ranks(self):
        assert not self.assert_conforms(2, ["DDP", "FSDP2", "FSDP2 with TP"])


class Groups(Target):
    def test_groups_refuse_two_ranks_on_one_device(self):
        device = f"{self.device_type}:0"
        found = outcomes(2, lambda rank: meshcore.init(device=device, backend=self.backend))
        assert_all_raise(found, meshcore.DeviceError, "device for each rank", (0, 1))

    def test_groups_leave_no_context_on_another_device(self):
        if not self.keeps_to_its_device:
            pytest.skip("the backend itself makes one")

        def main(rank):
            mesh = self.mesh(-1, timeout=30)
            t = torch.ones(1, device=self.device_type)
            mesh.comm().all_reduce(t)
            assert (t.device, t.item()) == (mesh.device, 2)
            time.sleep(1.2)  # The call is then old enough for a status to ask the device about it.
            mesh.world._state.diagnoser.responder.survey([1 - rank])
            mesh.comm().all_reduce(t)
            meshcore.shutdown()
            assert self.devices_with_context() == [t.device.index]

        run(2, main, env=self.env(2))

    def test_groups_are_ordered_on_the_stream_and_do_not_block_the_host(self):
        def main(rank):
            comm = self.mesh(-1).comm()
            with torch.Stream(self.device_type) as stream:
                m = torch.zeros(1024, 2, device=self.device_type)
                for _ in range(2):  # The first round loads the kernels, which blocks.
                    stream.synchronize()
                    self.keep_stream_busy()
                    m.fill_(1)
                    comm.all_reduce(m[:, 0])
                    m.new_full((1024,), -1.0)  # It would reuse a copy that was freed too early.
                assert not stream.query()
                assert m.cpu().unique(dim=0).tolist() == [[comm.size, 1]]

        run(2, main, env=self.env(2))

    def test_groups_that_torch_makes_beside_the_default_one(self):
        def main(rank):
            device = meshcore.init(device=self.device_type, backend=self.backend).device
            assert (dist.group.WORLD.group_name, dist.get_backend()) == ("0", self.backend)
            made = [(dist.new_group([1, 2], backend="gloo"), "cpu")]
            made += [(dist.new_group(backend="cpu:gloo"), "cpu")]
            if rank:
                made += [(dist.new_group([1, 2], use_local_synchronization=True), device)]
            sums = []
            for group, where in made:
                if group != dist.GroupMember.NON_GROUP_MEMBER:
                    dist.all_reduce(t := torch.ones(1, device=where), group=group)
                    sums.append(t.item())
            dist.barrier()
            return sums

        assert run(3, main, env=self.env(3)) == [[3], [2, 3, 2], [2, 3, 2]]

    def test_groups_with_gloo_for_the_cpu(self, tmp_path):
        def main(rank):
            both = f"cpu:gloo,{self.device_type}:{self.backend}"
            mesh = self.mesh(2, 2, backend=f" {self.device_type}:{self.backend}, CPU:gloo")
            assert dist.get_backend() == dist.get_backend(mesh.get_group(1)) == both
            for where in ("cpu", mesh.device):
                dist.all_reduce(t := torch.ones(1, device=where), group=mesh.get_group(1))
                assert t.item() == 2
            whole = torch.arange(16.0).view(4, 4).to(mesh.device)
            saved = {"t": distribute_tensor(whole, mesh, [Shard(0), Shard(1)])}
            dcp.async_save(saved, checkpoint_id=tmp_path).result()
            loaded = {"t": torch.zeros_like(whole)}
            dcp.load(loaded, checkpoint_id=tmp_path)
            assert loaded["t"].tolist() == whole.tolist()
            assert self.mesh(2, 2).get_group(1) is not mesh.get_group(1)

        run(4, main, env=self.env(4))

    @pytest.mark.timeout(570)
    def test_speed_beside_torch(self, sizes=(2, 4), rounds=SPEED_ROUNDS):
        """The ratios are for a person to read: a busy machine must not fail a test."""
        for size in sizes:
            flags = f"--backend={self.backend}", f"--ranks={size}", f"--rounds={rounds}"
            output = execute(
                [sys.executable, ROOT / "benchmarks" / "nccl.py", *flags], deadline=280
            )
            print(f"{size} ranks\n{output}", file=sys.__stderr__)
            assert len(re.findall(r"comm\(\) \d+\.\d+x", output)) == 9


class Splitting(Target):
    split: meshcore.Options

    def count_splits(self, native):
        """None if the backend does not say."""

    @on_2_and_4
    def test_groups_are_split(self, size):
        def main(rank):
            own = meshcore.init(device=self.device_type, backend=self.backend).device
            mesh = self.mesh(-1, 2, backend=self.split)
            assert self.count_splits(dist.group.WORLD._get_backend(own)) in (2, None)
            pair = meshcore.DeviceMesh(self.device_type, [size - 1, 0], backend=self.split)
            comms = [mesh.comm(0), mesh.comm(1)]
            for comm in comms + ([pair.comm()] if rank in (0, size - 1) else []):
                found = torch.empty(comm.size, device=own)
                comm.all_gather(found, torch.tensor(float(rank), device=own))
                assert tuple(found.tolist()) == comm.ranks
            assert {comm.backend for comm in mesh.world.communicators} == {self.backend}
            ranks = [None] * 2
            dist.all_gather_object(ranks, rank, mesh.get_cpu_group(1))
            assert tuple(ranks) == mesh.comm(1).ranks

        run(size, main, env=self.env(size))


class Faults(Target):
    @on_2_and_4
    @pytest.mark.parametrize(
        ("fault", "message"),
        [(stall, "has not made the call.* in stall"), (kill, "does not answer")],
    )
    def test_faults_are_explained_before_the_job_ends(self, size, fault, message):
        def main(rank):
            mesh = self.mesh(size)
            t = torch.ones(1, device=mesh.device)
            mesh.comm().all_reduce(t)
            t.item()
            mesh.set_timeout(12)  # The diagnosis starts halfway, and waits for answers.
            if rank == size - 1:
                fault()
            mesh.comm().all_reduce(t)
            t.item()
            mesh.comm().all_reduce(t)

        # NCCL's old engine ends the process over a minute after the timeout.
        how = {"unawaited": [size - 1], "any_code": True, "deadline": 150}
        found = outcomes(size, main, env=self.env(size), **how)
        for outcome in found[:-1]:
            assert outcome.code != 0
            assert re.search(rf"rank {size - 1} \(.*\) {message}", outcome.log)

    @on_2_and_4
    def test_faults_in_a_barrier_leave_room_for_a_new_mesh(self, size):
        def main(rank):
            meshcore.init(device=self.device_type, backend=self.backend)
            mesh = self.mesh(size, timeout=30)
            mesh.comm().barrier()
            mesh.set_timeout(3)
            if rank == 1:
                time.sleep(6)
            else:
                with pytest.raises(meshcore.CommTimeoutError, match="rank 1 "):
                    mesh.comm().barrier()
            t = torch.ones(1, device=mesh.device)
            self.mesh(size, timeout=30).comm().all_reduce(t)
            dist.all_reduce(t)
            time.sleep(3)  # A backend's watchdog must not end the process after all.
            return t.item()

        assert run(size, main, env=self.env(size)) == [size * size] * size


class Shrinking(Target):
    @pytest.mark.parametrize(("fault", "culprit"), [(kill, 0), (freeze, 1)])
    def test_shrink_frees_the_device_and_keeps_it(self, fault, culprit):
        def main(rank):
            old = meshcore.init(device=self.device_type, backend=self.backend, survive=True)
            mesh, t = self.mesh(4), torch.ones(1, device=old.device)
            strike(old, fault, culprit)
            if rank != 3:  # Rank 3 comes from between calls, and wakes the rest.
                with pytest.raises(BROKEN):
                    dist.all_reduce(t), t.item(), mesh.comm().barrier()
            world = old.shrink(timeout=3)
            assert (world.device, dist.get_backend()) == (old.device, self.backend)
            self.mesh(3).comm().all_reduce(t := torch.full((1,), float(rank), device=old.device))
            dist.all_reduce(t)
            if self.keeps_to_its_device:
                assert self.devices_with_context() == [old.device.index]
            return t.item()

        found = outcomes(4, main, env=self.env(4), unawaited=[culprit])
        del found[culprit]
        assert [outcome.value for outcome in found] == [3 * (6 - culprit)] * 3

    @pytest.mark.parametrize(("layout", "victim"), [("ddp", 2), ("fsdp", 0)])
    def test_shrink_and_grow_in_elastic_training(self, layout, victim):
        """The timeout is ten minutes, so only the proof of the death can free the survivors."""

        def main(index):
            hook = elastic_jobs.replace_one_of_three(index, victim, kill)
            how = {"device": self.device_type, "backend": self.backend, "snapshot_every": 1}
            return meshcore.elastic.run(**how)(elastic_jobs.train)(layout, hook)

        def env(index):
            return self.env(3)(index) | {"LOCAL_RANK": victim if index == 3 else index}

        found = elastic_jobs.with_newcomers(3, 1, main, env=env, unawaited=[victim])
        elastic_jobs.assert_trained(elastic_jobs.values(found, victim), 3, atol=1e-3)

    def test_shrink_and_grow_refuse_another_device_type(self):
        def main(index):
            if index == 2:
                with pytest.raises(meshcore.MismatchError, match="its device type is 'cpu'"):
                    meshcore.init(device="cpu")
                return elastic_jobs.flag("refused").touch()
            world = meshcore.init(device=self.device_type, backend=self.backend)
            comm = self.mesh(2).comm()
            while not comm.broadcast_object(elastic_jobs.flag("refused").exists(), 0):
                assert world.grow() is world
                time.sleep(0.05)

        elastic_jobs.values(elastic_jobs.with_newcomers(2, 1, main, env=self.env(2)))
