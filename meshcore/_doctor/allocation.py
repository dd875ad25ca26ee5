"""The pre-flight check. Every rank takes part, and every rank ends with the same findings."""

import contextlib
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any

import torch

import meshcore
from meshcore._doctor import speed
from meshcore._doctor.host import Report
from meshcore._layout import Layout
from meshcore._mesh.family import Family
from meshcore._plugins.choice import Choice
from meshcore._wording import listed, name_ranks
from meshcore._world.default import launched
from meshcore._world.verdicts import Entry, name_hosts, who_says
from meshcore._world.world import World


class Allocation:
    def __init__(self, own: Report, timeout: float) -> None:
        self._own = own
        self._timeout = timedelta(seconds=timeout)
        self._world = World._from(launched("rank"), "cpu", timeout)
        self._hosts: list[dict[str, Any]] = []
        self._checks: list[dict[str, Any]] = []

    @contextlib.contextmanager
    def examined(self) -> Iterator[None]:
        """Adds to the report. No rank leaves before rank 0 has finished the body.

        A launcher would otherwise end the job at the first exit code, before anything is printed.
        """
        with self._world:
            self._compare_hosts()
            self._own["allocation"] = {"hosts": self._hosts, "all_reduce": self._checks}
            for backend, kind in self._common_backends():
                self._check(backend, kind)
            if not self._own["problems"]:
                self._compare_speeds()
            yield
            with contextlib.suppress(meshcore.CommError):
                self._gather("finishing", None)

    def _gather(self, purpose: str, offer: object, judge: Any = lambda entries: None) -> Any:
        self._world._join()
        with self._world._peers.meet(range(self._world.size), purpose, self._timeout) as meeting:
            return meeting.conclude(offer, judge)

    def _compare_hosts(self) -> None:
        own = self._own
        usable = {row["name"]: row["device_types"] for row in own["backends"] if row["available"]}
        facts = {key: own[key] for key in ("versions", "devices", "problems", "warnings")}
        found = self._gather("comparing the hosts", {**facts, "usable": usable}, _sum_up)
        self._hosts, own["problems"], own["warnings"] = found

    def _common_backends(self) -> Iterator[tuple[str, str]]:
        for name, kinds in self._hosts[0]["usable"].items():
            if name != "local" and kinds and all(name in host["usable"] for host in self._hosts):
                yield name, kinds[0]

    def _check(self, backend: str, kind: str) -> None:
        """Over all ranks, or, for a backend that does not reach across hosts, within each host."""
        rank, scope = self._world.rank, "all ranks"
        try:
            try:
                members = range(self._world.size)
                comm = self._connect(members, backend, kind)
            except meshcore.BackendUnavailableError:
                if len(self._hosts) == 1:
                    raise
                scope = "each host's ranks"
                members = next(host["ranks"] for host in self._hosts if rank in host["ranks"])
                comm = self._connect(members, backend, kind)
            pattern = torch.arange(2**18, device=self._world._device_for(kind)) % 251
            comm.all_reduce(total := pattern + comm.rank)
            right = torch.equal(total, pattern * comm.size + sum(range(comm.size)))
            outcome = None if right else ["problems", "it gave a wrong sum"]
        except meshcore.BackendUnavailableError as error:  # A job would take the next backend.
            outcome = ["warnings", str(error)]
        except meshcore.MeshcoreError as error:
            outcome = ["problems", str(error)]
        failure = self._gather(f"checking {backend!r}", outcome, _first_failure)
        self._checks.append({"backend": backend, "device": kind, "over": scope, "ok": not failure})
        if failure:
            self._own[failure[0]].append(f"{backend!r} failed {failure[1]}")

    def _connect(self, members: Iterable[int], backend: str, kind: str) -> meshcore.Communicator:
        world, choice = self._world, Choice(backend, meshcore.Options(timeout=self._timeout))
        meshcore.get_backend(backend).start()
        family = Family(world, world._device_for(kind), choice, Layout((world.size,)))
        return family.open(family.request(tuple(members), choice, "doctor")).communicator

    def _compare_speeds(self) -> None:
        kind, leaders = self._own["devices"]["type"], [host["ranks"][0] for host in self._hosts]
        device, link = self._world._device_for(kind), None
        own = speed.gigaflops(device)
        spanning = [c for c in self._checks if c["ok"] and c["over"] == "all ranks"]
        carrier = next((c["backend"] for c in spanning if c["device"] == kind), None)
        if carrier is None:
            self._own["problems"].append(f"No backend connects all the ranks on {kind!r}.")
        # With two hosts, one link says nothing about which end is slow.
        elif len(leaders) > 2 and self._world.rank in leaders:
            link = speed.best_link(self._connect(leaders, carrier, kind), device)
        found = self._gather(
            "measuring", [own, link], lambda entries: [e["offer"] for e in entries]
        )
        for host in self._hosts:
            host["gigaflops"] = min(found[rank][0] for rank in host["ranks"])
            host["link_gb_per_s"] = found[host["ranks"][0]][1]
        for measure, doing in (("gigaflops", "computes"), ("link_gb_per_s", "sends")):
            if speeds := {host["name"]: host[measure] for host in self._hosts if host[measure]}:
                self._own["warnings"] += [
                    f"{name} {doing} {factor:.1f}x more slowly than the typical host."
                    for name, factor in speed.stragglers(speeds).items()
                ]


def _sum_up(entries: list[Entry]) -> list[Any]:
    """The hosts, the problems and the warnings."""
    hosts: dict[str, dict[str, Any]] = {}
    for entry in entries:
        facts = {key: entry["offer"][key] for key in ("versions", "devices", "usable")}
        host = hosts.setdefault(entry["host_id"], {"name": entry["host"], "ranks": [], **facts})
        host["ranks"].append(entry["rank"])
    problems, warnings = (_said_once(entries, kind) for kind in ("problems", "warnings"))
    offers = [entry["offer"] for entry in entries]
    for name in dict.fromkeys(name for offer in offers for name in offer["versions"]):
        versions = [offer["versions"].get(name, "none") for offer in offers]
        warnings += _difference(f"Versions of {name}", entries, versions)
    problems += _difference("The usable backends", entries, [listed(o["usable"]) for o in offers])
    problems += _difference("The device types", entries, [o["devices"]["type"] for o in offers])
    return [list(hosts.values()), problems, warnings]


def _said_once(entries: list[Entry], kind: str) -> list[str]:
    sayers = who_says((text, entry) for entry in entries for text in entry["offer"][kind])
    return [f"On {name_hosts(found)}: {text}" for text, found in sayers.items()]


def _difference(topic: str, entries: list[Entry], values: list[str]) -> list[str]:
    camps = who_says(zip(values, entries, strict=True))
    sides = "; ".join(f"{value} on {name_hosts(found)}" for value, found in camps.items())
    return [f"{topic} differ: {sides}."] * (len(camps) > 1)


def _first_failure(entries: list[Entry]) -> list[str] | None:
    failed = [entry for entry in entries if entry["offer"]]
    if not failed:
        return None
    kind, text = min((entry["offer"] for entry in failed), key=lambda offer: offer[0])
    return [kind, f"on {name_ranks(entry['rank'] for entry in failed)}: {text}"]
