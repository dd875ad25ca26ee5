"""Forks, signals and restarts."""

import os
import resource
import signal
import threading

import pytest
import torch
import torch.distributed as dist
from torch.distributed import rpc
from torch.utils.data import DataLoader

import meshcore
from meshcore import ClosedError, CommError, init_device_mesh
from support.expect import works
from support.ranks import on_ranks, outcomes, run
from support.watched import eventually


def loader(job, **how):
    return DataLoader([0], num_workers=1, collate_fn=job, multiprocessing_context="fork", **how)


def refused(*calls):
    for call in calls:
        with pytest.raises(ClosedError, match=f"process {os.getppid()}, of which .* a fork"):
            call()
    return len(calls)


@pytest.mark.bridge
def test_a_forked_worker_is_refused_and_harms_nobody(backend):
    def main(rank):
        mesh = init_device_mesh("cpu", (2,))
        comm, t = mesh.comm(), torch.ones(1)
        comm.all_reduce(t)
        calls = [
            lambda: comm.all_reduce(torch.full((1,), 100.0)),
            lambda: comm.send(t, 1, async_op=True),
            lambda: mesh.comm(),
            lambda: init_device_mesh("cpu", (2,)),
            meshcore.init,
        ]
        for end in (meshcore.shutdown, dist.destroy_process_group) * (rank == 0):
            assert list(loader(lambda _, end=end: (refused(*calls), end())[0])) == [len(calls)]
        comm.all_reduce(t)
        return t.item(), works()

    assert run(2, main) == [(4, True)] * 2


@pytest.mark.shm
@on_ranks(2)
def test_a_forked_worker_is_refused_on_a_group_that_torch_made(rank):
    meshcore.register_with_torch()
    dist.init_process_group("shm")
    assert list(loader(lambda _: refused(lambda: dist.all_reduce(torch.ones(1))))) == [1]
    dist.all_reduce(t := torch.ones(1))
    assert t.item() == 2


@on_ranks(2)
def test_a_new_world_while_a_worker_lives_on(rank):
    assert works()
    persistent = loader(len, persistent_workers=True)
    assert list(persistent) == [1]
    for _ in range(2):
        meshcore.shutdown()
        assert works()
    assert list(persistent) == [1]


@pytest.mark.bridge
@on_ranks(2, env=lambda rank: {"GLOO_SOCKET_IFNAME": "lo", "TP_SOCKET_IFNAME": "lo"})
def test_rpc_shares_the_port(rank):
    assert works()
    options = rpc.TensorPipeRpcBackendOptions(num_worker_threads=1, _transports=["uv"])
    rpc.init_rpc(f"worker{rank}", rank=rank, world_size=2, rpc_backend_options=options)
    assert rpc.rpc_sync(f"worker{1 - rank}", max, (2, 3)) == 3
    meshcore.shutdown()  # RPC keeps the server up, on which the next world must start.
    assert works()
    rpc.shutdown()


WAITS = {
    "all_reduce": lambda comm: comm.all_reduce(torch.ones(2)),
    "strided": lambda comm: comm.all_reduce(torch.ones(2, 2)[:, 0]),
    "work": lambda comm: comm.barrier(async_op=True).wait(),
    "recv": lambda comm: comm.recv(torch.ones(2), 0),
    "mesh": lambda comm: init_device_mesh("cpu", (2, 1)),
}


def interrupted(kind, call):
    own = kind("from the handler")

    def handler(number, frame):
        if kind is RuntimeError:
            del frame
        else:
            signal.signal(number, signal.SIG_DFL)
        raise own

    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.3)
    with pytest.raises(kind) as caught:
        call()
    assert caught.value is own


@pytest.mark.slow
@pytest.mark.parametrize("kind", [TimeoutError, RuntimeError])
def test_a_signal_handlers_exception_comes_through(kind, backend):
    def main(rank):
        own = meshcore.Options(share=False)
        comms = [init_device_mesh("cpu", (2,), backend=own).comm() for _ in WAITS]
        if rank == 0:
            signal.pause()
        for comm, wait in zip(comms, WAITS.values(), strict=True):
            interrupted(kind, lambda comm=comm, wait=wait: wait(comm))
        with pytest.raises(CommError, match=f"cut short by {kind.__name__}: from the handler"):
            comms[0].barrier()

    run(2, main, unawaited=[0])


@pytest.mark.parametrize("rank", [0, 1])
def test_a_signal_handlers_exception_ends_start_up(rank):
    def main(_):
        for kind in (TimeoutError, RuntimeError):
            interrupted(kind, meshcore.init)

    run(2, main, started=1, env=lambda _: {"RANK": rank})


def test_processes_with_no_launcher_can_say_their_place():
    def alone(rank):
        return meshcore.init().size

    def together(rank):
        with pytest.raises(meshcore.MeshError, match="both rank and world_size"):
            meshcore.init(rank=rank)
        assert meshcore.init(rank=1 - rank, world_size=2).rank == 1 - rank
        with pytest.raises(meshcore.MeshError, match="another rank or world_size"):
            meshcore.init(rank=rank, world_size=2)
        return works()

    unset = dict.fromkeys(["RANK", "WORLD_SIZE", "LOCAL_RANK", "MESHCORE_LAUNCHER"])
    for outcome in outcomes(2, alone, env=lambda _: unset):
        assert outcome.value == 1
        assert "RANK and WORLD_SIZE are not" in outcome.log
        assert "meshcore.init(rank=, world_size=)" in outcome.log
    assert run(2, together, env=lambda _: unset) == [True, True]


def test_with_no_descriptors_left():
    def main(rank):
        meshcore.list_backends(), resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        try:
            meshcore.init()
        except meshcore.LaunchError as error:
            print(error, flush=True)
        os._exit(0)

    for outcome in outcomes(2, main):
        assert "raise that with ulimit -n" in outcome.log


@pytest.mark.usefixtures("backend")
@on_ranks(2)
def test_a_closed_world_leaves_no_thread(rank):
    before = threading.enumerate()
    mesh = init_device_mesh("cpu", (2,))
    comm = mesh.comm()
    comm.sendrecv(torch.ones(1), torch.ones(1), 1 - rank, 1 - rank, async_op=True).wait()
    dist.all_reduce(torch.ones(1), group=mesh.get_group(), async_op=True).get_future().wait()
    assert threading.enumerate() != before
    meshcore.shutdown()
    assert threading.enumerate() == before


@on_ranks(2)
def test_an_idle_gloo_mesh_has_two_threads(rank):
    before = threading.enumerate()
    mesh = init_device_mesh("cpu", (2, 1))
    mesh.flatten("all").comm().barrier()
    eventually(lambda: len(threading.enumerate()) <= len(before) + 2)
