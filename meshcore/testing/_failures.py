"""Checks of how a group fails: at a timeout, when it is closed, and when a member dies."""

import os
import signal
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import meshcore
from meshcore import CommError, CommTimeoutError, Communicator
from meshcore._comm.communicator import group_of
from meshcore.testing._trial import BrokenContractError, Trial, require

_SHORT_TIMEOUT = 1.5
# For a call that only one rank makes, so that no other rank can be late for it.
_SHORTEST_TIMEOUT = 0.2
# Seconds. This leaves time for the diagnosis on a busy machine.
_LATEST_ERROR = 10.0
_MORE_THAN_BUFFERED = 2**23  # Elements.


def _complete(comm: Communicator, call: Callable[[], object]) -> None:
    """Make the call, and wait for it. On a stream, only the next call raises its error."""
    call()
    if group_of(comm).on_stream:
        torch.accelerator.current_stream().synchronize()
        comm.barrier()


def _collective(trial: Trial, comm: Communicator) -> Callable[[], object]:
    """A collective that needs all ranks.

    For a backend with its own watchdog this is a barrier, which blocks the host and can raise. With
    any other call, that watchdog would end the process.
    """
    return comm.barrier if _has_watchdog(trial) else partial(comm.all_reduce, trial.values(1))


def _has_watchdog(trial: Trial) -> bool:
    return getattr(meshcore.get_backend(trial.backend), "has_watchdog", False)


def _expect_failure(
    trial: Trial, comm: Communicator, call: Callable[[], object], kind: type, situation: str
) -> None:
    culprit, began = trial.size - 1, time.monotonic()
    try:
        _complete(comm, call)
    except CommError as error:
        took = time.monotonic() - began
        require(took < _LATEST_ERROR, f"{situation}, the error came only after {took:.0f} s.")
        require(isinstance(error, kind), f"{situation}, expected {kind.__name__}, got {error!r}.")
        require(error.ranks == (culprit,), f"{situation}, the error names the wrong ranks: {error}")
    else:
        raise BrokenContractError(f"{situation}, the call returned without an error.")


def _file_barrier(trial: Trial, name: str, absent: int | None = None) -> None:
    trial.signal(f"{name}-{trial.rank}")
    trial.await_signals(*(f"{name}-{rank}" for rank in range(trial.size) if rank != absent))


def _calls_that_wait(trial: Trial) -> dict[str, tuple[Any, ...]]:
    """Each operation, with arguments that make the first member of a pair wait for the second."""
    one, two = trial.values(1), trial.values(1, 1)
    return {
        "recv": (one, 1),
        "send": (one.repeat(_MORE_THAN_BUFFERED), 1),
        "barrier": (),
        "broadcast": (one, 1),
        "reduce": (one, 0),
        "all_gather": (two, one),
        "reduce_scatter": (one, two),
        "all_to_all": (two, two.clone()),
        "gather": (two, one, 0),
        "scatter": (one, None, 1),
    }


def _send_until_blocked(comm: Communicator, *arguments: Any) -> None:
    """A transport may buffer messages. If it takes them all, the barrier times out instead."""
    for _ in range(8):
        comm.send(*arguments)
    comm.barrier()


def check_timeouts(trial: Trial) -> None:
    if not trial.declares("can_abort"):
        return
    last, all_ranks = trial.size - 1, trial.mesh(share=False)
    comm, on_stream = all_ranks.comm(), group_of(all_ranks.comm()).on_stream
    calls = {} if _has_watchdog(trial) else _calls_that_wait(trial)
    make_pair = partial(trial.mesh, [0, last], share=False)
    # On a stream, a failure ends all of the device's groups, so each pair is made just before its
    # use. Otherwise they are made now, because MPI cannot make a group after a failure.
    pairs = {name: None if on_stream else make_pair() for name in calls}
    comm.barrier()
    all_ranks.set_timeout(_SHORT_TIMEOUT)
    if trial.rank != last:
        situation = f"with a timeout of {_SHORT_TIMEOUT} s and rank {last} stalled"
        _expect_failure(trial, comm, _collective(trial, comm), CommTimeoutError, situation)
    for name, arguments in calls.items():
        _file_barrier(trial, name)
        pair = pairs[name] or make_pair()
        if trial.rank == 0:
            pair.set_timeout(_SHORTEST_TIMEOUT)
            comm = pair.comm()
            method = partial(_send_until_blocked, comm) if name == "send" else getattr(comm, name)
            situation = f"in {name}, with a timeout of {_SHORTEST_TIMEOUT} s and its peer stalled"
            _expect_failure(trial, comm, partial(method, *arguments), CommTimeoutError, situation)
    _file_barrier(trial, "finished")


def check_close_unblocks(trial: Trial) -> None:
    if not trial.declares("can_abort"):
        return
    comm = trial.mesh().comm()
    comm.barrier()
    if trial.rank == 0:
        threading.Timer(0.3, trial.world.close, kwargs={"abort": True}).start()
        began = time.monotonic()
        try:
            _complete(comm, partial(comm.recv, trial.values(0), 1))
        except meshcore.ClosedError:
            took = time.monotonic() - began
            require(took < _LATEST_ERROR, f"close() unblocked a receive only after {took:.0f} s.")
        else:
            raise BrokenContractError(
                "a receive that close() interrupted returned without an error."
            )
    _file_barrier(trial, "finished")


def check_dead_peer(trial: Trial) -> None:
    if not meshcore.get_backend(trial.backend).survives_peer_death:
        trial.tally["unsupported"] += 1
    elif trial.declares("can_abort"):
        comm, last = trial.mesh(timeout=5).comm(), trial.size - 1
        comm.barrier()
        if trial.rank == last:
            time.sleep(0.3)
            os.kill(os.getpid(), signal.SIGKILL)
        _expect_failure(trial, comm, _collective(trial, comm), CommError, f"with rank {last} dead")
        if not _has_watchdog(trial):
            _file_barrier(trial, "finished", absent=last)
