"""Making an MPI communicator from a group's members alone."""

import os
import shlex
import shutil
from collections.abc import Sequence

from meshcore import Backend, BackendUnavailableError, GroupSpec, Transport
from meshcore_mpi import _runtime

# Open MPI 4 and 5 refuse by default what a test on one small machine or in a container needs.
_FOR_CHECKS = (
    "OMPI_MCA_rmaps_base_oversubscribe=1",
    "PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe",
    "OMPI_ALLOW_RUN_AS_ROOT=1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1",
)


class MpiBackend(Backend):
    name = "mpi"
    device_types = ("cpu",)
    priority = 5
    survives_peer_death = False
    variables = ("MPI4PY_LIBMPI",)

    def unavailable_reason(self) -> str | None:
        if not _runtime.under_mpi_launcher():
            return "no MPI launcher started this process. Run it with mpiexec, or srun --mpi=pmix"
        return None

    def launcher_command(self, ranks: int) -> Sequence[str]:
        mpiexec = shlex.split(os.environ.get("MESHCORE_MPIEXEC", "")) or ["mpiexec"]
        if shutil.which(mpiexec[0]) is None:
            raise BackendUnavailableError(
                f"{mpiexec[0]} was not found. Install Open MPI or MPICH, or set MESHCORE_MPIEXEC."
            )
        return ["env", *_FOR_CHECKS, *mpiexec, "-n", str(ranks)]

    def start(self) -> None:
        _runtime.start()

    def exit_failing(self, code: int) -> None:
        _runtime.abort_at_exit(code)

    def connect(self, spec: GroupSpec) -> Transport:
        from meshcore_mpi._transport import MpiTransport

        world = _runtime.start().COMM_WORLD
        # meshcore's ranks are not MPI's after placement="host", or in a world made by hand.
        keys = [f"mpi_rank/{member}" for member in range(spec.size)]
        spec.store.set(keys[spec.rank], str(world.rank))
        spec.store.wait(keys, spec.timeout)
        ranks = [int(value) for value in spec.store.multi_get(keys)]
        if len(set(ranks)) < len(ranks) or max(ranks) >= world.size:
            raise BackendUnavailableError(
                f"The backend 'mpi' needs all members in one MPI job, but their MPI ranks are "
                f"{ranks}. Start them with a single mpiexec."
            )
        everyone = world.Get_group()
        members = everyone.Incl(ranks)
        try:
            return MpiTransport(world.Create_group(members))
        finally:
            members.Free()
            everyone.Free()
