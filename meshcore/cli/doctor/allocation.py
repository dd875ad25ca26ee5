"""Checks a whole allocation. Every rank takes part, and gets the same findings."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch

import meshcore
from meshcore._layout.layout import Layout
from meshcore._mesh.family import Family
from meshcore._plugins.choice import Choice
from meshcore._store.identity import format_hosts
from meshcore._store.proposals import Proposal, by_value, differences
from meshcore._util.formatting import format_list, format_ranks
from meshcore._world.default import launched
from meshcore._world.world import new_state, world_of
from meshcore.cli.doctor import speed
from meshcore.cli.doctor.host import Report


@dataclass
class Host:
    name: str
    ranks: list[int]
    versions: dict[str, str | None]
    devices: dict[str, Any]
    #: Each usable backend's device types.
    usable: dict[str, list[str]]


@dataclass
class Findings:
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    hosts: list[Host] = field(default_factory=list)
    #: By rank.
    gigaflops: dict[int, float] = field(default_factory=dict)
    link_gb_per_s: dict[int, float] = field(default_factory=dict)


class Allocation:
    def __init__(self, own: Report, timeout: float) -> None:
        self._own = own
        self._timeout = timedelta(seconds=timeout)
        self._world = new_state(launched("rank"), "cpu", timeout)
        self._hosts: list[Host] = []
        self._checks: list[dict[str, Any]] = []

    @contextlib.contextmanager
    def examined(self) -> Iterator[None]:
        """Add the findings to the report. No rank exits before rank 0 has left the `with` block.

        Otherwise the launcher would end the job at the first failing exit, before rank 0 printed.
        """
        with world_of(self._world):
            self._compare_hosts()
            rows = list(map(dataclasses.asdict, self._hosts))
            self._own["allocation"] = {"hosts": rows, "all_reduce": self._checks}
            for name, kinds in self._hosts[0].usable.items():
                if name != "local" and kinds and all(name in host.usable for host in self._hosts):
                    self._check(name, kinds[0])
            if not self._own["problems"]:
                self._compare_speeds(rows)
            yield
            with contextlib.suppress(meshcore.CommError):
                self._gather("finishing", Findings(), _first_failure)

    def _gather(self, purpose: str, own: Findings, combine: Any) -> Findings:
        with self._world.agreement(range(self._world.size), purpose, self._timeout) as agreement:
            return agreement.conclude(own, combine)

    def _compare_hosts(self) -> None:
        own = self._own
        usable = {row["name"]: row["device_types"] for row in own["backends"] if row["available"]}
        host = Host("", [], own["versions"], own["devices"], usable)
        offer = Findings(own["problems"], own["warnings"], [host])
        found = self._gather("comparing the hosts", offer, _merge_hosts)
        self._hosts, own["problems"], own["warnings"] = found.hosts, found.problems, found.warnings

    def _check(self, backend: str, kind: str) -> None:
        """Check an all_reduce on all ranks, or on each host if the backend cannot span hosts."""
        rank, scope, own = self._world.rank, "all ranks", Findings()
        try:
            try:
                comm = self._connect(range(self._world.size), backend, kind)
            except meshcore.BackendUnavailableError:
                if len(self._hosts) == 1:
                    raise
                scope = "each host's ranks"
                members = next(host.ranks for host in self._hosts if rank in host.ranks)
                comm = self._connect(members, backend, kind)
            pattern = torch.arange(2**18, device=self._world.device_for(kind)) % 251
            total = pattern + comm.rank
            comm.all_reduce(total)
            if not torch.equal(total, pattern * comm.size + sum(range(comm.size))):
                own.problems.append("it gave a wrong sum")
        except meshcore.BackendUnavailableError as error:  # A job would take the next backend.
            own.warnings.append(str(error))
        except meshcore.MeshcoreError as error:
            own.problems.append(str(error))
        found = self._gather(f"checking {backend!r}", own, _first_failure)
        right = not (found.problems or found.warnings)
        self._checks.append({"backend": backend, "device": kind, "over": scope, "ok": right})
        self._own["problems"] += [f"{backend!r} failed {text}" for text in found.problems]
        self._own["warnings"] += [f"{backend!r} failed {text}" for text in found.warnings]

    def _connect(self, members: Iterable[int], backend: str, kind: str) -> meshcore.Communicator:
        world, choice = self._world, Choice(backend, meshcore.Options(timeout=self._timeout))
        meshcore.get_backend(backend).start()
        family = Family(world, world.device_for(kind), choice, Layout((world.size,)))
        return family.open(family.request(tuple(members), choice, "doctor")).communicator

    def _compare_speeds(self, rows: list[dict[str, Any]]) -> None:
        kind, leaders = self._own["devices"]["type"], [host.ranks[0] for host in self._hosts]
        rank, device = self._world.rank, self._world.device_for(kind)
        own = Findings(gigaflops={rank: speed.gigaflops(device)})
        spanning = [c for c in self._checks if c["ok"] and c["over"] == "all ranks"]
        backend = next((c["backend"] for c in spanning if c["device"] == kind), None)
        if backend is None:
            self._own["problems"].append(f"No backend connects all the ranks on {kind!r}.")
        # With two hosts, one link says nothing about which end is slow.
        elif len(leaders) > 2 and rank in leaders:
            own.link_gb_per_s[rank] = speed.best_link(self._connect(leaders, backend, kind), device)
        found = self._gather("measuring", own, _all_speeds)
        for row in rows:
            row["gigaflops"] = min(found.gigaflops[rank] for rank in row["ranks"])
            row["link_gb_per_s"] = found.link_gb_per_s.get(row["ranks"][0])
        for measure, doing in (("gigaflops", "computes"), ("link_gb_per_s", "sends")):
            if speeds := {row["name"]: row[measure] for row in rows if row[measure]}:
                self._own["warnings"] += [
                    f"{name} {doing} {factor:.1f}x more slowly than the typical host."
                    for name, factor in speed.stragglers(speeds).items()
                ]


def _merge_hosts(proposals: list[Proposal[Findings]]) -> Findings:
    hosts: dict[str, Host] = {}
    for proposal in proposals:
        process, (host,) = proposal.process, proposal.offer.hosts
        named = dataclasses.replace(host, name=process.host, ranks=[])
        hosts.setdefault(process.host_id, named).ranks.append(process.rank)

    def by_host(kind: str) -> list[str]:
        claims = ((text, p.process) for p in proposals for text in getattr(p.offer, kind))
        return [f"On {format_hosts(who)}: {text}" for text, who in by_value(claims).items()]

    def differing(facts: Any) -> list[str]:
        claims = [Proposal(p.process, facts(p.offer.hosts[0]), None) for p in proposals]
        lines = []
        for topic, values in differences(claims).items():
            sides = (f"{value} on {format_hosts(who)}" for value, who in values.items())
            lines.append(f"{topic} differ: {'; '.join(sides)}.")
        return lines

    return Findings(
        by_host("problems") + differing(_essentials),
        by_host("warnings") + differing(_versions),
        list(hosts.values()),
    )


def _essentials(host: Host) -> dict[str, str]:
    return {
        "The usable backends": format_list(host.usable),
        "The device types": host.devices["type"],
    }


def _versions(host: Host) -> dict[str, str]:
    return {f"Versions of {name}": str(version) for name, version in host.versions.items()}


def _first_failure(proposals: list[Proposal[Findings]]) -> Findings:
    where = format_ranks(p.process.rank for p in proposals if p.offer.problems or p.offer.warnings)
    problems = [f"on {where}: {text}" for p in proposals for text in p.offer.problems]
    warnings = [f"on {where}: {text}" for p in proposals for text in p.offer.warnings]
    return Findings(problems[:1], [] if problems else warnings[:1])


def _all_speeds(proposals: list[Proposal[Findings]]) -> Findings:
    found = Findings()
    for proposal in proposals:
        found.gigaflops |= proposal.offer.gigaflops
        found.link_gb_per_s |= proposal.offer.link_gb_per_s
    return found
