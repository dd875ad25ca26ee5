"""`Snapshots`: the snapshots that this rank holds a part of, and their copies in flight."""

import time
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

from meshcore._comm.communicator import Communicator
from meshcore._store.identity import digest
from meshcore._util.formatting import format_ranks
from meshcore._util.threads import WAIT_SLICE, ThreadPool, wait_for_future
from meshcore._util.timeouts import TIMEOUTS
from meshcore.elastic._bundles import Bundle, Memory, Size, is_own, own_id
from meshcore.elastic._capture import capture
from meshcore.elastic._links import Links
from meshcore.elastic._placement import Copy, Holdings, holders_of, plan_copies
from meshcore.elastic._tracked import Tracked
from meshcore.errors import MismatchError


@dataclass(frozen=True, order=True)
class Version:
    """Names a snapshot. It is the same on all ranks."""

    number: int
    step: int
    #: How many different bundles it has.
    bundles: int
    #: Whether no step had been made, so that calling the function afresh gives the same state.
    is_initial: bool


@dataclass
class Snapshot:
    version: Version
    bundles: dict[str, Bundle] = field(default_factory=dict)

    def sizes(self) -> dict[str, Size]:
        return _sizes(self.bundles)


class Snapshots:
    def __init__(self) -> None:
        #: The oldest first. There are two until all ranks hold their part of the newer.
        self.held: list[Snapshot] = []
        self._threads = ThreadPool("snapshots")
        #: Its result is the seconds that the copies took.
        self._copying: Future[float] | None = None

    def take(
        self, links: Links, objects: Mapping[str, Tracked], slot: int, step: int, is_initial: bool
    ) -> float:
        """Collective. Returns the seconds of this rank's own work. The copies go on afterwards."""
        self.wait()
        links.control.barrier()  # All ranks now hold the last snapshot.
        began, memory = time.monotonic(), self._drop_all_but_last()
        captured = capture(objects, slot, links.world.size, memory)
        # This raises if a call that these values come from was aborted. A rank that gets past the
        # next call therefore knows that all ranks' values are right.
        links.control.barrier()
        last = self.held[-1] if self.held else None
        others = {n: b for n, b in last.bundles.items() if is_own(n)} if last else {}
        sizes = _sizes(captured.bundles), _sizes(others)
        offer = digest(captured.outline), captured.samples, own_id(slot), *sizes
        offers = links.control.all_gather_object(offer)
        outlines, samples, owned, made, kept = zip(*offers, strict=True)
        if len(set(outlines)) > 1:
            raise _difference(links.control.all_gather_object(captured.outline))
        _require_replicas(samples)
        # A lost rank's own state is carried along, for the rank that will replace it.
        orphans = holders_of(kept).keys() - set(owned)
        holdings = [
            new | {name: size for name, size in old.items() if name in orphans}
            for new, old in zip(made, kept, strict=True)
        ]
        number = last.version.number + 1 if last else 1
        version = Version(number, step, len(holders_of(holdings)), is_initial)
        bundles = captured.bundles | {name: b for name, b in others.items() if name in orphans}
        self.held.append(Snapshot(version, bundles))
        self._start_copies(links, plan_copies(holdings, links.hosts), memory)
        return time.monotonic() - began

    def keep_only(self, version: Version | None) -> None:
        kept = [snapshot for snapshot in self.held if snapshot.version == version]
        self.held = kept or ([Snapshot(version)] if version else [])

    def repair(self, links: Links, holdings: Holdings, leaving: Collection[int] = ()) -> None:
        """Collective. Start the copies that the one snapshot lacks on this world."""
        if self.held:
            self._start_copies(links, plan_copies(holdings, links.hosts, leaving), Memory())

    @property
    def seconds_of_copies(self) -> float | None:
        """None while they are in flight."""
        copying = self._copying
        if copying is None:
            return 0
        return copying.result() if copying.done() else None

    def wait(self) -> None:
        """Raises if a copy has failed."""
        if self._copying is not None:
            while not wait_for_future(self._copying, WAIT_SLICE):
                pass
            self._copying.result()

    def abandon_copies(self) -> None:
        """Call it once their group is closed. A bundle is held only when it has arrived whole."""
        copying, self._copying = self._copying, None
        if copying is not None:
            wait_for_future(copying, TIMEOUTS.backend_close)

    def close(self) -> None:
        self.held, self._copying = [], None
        self._threads.close()

    def _drop_all_but_last(self) -> Memory:
        dropped, self.held = self.held[:-1], self.held[-1:]
        in_use = {bundle for snapshot in self.held for bundle in snapshot.bundles.values()}
        bundles = (bundle for snapshot in dropped for bundle in snapshot.bundles.values())
        return Memory(bundle.data for bundle in bundles if bundle not in in_use)

    def _start_copies(self, links: Links, copies: Sequence[Copy], memory: Memory) -> None:
        own = [copy for copy in copies if links.bulk.rank in (copy.src, copy.dst)]
        copy = partial(_copy, links.bulk, own, self.held[-1].bundles, memory)
        self._copying = self._threads.submit(copy) if own else None


def _copy(
    comm: Communicator, copies: Sequence[Copy], bundles: dict[str, Bundle], memory: Memory
) -> float:
    began, in_flight = time.monotonic(), []
    for copy in sorted(copies, key=lambda copy: copy.src == comm.rank):  # Receives come first.
        if copy.src == comm.rank:
            bundle = bundles[copy.bundle]
            works = [comm.send(part, copy.dst, async_op=True) for part in bundle.parts]
        else:
            bundle = Bundle.empty(copy.size, memory)
            works = [comm.recv(part, copy.src, async_op=True) for part in bundle.parts]
        in_flight.append((copy, bundle, works))
    for copy, bundle, works in in_flight:
        for work in filter(None, works):
            work.wait()
        bundles[copy.bundle] = bundle
    return time.monotonic() - began


def _sizes(bundles: Mapping[str, Bundle]) -> dict[str, Size]:
    return {name: bundle.size for name, bundle in bundles.items()}


def _require_replicas(samples: Sequence[Mapping[str, list[float]]]) -> None:
    """Shards of one name on different meshes count as replicas, which pipeline stages are not."""
    first: dict[str, int] = {}
    for rank, of_rank in enumerate(samples):
        for bundle, values in of_rank.items():
            other = first.setdefault(bundle, rank)
            pairs = zip(values, samples[other][bundle], strict=True)
            differing = sum(abs(one - two) > 0.01 * (one + two) for one, two in pairs)
            if 2 * differing > len(values):
                raise MismatchError(
                    f"The tracked state differs: ranks {other} and {rank} have DTensors of one "
                    "name on different meshes, with different values. They must be replicas, and "
                    "cannot be stages of a pipeline. Give both ranks the same seed.",
                    ranks=[rank],
                )


def _difference(outlines: list[list[str]]) -> MismatchError:
    sets = [set(outline) for outline in outlines]
    lines = (line for outline in outlines for line in outline)
    line = next((line for line in lines if not all(line in each for each in sets)), None)
    if line is None:
        return MismatchError("The tracked state differs: the ranks list it in different orders.")
    having = [rank for rank, each in enumerate(sets) if line in each]
    lacking = [rank for rank, each in enumerate(sets) if line not in each]
    return MismatchError(
        f"The tracked state differs: there is {line} on {format_ranks(having)}, but not on "
        f"{format_ranks(lacking)}. Mark an object that differs by rank with "
        "meshcore.elastic.own().",
        ranks=lacking if len(lacking) < len(having) else having,
    )
