"""`MpiBackend`. Only a group's members take part in making its MPI communicator."""

import os
import sys
from collections.abc import Sequence

from meshcore import Backend, BackendUnavailableError, GroupSpec, Transport

_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMI_ID", "PMIX_RANK", "PALS_RANKID")

# By default, Open MPI 4 and 5 do not run as root, or with more ranks than cores.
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
        started_by_mpi = any(name in os.environ for name in _RANK_VARIABLES)
        # torchrun's workers inherit the variables of the one MPI rank that runs torchrun.
        if not started_by_mpi or "TORCHELASTIC_RUN_ID" in os.environ:
            return "no MPI launcher started this process. Run it with mpiexec, or srun --mpi=pmix"
        return None

    def launcher_command(self, ranks: int) -> Sequence[str]:
        import shlex
        import shutil

        mpiexec = shlex.split(os.environ.get("MESHCORE_MPIEXEC", "")) or ["mpiexec"]
        if shutil.which(mpiexec[0]) is None:
            raise BackendUnavailableError(
                f"{mpiexec[0]} was not found. Install Open MPI or MPICH, or set MESHCORE_MPIEXEC."
            )
        return ["env", *_FOR_CHECKS, *mpiexec, "-n", str(ranks)]

    def start(self) -> None:
        from meshcore_mpi import _runtime

        _runtime.start()

    def exit_failing(self, code: int) -> None:
        if "mpi4py.MPI" in sys.modules:
            from meshcore_mpi import _runtime

            _runtime.abort_at_exit(code)

    def connect(self, spec: GroupSpec) -> Transport:
        from meshcore_mpi import _runtime
        from meshcore_mpi._transport import MpiTransport

        world = _runtime.start().COMM_WORLD
        # meshcore's ranks differ from MPI's after placement="host", or in a `World` of the user's.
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
