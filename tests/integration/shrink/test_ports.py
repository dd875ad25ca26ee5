"""A rank's port and local socket: who can use them, and what their failures cost."""

import contextlib
import errno
import os
import socket
import threading
import time

import psutil
import pytest

import meshcore
from meshcore import CommError, UnsupportedError
from meshcore._shrink import enrolment, listener
from meshcore._shrink.local_socket import LocalSocket
from meshcore._shrink.messages import Answer, Notice, Question
from meshcore._shrink.roster import Contact
from meshcore._store.codec import decode, encode
from meshcore._store.identity import Process
from support.ranks import run
from support.shrinking import kill, meet, members, shrink_port, strike, survive, wait_until


def send(port, data):
    """Return the answer, which is empty if the listener closed the connection."""
    with socket.create_connection(("127.0.0.1", port), 20) as connection:
        connection.sendall(data)
        with connection.makefile("rb") as stream, contextlib.suppress(ConnectionResetError):
            return stream.readline()
    return b""


def test_only_a_client_with_the_secret_can_abort_a_ranks_groups():
    def main(rank):
        world = meshcore.init()
        state, port = world._state, shrink_port(world)
        secret = state.enrolment._endpoint.job.secret
        notice = encode(Question(secret, notice=Notice(0)))
        assert send(port, f"{'0' * len(secret)}\n{notice}".encode()) == listener.WRONG_SECRET
        assert send(port, b"GET / HTTP/1.1\r\n" * 9) == listener.WRONG_SECRET
        assert send(port, f"{secret}\nnot a question\n".encode()) == b""
        assert members(world, rank) == [0, 1]
        meet(world)
        assert decode(send(port, f"{secret}\n{notice}".encode()), Answer).is_current
        wait_until(lambda: state.diagnoser.client.interruption)
        with pytest.raises(CommError, match="has begun to shrink"):
            members(world, rank)
        return members(world.shrink(), rank)

    assert run(2, main) == [[0, 1]] * 2


def test_idle_connections_hold_few_descriptors_and_no_thread_and_a_shrink_works():
    def main(rank):
        world = meshcore.init()
        port = shrink_port(world)
        idle = [socket.create_connection(("127.0.0.1", port)) for _ in range(200)]
        for connection in idle[-20:]:
            connection.sendall(b"half")
        # This comes last, so the listener has accepted all of those by now.
        assert send(port, b"x" * 40) == listener.WRONG_SECRET
        links = psutil.Process().net_connections("tcp")
        accepted = [link for link in links if link.raddr and link.laddr.port == port]
        assert 0 < len(accepted) <= listener.MAX_CONNECTIONS
        assert [thread.name for thread in threading.enumerate()].count("meshcore-listener") == 1
        strike(world, kill, 0)
        return members(world.shrink(timeout=5), rank)

    assert survive(3, main, [0]) == [[1, 2]] * 2


@pytest.mark.parametrize("step", ["reserving", "listening"])
def test_a_rank_that_cannot_open_its_port_does_not_fail_a_mesh(step):
    def fail(*arguments):
        raise OSError(errno.EADDRINUSE, "Address already in use")

    class Unbindable(socket.socket):
        def bind(self, address):
            return fail() if address == ("", 0) else super().bind(address)

    def main(rank):
        if rank == 1 and step == "reserving":
            socket.socket = Unbindable
        if rank == 1 and step == "listening":
            enrolment.Listener = fail
        world = meshcore.init()
        if rank == 1:
            time.sleep(1.5)  # Meanwhile rank 0 checks whether this rank is dead.
            with pytest.raises(UnsupportedError, match=r"rank 1 .* could not open a port"):
                world.shrink()
        return members(world, rank)

    assert run(2, main) == [[0, 1]] * 2


def test_a_zombie_is_proved_dead_and_a_process_on_another_host_is_not():
    def main(rank):
        own, (reader, writer) = LocalSocket("here"), socket.socketpair()
        child = os.fork()
        if not child:
            theirs = LocalSocket("here")
            writer.send(theirs.name.encode())
            writer.recv(1)
            os._exit(0)
        name = reader.recv(100).decode()
        here, there = (Contact(Process(1, host_id=host), "", 0, name) for host in ("here", "there"))
        assert not own.is_dead(here)
        reader.send(b"!")
        wait_until(lambda: psutil.Process(child).status() == psutil.STATUS_ZOMBIE)
        return own.is_dead(here), own.is_dead(there)

    assert run(1, main) == [(True, False)]
