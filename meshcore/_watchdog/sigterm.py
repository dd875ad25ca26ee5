"""Seeing SIGTERM, and putting off the death that it brings, while the main thread is stuck in C++.

A Python handler would not run then, and the script would see it, so a `SignalFlag` takes it.
Where the script has a handler of its own, the wakeup descriptor tells of it.
"""

import contextlib
import os
import signal
import socket
import struct
import threading
import time
from collections.abc import Callable

from meshcore._util.signal_flag import SignalFlag
from meshcore._util.sockets import readable
from meshcore._util.threads import ThreadPool

_CREDENTIALS = struct.Struct("3i")
_STOP = b"\0"
_POLL_INTERVAL = 0.05

_active: "Sigterm | None" = None
_forking = threading.local()


class Sigterm:
    def __init__(self, on_signal: Callable[[bool], None]) -> None:
        """`on_signal` runs on a thread. Its argument says that the process dies when it returns."""
        global _active
        self._on_signal, self._seen, _active = on_signal, False, self
        self._reader, self._writer = socket.socketpair(type=socket.SOCK_DGRAM)
        self._reader.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self._writer.setblocking(False)
        self._flag, self._fatal = SignalFlag(signal.SIGTERM), False
        self._threads = ThreadPool("sigterm")
        self._threads.submit(self._listen)
        self._has_wakeup = _on_main_thread() and self._take_wakeup_descriptor()

    def seen(self) -> bool:
        """A script's handler may have run before our thread has."""
        for _ in range(50):
            try:
                if not self._seen:
                    self._reader.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
                    time.sleep(0.002)
            except OSError:
                break
        return self._seen or self._fatal or self._flag.is_set()

    def close(self, seconds: float) -> None:
        """If SIGTERM has come, this does not return."""
        self._release()
        with contextlib.suppress(BlockingIOError):
            self._writer.send(_STOP)
        self._threads.close(seconds)
        if not self._has_wakeup:  # Else a later signal would be written to some other file.
            self._reader.close()
            self._writer.close()
        else:
            self._reader.detach()
            self._writer.detach()

    def _take_wakeup_descriptor(self) -> bool:
        previous = signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
        if previous != -1:
            signal.set_wakeup_fd(previous)
        return previous == -1

    def _release(self) -> None:
        global _active
        _active = None
        if self._flag.restore_default():
            self._fatal = True
        if self._has_wakeup and _on_main_thread():
            self._has_wakeup = False
            if (current := signal.set_wakeup_fd(-1)) != self._writer.fileno():
                signal.set_wakeup_fd(current)

    def _listen(self) -> None:
        stopped = False
        while not (stopped or self._fatal):
            data = self._receive() if readable([self._reader], _POLL_INTERVAL) else b""
            if data == bytes([signal.SIGTERM]):
                self._on_signal(False)
            stopped = data == _STOP
            if self._flag.is_set():
                self._fatal = True
        if self._fatal:
            try:
                self._on_signal(True)
            finally:
                self._flag.restore_default()
                os.kill(os.getpid(), signal.SIGTERM)

    def _receive(self) -> bytes:
        space = socket.CMSG_SPACE(_CREDENTIALS.size)
        data, notes, _, _ = self._reader.recvmsg(1, space, socket.MSG_PEEK)
        # A child that was forked in C has this descriptor too.
        own = _CREDENTIALS.unpack(notes[0][2])[0] == os.getpid()
        self._seen |= own and data == bytes([signal.SIGTERM])
        self._reader.recv(1)
        return data if own else b""


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _before_fork() -> None:
    """A child that is terminated at once must not lose the signal to our handler."""
    _forking.mask = _active and (signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]),)


def _after_fork() -> None:
    if _forking.mask:
        signal.pthread_sigmask(signal.SIG_SETMASK, *_forking.mask)


def _in_child() -> None:
    if _active:
        _active._release()
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
