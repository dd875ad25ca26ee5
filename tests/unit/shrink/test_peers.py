"""What a port that refuses connections says about its rank."""

import contextlib
import socket

import pytest

from meshcore._shrink.endpoint import Endpoint, JobAddress
from meshcore._shrink.local_socket import LocalSocket
from meshcore._shrink.messages import Question
from meshcore._shrink.peers import Peers
from meshcore._shrink.roster import Contact, Roster
from meshcore._store.identity import Process
from meshcore._store.liveness import Liveness
from meshcore._util.timeouts import TIMEOUTS
from support.clock import FakeTime


@pytest.fixture
def closed_port():
    with socket.socket() as reservation:
        reservation.bind(("127.0.0.1", 0))
        yield reservation.getsockname()[1]


@pytest.fixture
def time():
    return FakeTime()


@pytest.fixture
def ask(closed_port, time):
    def ask(local_name):
        contact = Contact(Process(0, host_id="here"), "127.0.0.1", closed_port, local_name)
        job = JobAddress("secret", Roster.of([contact]), "127.0.0.1")
        endpoint = Endpoint(contact, job, [], own, 60, joined_at=0)
        return Peers(endpoint, time.clock).ask(contact, Question(job.roster.id), 20)

    with contextlib.closing(LocalSocket("here")) as own:
        yield ask


def test_a_refusal_counts_only_once_the_rank_has_had_time_to_listen(ask, time):
    assert ask("") is Liveness.NO_ANSWER
    time.sleep(TIMEOUTS.listener_start)
    assert ask("") is Liveness.REFUSED


def test_on_this_host_only_the_local_socket_decides(ask, time):
    time.sleep(TIMEOUTS.listener_start)
    with contextlib.closing(LocalSocket("here")) as theirs:
        assert ask(theirs.name) is Liveness.NO_ANSWER
    assert ask(theirs.name) is Liveness.DEAD
