"""The store's whole work for a start-up, and rank 0's, in worlds of any size.

Two real processes make a mesh of the whole world: rank 0, and one follower. They reach a real
TCPStore through a relay, which repeats each of the follower's requests for every other rank.
Rank 0 is made to come last to each round, so that it does all the deciding. The backend sends
nothing.
"""

import argparse
import contextlib
import itertools
import os
import re
import socket
import statistics
import struct
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist

import meshcore
from meshcore._comm.builtin_backends import FakeBackend
from meshcore._store import file_limit
from meshcore._store.identity import host_id
from meshcore._store.socket_store import SocketStore
from meshcore._util.processes import ForkedRanks
from meshcore.backend import Backend

FOLLOWER, RANKS_ON_A_HOST = 37, 8
VALIDATE, ADD, WAIT, PING = 0, 4, 6, 13
#: By query: how many strings a request has, or minus how many for each key, and the bytes after.
SHAPES = {0: (0, 4), 1: (2, 0), 2: (3, 0), 3: (1, 0), 4: (1, 8), 5: (-1, 0), 6: (-1, 0), 8: (1, 0)}
SHAPES |= {9: (2, 0), 10: (-1, 0), 11: (-2, 0), 13: (0, 4)}
OWN_RANK = re.compile(rb'(?<=/)%d$|(?<="rank": )%d\b' % (FOLLOWER, FOLLOWER))
OWN_HOST = re.compile(rb"(?<=/host/)\w+$|" + host_id().encode())


class Silent(FakeBackend):
    """Under another name, since the ranks of a fake world do not meet."""

    name = "silent"
    device_types = named_only_device_types = ("cpu",)


class Plugin:
    @meshcore.hookimpl
    def meshcore_backends(self) -> list[Backend]:
        return [Silent()]


def be_rank(folder: Path) -> None:
    file_limit._shortage = lambda *_: None  # The copies need no descriptors.
    meshcore.register_plugin(Plugin())
    meshcore.list_backends()
    began = time.process_time()
    meshcore.init_device_mesh("cpu", (-1,), backend="silent")
    (folder / os.environ["RANK"]).write_text(str(time.process_time() - began))
    time.sleep(3600)


