"""`World.grow` and `MESHCORE_JOIN`."""

import contextlib
import os
import time

import pytest
import torch.distributed as dist

import meshcore
from meshcore import CommTimeoutError, LaunchError, LeftOutError, MismatchError
from meshcore._shrink import applicant, forming
from meshcore._util.processes import free_port
from meshcore._world.succession import Succession
from support.elastic_jobs import await_newcomers, flag, values, with_newcomers
from support.ranks import await_exit, on_ranks
from support.shrinking import assert_no_leak, freeze, kill, members, strike, wait_until


def grown(world, count=1):
    await_newcomers(world, count)
    return world.grow()


def test_newcomers_come_after_the_old_ranks(backend):
    def main(index):
        world = old = meshcore.init()
        if index < 2:
            mesh = meshcore.init_device_mesh("cpu", (-1,))
            world = grown(world, 2)
            assert old.closed
            with pytest.raises(meshcore.ClosedError, match=r"closed by grow\(\)"):
                mesh.flatten().comm().barrier()
        assert world.grow() is world
        found = members(world, index)
        return world.previous_ranks, found[:2], sorted(found[2:])

    assert values(with_newcomers(2, 2, main)) == [((0, 1, None, None), [0, 1], [2, 3])] * 4


@pytest.mark.slow
def test_a_group_that_the_script_has_destroyed_is_no_obstacle():
    def main(index):
        world = meshcore.init()
        if index < 2:
            mesh = meshcore.init_device_mesh("cpu", (2,), backend=meshcore.Options(share=False))
            dist.destroy_process_group(mesh.get_group())
            world = grown(world)
        return members(world, index)

    assert values(with_newcomers(2, 1, main)) == [[0, 1, 2]] * 3


@on_ranks(2)
def test_with_no_newcomer_the_world_stays(rank):
    mesh = meshcore.init_device_mesh("cpu", (2,))
    assert mesh.world.grow() is mesh.world
    mesh.comm().barrier()
    with meshcore.World(None, 0, 1) as alone:
        assert alone.grow() is alone


@pytest.mark.slow
@pytest.mark.parametrize("start", ["torch", "mesh"])
def test_a_job_can_be_joined_however_it_has_begun(start):
    def main(index):
        if start == "torch" and index < 2:
            dist.init_process_group("gloo")
        if start == "torch":
            world = meshcore.init(backend="gloo", timeout=1800)
        else:
            world = meshcore.init_device_mesh("cpu", (-1,), backend="gloo", timeout=50).world
        if index < 2:
            world = grown(world)
            if start == "mesh":  # The newcomer is still in its first mesh.
                meshcore.init_device_mesh("cpu", (-1,), backend="gloo", timeout=50)
        return members(world, index)

    assert values(with_newcomers(2, 1, main)) == [[0, 1, 2]] * 3


@pytest.mark.slow
@pytest.mark.parametrize("comes", ["before", "after"])
def test_a_newcomer_finds_the_job_when_rank_0_has_died(comes):
    def main(index):
        if index == 3 and comes == "after":
            wait_until(flag("shrunk").exists)
        world = meshcore.init()
        if index < 3:
            await_newcomers(world, comes == "before")
            strike(world, kill, 0)
            world = world.shrink()
            flag("shrunk").touch()
            world = grown(world)
        return members(world, index)

    assert values(with_newcomers(3, 1, main, unawaited=[0]), 0) == [[1, 2, 3]] * 3


@pytest.mark.slow
def test_a_newcomer_can_become_rank_0_and_admit_the_next():
    def main(index):
        if index == 3:
            wait_until(flag("shrunk").exists)
        world = meshcore.init()
        if index < 2:
            world = grown(world)
        if index < 3:
            strike(world, kill, 0, 1)
            world = world.shrink()
            flag("shrunk").touch()
            world = grown(world)
        return members(world, index)

    assert values(with_newcomers(2, 2, main, unawaited=[0, 1]), 0, 1) == [[2, 3]] * 2


