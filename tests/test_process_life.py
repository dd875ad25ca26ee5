"""Forks, exits, signals and restarts."""

import atexit
import os
import resource
import signal
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed import rpc
from torch.utils.data import DataLoader

import meshcore
from meshcore import ClosedError, CommError, init_device_mesh
from meshcore._torch.name_lookups import stop_name_lookups
from meshcore._util import threads
from meshcore._util.processes import plain_environments
from support.expect import SOON, works
from support.programs import finish, python, started
from support.ranks import on_ranks, outcomes, run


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


def scripts(source):
    """Two whole interpreters, which end as Python does. Returns their exit codes and output."""
    # With -E they do without the suite's shortcuts.
    command, (first, second) = [sys.executable, "-E", "-c", source], plain_environments(2)
    with started(command, env=first) as zero, started(command, env=second) as one:
        outputs = [finish(process, code=None, deadline=100) for process in (zero, one)]
    return [zero.returncode, one.returncode], outputs


def test_exits_that_are_no_failure():
    """A child's whole finalisation, and a `sys.exit` that is caught, must leave the job alone."""
    codes, outputs = scripts("""
import os, sys, time, torch, meshcore
mesh = meshcore.init_device_mesh("cpu", (2,), timeout=30)
if not (child := os.fork()):
    sys.exit(0)
assert os.waitpid(child, 0)[1] == 0
mesh.comm().barrier()
try:
    sys.exit(3)
except SystemExit:
    pass
if mesh.get_rank() == 1:
    try:
        mesh.comm().barrier()
    except meshcore.CommError as error:
        print(error)
""")
    assert codes == [0, 0], outputs
    assert "closed its world, or ended" in outputs[1]


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        ("sys.exit(main())", 2),
        ("try: sys.exit(2)\nfinally: pass", 2),
        ("sys.exit(0)", None),
        ("try: sys.exit(2)\nexcept SystemExit: pass", None),
        ("caught(); raise SystemExit(0)", None),
        ("threading.Thread(target=sys.exit, args=[2]).start()", None),
    ],
)
def test_which_exits_count_as_failures(ending, code):
    source = f"""
import atexit, contextlib, sys, threading, meshcore
from meshcore._util.exit_code import cause_of_exit
atexit.register(lambda: print(getattr(cause_of_exit(), "code", None)))
def main(): return 2
def caught():
    with contextlib.suppress(SystemExit): sys.exit(2)
{ending}
"""
    assert python(source, code=code or 0) == f"{code}\n"


def test_a_failing_exit_does_not_wait_for_the_others():
    def main(rank):
        init_device_mesh("cpu", (2,))
        time.sleep(60) if rank else sys.exit(2)

    outcome = outcomes(2, main, unawaited=[1], any_code=True)[0]
    assert outcome.code == 2
    assert outcome.took_to_exit < SOON


def test_the_stores_host_waits_for_a_silent_rank():
    def main(rank):
        mesh = meshcore.DeviceMesh("cpu", [1, 2])
        if rank == 1:
            if not os.fork():
                time.sleep(6)
                os.kill(os.getppid(), signal.SIGCONT)
                os._exit(0)
            os.kill(os.getpid(), signal.SIGSTOP)
        if rank:
            return mesh.flatten("late", backend=meshcore.Options(share=False)).size()

    assert run(3, main) == [None, 2, 2]


def test_the_stores_host_does_not_wait_for_a_dead_rank():
    def main(rank):
        init_device_mesh("cpu", (2,)).comm().barrier()
        if rank == 1:
            os._exit(0)

    assert outcomes(2, main)[0].took_to_exit < SOON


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


@pytest.mark.parametrize("kind", [TimeoutError, RuntimeError])
def test_a_signal_handlers_exception_comes_through(kind, backend):
    def main(rank):
        own = meshcore.Options(share=False)
        comms = [init_device_mesh("cpu", (2,), backend=own).comm() for _ in WAITS]
        time.sleep(60 * (rank == 0))
        for comm, wait in zip(comms, WAITS.values(), strict=True):
            interrupted(kind, lambda comm=comm, wait=wait: wait(comm))
        with pytest.raises(CommError, match=f"cut short by {kind.__name__}: from the handler"):
            comms[0].barrier()

    run(2, main, unawaited=[0])


@pytest.mark.parametrize("rank", [0, 1])
def test_a_signal_handlers_exception_ends_start_up(rank):
    def main(_):
        stop_name_lookups()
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
        meshcore.list_backends(), stop_name_lookups()
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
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


def test_closing_at_exit_on_a_python_that_starts_no_thread_then(tmp_path):
    """As 3.12.0 to 3.12.2 do."""

    def main(rank):
        def refuse(thread):
            raise RuntimeError("can't create new thread at interpreter shutdown")

        threads.RESERVED_FOR_EXIT = 16
        world = init_device_mesh("cpu", (2,)).world
        time.sleep(0.3)  # Idle threads end.
        world._state.on_close.append((tmp_path / str(rank)).touch)
        atexit.register(setattr, threading.Thread, "start", refuse)

    assert [outcome.log for outcome in outcomes(2, main)] == ["", ""]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1"]