@dataclass(frozen=True)
class Request:
    head: bytes
    strings: list[bytes]
    tail: bytes

    def encoded(self, strings: list[bytes]) -> bytes:
        return self.head + b"".join(struct.pack("=Q", len(s)) + s for s in strings) + self.tail

    def copies(self, ranks: list[int]) -> bytes:
        forms = [s.replace(b"%", b"%%") for s in self.strings]
        forms = [OWN_HOST.sub(b"%(host)016x", OWN_RANK.sub(b"%(rank)d", f)) for f in forms]
        if forms == self.strings:
            return self.encoded(forms) * len(ranks)
        facts = ({b"rank": rank, b"host": rank // RANKS_ON_A_HOST} for rank in ranks)
        return b"".join(self.encoded([form % own for form in forms]) for own in facts)


def requests(connection: socket.socket) -> Iterator[Request]:
    with connection.makefile("rb") as stream:
        while head := stream.read(1):
            count, rest = SHAPES[head[0]]
            if count < 0:
                head += stream.read(8)
                count *= -struct.unpack("=Q", head[1:])[0]
            strings = [stream.read(*struct.unpack("=Q", stream.read(8))) for _ in range(count)]
            yield Request(head, strings, stream.read(rest))


def pump(source: socket.socket, sink: Callable[[bytes], object]) -> None:
    while data := source.recv(2**20):
        sink(data)


class Relay:
    def __init__(self, server: Any, size: int, stack: contextlib.ExitStack) -> None:
        self.server, self.size, self.stack = server, size, stack
        self.requests = 0
        self._others = [rank for rank in range(1, size) if rank != FOLLOWER]
        self._copier = stack.enter_context(ThreadPoolExecutor(1))
        self._copies = self._dial()
        SocketStore.over(self._copies).contains("greeted")
        self._spawn(pump, self._copies, len)
        self._waits: dict[socket.socket, Request] = {}

    def listen(self, rank: int) -> int:
        listener = self.stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.stack.callback(listener.shutdown, socket.SHUT_RDWR)
        self._spawn(self._accept, listener, rank)
        return int(listener.getsockname()[1])

    def finish(self) -> None:
        """Returns once the store has served all copies."""
        for wait in self._waits.values():
            self._copy(wait)
        self._copy(Request(b"\1", [b"/served", b"1"], b""), [0]).result()
        self.server.wait(["served"])

    def _spawn(self, job: Callable[..., None], *arguments: object) -> None:
        def run() -> None:
            with contextlib.suppress(OSError):
                job(*arguments)

        threading.Thread(target=run, daemon=True).start()

    def _dial(self) -> socket.socket:
        link = self.stack.enter_context(socket.create_connection(("127.0.0.1", self.server.port)))
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return link

    def _accept(self, listener: socket.socket, rank: int) -> None:
        while True:
            client, link = self.stack.enter_context(listener.accept()[0]), self._dial()
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._spawn(pump, link, client.sendall)
            self._spawn(self._follow if rank else self._lead, client, link)

    def _lead(self, client: socket.socket, link: socket.socket) -> None:
        for request in requests(client):
            if request.head[0] == ADD and any(request.tail):
                key = request.strings[0].decode().removeprefix("/")
                while key.endswith("/count") and self.server.add(key, 0) < self.size - 1:
                    time.sleep(0.01)
            link.sendall(request.encoded(request.strings))

    def _follow(self, client: socket.socket, link: socket.socket) -> None:
        for request in requests(client):
            link.sendall(request.encoded(request.strings))
            # The copies share a connection, on which each wait is answered only if it is over.
            if wait := self._waits.pop(client, None):
                self._copy(wait)
            if request.head[0] == WAIT:
                self._waits[client] = request
            elif request.head[0] not in (VALIDATE, PING):
                self._copy(request)

    def _copy(self, request: Request, ranks: list[int] | None = None) -> Any:
        self.requests += 1
        return self._copier.submit(
            lambda: self._copies.sendall(request.copies(ranks or self._others))
        )


@dataclass(frozen=True)
class Cost:
    server: float
    rank_zero: float
    wall: float
    requests: float


def servers_seconds() -> float:
    """The processor time of the store's thread."""
    tasks = Path("/proc/self/task").iterdir()
    own = [task for task in tasks if (task / "comm").read_text().startswith("pt_tcpstore")]
    return sum(int((task / "schedstat").read_text().split()[0]) for task in own) / 1e9


def measure(size: int) -> Cost:
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    server = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        relay = Relay(server, size, stack)
        launch = {"TORCHELASTIC_RUN_ID": "none", "TORCHELASTIC_USE_AGENT_STORE": "True"}
        launch |= {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "LOCAL_RANK": "0"}
        places = [{"RANK": str(r), "MASTER_PORT": str(relay.listen(r))} for r in (0, FOLLOWER)]
        ranks = ForkedRanks(partial(be_rank, folder), [launch | p for p in places], folder, [])
        stack.callback(ranks.end)
        began, before = time.monotonic(), servers_seconds()
        while not ((folder / "0").exists() and (folder / str(FOLLOWER)).exists()):
            time.sleep(0.01)
            assert ranks.exit_codes() == [None, None], [log.read_text() for log in ranks.logs]
        relay.finish()
        wall, served = time.monotonic() - began, servers_seconds() - before
        return Cost(served, float((folder / "0").read_text()), wall, relay.requests - 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1024, 16384, 131072])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    measure(64)  # Starts the fork server.
    runs = [[astuple(measure(n)) for n in arguments.ranks] for _ in range(arguments.rounds)]
    totals = []
    for size, samples in zip(arguments.ranks, zip(*runs, strict=True), strict=True):
        cost = Cost(*map(statistics.median, zip(*samples, strict=True)))
        totals.append((size, cost.server + cost.rank_zero))
        print(
            f"{size:7,} ranks, {cost.requests:g} requests each: processor time {cost.server:.3f} s "
            f"in the store and {cost.rank_zero:.3f} s in rank 0; {cost.wall:.2f} s of wall time"
        )
    for (small, short), (large, long) in itertools.pairwise(totals):
        print(
            f"{large / small:g}x the ranks take {long / short:.1f}x the processor time, "
            f"or {10 * (long / short) / (large / small):.1f}x for ten times the ranks"
        )
