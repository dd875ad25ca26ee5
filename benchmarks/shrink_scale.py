"""The messages of a shrink after rank 0's death, until the new world is confirmed.

Ranks are threads, each with the real code and its own listener. What follows the confirmation is
as in any start-up, which startup_scale.py measures.
"""

import argparse
import resource
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

from meshcore._shrink import forming, membership, peers
from meshcore._shrink.endpoint import Endpoint, JobAddress
from meshcore._shrink.listener import Listener
from meshcore._shrink.local_socket import LocalSocket
from meshcore._shrink.messages import Vote
from meshcore._shrink.participant import Participant
from meshcore._shrink.roster import Contact, Roster
from meshcore._shrink.voting import elect
from meshcore._store.identity import Process, RankSet, host_id
from meshcore._util.sockets import LOOPBACK
from meshcore._util.timeouts import TIMEOUTS

SECONDS = 300


def shrink(participant: Participant) -> int:
    participant.shared.is_shrinking = True
    outcome = elect(participant, Vote(participant.membership.rank, RankSet(), None, SECONDS))
    forming.confirm(participant.membership)
    return outcome.successor.size


def measure(size: int) -> tuple[list[int], float]:
    """Return the bytes of each question with its answer, and the seconds that all took."""
    listeners = [Listener(LOOPBACK, 0) for _ in range(size)]
    local_sockets = [LocalSocket(host_id()) for _ in range(size)]
    contacts = [
        Contact(Process.current(rank), LOOPBACK, listeners[rank].port, local_sockets[rank].name)
        for rank in range(size)
    ]
    roster, participants = Roster.of(contacts), []
    listeners[0].close()
    local_sockets[0].close()
    for rank in range(1, size):
        known = contacts if roster.is_candidate(rank) else []
        job = JobAddress(roster.id, roster, LOOPBACK)
        endpoint = Endpoint(contacts[rank], job, known, local_sockets[rank], SECONDS)
        participants.append(Participant(endpoint))
        listeners[rank].serve(roster.id, participants[-1].answer)
    exchange, sizes = peers._exchange, []

    def counted(address: tuple[str, int], request: bytes, seconds: float) -> bytes:
        answer = exchange(address, request, seconds)
        sizes.append(len(request) + len(answer))
        return answer

    with mock.patch.object(peers, "_exchange", counted), ThreadPoolExecutor(size) as pool:
        began = time.monotonic()
        assert set(pool.map(shrink, participants)) == {size - 1}
        seconds = time.monotonic() - began
        list(pool.map(Participant.close, participants))
    for listener, local_socket in zip(listeners, local_sockets, strict=True):
        listener.close()
        local_socket.close()
    return sizes, seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[32, 256, 2048])
    options = parser.parse_args()
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    # All of these ranks share one GIL.
    with mock.patch.object(membership, "TIMEOUTS", replace(TIMEOUTS, shrink_answer=60)):
        for size in options.ranks:
            sizes, seconds = measure(size)
            print(
                f"{size:6,} ranks: {len(sizes) / size:.1f} questions and "
                f"{sum(sizes) / size / 1024:.1f} KiB for each, in {seconds:.1f} s"
            )
