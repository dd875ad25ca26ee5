"""After start-up: an operation that fails must name the rank at fault, and not those who wait."""

import os
import re
import signal
import sys
import threading

import pytest
import torch
import torch.distributed as dist

import meshcore
from meshcore import CommError, CommTimeoutError, MismatchError, init_device_mesh
from meshcore._world.world import state_of
from support.expect import assert_all_raise, works
from support.ranks import TIMEOUT, on_ranks, outcomes, run
from support.shrinking import freeze, kill, meet


def square(timeout=TIMEOUT):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    mesh.comm().barrier()
    mesh.set_timeout(timeout)
    return mesh


def steps(mesh):
    for _ in range(3):
        for dim in ("tp", "dp"):
            mesh.comm(dim).all_reduce(torch.ones(4))


def stall():
    threading.Event().wait()


def crash():
    raise ValueError("the data ran out")


def leave():
    raise SystemExit


FAULTS = [
    (stall, 3, CommTimeoutError, r"rank 3 \(.*\) has not made the call: it is at .* in stall"),
    (stall, 0, CommTimeoutError, "rank 0 .* has not made the call"),
    (freeze, 3, CommTimeoutError, "rank 3 .* does not answer"),
    (freeze, 0, CommError, "rank 0, its host, has died, is frozen"),
    (kill, 3, CommError, "rank 3 .* does not answer"),
    (kill, 0, CommError, "The store at .* is gone.*rank 0, its host"),
    (crash, 3, CommError, "rank 3 .* ended with ValueError: the data ran out"),
    (crash, 0, CommError, "rank 0 .* ended with ValueError: the data ran out"),
    (leave, 3, CommError, "rank 3 .* closed its world, or ended"),
    (leave, 0, CommError, "rank 0 .* closed its world, or ended"),
]
ON_SHM = [
    pytest.param(*row, marks=pytest.mark.shm, id=f"shm-{row[0].__name__}-{row[1]}")
    for row in [
        *(row for row in FAULTS if row[1] == 3 and row[0] is not kill),
        *((kill, culprit, CommError, f"rank {culprit}") for culprit in (0, 3)),
    ]
]


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "culprit", "kind", "message"), FAULTS + ON_SHM)
def test_every_rank_names_the_one_at_fault(fault, culprit, kind, message):
    def main(rank):
        mesh = square(2 if fault in (stall, freeze) else TIMEOUT)
        meet(mesh.world)
        fault() if rank == culprit else steps(mesh)

    found = outcomes(4, main, unawaited=[culprit])
    del found[culprit]
    assert_all_raise(found, kind, rf"all_reduce on dimension '[dt]p'.*{message}", (culprit,))


def test_the_timeout_is_the_meshs():
    def main(rank):
        mesh = init_device_mesh("cpu", (2, 2), timeout=4)
        stall() if rank == 3 else mesh.comm().all_reduce(torch.ones(1))

    found = outcomes(4, main, unawaited=[3])[:3]
    assert_all_raise(found, CommTimeoutError, "rank 3", (3,))
    assert any("timed out after 4 s" in str(outcome.error) for outcome in found)
    assert all(outcome.took > 3.5 for outcome in found)


@pytest.mark.slow
def test_a_rank_that_waits_inside_torch_is_not_at_fault(backend):
    def main(rank):
        mesh = square()
        mesh.set_timeout(2, "dp")
        if rank == 3:
            stall()
        dist.all_reduce(torch.ones(1), group=mesh.get_group("tp"))
        mesh.comm("dp").all_reduce(torch.ones(1))

    found = outcomes(4, main, unawaited=[2, 3])
    assert_all_raise(found[:2], CommTimeoutError, "rank 3", (3,))
    assert "Only waiting: rank 2" in str(found[0].error)


@pytest.mark.slow
def test_a_pipeline_and_a_ring():
    def main(rank):
        line = init_device_mesh("cpu", (4,), backend=meshcore.Options(share=False))
        ring = init_device_mesh("cpu", (4,))
        line.set_timeout(2)
        ring.set_timeout(2)
        if rank == 1:
            stall()
        with pytest.raises(CommTimeoutError) as caught:
            line.comm().send(torch.ones(1), 1) if rank == 0 else line.comm().recv(
                torch.ones(1), rank - 1
            )
        assert caught.value.ranks == (1,)
        for _ in range(4):
            ring.comm().sendrecv(torch.ones(1), torch.ones(1), (rank + 1) % 4, (rank - 1) % 4)

    found = outcomes(4, main, unawaited=[1])
    del found[1]
    assert_all_raise(found, CommError, "sendrecv on .*rank 1 ", (1,))


@pytest.mark.slow
@pytest.mark.parametrize("later", [0, 2])
def test_ranks_that_wait_for_each_other(later):
    def main(rank):
        meshes = [
            init_device_mesh("cpu", (2,), backend=meshcore.Options(share=False)) for _ in "ab"
        ]
        meshes[rank].set_timeout(2 + later * rank)
        meshes[rank].comm().barrier()

    assert_all_raise(outcomes(2, main), CommTimeoutError, "wait for each other", (0, 1))


