"""`Mailbox`: tags and receives from any member, over a transport's one stream for each pair.

A peer's stream is read only while a posted receive could match a message from that peer. The
reader gives each message to the first matching receive, or buffers it if none matches. A caller
that waits does the reading itself if it can, and otherwise a thread for that peer does.
"""

import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from meshcore._transports.framing import Framing
from meshcore._util.background import Background
from meshcore._util.job import Job

#: Internal tags. Users' tags are never negative.
COLLECTIVE, MONITORED_BARRIER = -1, -2
#: The timeout of a message that no caller waits for yet. It is near `socket.settimeout`'s limit.
UNLIMITED = 2e6


class Receive(Job):
    """A posted receive. For one from any member, `src` is None until a message matches."""

    __slots__ = ("data", "exact", "finish", "src", "tag")

    def __init__(
        self,
        data: Tensor,
        src: int | None,
        tag: int,
        exact: bool = True,
        finish: Callable[[], None] | None = None,
    ) -> None:
        """Unless `exact` is set, a shorter message fills the start of `data`, as on Gloo."""
        Job.__init__(self)
        self.data, self.src, self.tag, self.exact, self.finish = data, src, tag, exact, finish


@dataclass(slots=True)
class _Peer:
    reader: Background
    #: How many posted receives name this peer.
    wanted: int = 0
    being_read: bool = False
    #: Why this peer's stream can no longer be read.
    error: BaseException | None = None


