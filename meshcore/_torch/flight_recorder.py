"""Reading torch's flight recorders, which hold each process's last 2,000 calls.

Read them rarely. A dump takes no lock on the table of groups, and so can crash the process if it
falls in the instant at which a group's first call is entered there.
"""

import math
import pickle
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from meshcore._torch.compat import RELEASE, uses_private_names
from meshcore._util.threads import is_own_thread

_STAGES = ("enqueued", "started", "completed")


@dataclass(frozen=True)
class Entry:
    group_name: str
    #: Tells apart groups that had one name, before and after `destroy_process_group`.
    group_serial: int
    backend: str
    operation: str
    #: Among the group's collectives, from 1. It is 0 for a send or a receive.
    number: int
    #: The rank in the group that a send or a receive is with.
    peer: int | None
    elements: int
    dtype: str
    created_ns: int
    #: On a device's stream, a call is made long before it is finished.
    finished: bool


@dataclass(frozen=True)
class Counters:
    """The numbers of a group's last calls."""

    enqueued: int
    started: int
    completed: int


@uses_private_names
def counters(backends: Iterable[str]) -> list[Counters]:
    """They change whenever a call is made or ends. This takes microseconds."""
    return [
        Counters(*(raw[f"last_{stage}_collective"] for stage in _STAGES))
        for dump in _dumps(backends, entries=False)
        for raw in dump.get("pg_status", {}).values()
    ]


@uses_private_names
def entries(backends: Iterable[str]) -> list[Entry]:
    """The oldest first. This holds the interpreter's lock for tens of milliseconds."""
    _bind_gpu_in_use()
    dumps = _dumps(backends, entries=True)
    found = [read_entry(raw) for dump in dumps for raw in dump.get("entries", ())]
    return sorted(dict.fromkeys(found), key=lambda entry: entry.created_ns)


def _bind_gpu_in_use() -> None:
    """A dump queries events, which would make a context on this thread's GPU: by default, 0."""
    if torch.cuda.is_initialized() and is_own_thread():
        runtime: Any = torch._C
        used = filter(runtime._cuda_hasPrimaryContext, range(torch.cuda.device_count()))
        if (index := next(used, None)) is not None:
            torch.cuda.set_device(index)


def read_entry(raw: dict[str, Any]) -> Entry:
    backend, _, title = raw["profiling_name"].rpartition(":")
    peer = re.search(r"(?:->|<-)(\d+)$", title)
    return Entry(
        group_name=raw["process_group"][0],
        group_serial=raw["pg_id"],
        backend=backend,
        operation=title.split(" ")[0].strip("_").removesuffix("_base"),
        number=0 if raw["is_p2p"] else raw["collective_seq_id"],
        peer=int(peer[1]) if peer else None,
        elements=sum(map(math.prod, raw["input_sizes"])),
        dtype=next(iter(raw["input_dtypes"]), "").lower(),
        created_ns=raw["time_created_ns"],
        finished=raw["retired"] or raw["state"] == "completed",
    )


def _dumps(backends: Iterable[str], *, entries: bool) -> Iterator[dict[str, Any]]:
    module: Any = torch._C._distributed_c10d
    wanted = entries, False, False  # No stacks, and finished calls too.
    if RELEASE < (2, 16):
        yield pickle.loads(module._dump_fr_trace(*wanted))
    for backend in backends:
        if RELEASE >= (2, 16):
            yield pickle.loads(module._dump_fr_trace(*wanted, backend))
        if own_dump := getattr(module, f"_dump_{backend}_trace", None):
            yield pickle.loads(own_dump(*wanted))
