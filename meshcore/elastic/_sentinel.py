"""`Sentinel`: notices a rank's death, which NCCL does only at its timeout."""

import threading
from functools import partial

from meshcore._shrink.membership import Membership
from meshcore._shrink.messages import Answer, Question
from meshcore._shrink.peers import is_gone
from meshcore._shrink.roster import Contact
from meshcore._util.threads import ThreadPool
from meshcore._util.timeouts import TIMEOUTS
from meshcore.errors import CommError


class Sentinel:
    """Each rank watches the next. One that calls `shrink` then frees all the others."""

    def __init__(self) -> None:
        self._stopped = threading.Event()
        self._threads = ThreadPool("sentinel")

    def watch(self, membership: Membership, contact: Contact) -> None:
        self._stopped.set()
        self._stopped = threading.Event()
        self._threads.submit(partial(_watch, membership, contact, self._stopped))

    def close(self) -> None:
        self._stopped.set()
        self._threads.close()


def _watch(membership: Membership, contact: Contact, stopped: threading.Event) -> None:
    if _await_death(membership, contact, stopped) and not stopped.is_set():
        message = f"{contact.process} has died or ended, so this rank's groups were aborted."
        membership.interrupt(CommError(message, ranks=[contact.rank]))


def _await_death(membership: Membership, contact: Contact, stopped: threading.Event) -> bool:
    local_socket, peers = membership.shared.endpoint.local_socket, membership.shared.peers
    if local_socket.can_check(contact):
        while not local_socket.is_dead(contact):
            if stopped.wait(TIMEOUTS.local_death):
                return False
        return True
    has_answered = False  # A firewall refuses too, but from the start.
    while True:
        reply = peers.ask(contact, Question(membership.roster.id), TIMEOUTS.shrink_probe)
        if has_answered and is_gone(reply):
            return True
        has_answered = has_answered or isinstance(reply, Answer)
        if stopped.wait(TIMEOUTS.remote_death):
            return False