class Mailbox:
    def __init__(
        self,
        framing: Framing,
        peers: list[int],
        bind_thread: Callable[[], None],
        wrong_size: Callable[[int, int, int], Exception],
    ) -> None:
        """`wrong_size` makes an error from a sender, the bytes sent and the bytes expected."""
        self._framing, self._others = framing, peers
        self._bind_thread, self._wrong_size = bind_thread, wrong_size
        self._lock = threading.Lock()
        self._peers: dict[int, _Peer] = {}
        #: By tag and in order: unmatched receives, and unmatched messages with their senders.
        self._posted: dict[int, list[Receive]] = {}
        self._early: dict[int, list[tuple[int, Tensor]]] = {}
        self._wanted_from_any = 0
        self._stopped = False

    def post(self, receive: Receive, in_background: bool) -> Receive:
        """Unless `in_background` is set, the caller must `wait` at once."""
        sources = self._others if receive.src is None else (receive.src,)
        with self._lock:
            peers = [self._peers.get(src) or self._add_peer(src) for src in sources]
            early = self._take_early(receive) if receive.tag in self._early else None
            error = self._why_unreadable(peers) if early is None else None
            if early is None and error is None:
                self._posted.setdefault(receive.tag, []).append(receive)
                self._count(receive, 1)
        if early is not None:
            self._fill(receive, early)
        elif error:
            receive.end(error)
        elif receive.src is None or in_background:
            for peer in peers:
                peer.reader.request()
        return receive

    def wait(self, receive: Receive, deadline: float) -> None:
        src = receive.src
        if src is None and not receive.ended:
            for reader in self.readers():
                reader.wake()
        elif src is not None and not receive.ended and self._claim(self._peers[src]):
            peer = self._peers[src]
            peer.reader.caller_ran = True
            try:
                while not receive.ended:
                    self._read_one(src, deadline)
            finally:
                peer.being_read = False
                if self._is_wanted(peer):
                    peer.reader.wake()
        receive.wait(deadline - time.monotonic())

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
        for src, peer in self._peers.items():
            self._fail_peer(src, ConnectionAbortedError("the group was closed"))
            peer.reader.stop()
        self._early.clear()

    def readers(self) -> list[Background]:
        return [peer.reader for peer in list(self._peers.values())]

    def _add_peer(self, src: int) -> _Peer:
        peer = _Peer(
            Background(
                "recv", lambda: self._needs_reader(peer), partial(self._read_in_background, src)
            )
        )
        return peer if self._stopped else self._peers.setdefault(src, peer)

    def _why_unreadable(self, peers: list[_Peer]) -> BaseException | None:
        if self._stopped:
            return ConnectionAbortedError("the group was closed")
        for peer in peers:
            if peer.error is None:
                return None
        return peers[0].error

    def _count(self, receive: Receive, change: int) -> None:
        if receive.src is None:
            self._wanted_from_any += change
        else:
            self._peers[receive.src].wanted += change

    def _is_wanted(self, peer: _Peer) -> bool:
        return bool(peer.wanted or self._wanted_from_any) and peer.error is None

    def _needs_reader(self, peer: _Peer) -> bool:
        return self._is_wanted(peer) and not peer.being_read

    def _claim(self, peer: _Peer) -> bool:
        with self._lock:
            claimed = self._needs_reader(peer)
            if claimed:
                peer.being_read = True
        return claimed

    def _read_in_background(self, src: int) -> None:
        peer = self._peers[src]
        while self._claim(peer):
            with contextlib.suppress(Exception):  # The error has been passed to the receives.
                self._bind_thread()
                self._read_one(src, time.monotonic() + UNLIMITED)
            peer.being_read = False

    def _read_one(self, src: int, deadline: float) -> None:
        framing, receive = self._framing, None
        try:
            tag, size, on_cpu = framing.read_header(src, deadline)
            with self._lock:
                receive = self._take_posted(src, tag)
            if receive:
                _write(framing.read, self._destination(receive, size), src, deadline)
                self._deliver(receive)
                return
            message = framing.new_buffer(size, on_cpu)
            framing.read(message, src, deadline)
            with self._lock:  # A receive for it may have been posted meanwhile.
                receive = self._take_posted(src, tag)
                if receive is None:
                    self._early.setdefault(tag, []).append((src, message))
            if receive:
                self._fill(receive, message)
        except BaseException as error:
            if receive and not receive.ended:
                receive.end(error)
            self._fail_peer(src, error)
            raise

    def _take_posted(self, src: int, tag: int) -> Receive | None:
        posted = self._posted.get(tag, [])
        for receive in posted:
            if receive.src == src or receive.src is None:
                posted.remove(receive)
                if not posted:
                    del self._posted[tag]
                self._count(receive, -1)
                receive.src = src
                return receive
        return None

    def _take_early(self, receive: Receive) -> Tensor | None:
        early = self._early[receive.tag]
        for index, (src, message) in enumerate(early):
            if receive.src == src or receive.src is None:
                del early[index]
                if not early:
                    del self._early[receive.tag]
                receive.src = src
                return message
        return None

    def _destination(self, receive: Receive, size: int) -> Tensor:
        capacity = receive.data.nbytes
        if size == capacity:
            return receive.data
        if size > capacity or receive.exact:
            assert receive.src is not None
            raise self._wrong_size(receive.src, size, capacity)
        return receive.data[:size]

    def _fill(self, receive: Receive, message: Tensor) -> None:
        try:
            _write(Tensor.copy_, self._destination(receive, message.nbytes), message)
            self._deliver(receive)
        except Exception as error:
            receive.end(error)

    def _deliver(self, receive: Receive) -> None:
        if receive.finish:
            receive.finish()
        receive.end()

    def _fail_peer(self, src: int, error: BaseException) -> None:
        """A receive from any member fails only with the last peer, since senders may exit."""
        with self._lock:
            self._peers[src].error = self._peers[src].error or error
            none_left = all(peer.error for peer in self._peers.values())
            failed = [
                receive
                for posted in self._posted.values()
                for receive in posted
                if receive.src == src or (receive.src is None and none_left)
            ]
            for receive in failed:
                self._posted[receive.tag].remove(receive)
                self._count(receive, -1)
        for receive in failed:
            receive.end(error)


def _write(write: Callable[..., object], data: Tensor, *arguments: Any) -> None:
    """The reading thread may not be in inference mode, even if the posting thread was."""
    if data.is_inference():
        with torch.inference_mode():
            write(data, *arguments)
    else:
        write(data, *arguments)


@dataclass(frozen=True, slots=True)
class CollectiveLink:
    """The `Link` for one derived collective."""

    framing: Framing
    mailbox: Mailbox
    deadline: float
    together = contextlib.nullcontext

    def send(self, t: Tensor, dst: int) -> None:
        self.framing.send(t, dst, COLLECTIVE, self.deadline)

    def recv(self, t: Tensor, src: int) -> None:
        self.mailbox.wait(self.mailbox.post(Receive(t, src, COLLECTIVE), False), self.deadline)
