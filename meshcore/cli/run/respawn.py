"""`--respawn`: runs the script as a child, and replaces one that the job has gone on without."""

import contextlib
import ctypes
import math
import os
import resource
import signal
import tempfile
import time
from collections.abc import Callable, Mapping
from typing import IO, NoReturn

from meshcore._shrink.endpoint import RESPAWN_VARIABLE, Endpoint
from meshcore._shrink.local_socket import LocalSocket
from meshcore._shrink.messages import Answer, Question
from meshcore._shrink.peers import Peers, Reply, is_gone
from meshcore._shrink.whereabouts import REPLACEMENT_VARIABLE, Whereabouts, last_in
from meshcore._store.identity import host_id
from meshcore._util.deadline import Deadline
from meshcore._util.timeouts import TIMEOUTS
from meshcore._watchdog.report import print_message

#: Replaces the process with the script, and adds these variables to its environment.
Execute = Callable[[Mapping[str, str]], NoReturn]

_ENDING = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}
_PASSED_ON = {*_ENDING, signal.SIGUSR1, signal.SIGUSR2, signal.SIGCONT}
_AWAITED = {*_PASSED_ON, signal.SIGCHLD}
_PR_SET_PDEATHSIG = 1


def supervise(execute: Execute, times: int) -> NoReturn:
    """End as the last child has ended."""
    with tempfile.TemporaryFile() as file:
        code = _Supervisor(execute, file).run(times)
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # It would replace the child's core file.
        with contextlib.suppress(OSError):  # SIGKILL has no handler.
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
        signal.raise_signal(-code)
    raise SystemExit(code)


class _Supervisor:
    def __init__(self, execute: Execute, file: IO[bytes]) -> None:
        self._execute, self._file = execute, file
        self._local_socket = LocalSocket(host_id())
        #: The signals that have come from outside.
        self._received: set[int] = set()
        #: The last place that the job is known to have gone on without.
        self._vacated: Whereabouts | None = None
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # Ignoring it would discard the exit status.
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
        # A signal that the launcher ignores, as nohup does, must end nothing here either.
        self._ending = {each for each in _ENDING if signal.getsignal(each) != signal.SIG_IGN}

    def run(self, times: int) -> int:
        """Returns an exit code, or minus a signal."""
        variables = {RESPAWN_VARIABLE: f"/proc/{os.getpid()}/fd/{self._file.fileno()}"}
        count = 0
        while True:
            code = self._await_exit(self._start(variables))
            place, count = self._whereabouts(), count + 1
            if code == 0 or count > times or place is None or -code in self._received:
                return code
            if self._is_ending() or not (
                place == self._vacated or self._job_goes_on_without(place)
            ):
                return code
            self._vacated, job = place, place.job
            how = f"died of {signal.strsignal(-code)!r}" if code < 0 else f"exited with code {code}"
            print_message(
                f"{place.contact.process} {how}. Starting replacement {count} of {times}."
            )
            variables[REPLACEMENT_VARIABLE] = str(count)
            first_store = f"[{job.store_host}]:{job.port}"
            variables["MESHCORE_JOIN"] = os.environ.get("MESHCORE_JOIN", "").strip() or first_store

    def _start(self, variables: Mapping[str, str]) -> int:
        parent = os.getpid()
        if child := os.fork():
            return child
        try:
            # A launcher signals the whole group, and the child would get each signal twice.
            os.setpgid(0, 0)
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
            signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
            if os.getppid() == parent:
                self._execute(variables)
        finally:
            os._exit(127)

    def _await_exit(self, child: int) -> int:
        left_out_at = math.inf
        while True:
            if (number := self._await_signal(TIMEOUTS.child_check)) in _PASSED_ON:
                os.kill(child, number)
            if ending := os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if ending.si_code != os.CLD_EXITED:  # The workers that it leaves hold its device.
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(child, signal.SIGKILL)
                return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            place = self._whereabouts()
            if place is None or not self._is_left_out(place):
                left_out_at = math.inf
            elif time.monotonic() > left_out_at + TIMEOUTS.left_out_child:
                os.kill(child, signal.SIGKILL)
            else:
                self._vacated, left_out_at = place, min(left_out_at, time.monotonic())

    def _await_signal(self, seconds: float) -> int:
        """Returns 0 if none has come."""
        found = signal.sigtimedwait(_AWAITED, seconds)
        if found is None:
            return 0
        self._received.add(found.si_signo)
        return found.si_signo

    def _is_ending(self) -> bool:
        return not self._received.isdisjoint(self._ending)

    def _whereabouts(self) -> Whereabouts | None:
        """None if no child has been in a world that a process can join."""
        self._file.seek(0)
        place = last_in(self._file.read())
        return place if place and place.job.port else None

    def _is_left_out(self, place: Whereabouts) -> bool:
        """Whether the child is frozen or stuck in a world that has gone on without it."""
        question = Question(place.job.roster.id)
        own = self._peers(place).ask(place.contact, question, TIMEOUTS.shrink_probe)
        if is_gone(own):  # It has closed that world, and so is not stuck in it.
            return False
        replies = [own] if isinstance(own, Answer) else self._ask_job(place)
        outcomes = (reply.outcome for reply in replies if isinstance(reply, Answer))
        return any(outcome and outcome.reason(place.contact.rank) for outcome in outcomes)

    def _job_goes_on_without(self, place: Whereabouts) -> bool:
        """A death is hidden only then. The other ranks' exit codes now speak for the job."""
        deadline = Deadline(3 * place.seconds)  # A shrink may begin late, and wait twice as long.
        while deadline.remaining and not self._is_ending():
            replies = self._ask_job(place)
            if any(isinstance(reply, Answer) and reply.outcome for reply in replies):
                return True
            if all(map(is_gone, replies)):
                break
            self._await_signal(min(0.01 + deadline.elapsed / 100, 0.1))
        return False

    def _ask_job(self, place: Whereabouts) -> list[Reply]:
        roster = place.job.roster
        others = [each for each in roster.candidates if each.rank != place.contact.rank]
        replies = self._peers(place).ask_all(others, Question(roster.id), TIMEOUTS.shrink_probe)
        return list(replies.values())

    def _peers(self, place: Whereabouts) -> Peers:
        contact, seconds = place.contact, place.seconds
        return Peers(Endpoint(contact, place.job, [], self._local_socket, seconds, joined_at=0))
