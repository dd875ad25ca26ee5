"""Hydra, the mpiexec of MPICH and Intel MPI, and other launchers that use PMI."""

import socket
import struct
from collections.abc import Mapping
from dataclasses import replace

from meshcore._launch.launcher import Launch, Launcher, read_ranks


class Pmi(Launcher):
    name = "pmi"
    depth = 25

    def detect(self, env: Mapping[str, str]) -> bool:
        # srun and PALS set PMI_RANK too, but their own variables have more information.
        under_srun_or_pals = "SLURM_STEP_ID" in env or "PALS_RANKID" in env
        under_hydra = "MPI_LOCALRANKID" in env
        return self._rank_variable(env) in env and (under_hydra or not under_srun_or_pals)

    def read(self, env: Mapping[str, str]) -> Launch:
        launch = read_ranks(
            self.name,
            env,
            self._rank_variable(env),
            "PMI_SIZE" if "PMI_SIZE" in env or "WORLD_SIZE" not in env else "WORLD_SIZE",
            "MPI_LOCALRANKID",
            "MPI_LOCALNRANKS",
        )
        job_id = env.get("PMI_JOBID") or (_proxy_id(env) if launch.one_host else None)
        return replace(launch, job_id=job_id)

    @staticmethod
    def _rank_variable(env: Mapping[str, str]) -> str:
        return "PMI_ID" if "PMI_PORT" in env and "PMI_RANK" not in env else "PMI_RANK"


def _proxy_id(env: Mapping[str, str]) -> str | None:
    """Hydra sets no job id, but all ranks on a host have a socket to the same proxy process."""
    if "PMI_PORT" in env:
        return f"pmi-{env['PMI_PORT']}"
    try:
        with socket.fromfd(int(env["PMI_FD"]), socket.AF_UNIX, socket.SOCK_STREAM) as link:
            credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    except (KeyError, ValueError, OSError, AttributeError):
        return None
    return f"pmi-{struct.unpack('3i', credentials)[0]}"
