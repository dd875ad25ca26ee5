"""The stores' work for a shrink that rank 0's death has caused, until the new world is confirmed.

Ranks are threads, each with the real code, its own listener and its own connections to real
TCPStores. What follows the confirmation is as in any start-up, which startup_scale.py measures.
"""

import argparse
import resource
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from unittest import mock

from meshcore._control.identity import Process, RankSet
from meshcore._shrink import forming, membership
from meshcore._shrink.listener import Listener
from meshcore._shrink.participant import Participant
from meshcore._shrink.roster import Roster
from meshcore._shrink.tally import Vote
from meshcore._shrink.voting import elect
from meshcore._torch.store_socket import StoreSocket

SECONDS = 300


@dataclass
class Traffic:
    requests: int = 0
    nbytes: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)

    def add(self, requests: int, data: bytes) -> None:
        with self.lock:
            self.requests += requests
            self.nbytes += len(data)


def shrink(participant: Participant) -> int:
    participant.shrinking = True
    outcome = elect(participant, Vote(participant.membership.rank, RankSet(), 1, SECONDS))
    forming.confirm(participant.membership, outcome)
    return outcome.successor.size


def measure(size: int) -> Traffic:
    listeners = [Listener(None, Process.current(rank), one_host=True) for rank in range(size)]
    contacts = [listener.contact for listener in listeners]
    roster, traffic = Roster.of(contacts), Traffic()
    dead, *ranks = (
        Participant(listener, roster, contacts if roster.is_candidate(rank) else [], SECONDS)
        for rank, listener in enumerate(listeners)
    )
    dead.close()
    send, read = StoreSocket._send, StoreSocket._read

    def counted_send(store: StoreSocket, request: bytes) -> None:
        traffic.add(1, request)
        send(store, request)

    def counted_read(store: StoreSocket, count: int) -> bytes:
        traffic.add(0, data := read(store, count))
        return data

    counting = mock.patch.multiple(StoreSocket, _send=counted_send, _read=counted_read)
    with counting, ThreadPoolExecutor(size) as pool:
        assert set(pool.map(shrink, ranks)) == {size - 1}
        list(pool.map(Participant.close, ranks))
    return traffic


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[32, 256, 2048])
    sizes = parser.parse_args().ranks
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    membership._PATIENCE = 60  # All of these ranks share one interpreter's lock.
    for size in sizes:
        traffic = measure(size)
        print(
            f"{size:6,} ranks: {traffic.requests / size:.1f} requests and "
            f"{traffic.nbytes / size / 1024:.1f} KiB for each"
        )