@pytest.mark.slow
@pytest.mark.parametrize("topic", ["version of meshcore", "options of the meshes"])
def test_a_newcomer_that_differs_is_refused(topic):
    def main(index):
        if index == 2:
            if topic == "version of meshcore":
                meshcore.__version__ = "9.9"
            with pytest.raises(MismatchError, match=f"refused this process: its {topic} is"):
                meshcore.init(timeout=7 if topic.startswith("options") else None)
            return flag("refused").touch()
        world = meshcore.init()
        comm = meshcore.init_device_mesh("cpu", (2,)).comm()
        while not comm.broadcast_object(flag("refused").exists(), 0):
            assert world.grow() is world
            time.sleep(0.02)

    values(with_newcomers(2, 1, main))


#: The steps of joining, at which the newcomer fails.
STEPS = {
    "as it is admitted": (applicant, "Membership"),
    "before it finds the new store": (forming, "find_store"),
    "while the groups connect": (Succession, "_connect"),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "fault"),
    [(step, kill) for step in STEPS] + [("while the groups connect", freeze)],
)
def test_a_newcomer_that_fails_while_it_joins_harms_nobody(step, fault):
    def main(index):
        if index == 2:
            setattr(*STEPS[step], lambda *_: fault())
        world = grown(meshcore.init())
        return world.previous_ranks, members(world, index)

    assert values(with_newcomers(2, 1, main, unawaited=[2]), 2) == [((0, 1), [0, 1])] * 2


@pytest.mark.slow
def test_a_newcomer_that_has_died_in_the_lobby_costs_nothing():
    def main(index):
        if index == 2:
            flag("pid").write_text(str(os.getpid()))
        world = meshcore.init()
        await_newcomers(world)
        if index == 0:
            os.kill(pid := int(flag("pid").read_text()), 9)
            await_exit(pid)
        assert world.grow() is world

    values(with_newcomers(2, 1, main, unawaited=[2]), 2)


@pytest.mark.slow
@pytest.mark.parametrize("step", ["confirm", "find_store"])
def test_an_old_rank_dies_while_the_world_grows(step):
    """The newcomers outnumber the survivors, and apply again."""

    def main(index):
        if index == 1:
            setattr(forming, step, lambda *_: kill())
        world = meshcore.init()
        if index < 2:
            world = grown(world, 2)
            assert world.previous_ranks == (0,)
            world = grown(world, 2)
        return sorted(members(world, index))

    assert values(with_newcomers(2, 2, main, unawaited=[1]), 1) == [[0, 2, 3]] * 3


@pytest.mark.slow
def test_a_newcomer_that_cannot_connect_gives_up():
    def main(index):
        if index == 2:
            with pytest.raises(meshcore.MeshcoreError, match="nope"):
                meshcore.init()
            return flag("gave up").touch()
        world = meshcore.init()
        while not members(world, flag("gave up").exists() + 0)[0]:
            world = world.grow()
        return members(world, index)

    def env(index):
        return {"GLOO_SOCKET_IFNAME": "nope"} if index == 2 else {}

    assert values(with_newcomers(2, 1, main, env=env))[:2] == [[0, 1]] * 2


@pytest.mark.slow
def test_a_newcomer_learns_that_the_job_has_ended():
    found = with_newcomers(2, 1, lambda index: await_newcomers(meshcore.init()))
    values(found, 2)
    assert isinstance(found[2].error, LeftOutError)
    assert "The job has ended" in str(found[2].error)


@pytest.mark.slow
def test_growing_and_shrinking_leak_nothing():
    def main(index):
        def cycle():
            world = meshcore.init()
            with contextlib.suppress(LeftOutError):
                (grown(world) if index < 2 else world).shrink(exclude=[2])

        assert_no_leak(cycle)

    values(with_newcomers(2, 1, main))


@pytest.mark.parametrize(
    ("text", "kind", "message"),
    [
        (
            " tcp://127.0.0.1:{port}, ",
            CommTimeoutError,
            r"job at 127.0.0.1:\d+ within 1 s.*refused",
        ),
        ("127.0.0.1:http", LaunchError, "MESHCORE_JOIN: expected HOST:PORT"),
    ],
)
def test_a_wrong_address(monkeypatch, text, kind, message):
    monkeypatch.setenv("MESHCORE_JOIN", text.format(port=free_port()))
    with pytest.raises(kind, match=message):
        meshcore.init(timeout=1)
