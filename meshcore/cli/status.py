"""Show where a running job's ranks are, who waits for whom, and the stragglers.

The job must run under the watchdog. The address is its MASTER_ADDR and MASTER_PORT. Without one,
they are taken from the environment, or else from your own job on this host.

examples:
  meshcore status node-a:29500
  meshcore status --json
"""

import argparse
import contextlib
import json
from dataclasses import asdict, dataclass

from meshcore._diagnosis.job_verdict import JobVerdict, Statuses, judge_hang
from meshcore._diagnosis.job_wording import activity, describe, grouped
from meshcore._diagnosis.stragglers import Arrivals, Straggler, find_stragglers
from meshcore._diagnosis.verdict import Cause
from meshcore._diagnosis.wait_graph import WaitGraph
from meshcore._util.wording import name_error, name_ranks, printable
from meshcore._watchdog.channel import Channel, find_job, grace_for
from meshcore.cli import _output
from meshcore.cli._addresses import address, default_address
from meshcore.errors import CommError

_MOST_PLACES, _MOST_STRAGGLERS = 8, 4
# The whole job's, since one process reads them all.
_MOST_ARRIVALS = 400_000


@dataclass(frozen=True)
class Place:
    ranks: list[int]
    activity: str
    waits_for: list[int]


@dataclass(frozen=True)
class Snapshot:
    size: int
    hosts: int
    at_fault: list[int]
    kind: str | None
    message: str | None
    places: list[Place]
    stragglers: list[Straggler]


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("address", nargs="?", type=address, metavar="HOST:PORT")


def run(options: argparse.Namespace) -> int:
    snapshot = take_snapshot(options.address or default_address())
    if options.json:
        print(json.dumps(asdict(snapshot), indent=2))
    else:
        print(show(snapshot))
    return bool(snapshot.kind or snapshot.at_fault)


def take_snapshot(address: tuple[str, int]) -> Snapshot:
    statuses, arrivals = _ask(address)
    verdict = judge_hang(statuses, 0)
    unresponsive = [rank for rank, status in statuses.items() if status.silent]
    return Snapshot(
        size=len(statuses),
        hosts=len({status.process.host for status in statuses.values()} - {""}),
        at_fault=list(verdict.ranks) if verdict else unresponsive,
        kind=verdict.kind if verdict else None,
        message=describe(verdict, statuses) if verdict else None,
        places=_places(statuses, verdict),
        stragglers=find_stragglers(arrivals),
    )


def show(snapshot: Snapshot) -> str:
    lines = [
        f"{_output.counted(snapshot.size, 'rank')} on {_output.counted(snapshot.hosts, 'host')}."
    ]
    for place in snapshot.places[:_MOST_PLACES]:
        each = "each " * (len(place.ranks) > 1)
        waits = f", and waits for {name_ranks(place.waits_for)}" * bool(place.waits_for)
        lines.append(printable(f"  {name_ranks(place.ranks)}: {each}{place.activity}{waits}."))
    if rest := [rank for place in snapshot.places[_MOST_PLACES:] for rank in place.ranks]:
        lines.append(f"  Elsewhere: {_output.counted(len(rest), 'rank')}. --json lists them.")
    lines.append(f"Held up: {snapshot.message}" if snapshot.message else "No rank is held up.")
    lines.append("Stragglers:" if snapshot.stragglers else "No straggler.")
    lines += [
        f"  rank {late.rank} ({printable(late.host)}) costs {1000 * late.seconds_per_step:,.0f} ms "
        f"of each {1000 * late.step_seconds:,.0f} ms step."
        for late in snapshot.stragglers[:_MOST_STRAGGLERS]
    ]
    if rest := [late.rank for late in snapshot.stragglers[_MOST_STRAGGLERS:]]:
        lines.append(f"  Less so: {name_ranks(rest)}.")
    return "\n".join(lines)


def _ask(address: tuple[str, int]) -> tuple[Statuses, list[Arrivals]]:
    where = "{}:{}".format(*address)
    try:
        with contextlib.closing(find_job(address)) as store:
            channel = Channel(store)
            if (size := channel.get("size", int)) is None:
                raise CommError(
                    f"No watched job is at {where}. Start it with meshcore run, or call "
                    "meshcore.watch(). One that is still in init_process_group cannot answer yet."
                )
            statuses, arrivals = _survey(channel, size)
    except TimeoutError:
        raise CommError(
            f"{where} does not answer. If a job is there, the process that hosts its store, as a "
            "rule rank 0, is frozen or cut off."
        ) from None
    except (OSError, UnicodeError) as error:
        raise CommError(
            f"No job is at {where} ({name_error(error)}). Give its MASTER_ADDR and MASTER_PORT."
        ) from None
    if all(s.departure and s.departure.cause == Cause.FINISHED for s in statuses.values()):
        raise CommError(f"The job at {where} has ended.")
    return statuses, arrivals


def _survey(channel: Channel, size: int) -> tuple[Statuses, list[Arrivals]]:
    channel.put("arrivals", (channel.store.add("surveys", 1), _MOST_ARRIVALS // size))
    statuses = channel.survey(range(size), channel.show_clock, grace_for(size))
    keys = [f"arrivals/{rank}" for rank, status in statuses.items() if not status.has_ended]
    return statuses, list(filter(None, channel.get_each(keys, Arrivals)))


def _places(statuses: Statuses, verdict: JobVerdict | None) -> list[Place]:
    """Those at fault first, and then the most crowded."""
    waiting = [rank for rank, status in statuses.items() if status.is_waiting]
    awaited = WaitGraph(waiting[0], statuses, waiting).awaited if waiting else {}
    places = []
    for text, alike in grouped(statuses.values(), lambda s: activity(s, exact=False)).items():
        lists = {id(found): found for status in alike if (found := awaited.get(status.rank))}
        waits_for = sorted({rank for found in lists.values() for rank in found})
        places.append(Place(sorted(status.rank for status in alike), text, waits_for))
    at_fault = set(verdict.ranks if verdict else ())
    return sorted(places, key=lambda place: (at_fault.isdisjoint(place.ranks), -len(place.ranks)))
