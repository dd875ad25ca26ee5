"""Open MPI's mpirun, releases 4 and 5."""

from collections.abc import Mapping
from dataclasses import replace

from meshcore._launch.launcher import Launch, Launcher, read_place


class OpenMpi(Launcher):
    name = "openmpi"
    depth = 30

    def detect(self, env: Mapping[str, str]) -> bool:
        return "OMPI_COMM_WORLD_RANK" in env

    def read(self, env: Mapping[str, str]) -> Launch:
        names = (f"OMPI_COMM_WORLD_{n}" for n in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
        # Release 4's job ids have only 16 bits, but it also gives each job a random key.
        job_id = env.get("OMPI_MCA_orte_precondition_transports", env.get("PMIX_NAMESPACE"))
        return replace(read_place(self.name, env, *names), job_id=job_id)
