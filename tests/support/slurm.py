"""A real two-node Slurm cluster, on hosts made of namespaces."""

import contextlib
import os
import time

from support.hosts import two_hosts
from support.programs import execute, need, started

_CONFIGURATION = """\
ClusterName=test
SlurmctldHost=node-a
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
ReturnToService=2
NodeName=node-a,node-b CPUs=8
PartitionName=all Nodes=ALL Default=YES State=UP
"""


@contextlib.contextmanager
def cluster(folder):
    """Yields what to put before `srun` or `sbatch`."""
    need("munged", "slurmctld", "slurmd", "srun", "sbatch", root=True)
    (folder / "slurm.conf").write_text(_CONFIGURATION.format(folder=folder))
    (folder / "munge.key").write_bytes(os.urandom(64))
    (folder / "munge.key").chmod(0o600)
    configured = ["env", f"SLURM_CONF={folder}/slurm.conf"]
    munge = ["munged", "--foreground", "--force"]
    munge += [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
    with contextlib.ExitStack() as stack:
        a, b = stack.enter_context(two_hosts(folder, own_name="real"))
        log = stack.enter_context((folder / "daemons.log").open("w"))
        stack.enter_context(started([*munge, f"--socket={folder}/munge.socket"], output=log))
        _await(lambda: (folder / "munge.socket").exists(), folder)
        for host, daemon in ((a, "slurmctld"), (a, "slurmd"), (b, "slurmd")):
            stack.enter_context(started([*host.prefix, *configured, daemon, "-D"], output=log))
        prefix = [*a.prefix, *configured]
        _await(lambda: execute([*prefix, "sinfo", "-hNo", "%t"], code=None) == "idle\n" * 2, folder)
        yield prefix


def _await(condition, folder):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, (folder / "daemons.log").read_text()
        time.sleep(0.2)
