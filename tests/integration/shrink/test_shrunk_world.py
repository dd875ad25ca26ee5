"""What works after `World.shrink`, and that nothing is left over."""

import copy
import json
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import meshcore
from meshcore import (
    World,
    init_device_mesh,
)
from meshcore._store.server import start_server_on_any_port
from meshcore._util.processes import free_port
from meshcore.cli.status import take_snapshot
from support.shrinking import (
    fails,
    holdings,
    kill,
    listening,
    meet,
    members,
    strike,
    survive,
    wait_until,
    without,
)


@pytest.mark.slow
@pytest.mark.parametrize("dying", [0, -1], ids=["the host", "another"])
def test_many_in_a_row_leave_nothing_over(backend, dying):
    def main(rank):
        # A process's first store opens a pipe, which stays.
        start_server_on_any_port("127.0.0.1", None, 5).close()
        before, world, held = holdings(), meshcore.init(), []
        for round_ in range(7):
            if round_ in (1, 2, 3):
                strike(world, kill, dying % world.size)
            world = world.shrink()
            members(world, rank)
            if round_ in (3, 6):
                meet(world)
                held.append(holdings())
                assert listening() == {"127.0.0.1"}
                dist.barrier()
        found = members(world, rank)
        meshcore.shutdown()
        assert held[0] == held[1]
        assert holdings() == before
        return found

    lost = [0, 1, 2] if dying == 0 else [2, 3, 4]
    assert survive(5, main, lost) == [without(5, *lost)] * 2


@pytest.mark.bridge
@pytest.mark.parametrize("name", ["gloo", pytest.param("shm", marks=pytest.mark.shm)])
@pytest.mark.parametrize("dead", [0, 2])
def test_a_default_group_that_the_user_made(name, dead):
    def main(rank):
        meshcore.register_with_torch()
        dist.init_process_group(name, timeout=timedelta(seconds=77))
        strike(world := meshcore.init(), kill, dead)
        if rank == 1:
            fails(lambda: dist.recv(torch.ones(1), 3))
        world = world.shrink()
        assert dist.get_backend() == name
        assert world._state.bridge.default.seconds == 77
        dist.barrier(dist.new_group())
        return members(world, rank)

    assert survive(4, main, [dead]) == [without(4, dead)] * 3


def test_its_ranks_poll_the_store_at_a_bounded_rate_together():
    def main(rank):
        strike(world := meshcore.init(), kill, 2)
        return world.shrink()._state.diagnoser.client.poll_interval

    assert survive(3, main, [2]) == [2 / 2000] * 2


@pytest.mark.parametrize("kind", ["tcp", "file"])
def test_a_world_apart_from_torch(kind, tmp_path):
    port = free_port()

    def main(rank):
        if kind == "tcp":
            store = dist.TCPStore("127.0.0.1", port, 3, is_master=rank == 0)
        else:
            store = dist.FileStore(str(tmp_path / "store"), 3)
        strike(world := World(store, rank, 3, device="cpu"), kill, 0)
        with world.shrink() as world:
            assert not dist.is_initialized()
            return members(world, rank)

    assert survive(3, main, [0]) == [[1, 2]] * 2


@pytest.mark.bridge
def test_dtensor_and_fsdp2_work_afterwards(backend):
    def step(shape):
        torch.manual_seed(0)
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard"))
        whole, plain = torch.arange(12.0).view(6, 2), torch.nn.Linear(2, 6)
        spread = distribute_tensor(whole, mesh["shard"], [Shard(0)])
        assert (spread + spread).full_tensor().equal(2 * whole)
        model = fully_shard(copy.deepcopy(plain), mesh=mesh)
        for each in (plain, model):
            each(whole).square().sum().backward()
        torch.testing.assert_close(model.weight.grad.full_tensor(), plain.weight.grad)
        return mesh.world

    def main(rank):
        strike(world := step((2, 2)), kill, 0, 3)
        world = world.shrink()
        return step((1, 2)) is world

    assert survive(4, main, [0, 3]) == [True] * 2


@pytest.mark.slow
@pytest.mark.bridge
@pytest.mark.parametrize(("dead", "by_hand"), [(0, False), (3, True)])
def test_the_watchdog_works_afterwards(dead, by_hand, tmp_path):
    report, port = tmp_path / "report", free_port()

    def main(rank):
        if by_hand:
            meshcore.watch()
        world = meshcore.init()
        time.sleep(0.3)
        strike(world, kill, dead)
        fails(lambda: dist.all_reduce(torch.ones(1)))
        world = world.shrink()
        dist.barrier()
        if world.rank == 1:
            wait_until(lambda: "absent" in report.read_text())
            snapshot = take_snapshot(("127.0.0.1", port))
            assert (snapshot.size, snapshot.at_fault) == (3, [1])
        dist.barrier()

    variables = {"MESHCORE_WARN_AFTER": 2, "MESHCORE_REPORT": report, "MASTER_PORT": port}
    survive(4, main, [dead], env=lambda rank: variables)
    lines = list(map(json.loads, report.read_text().splitlines()))
    if lines[0]["kind"] == "died":  # Unless the shrink began before the verdict.
        assert lines.pop(0)["ranks"] == [dead]
    assert [(e["kind"], e["ranks"]) for e in lines[:2]] == [("shrunk", [dead]), ("absent", [1])]
    assert f"from 4 ranks to 3, without rank {dead} (died or ended)" in lines[0]["message"]
