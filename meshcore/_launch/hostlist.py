"""Slurm's host-list syntax."""

import re

from meshcore.errors import LaunchError

_RANGES = r"\[\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*\]"
_HOST = rf"(?:[^\[\],\s]|{_RANGES})++"
_HOST_LIST = re.compile(rf"[,\s]*({_HOST})(?:[,\s]+{_HOST})*+[,\s]*")


def first_host(hosts: str) -> str:
    """The first host of a list, found without expanding or sorting the list.

    >>> first_host("rack[2-3]-gpu[07-08,11]-ib,login")
    'rack2-gpu07-ib'
    """
    match = _HOST_LIST.fullmatch(hosts)
    if match is None:
        raise LaunchError(
            f"SLURM_STEP_NODELIST must be a host list such as 'gpu[01-04,07]', got {hosts!r}. "
            "Leave it as srun sets it."
        )
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", match[1])
