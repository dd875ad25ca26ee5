"""A newcomer's part in joining, from finding the job to its admission."""

import contextlib
import socket
from collections.abc import Sequence
from dataclasses import replace

from meshcore._shrink.endpoint import ADDRESS_KEY, JobAddress
from meshcore._shrink.membership import Membership
from meshcore._shrink.messages import Admission, Answer, Application, Question, Reception
from meshcore._shrink.participant import Participant
from meshcore._shrink.peers import Peers, is_gone
from meshcore._store.client import PREFIX
from meshcore._store.codec import decode
from meshcore._store.socket_store import SocketStore
from meshcore._util.deadline import Deadline
from meshcore._util.formatting import format_error, format_list
from meshcore._util.signals import reraise_from_signal_handler
from meshcore._util.sockets import is_loopback
from meshcore._util.timeouts import TIMEOUTS
from meshcore.errors import CommTimeoutError, LeftOutError, MismatchError

_QUICK_PAUSE = 0.02


class Search:
    """Follows the job. Its ranks say which roster is the latest, and its stores do if they fail."""

    def __init__(
        self, stores: Sequence[tuple[str, int]], known: JobAddress | None, seconds: float
    ) -> None:
        self._stores, self._job, self._deadline = stores, known, Deadline(seconds)
        #: Until then, the address may be an earlier job's, in a store that is used again.
        self._is_found = known is not None
        #: The ids of the rosters whose candidates have not answered.
        self._unanswered: set[str] = set()
        self._reason = "its ranks do not answer"

    def job(self) -> JobAddress:
        """Wait until there is an address to try."""
        while self._job is None:
            if not self._read_stores():
                self._back_off()
        return self._job

    def apply(self, peers: Peers, application: Application) -> Reception | None:
        """Returns None if no rank has answered. The job may then have another address."""
        job, question, all_gone = self.job(), Question("", application=application), True
        for candidate in job.roster.candidates:
            reply = peers.ask(candidate, question, TIMEOUTS.shrink_answer)
            if isinstance(reply, Answer) and reply.reception:
                self._job, self._is_found = replace(job, roster=reply.reception.roster), True
                self._deadline = Deadline(self._deadline.seconds)
                return reply.reception
            all_gone = all_gone and is_gone(reply)
        self._unanswered.add(job.roster.id)
        if not self._read_stores():
            if all_gone and self._is_found:
                raise LeftOutError("The job has ended before this process could join it.")
            self._back_off()
        return None

    def _read_stores(self) -> bool:
        """Returns whether one has an address that is new."""
        for job in filter(None, map(self._read, self._stores)):
            is_other_job = self._is_found and self._job and job.secret != self._job.secret
            if not is_other_job and job.roster.id not in self._unanswered:
                self._job = job
                return True
        return False

    def _read(self, address: tuple[str, int]) -> JobAddress | None:
        try:
            connected = socket.create_connection(address, TIMEOUTS.store_call)
            with contextlib.closing(SocketStore.over(connected)) as store:
                peer = connected.getpeername()[0]
                raw = store.with_prefix(PREFIX).get_if_set(ADDRESS_KEY)
            job = decode(raw, JobAddress) if raw else None
        except (OSError, ValueError) as error:
            reraise_from_signal_handler(error)
            self._reason = format_error(error)
            return None
        self._reason = "its ranks do not answer" if job else "the store there has no meshcore world"
        # The writer is on the first store's host, which this process has just reached.
        return replace(job, store_host=peer) if job and is_loopback(job.store_host) else job

    def _back_off(self) -> None:
        deadline = self._deadline
        places = format_list(f"{host}:{port}" for host, port in self._stores)
        job = f"the job at {places}" if places else "the job"
        if not deadline.remaining:
            raise CommTimeoutError(
                f"This process could not reach {job} within {deadline.seconds:g} s "
                f"({self._reason}).\nCheck that the job is running, that MESHCORE_JOIN names a "
                "host that is still in it, and that no firewall is in between."
            )
        deadline.log_waiting(lambda: f"to reach {job} ({self._reason})")
        deadline.back_off()


def await_admission(
    participant: Participant, search: Search, application: Application
) -> Admission | None:
    """Make the participant a rank of the grown world. With None, apply again from a new port."""
    shared, called_up = participant.shared, Deadline(0)
    shared.is_shrinking = participant.is_applicant = True
    while not (participant.must_withdraw or shared.exclusion):
        reception = search.apply(shared.peers, application)
        if reception is None:
            return None
        if reception.refusal:
            raise MismatchError(f"The job has refused this process: {reception.refusal}.")
        if admission := reception.admission:
            roster, contacts = admission.outcome.successor, list(admission.contacts)
            membership = Membership(shared, roster, admission.rank, contacts)
            membership.made_by, membership.previous_rank = admission.outcome, None
            participant.membership, participant.is_applicant = membership, False
            return admission
        # Rank 0 asks a newcomer before it admits it, and the whole job then waits for this rank.
        if participant.was_asked.wait(_QUICK_PAUSE if called_up.remaining else reception.pause):
            participant.was_asked.clear()
            called_up = Deadline(TIMEOUTS.shrink_answer)
    return None
