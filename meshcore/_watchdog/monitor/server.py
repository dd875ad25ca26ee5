"""`Server`: the monitor's end of its ranks' sockets."""

import os
import selectors
import socket
from dataclasses import replace

from meshcore._store.identity import Process
from meshcore._watchdog import messages
from meshcore._watchdog.monitor.host import Host
from meshcore._watchdog.monitor.rank import Rank
from meshcore._watchdog.timeouts import TIMEOUTS


class Server:
    def __init__(self, listener: socket.socket, host: Host) -> None:
        self._listener, self._host = listener, host
        self._links: dict[socket.socket, Rank | None] = {}
        self._selector = selectors.DefaultSelector()
        self._process = Process.current(0)
        listener.setblocking(False)

    def run(self) -> None:
        """Serve the ranks until the last one has disconnected."""
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._serve(TIMEOUTS.first_rank)
        self._serve_links()
        # From here on, a rank that connects gets an error, and starts another monitor.
        self._listener.shutdown(socket.SHUT_RD)
        self._accept()
        self._selector.unregister(self._listener)
        self._listener.close()
        self._serve_links()
        self._host.is_closed = True
        self._host.wake()

    def _serve_links(self) -> None:
        while self._links:
            self._serve(None)

    def _serve(self, timeout: float | None) -> None:
        for key, _ in self._selector.select(timeout):
            assert isinstance(key.fileobj, socket.socket)
            if key.fileobj is self._listener:
                self._accept()
            else:
                self._receive(key.fileobj)

    def _accept(self) -> None:
        while True:
            try:
                link, _ = self._listener.accept()
            except OSError:
                return
            if messages.peer_of(link)[1] != os.geteuid():
                link.close()
                continue
            link.setblocking(False)
            self._links[link] = None
            self._selector.register(link, selectors.EVENT_READ)

    def _receive(self, link: socket.socket) -> None:
        rank = self._links[link]
        try:
            packet, descriptors, _, _ = socket.recv_fds(link, messages.MAX_PACKET_BYTES, 2)
        except ConnectionResetError:  # The rank left our messages unread. Its own follow.
            return
        if not packet:
            if rank:
                self._host.note_disconnection(rank)
            self._selector.unregister(link)
            del self._links[link]
            link.close()
        elif rank:
            self._host.handle(rank, messages.unpack(packet))
        else:
            hello = messages.unpack(packet)
            process = replace(self._process, rank=hello.rank, pid=messages.peer_of(link)[0])
            self._links[link] = rank = Rank(link, process, hello, descriptors)
            rank.send(messages.Welcome(os.getpid()))
            self._host.add(rank)
            self._host.wake()
