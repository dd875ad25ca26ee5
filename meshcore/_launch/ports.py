"""Derives a port that is the same for all ranks of a job, and differs between jobs."""

import zlib

#: torch's own default, for MPI launchers that give nothing to derive a port from.
CUSTOMARY_PORT = 29500

# Below torch's 29400 and 29500, and below the ports that Linux gives to outgoing connections.
_FIRST_PORT = 10000
_PORT_COUNT = 19391  # A prime, so that this many consecutive jobs get different ports.
_STEPS_APART = 101


def port_for_step(job: int, step: int) -> int:
    """The ports differ for the first 101 steps of any 191 consecutive Slurm jobs."""
    return _FIRST_PORT + (job * _STEPS_APART + step) % _PORT_COUNT


def port_for_job(job_id: str) -> int:
    return _FIRST_PORT + zlib.crc32(job_id.encode()) % _PORT_COUNT
