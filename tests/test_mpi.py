"""The MPI plugin, on real Open MPI and MPICH."""

import sys

import psutil
import pytest

from meshcore.testing import check_backend
from meshcore.testing._operations import OPERATIONS
from support.programs import MPICH, OPEN_MPI, execute, mpi4py_environment, need


@pytest.fixture
def under(tmp_path):
    def launch(mpiexec, ranks, source, library=None, **how):
        need(mpiexec[0])
        env = mpi4py_environment(library or mpiexec[0], tmp_path)
        return execute([*mpiexec, "-n", ranks, sys.executable, "-c", source], env=env, **how)

    return launch


@pytest.mark.parametrize("mpiexec", [OPEN_MPI[0], MPICH[0]])
def test_conformance_on_two_ranks(monkeypatch, tmp_path, mpiexec):
    """Each launch costs seconds, so the whole kit, on four ranks, is left to `make check-mpi`."""
    monkeypatch.setenv("MESHCORE_MPIEXEC", mpiexec)
    for name, value in mpi4py_environment(mpiexec, tmp_path).items():
        monkeypatch.setenv(name, value)
    checks = [*OPERATIONS, "permuted and overlapping groups", "DDP", "FSDP2", "timeouts"]
    results = check_backend("mpi", 2, only=checks)
    assert [result.failure for result in results] == [None] * len(checks)
    assert {result.status for result in results[1 : len(OPERATIONS)]} == {"native", "derived"}


def test_tensors_in_pieces_and_past_2_gib(under):
    if psutil.virtual_memory().available < 7 * 2**30:
        pytest.skip("needs 7 GiB of memory")
    under(
        OPEN_MPI,
        2,
        """
import torch, meshcore
from meshcore.testing import _operations as kit
comm = meshcore.init_device_mesh("cpu", (2,), backend="mpi").comm()
t = torch.full((2**31 + 8,), comm.rank + 1, dtype=torch.uint8)
comm.broadcast(t, 1)
assert (t[0], t[2**30], t[-1]) == (2, 2, 2)
del t

from meshcore_mpi import _transport
_transport._PIECE = 64
for name, check in kit.OPERATIONS.items():
    check(kit._Case(name, comm, torch.device("cpu"), shape=(101,), root=1))
""",
    )


def test_a_crash_ends_the_job_at_once(under):
    source = """
import time, meshcore
mesh = meshcore.init_device_mesh("cpu", (2,), backend="mpi")
assert mesh.get_rank() == 0, "the data ran out"
time.sleep(600)
"""
    assert "the data ran out" in under(MPICH, 2, source, code=1, deadline=90)


def test_a_library_that_is_not_the_launchers(under):
    source = "import meshcore_mpi; meshcore_mpi.MpiBackend().start()"
    output = under(OPEN_MPI, 2, source, library=MPICH[0], code=None)
    assert "The launcher started 2 ranks, but MPICH" in output
