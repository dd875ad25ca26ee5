"""Starts a function on real processes, one for each rank, and leaves none behind."""

import atexit
import contextlib
import multiprocessing
import os
import pickle
import random
import signal
import socket
import subprocess
import sys
import traceback
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

#: UDP sockets on the last ports given out. They do not block TCP, but `free_port` sees them.
_reservations: deque[socket.socket] = deque()
_MAX_RESERVATIONS = 32


def free_port() -> int:
    """A port that stays free until rank 0 starts, even if other jobs are choosing theirs.

    It lies below the ports that the kernel hands out.
    """
    ports = random.SystemRandom().sample(range(10000, 29400), 100)
    return next(filter(_reserve, ports), ports[0])  # If none is free, rank 0 will say why.


def _reserve(port: int) -> bool:
    with contextlib.suppress(OSError), contextlib.ExitStack() as on_failure:
        reservation = on_failure.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        reservation.bind(("127.0.0.1", port))
        socket.create_server(("127.0.0.1", port)).close()
        on_failure.pop_all()
        _reservations.append(reservation)
        if len(_reservations) > _MAX_RESERVATIONS:
            _reservations.popleft().close()
        return True
    return False


def plain_environments(size: int) -> list[dict[str, str]]:
    shared = {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    return [
        {**shared, "MESHCORE_LAUNCHER": "env", "RANK": str(rank), "LOCAL_RANK": str(rank)}
        for rank in range(size)
    ]


class ForkedRanks:
    """Runs a picklable `main()` once for each environment. Logs go to `folder`.

    Imports cost seconds, so ranks are forked from a server that has done those in `preload` once.
    """

    def __init__(
        self,
        main: Callable[[], object],
        environments: Sequence[Mapping[str, str]],
        folder: Path,
        preload: Sequence[str],
    ) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch", "meshcore._mesh.mesh", *preload])
        self.logs = [folder / f"{index}.log" for index in range(len(environments))]
        self.processes = [
            context.Process(target=_run_rank, args=(main, {**os.environ, **environment}, log))
            for environment, log in zip(environments, self.logs, strict=True)
        ]
        for process, log in zip(self.processes, self.logs, strict=True):
            log.write_text("")
            process.start()

    def exit_codes(self) -> list[int | None]:
        return [process.exitcode for process in self.processes]

    def end(self) -> None:
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()


class LaunchedRanks:
    """Runs a picklable `main()` under a launcher such as `["mpiexec", "-n", "4"]`."""

    def __init__(self, main: Callable[[], object], launcher: Sequence[str], folder: Path) -> None:
        (folder / "main.pickle").write_bytes(pickle.dumps(main))
        self.logs = [folder / "launcher.log"]
        with self.logs[0].open("w") as log:
            self._launcher = subprocess.Popen(
                [*launcher, sys.executable, "-m", __name__, str(folder / "main.pickle")],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def exit_codes(self) -> list[int | None]:
        return [self._launcher.poll()]

    def end(self) -> None:
        self._launcher.terminate()  # A launcher ends its ranks, if it is given the chance.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._launcher.wait(10)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._launcher.pid, signal.SIGKILL)
        self._launcher.wait()


def _run_rank(main: Callable[[], Any], environment: dict[str, str], log: Path) -> None:
    import torch

    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(1)
    # multiprocessing runs no exit hooks, and closing a world depends on them. As in a script, they
    # can see an uncaught exception, but not an exit code.
    code = None
    try:
        main()
    except SystemExit as request:
        code = request.code
    except BaseException:
        traceback.print_exc()
        atexit._run_exitfuncs()
        code = 1
    atexit._run_exitfuncs()
    sys.exit(code)


if __name__ == "__main__":
    pickle.loads(Path(sys.argv[1]).read_bytes())()
