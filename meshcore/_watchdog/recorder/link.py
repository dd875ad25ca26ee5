"""`Link`: a rank's socket to its monitor. The first rank on a host starts the monitor."""

import contextlib
import errno
import os
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

from meshcore._watchdog import messages
from meshcore._watchdog.timeouts import TIMEOUTS

_BACKLOG = 4096
#: The folder from which the monitor can import meshcore.
_IMPORT_ROOT = str(Path(__file__).parents[3])
# The monitor forks, so that it is not a child that the script's `os.wait()` could find.
_START = """\
import os, sys
if os.fork():
    os._exit(0)
sys.path += sys.argv[2:]
from meshcore._watchdog.monitor.main import main
main(int(sys.argv[1]))
"""


class Link:
    """Sending never blocks. Messages that do not fit the socket wait for the next `flush`."""

    def __init__(self, name: str) -> None:
        """The socket's name is abstract, so that no file can be left behind."""
        self.socket, self.started_monitor = _connect(f"\0meshcore-{name}")
        if messages.peer_of(self.socket)[1] != os.geteuid():
            self.socket.close()
            raise PermissionError("another user has taken the name of the monitor's socket")
        self._unsent: deque[bytes] = deque()
        self._sending = threading.Lock()

    def greet(self, hello: messages.Hello, descriptors: Sequence[int]) -> None:
        with contextlib.suppress(ConnectionError):  # The reader then finds the monitor gone.
            socket.send_fds(self.socket, [messages.pack(hello)], descriptors, socket.MSG_NOSIGNAL)

    def send(self, message: messages.FromRank) -> None:
        self._unsent.append(messages.pack(message))
        self.flush()

    def flush(self) -> None:
        if not self._sending.acquire(blocking=False):
            return
        try:
            while self._unsent:
                self.socket.send(self._unsent[0], socket.MSG_NOSIGNAL)
                self._unsent.popleft()
        except BlockingIOError:
            pass
        except OSError:  # The recorder's thread will notice that the monitor is gone.
            self._unsent.clear()
        finally:
            self._sending.release()


@contextlib.contextmanager
def standard_descriptors_taken() -> Iterator[None]:
    """Occupy the descriptors of any closed standard streams.

    Otherwise one of the watchdog's files could get such a number, and C++ would log into it.
    """
    with contextlib.ExitStack() as taken:
        descriptor = -1
        while descriptor <= 2:
            descriptor = os.open(os.devnull, os.O_RDONLY)
            taken.callback(os.close, descriptor)
        yield


def _connect(name: str) -> tuple[socket.socket, bool]:
    """The rank that binds the name starts the monitor. Other connections wait in the backlog."""
    deadline, started = time.monotonic() + TIMEOUTS.monitor_connect, False
    while time.monotonic() < deadline:
        client = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        client.setblocking(False)
        if client.connect_ex(name) == 0:
            return client, started
        client.close()
        if not started and _start_monitor(name):
            deadline, started = time.monotonic() + TIMEOUTS.monitor_connect, True
        time.sleep(0.002)
    raise TimeoutError("the monitor does not accept connections")


def _start_monitor(name: str) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        try:
            listener.bind(name)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            return False
        listener.listen(_BACKLOG)
        # The standard library comes first, so that no module of the script's can shadow it.
        paths = [_IMPORT_ROOT, *map(os.path.abspath, sys.path[1:])]
        subprocess.run(
            [sys.executable, "-S", "-P", "-c", _START, str(listener.fileno()), *paths],
            env={name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            start_new_session=True,  # Launchers signal a rank's whole process group.
            check=False,
        )
    return True
