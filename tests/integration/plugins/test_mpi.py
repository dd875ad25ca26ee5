"""The MPI plugin, on real Open MPI and MPICH."""

import sys

import psutil
import pytest

from meshcore.testing import check_backend
from meshcore.testing._operations import OPERATIONS
from support.programs import MPICH, OPEN_MPI, execute, mpi4py_environment, need


@pytest.fixture
def under(tmp_path):
    def launch(mpiexec, ranks, source, library=None, flags=(), **how):
        need(mpiexec[0])
        env = mpi4py_environment(library or mpiexec[0], tmp_path)
        return execute(
            [*mpiexec, "-n", ranks, sys.executable, *flags, "-c", source], env=env, **how
        )

    return launch


@pytest.mark.slow
@pytest.mark.parametrize("mpiexec", [OPEN_MPI[0], MPICH[0]])
def test_conformance_on_two_ranks(monkeypatch, tmp_path, mpiexec):
    """Each launch costs seconds, so the whole kit, on four ranks, is left to `make check-mpi`."""
    monkeypatch.setenv("MESHCORE_MPIEXEC", mpiexec)
    for name, value in mpi4py_environment(mpiexec, tmp_path).items():
        monkeypatch.setenv(name, value)
    checks = [*OPERATIONS, "permuted and overlapping groups", "DDP", "FSDP2", "timeouts"]
    checks += ["tags", "receives from any rank", "uneven lists", "sparse tensors", "DDP with join"]
    results = check_backend("mpi", 2, only=checks)
    assert [result.failure for result in results] == [None] * len(checks)
    assert {result.status for result in results[1 : len(OPERATIONS)]} == {"native", "derived"}


@pytest.mark.slow
def test_a_tensor_past_2_gib(under):
    if psutil.virtual_memory().available < 7 * 2**30:
        pytest.skip("needs 7 GiB of memory")
    under(
        OPEN_MPI,
        2,
        """
import torch, meshcore
comm = meshcore.init_device_mesh("cpu", (2,), backend="mpi").comm()
t = torch.full((2**31 + 8,), comm.rank + 1, dtype=torch.uint8)
comm.broadcast(t, 1)
assert (t[0], t[2**30], t[-1]) == (2, 2, 2)
""",
    )


@pytest.mark.slow
def test_as_a_part_of_a_two_level_group(under):
    source = """
import meshcore, pytest
from meshcore_two_level import TwoLevelOptions
from support.two_level import check_collectives, parts_of
options = TwoLevelOptions(inner="mpi")
mesh = meshcore.init_device_mesh("cpu", (2,), backend=options)
check_collectives(mesh.comm(), "cpu", lengths=[5])
assert {backend for backend, _ in parts_of(mesh.comm()).values()} == {"mpi"}
with pytest.raises(meshcore.UnsupportedError, match="'mpi' does not survive"):
    mesh.world.shrink()
"""
    under(OPEN_MPI, 2, source)


@pytest.mark.slow
def test_a_world_on_mpi_says_at_once_that_it_cannot_shrink(under):
    source = """
import meshcore
mesh = meshcore.init_device_mesh("cpu", (2,), backend="mpi")
try:
    mesh.get_rank() or mesh.world.shrink()
except meshcore.UnsupportedError as error:
    print(error)
mesh.comm().barrier()
"""
    assert "the backend 'mpi' does not survive the death of a peer" in under(OPEN_MPI, 2, source)


@pytest.mark.slow
def test_every_form_of_every_operation(under):
    """Polled, blocking and in pieces. Rank 1 uses strided tensors, which skip the fast path."""
    source = """
import torch, meshcore, meshcore_mpi
from meshcore.testing import _operations as kit
from support.values import check_min_and_max
meshcore_mpi.MpiBackend().start()
from meshcore_mpi import _gate, _memory
_memory.PIECE, _gate.BLOCKING_FROM = 2048, 64
comm = meshcore.init_device_mesh("cpu", (3,), backend="mpi").comm()

def tensor(rank):
    values = torch.arange(float(length)) + rank
    return values.repeat_interleave(2)[::2] if comm.rank == 1 else values

for length in (101, 1027):
    for name, check in kit.OPERATIONS.items():
        check(kit._Case(name, comm, torch.device("cpu"), shape=(length,), root=1))
# On both sides of each threshold, for one member's part and for the three together.
for length in (5, 6, 15, 16, 170, 171, 512, 513, 1027):
    t, out = tensor(comm.rank), torch.empty(3, length)
    comm.all_gather(out, t)
    assert out.equal(torch.stack([tensor(0), tensor(1), tensor(2)]))
    comm.broadcast(t, 2)
    assert t.equal(tensor(2))
    comm.all_reduce(t)
    assert t.equal(3 * tensor(2))
check_min_and_max(comm)
from mpi4py import MPI
assert len(set(MPI.COMM_WORLD.allgather(comm._group.collectives))) == 1
"""
    under(OPEN_MPI, 3, source)


