"""Real programs: running them with a deadline, and skipping where they are missing."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from meshcore._util.processes import plain_environments

ROOT = Path(__file__).parents[2]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
OPEN_MPI = ["mpiexec.openmpi", "--allow-run-as-root", "--oversubscribe"]
MPICH = ["mpiexec.mpich"]


def blocks(page, language):
    """The programs on a page of the manual."""
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def mpi4py_environment(mpiexec, folder):
    """Makes mpi4py load that launcher's library. Debian's MPICH lacks the name that wheels use."""
    need(mpiexec)
    if mpiexec == OPEN_MPI[0]:
        return {"MPI4PY_LIBMPI": "libmpi.so.40"}
    (folder / "libmpi.so.12").symlink_to(next(Path("/usr/lib").glob("*/libmpich.so.12")))
    return {"MPI4PY_LIBMPI": "libmpi.so.12", "LD_LIBRARY_PATH": str(folder)}


def unavailable(reason):
    """CI installs everything, so there a skip would hide a fault."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def need(*programs, root=False):
    if missing := [program for program in programs if not shutil.which(program)]:
        unavailable(f"needs {', '.join(missing)}")
    if root and os.geteuid() != 0:
        unavailable("needs root")


@contextlib.contextmanager
def started(command, *, env=None, cwd=None, output=subprocess.PIPE):
    """A process that is killed on the way out, with all its descendants."""
    process = subprocess.Popen(
        list(map(str, command)),
        env={**os.environ, "OMP_NUM_THREADS": "1", **{k: str(v) for k, v in (env or {}).items()}},
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=subprocess.STDOUT,
        text=True,
        process_group=0,  # A session of its own would also get a share of the cores of its own.
    )
    with process:
        try:
            yield process
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for child in psutil.Process(process.pid).children(recursive=True):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        child.kill()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def finish(process, *, code=0, deadline=200):
    output, _ = process.communicate(timeout=deadline)
    assert code is None or process.returncode == code, output
    return output


def execute(command, *, code=0, deadline=200, **how):
    with started(command, **how) as process:
        return finish(process, code=code, deadline=deadline)


def python(source, **how):
    return execute([sys.executable, "-c", source], **how)


def python_on_two_ranks(source, *, flags=(), deadline=200):
    """Two whole interpreters, which end as Python does. Both must succeed. Returns their output."""
    command, (first, second) = [sys.executable, *flags, "-c", source], plain_environments(2)
    with started(command, env=first) as zero, started(command, env=second) as one:
        outputs = [finish(process, code=None, deadline=deadline) for process in (zero, one)]
    assert [zero.returncode, one.returncode] == [0, 0], "\n".join(outputs)
    return outputs
