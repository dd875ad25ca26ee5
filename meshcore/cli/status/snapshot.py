"""One survey of a running job, as data and as text."""

import contextlib
import os
from dataclasses import dataclass
from functools import partial

from meshcore._diagnosis import wording
from meshcore._diagnosis.evidence import activity_of, gather
from meshcore._diagnosis.excuses import mark_excused, seconds_unexcused
from meshcore._diagnosis.judge import judge_hang, without_unproved_waits
from meshcore._diagnosis.status import Statuses
from meshcore._diagnosis.stragglers import MAX_ARRIVALS, Arrivals, Straggler, find_stragglers
from meshcore._diagnosis.verdict import Cause, Verdict
from meshcore._diagnosis.wait_graph import WaitGraph
from meshcore._store.liveness import Liveness
from meshcore._util.formatting import format_error, format_ranks, printable
from meshcore._watchdog.bus import Bus, Survey
from meshcore.cli import _output
from meshcore.errors import CommError, CommTimeoutError

_MAX_PLACES, _MAX_STRAGGLERS = 8, 4


@dataclass(frozen=True)
class Place:
    ranks: list[int]
    activity: str
    waits_for: list[int]


@dataclass(frozen=True)
class Snapshot:
    size: int
    hosts: int
    #: The fewest steps that a rank has finished.
    step: int
    at_fault: list[int]
    kind: str | None
    message: str | None
    places: list[Place]
    stragglers: list[Straggler]

    @property
    def has_fault(self) -> bool:
        return bool(self.kind or self.at_fault)


def take_snapshot(address: tuple[str, int]) -> Snapshot:
    statuses, arrivals = _ask(address)
    statuses = without_unproved_waits(statuses)
    verdict = judge_hang(mark_excused(statuses, seconds_unexcused(statuses), 0), 0)
    unresponsive = sorted(
        status.rank
        for status in statuses.values()
        if status.silence not in (None, Liveness.UNWATCHED) and status.expected is None
    )
    return Snapshot(
        size=len(statuses),
        hosts=len({status.process.host for status in statuses.values()} - {""}),
        step=min((s.steps for s in statuses.values() if s.steps is not None), default=0),
        at_fault=list(verdict.ranks) if verdict else unresponsive,
        kind=verdict.kind if verdict else None,
        message=wording.as_report(verdict) if verdict else None,
        places=_places(statuses, verdict),
        stragglers=find_stragglers(arrivals),
    )


def show(snapshot: Snapshot) -> str:
    job = f"{_output.counted(snapshot.size, 'rank')} on {_output.counted(snapshot.hosts, 'host')}"
    lines = [f"{job}, after step {snapshot.step:,}." if snapshot.step else f"{job}."]
    for place in snapshot.places[:_MAX_PLACES]:
        each = "each " if len(place.ranks) > 1 else ""
        waits = f", and waits for {format_ranks(place.waits_for)}" if place.waits_for else ""
        lines.append(printable(f"  {format_ranks(place.ranks)}: {each}{place.activity}{waits}."))
    if rest := [rank for place in snapshot.places[_MAX_PLACES:] for rank in place.ranks]:
        lines.append(f"  Elsewhere: {_output.counted(len(rest), 'rank')}. --json lists them.")
    lines.append(f"Held up: {snapshot.message}" if snapshot.message else "No rank is held up.")
    lines.append("Stragglers:" if snapshot.stragglers else "No straggler.")
    lines += [f"  {late}." for late in snapshot.stragglers[:_MAX_STRAGGLERS]]
    if rest := [late.rank for late in snapshot.stragglers[_MAX_STRAGGLERS:]]:
        lines.append(f"  Smaller delays: {format_ranks(rest)}.")
    return "\n".join(lines)


def _ask(address: tuple[str, int]) -> tuple[Statuses, list[Arrivals]]:
    where = "{}:{}".format(*address)
    try:
        with contextlib.closing(Bus.find(*address)) as bus:
            statuses, arrivals = _survey(bus)
    except TimeoutError:
        raise CommTimeoutError(
            f"{where} does not answer. If a job is there, the process that hosts its store "
            "(usually rank 0) is frozen or cut off."
        ) from None
    except (OSError, UnicodeError) as error:
        raise CommError(
            f"No job is at {where} ({format_error(error)}). Give its MASTER_ADDR and MASTER_PORT."
        ) from None
    if all(status.silence == Liveness.NO_ANSWER for status in statuses.values()):
        raise CommError(
            f"No watched job is at {where}. Start it with MESHCORE_WATCH=1 or meshcore run, or "
            "call meshcore.watch()."
        )
    if all(s.departure and s.departure.cause == Cause.CLOSED for s in statuses.values()):
        raise CommError(f"The job at {where} has ended.")
    return statuses, arrivals


def _survey(bus: Bus) -> tuple[Statuses, list[Arrivals]]:
    if (size := bus.job_size()) is None:
        return {}, []
    bus.subscribe()
    number = bus.post(Survey(os.urandom(8).hex(), max(MAX_ARRIVALS // size, 1)))
    assert number is not None
    return bus.collect(number, size, {}, pause=bus.show_clock)


def _places(statuses: Statuses, verdict: Verdict | None) -> list[Place]:
    """Group the ranks by activity. Ranks at fault come first, and then the largest groups."""
    waiting = [rank for rank, status in statuses.items() if status.is_waiting]
    awaited = WaitGraph(waiting, statuses).awaited
    places = []
    for alike in gather(statuses.values(), partial(activity_of, exact=False)):
        lists = {id(awaited[rank]): awaited[rank] for rank in alike.ranks if rank in awaited}
        waits_for = sorted({rank for found in lists.values() for rank in found})
        places.append(
            Place(list(alike.ranks), wording.describe_activity(alike.activity), waits_for)
        )
    at_fault = set(verdict.ranks if verdict else ())
    return sorted(places, key=lambda place: (at_fault.isdisjoint(place.ranks), -len(place.ranks)))
