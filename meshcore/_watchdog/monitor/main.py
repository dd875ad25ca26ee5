"""The monitor's process: one thread serves the ranks' sockets, and another supervises the job."""

import os
import signal
import socket
import threading
import time

from meshcore._watchdog.monitor.host import Host
from meshcore._watchdog.monitor.server import Server
from meshcore._watchdog.monitor.supervisor import Supervisor
from meshcore._watchdog.timeouts import TIMEOUTS


def main(listener: int) -> None:
    """If either thread fails, the process ends, and the ranks go on unwatched."""
    host = Host()
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: host.note_termination())
    # Schedulers send these to every process of a job, to warn that its time is nearly up.
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    threading.excepthook = lambda _: os._exit(1)

    def supervise() -> None:
        Supervisor(host).run()
        os._exit(0)

    threading.Thread(target=supervise, daemon=True).start()
    Server(socket.socket(fileno=listener), host).run()
    time.sleep(TIMEOUTS.exit_delay)  # The supervisor has this long for a last verdict.
    os._exit(0)
