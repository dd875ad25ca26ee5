"""MPI launchers that set their own variables for the rank and the world size."""

from collections.abc import Mapping
from dataclasses import replace

from meshcore._launch.launcher import Launch, Launcher, read_ranks
from meshcore.errors import LaunchError


class OpenMpi(Launcher):
    """Open MPI's mpirun, releases 4 and 5."""

    name = "openmpi"
    depth = 30

    def detect(self, env: Mapping[str, str]) -> bool:
        return "OMPI_COMM_WORLD_RANK" in env

    def read(self, env: Mapping[str, str]) -> Launch:
        # Release 4's job ids have only 16 bits, but it also gives each job a random key.
        job_id = env.get("OMPI_MCA_orte_precondition_transports", env.get("PMIX_NAMESPACE"))
        return replace(_read_prefixed(self.name, env, "OMPI_COMM_WORLD"), job_id=job_id)


class Mvapich(Launcher):
    """MVAPICH's mpirun_rsh."""

    name = "mvapich"
    depth = 22

    def detect(self, env: Mapping[str, str]) -> bool:
        return "MV2_COMM_WORLD_RANK" in env

    def read(self, env: Mapping[str, str]) -> Launch:
        return replace(
            _read_prefixed(self.name, env, "MV2_COMM_WORLD"), job_id=env.get("MPIRUN_ID")
        )


class Pals(Launcher):
    """HPE Cray's Parallel Application Launch Service."""

    name = "pals"
    depth = 20

    def detect(self, env: Mapping[str, str]) -> bool:
        return "PALS_RANKID" in env

    def read(self, env: Mapping[str, str]) -> Launch:
        # PALS has no variable of its own for the size, so without PMI's the user must give it.
        size = "PMI_SIZE" if "PMI_SIZE" in env else "WORLD_SIZE"
        launch = read_ranks(
            self.name, env, "PALS_RANKID", size, "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"
        )
        return replace(launch, job_id=env.get("PALS_APID"))


class Jsrun(Launcher):
    """IBM's Job Step Manager."""

    name = "jsrun"
    depth = 15

    def detect(self, env: Mapping[str, str]) -> bool:
        return "JSM_NAMESPACE_RANK" in env

    def read(self, env: Mapping[str, str]) -> Launch:
        launch = _read_prefixed(self.name, env, "JSM_NAMESPACE")
        return replace(launch, job_id=env.get("PMIX_NAMESPACE"))


class Pmix(Launcher):
    """Any other launcher that uses PMIx, which has no variable for the size."""

    name = "pmix"
    depth = 5

    def detect(self, env: Mapping[str, str]) -> bool:
        return "PMIX_RANK" in env

    def read(self, env: Mapping[str, str]) -> Launch:
        if "WORLD_SIZE" not in env:
            raise LaunchError(
                "PMIX_RANK is set, but the launcher does not say how many ranks it started. Set "
                "WORLD_SIZE on every rank, or MESHCORE_LAUNCHER=none to run as a single rank."
            )
        names = ("PMIX_RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        return replace(read_ranks(self.name, env, *names), job_id=env.get("PMIX_NAMESPACE"))


def _read_prefixed(launcher: str, env: Mapping[str, str], prefix: str) -> Launch:
    names = (f"{prefix}_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
    return read_ranks(launcher, env, *names)
