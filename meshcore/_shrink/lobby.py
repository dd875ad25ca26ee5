"""`Lobby`: the processes that wait to join, as rank 0 knows them."""

import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from meshcore._shrink.membership import Membership
from meshcore._shrink.messages import Admission, Answer, Application, Question, Reception
from meshcore._shrink.outcome import numbered
from meshcore._shrink.roster import Contact
from meshcore._util.deadline import REAL_CLOCK, Clock
from meshcore._util.timeouts import TIMEOUTS

# This counts all newcomers together. Each question takes rank 0's GIL for a moment.
_MAX_QUESTIONS_PER_SECOND = 50


@dataclass
class _Entry:
    application: Application
    last_heard: float
    #: Whether it has answered at its own port.
    is_reachable: bool = False
    refusal: str | None = None


class Lobby:
    """A newcomer repeats its application, so one that has died or frozen drops out by itself."""

    def __init__(self, clock: Clock = REAL_CLOCK) -> None:
        self._clock = clock
        self._entries: dict[Contact, _Entry] = {}
        self._lock = threading.Lock()

    @property
    def is_empty(self) -> bool:
        return not self._entries

    def receive(self, application: Application, membership: Membership) -> Reception:
        """Runs on the listener's thread. Any rank but rank 0 only says who is rank 0 now."""
        outcome = membership.outcome
        if outcome or membership.rank != 0:
            return Reception(outcome.successor if outcome else membership.roster, self._pause())
        reception = Reception(membership.roster, self._pause())
        if (rank := _rank_of(application.contact, membership)) is not None:
            self._forget([application.contact])
            return replace(reception, admission=_admission(rank, membership))
        now = self._clock.now()
        with self._lock:
            entry = self._entries.get(application.contact)
            if entry is None:
                entry = self._entries[application.contact] = _Entry(application, now)
                membership.shared.threads.submit(partial(self._probe, entry, membership))
            entry.last_heard = now
        return replace(reception, refusal=entry.refusal)

    def waiting(self, terms: Mapping[str, str], obstacle: str | None) -> list[Application]:
        """Refuse the newcomers that do not match the job's `terms`, and return the others."""
        oldest = self._clock.now() - TIMEOUTS.shrink_answer - self._pause()
        with self._lock:
            self._entries = {c: e for c, e in self._entries.items() if e.last_heard >= oldest}
            entries = list(self._entries.values())
        for entry in entries:
            entry.refusal = entry.refusal or obstacle or _difference(entry.application.terms, terms)
        return [entry.application for entry in entries if entry.is_reachable and not entry.refusal]

    def still_waiting(
        self, waiting: list[Application], membership: Membership
    ) -> list[Application]:
        """Ask them now. That also tells them to expect their admission."""
        peers, question = membership.shared.peers, Question(membership.roster.id)
        contacts = numbered(application.contact for application in waiting)
        replies = peers.ask_all(contacts, question, TIMEOUTS.shrink_probe)
        present = {i for i, r in replies.items() if isinstance(r, Answer) and r.is_applicant}
        self._forget(each.contact for index, each in enumerate(waiting) if index not in present)
        return [each for index, each in enumerate(waiting) if index in present]

    def _forget(self, contacts: Iterable[Contact]) -> None:
        with self._lock:
            for contact in contacts:
                self._entries.pop(contact, None)

    def _pause(self) -> float:
        return max(TIMEOUTS.application, len(self._entries) / _MAX_QUESTIONS_PER_SECOND)

    def _probe(self, entry: _Entry, membership: Membership) -> None:
        contact, question = entry.application.contact, Question(membership.roster.id)
        reply = membership.shared.peers.ask(contact, question, TIMEOUTS.newcomer_answer)
        if isinstance(reply, Answer):
            entry.is_reachable = True
        else:
            entry.refusal = (
                f"rank 0 cannot reach its port {contact.port}, at "
                f"{membership.shared.peers.address_of(contact)}. Check the firewalls"
            )


def _rank_of(contact: Contact, membership: Membership) -> int | None:
    newcomers = membership.made_by.newcomers if membership.made_by else ()
    return next((each.rank for each in newcomers if each == contact.renumbered(each.rank)), None)


def _admission(rank: int, membership: Membership) -> Admission | None:
    """Until the old ranks have all confirmed the world, a newcomer's vote could make a second."""
    if membership.unconfirmed:
        return None
    assert membership.made_by
    contacts = membership.contacts if membership.roster.is_candidate(rank) else []
    has_launchers_store = membership.shared.endpoint.launchers_store is not None
    return Admission(membership.made_by, rank, tuple(contacts), has_launchers_store)


def _difference(theirs: Mapping[str, str], ours: Mapping[str, str]) -> str | None:
    topic = next((topic for topic in ours if theirs.get(topic) != ours[topic]), None)
    if topic is None:
        return None
    return (
        f"its {topic} is {theirs.get(topic)!r}, and the job's is {ours[topic]!r}. Start it as the "
        "job's other ranks were started"
    )