@pytest.mark.slow
@pytest.mark.usefixtures("backend")
@on_ranks(3)
def test_after_a_failure_new_groups_and_a_new_world_work(rank):
    mesh = init_device_mesh("cpu", (3,), timeout=30, world=meshcore.init())
    mesh.set_timeout(1)
    if rank != 2:
        for _ in range(2):  # The second call fails at once, with the same diagnosis.
            with pytest.raises(CommTimeoutError, match="rank 2"):
                mesh.comm().barrier()
    meet(mesh.world)
    again = init_device_mesh("cpu", (3,), timeout=30)
    assert again.comm() is not mesh.comm()
    again.comm().barrier()
    meshcore.shutdown()
    assert works()


@pytest.mark.slow
@pytest.mark.parametrize("operation", ["all_reduce", "reduce_scatter", "recv"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signals_end_a_waiting_rank(operation, number, backend):
    class PreemptedError(Exception):
        pass

    def on_term(*_):
        raise PreemptedError

    def main(rank):
        signal.signal(signal.SIGTERM, on_term)
        comm = init_device_mesh("cpu", (2,)).comm()
        if rank == 0:
            stall()
        threading.Timer(0.3, os.kill, [os.getpid(), number]).start()
        t = torch.ones(2)
        arguments = {"all_reduce": [t], "reduce_scatter": [t[:1], t], "recv": [t, 0]}
        getattr(comm, operation)(*arguments[operation])

    (interrupted,) = outcomes(2, main, unawaited=[0])[1:]
    assert type(interrupted.error).__name__ == (
        "KeyboardInterrupt" if number == signal.SIGINT else "PreemptedError"
    )


def test_a_healthy_job_sends_the_store_nothing():
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    port = server.port

    def main(rank):
        store = dist.TCPStore("127.0.0.1", port)
        world = meshcore.World(store, rank, 2)
        comm = init_device_mesh("cpu", (2,), world=world).comm()
        comm.barrier()
        calls = []
        client = state_of(world).diagnoser.client
        client.call = client.start = calls.append
        keys = store.num_keys()
        for _ in range(20):
            comm.all_reduce(torch.ones(1))
        assert (calls, store.num_keys()) == ([], keys)
        comm.barrier()
        del client.call, client.start

    run(2, main)


@on_ranks(3, env=lambda rank: {"MESHCORE_CHECK": " True "})
def test_checked_collectives(rank):
    comm = init_device_mesh("cpu", (3,)).comm()
    odd = rank == 1
    ones = torch.ones
    for call, message in [
        (lambda: comm.broadcast(ones(4, dtype=torch.int32 if odd else None), 0), "dtype"),
        (lambda: comm.broadcast(ones(2 if odd else 4), 0), "shape"),
        (lambda: comm.broadcast(ones(0 if odd else 4), 0), "shape"),
        (lambda: comm.broadcast(ones(4), int(odd)), "root"),
        (lambda: comm.all_reduce(ones(4), "max" if odd else "sum"), "op"),
        (lambda: comm.barrier() if odd else comm.all_reduce(ones(4)), "operation"),
    ]:
        with pytest.raises(MismatchError, match=f"disagree on the {message},") as caught:
            call()
        assert caught.value.ranks == (1,)
    with pytest.raises(MismatchError, match="rank 1 sends 2 elements to rank 2, which expects 1"):
        comm.all_to_all(ones(3), ones(3 + odd), [1, 1, 1], [1, 1, 1 + odd])
    t = ones(2)
    for _ in range(4):
        comm.all_reduce(t, async_op=True).wait()
    assert t.tolist() == [81, 81]


def test_a_checked_collective_names_a_stalled_rank():
    def main(rank):
        mesh = square(2)
        stall() if rank == 3 else steps(mesh)

    found = outcomes(4, main, unawaited=[3], env=lambda rank: {"MESHCORE_CHECK": 1})
    assert_all_raise(found[:3], CommError, "rank 3", (3,))
    assert re.match("all_reduce on dimension 'dp'", str(found[0].error))


@pytest.mark.slow
@pytest.mark.parametrize("moves_on", [False, True])
def test_a_rank_that_a_failed_meeting_held_up_passes_the_blame_on(moves_on):
    """Ranks 1 and 2 give up on rank 3, and only then does rank 0 miss one of them."""

    def main(rank):
        world = meshcore.init()
        trio, pair, alone = (
            meshcore.DeviceMesh("cpu", ranks, world=world) for ranks in ([1, 2, 3], [0, 2], [2])
        )
        if rank == 0:
            pair.set_timeout(4)
            pair.comm().barrier()
        elif rank != 3:
            trio.set_timeout(rank)
            with pytest.raises(CommTimeoutError):
                trio.comm().barrier()
            if moves_on and rank == 2:
                alone.comm().barrier()
        stall()

    found = outcomes(4, main, unawaited=[1, 2, 3], env=lambda rank: {"MESHCORE_CHECK": 1})
    culprit = 2 if moves_on else 3
    assert_all_raise(found[:1], CommTimeoutError, f"rank {culprit} .* in stall", (culprit,))


def test_a_failure_is_a_comm_error_even_if_the_judge_cannot_be_imported():
    def main(rank):
        mesh = init_device_mesh("cpu", (2,))
        meet(mesh.world)
        if rank == 1:
            kill()
        sys.modules["meshcore._diagnosis.wording"] = None  # As when its file cannot be opened.
        mesh.comm().barrier()

    assert_all_raise(outcomes(2, main, unawaited=[1])[:1], CommError, "barrier on .* failed", ())
