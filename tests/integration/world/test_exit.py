"""How a process ends, with and without an explicit `shutdown()`."""

import gzip
import os
import signal
import sys
import time

import pytest
import torch

import meshcore
from meshcore import CommError, init_device_mesh
from meshcore._util.timeouts import TIMEOUTS
from support.programs import execute, python, python_on_two_ranks
from support.ranks import await_exit, outcomes, run

#: A timeout that no test waits out. A rank that waited for it would count as hung.
NEVER = 3600


def test_a_failing_exit_closes_the_scripts_files(tmp_path):
    source = """
import gzip, pickle, sys, meshcore
def main():
    meshcore.init_device_mesh("cpu", (1,))
    pickle.dumps(sys.exit)
    log = gzip.open("metrics.gz", "wt")
    log.write("loss 0.1")
    sys.exit("diverged")
main()
"""
    execute([sys.executable, "-E", "-c", source], cwd=tmp_path, code=1)
    assert gzip.decompress((tmp_path / "metrics.gz").read_bytes()) == b"loss 0.1"


@pytest.mark.slow
def test_a_childs_exit_and_a_caught_exit_leave_the_job_alone():
    source = """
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
mesh.comm().barrier()
if mesh.get_rank() == 1:
    try:
        mesh.comm().barrier()
    except meshcore.CommError as error:
        print(error)
"""
    # With -E the interpreters do without the suite's shortcuts.
    outputs = python_on_two_ranks(source, flags=["-E"], deadline=100)
    assert "closed its world, or ended" in outputs[1]


@pytest.mark.slow
@pytest.mark.bridge
def test_closing_at_exit_imports_nothing_of_torchs():
    """The import system is half shut down by then, and torch's compiler has failed to load."""
    source = """
import atexit, sys
atexit.register(lambda: print("new:", [m for m in set(sys.modules) - before if "torch" in m]))
import meshcore, torch.distributed.tensor
meshcore.init_device_mesh("cpu", (1,)).get_group()
before = set(sys.modules)
"""
    assert python(source).strip() == "new: []"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("leaver", "code", "in_flight"), [(0, 0, False), (0, 2, True), (1, 2, True)]
)
def test_exit_does_not_wait_for_the_other_ranks(leaver, code, in_flight, backend):
    def main(rank):
        mesh = init_device_mesh("cpu", (2,), timeout=NEVER)
        if rank != leaver:
            signal.pause()
        if in_flight:
            mesh.comm().all_reduce(torch.ones(1), async_op=True)
        sys.exit(code)

    assert outcomes(2, main, unawaited=[1 - leaver], any_code=True)[leaver].code == code


def test_the_other_ranks_finish_without_the_store(backend):
    def main(rank):
        pids = meshcore.init().communicators[0].all_gather_object(os.getpid())
        mesh = meshcore.DeviceMesh("cpu", [1, 2])
        if rank == 0:
            return None
        await_exit(pids[0])
        with pytest.raises(CommError, match=r"store is gone.*meshcore\.shutdown\(\)"):
            mesh.flatten("late", backend=meshcore.Options(share=False))
        mesh.comm().all_reduce(t := torch.ones(1))
        return t.item()

    found = outcomes(3, main)
    assert [(outcome.value, outcome.log) for outcome in found] == [(None, ""), (2, ""), (2, "")]


def test_closing_is_orderly_after_rank_0_has_finished():
    def main(rank):
        pids = meshcore.init().communicators[0].all_gather_object(os.getpid())
        mesh, t = meshcore.DeviceMesh("cpu", [1, 2]), torch.ones(1)
        if rank == 0:
            return None
        await_exit(pids[0])
        if rank == 2:
            time.sleep(0.5)  # Rank 1 is closing by now, with its call in flight.
        mesh.comm().all_reduce(t, async_op=True)
        meshcore.shutdown()
        return t.item()

    assert run(3, main) == [None, 2, 2]


def test_a_rank_0_that_has_finished_is_not_blamed_for_another_group():
    def main(rank):
        pids = meshcore.init().communicators[0].all_gather_object(os.getpid())
        mesh = meshcore.DeviceMesh("cpu", [1, 2])
        if rank:
            await_exit(pids[0])
        if rank == 1:
            mesh.comm().barrier()

    error = outcomes(3, main)[1].error
    assert isinstance(error, CommError)
    assert error.ranks == ()


@pytest.mark.slow
def test_shutdown_keeps_the_store_up_for_a_frozen_rank():
    def main(rank):
        mesh = meshcore.DeviceMesh("cpu", [1, 2])
        if rank == 0:
            return meshcore.shutdown()
        if rank == 1:
            if not os.fork():
                time.sleep(6)  # This is longer than rank 0 would stay at exit.
                os.kill(os.getppid(), signal.SIGCONT)
                os._exit(0)
            os.kill(os.getpid(), signal.SIGSTOP)
        return mesh.flatten("late", backend=meshcore.Options(share=False)).size()

    assert run(3, main) == [None, 2, 2]


def test_shutdown_does_not_wait_for_a_dead_rank():
    def main(rank):
        init_device_mesh("cpu", (2,), timeout=NEVER).comm().barrier()
        if rank == 1:
            os._exit(0)
        meshcore.shutdown()
        return "closed"

    assert outcomes(2, main)[0].value == "closed"


@pytest.mark.slow
@pytest.mark.parametrize("source", [0, 1])
def test_shutdown_lets_torchs_call_in_flight_reach_a_slower_rank(source):
    def main(rank):
        init_device_mesh("cpu", (2,))
        t = torch.tensor(float(rank))
        if rank != source:
            time.sleep(TIMEOUTS.backend_close + 1 if source else TIMEOUTS.wake_peers + 2)
        torch.distributed.broadcast(t, source, async_op=rank == source)
        meshcore.shutdown()
        return t.item()

    assert run(2, main) == [source] * 2


def test_shutdown_wakes_a_rank_that_waits_for_rank_0_in_torchs_call():
    def main(rank):
        init_device_mesh("cpu", (2,))
        if rank == 1:
            with pytest.raises(RuntimeError):
                torch.distributed.barrier()
        meshcore.shutdown()

    run(2, main)
