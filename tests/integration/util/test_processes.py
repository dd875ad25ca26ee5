"""Starting jobs side by side, as the kit and this suite do."""

import random
import socket

from meshcore._util.processes import free_port
from support.ranks import run


def test_jobs_that_draw_the_same_port_do_not_both_get_it(monkeypatch):
    def unlucky(_=None):
        monkeypatch.setattr(random, "SystemRandom", lambda: random.Random(0))
        return free_port()

    first = unlucky()
    assert run(1, unlucky) != [first]
    socket.create_server(("127.0.0.1", first)).close()
