"""Seeing SIGTERM, and putting off the death that it brings, while the main thread is stuck in C++.

A Python handler would not run then, and the script would see it. `faulthandler`'s handler only
writes to a descriptor, and `signal.signal` replaces it as it would the default. Where the script
has a handler of its own, the wakeup descriptor tells of the signal.
"""

import contextlib
import faulthandler
import os
import re
import signal
import socket
import struct
import threading
import time
from collections.abc import Callable
from pathlib import Path

from meshcore._util.threads import ThreadPool

_CREDENTIALS = struct.Struct("3i")
_STOP = b"\0"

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
        self._threads = ThreadPool("sigterm")
        self._threads.submit(self._listen)
        self._has_wakeup = _on_main_thread() and self._take_wakeup_descriptor()
        self._intercepts = not _is_caught() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        if self._intercepts:
            # With one thread's stack only, it writes nothing if a C++ thread gets the signal.
            faulthandler.register(signal.SIGTERM, self._writer.fileno(), all_threads=True)

    def seen(self) -> bool:
        """A script's handler may have run before our thread has."""
        for _ in range(50):
            try:
                if not self._seen:
                    self._reader.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
                    time.sleep(0.002)
            except OSError:
                break
        return self._seen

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
        self._stop_intercepting()
        if self._has_wakeup and _on_main_thread():
            self._has_wakeup = False
            if (current := signal.set_wakeup_fd(-1)) != self._writer.fileno():
                signal.set_wakeup_fd(current)

    def _stop_intercepting(self) -> None:
        # This puts the default back, and so would undo a handler that the script has set since.
        if self._intercepts and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            faulthandler.unregister(signal.SIGTERM)

    def _listen(self) -> None:
        while True:
            space = socket.CMSG_SPACE(_CREDENTIALS.size)
            data, notes, _, _ = self._reader.recvmsg(2, space, socket.MSG_PEEK)
            # A child that was forked in C has this descriptor too.
            own = _CREDENTIALS.unpack(notes[0][2])[0] == os.getpid()
            fatal, handled = len(data) > 1, data == bytes([signal.SIGTERM])
            self._seen |= own and (fatal or handled)
            self._reader.recv(2)
            if own and data == _STOP:
                return
            if own and handled:
                self._on_signal(False)
            elif own and fatal:
                try:
                    self._on_signal(True)
                finally:
                    self._stop_intercepting()
                    os.kill(os.getpid(), signal.SIGTERM)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _is_caught() -> bool:
    """Python does not know of handlers that were set in C."""
    mask = re.findall(rb"SigCgt:\s*(\w+)", Path("/proc/self/status").read_bytes())
    return bool(mask and int(mask[0], 16) >> (signal.SIGTERM - 1) & 1)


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
