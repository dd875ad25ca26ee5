"""What the scheduler and the launcher call this job and this host."""

import os
from dataclasses import dataclass

#: The first that is set counts. A scheduler's number comes before torchrun's, as users know it.
_JOB_IDS = ("MESHCORE_JOB_ID", "SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "TORCHELASTIC_RUN_ID")
_RESTART_COUNTS = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")


@dataclass(frozen=True)
class JobIdentity:
    job: str | None = None
    attempt: int = 0
    #: Slurm's name for the host, which need not be its host name.
    node: str = ""

    @classmethod
    def from_environment(cls) -> "JobIdentity":
        ids = (_variable(name) for name in _JOB_IDS)
        counts = (_variable(name) for name in _RESTART_COUNTS)
        return cls(
            next((job for job in ids if job not in ("", "none")), None),  # torchrun's default.
            sum(int(count) for count in counts if count.isdecimal()),
            _variable("SLURMD_NODENAME"),
        )


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip().encode(errors="backslashreplace").decode()
