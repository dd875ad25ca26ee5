"""Adds rank 0's address to what MPI's launchers tell a process."""

from collections.abc import Mapping

from meshcore import Launch, Launcher, LaunchError


class MasterByMpi(Launcher):
    """Detects no launch of its own, and only implements `find_master`."""

    name = "mpi"

    def detect(self, env: Mapping[str, str]) -> bool:
        return False

    def read(self, env: Mapping[str, str]) -> Launch:
        raise LaunchError("For an MPI job, set MESHCORE_LAUNCHER to 'openmpi', 'pmi' or 'pals'.")

    def find_master(self, launch: Launch) -> tuple[str, int] | None:
        if launch.launcher not in ("openmpi", "pmi", "mvapich", "pals", "jsrun", "pmix"):
            return None
        from meshcore_mpi._master import find_master

        return find_master()