@pytest.mark.slow
def test_a_job_ends_cleanly_after_a_receive_from_any_rank(under):
    """The call leaves a receive from rank 1 posted in MPI, which closing must cancel."""
    source = """
import torch, torch.distributed as dist, meshcore
mesh = meshcore.init_device_mesh("cpu", (3,), backend="mpi")
t, group = torch.tensor([mesh.get_rank()]), mesh.get_group()
work = dist.irecv(t, group=group) if mesh.get_rank() == 0 else None
mesh.comm().barrier()
if work:
    work.wait()
    print(f"received {t.item()}", flush=True)
elif mesh.get_rank() == 2:
    dist.send(t, 0, group)
"""
    assert "received 2" in under(OPEN_MPI, 3, source, deadline=90)


@pytest.mark.slow
def test_a_large_collective_names_the_missing_rank(under):
    """A blocking MPI call cannot time out, so the ranks that arrive must wait in the gate."""
    source = """
import time, torch, meshcore
mesh = meshcore.init_device_mesh("cpu", (3,), backend="mpi")
comm, t, note = mesh.comm(), torch.ones(2**16), torch.zeros(1)
early = comm.recv(note, (comm.rank - 1) % 3, async_op=True)  # It must not take the gate's message.
comm.all_reduce(t)
comm.send(t[:1], (comm.rank + 1) % 3)
early.wait()
assert note.item() == 3
mesh.set_timeout(2)
if comm.rank == 2:
    time.sleep(600)
try:
    comm.all_reduce(t)
except meshcore.CommError as error:
    print(f"rank {comm.rank} blames {list(error.ranks)}", flush=True)
from mpi4py import MPI
everyone = MPI.COMM_WORLD.Get_group()
MPI.COMM_WORLD.Create_group(everyone.Excl([2])).Barrier()
"""
    output = under(OPEN_MPI, 3, source, code=None, deadline=120)
    for rank in (0, 1):
        assert f"rank {rank} blames [2]" in output


@pytest.mark.slow
def test_a_gather_past_one_piece_still_times_out_with_an_error(under):
    """Rank 1 passes the gate, if the call uses one, and then stalls."""
    source = """
import time, torch, meshcore, meshcore_mpi
meshcore_mpi.MpiBackend().start()
from meshcore_mpi import _memory
_memory.PIECE = 2**16
mesh = meshcore.init_device_mesh("cpu", (2,), backend="mpi")
mesh.comm().barrier()
mesh.set_timeout(2)
if mesh.get_rank() == 1:
    mesh.comm()._group.connection._transport._gate.run(time.sleep, [600], 600)
mesh.comm().all_gather(torch.empty(2, 2**16), torch.ones(2**16))
"""
    assert "CommTimeoutError: all_gather" in under(OPEN_MPI, 2, source, code=1, deadline=90)


@pytest.mark.slow
def test_a_member_that_freezes_inside_a_blocking_call_ends_the_job(under):
    source = """
import time, torch, meshcore
mesh = meshcore.init_device_mesh("cpu", (2,), backend="mpi")
mesh.comm().barrier()
mesh.set_timeout(2)
if mesh.get_rank() == 1:
    mesh.comm()._group.connection._transport._gate.run(time.sleep, [600], 600)
mesh.comm().all_reduce(torch.ones(2**16))
"""
    output = under(OPEN_MPI, 2, source, code=1, deadline=90)
    assert "MPI rank 0: a collective that all members had entered outlasted its timeout" in output


def test_the_deadline_applies_to_each_call_and_not_to_their_sum(under):
    source = """
import threading, time
from mpi4py import MPI
from meshcore_mpi._gate import Gate
assert threading.active_count() == 1, "importing started a thread"
gate = Gate(MPI.COMM_WORLD, threading.Event())
for _ in range(40):
    gate.run(time.sleep, [0.1], 2)
gate.close()
assert threading.active_count() == 1
print("no abort")
"""
    assert "no abort" in under(MPICH, 1, source)


def test_closing_frees_the_communicator(under):
    """MPICH has 2,048 of them."""
    source = """
from mpi4py import MPI
from meshcore_mpi._transport import MpiTransport
taken = [MPI.COMM_SELF.Dup() for _ in range(2000)]
for _ in range(100):
    transport = MpiTransport(MPI.COMM_WORLD.Dup())
    transport.close()
"""
    under(MPICH, 2, source, deadline=120)


def test_a_crash_ends_the_job_at_once(under):
    source = """
import time, meshcore
mesh = meshcore.init_device_mesh("cpu", (2,), backend="mpi")
assert mesh.get_rank() == 0, "the data ran out"
time.sleep(600)
"""
    assert "the data ran out" in under(MPICH, 2, source, code=1, deadline=90)


@pytest.mark.slow
def test_under_mpi4pys_runner_a_failing_exit_ends_the_job(under):
    source = """
import sys, time, meshcore
def main():
    mesh = meshcore.init_device_mesh("cpu", (2,), backend="mpi")
    return time.sleep(600) if mesh.get_rank() else 2
sys.exit(main())
"""
    under(OPEN_MPI, 2, source, flags=["-m", "mpi4py"], code=2, deadline=90)


def test_a_library_from_another_mpi_than_the_launcher(under):
    source = "import meshcore_mpi; meshcore_mpi.MpiBackend().start()"
    output = under(OPEN_MPI, 2, source, library=MPICH[0], code=None)
    assert "The launcher started 2 ranks, but MPICH" in output
