"""Elastic jobs with kills and freezes at random ranks and moments. `make faults` runs it.

Each must end at its first size, with the weights of an undisturbed single process.
"""

import argparse
import os
import random
import signal
import sys
import threading
import time
from dataclasses import dataclass
from functools import partial
from multiprocessing import forkserver

import meshcore
from meshcore import elastic
from meshcore._world.succession import Succession
from meshcore.elastic import _restore, _snapshots
from support import trials
from support.elastic_jobs import assert_trained, flag, train, values, with_newcomers
from support.shrinking import wait_until

SIZE, ABORT_AFTER = 4, 8
SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}
#: Each moment is a function that is about to run. The fault follows within milliseconds.
MOMENTS = {
    "snapshot": (_snapshots, "capture"),
    "copy": (_snapshots, "_copy"),
    "restore": (_restore.Restorer, "_transfer"),
    "join": (Succession, "_connect"),
}


@dataclass(frozen=True)
class Fault:
    victim: int
    how: str
    moment: str
    #: The step, or which call of the moment's function.
    count: int
    delay: float

    def strike(self):
        def now():
            flag(f"lost {self.victim}").write_text(str(os.getpid()))
            os.kill(os.getpid(), SIGNALS[self.how])

        threading.Timer(self.delay, now).start()

    def arm(self):
        owner, name = MOMENTS[self.moment]
        real, calls = getattr(owner, name), []

        def armed(*arguments):
            if self.moment != "join" or None in arguments[1].previous_ranks:
                calls.append(None)
                if len(calls) == self.count:
                    self.strike()
            return real(*arguments)

        setattr(owner, name, armed)


def await_turn(fault):
    """The watchdog is off during a join, so there `--respawn` would end a frozen rank."""
    lost = flag(f"lost {fault.victim}")
    wait_until(lambda: lost.exists() and lost.read_text())
    if (fault.how, fault.moment) == ("freeze", "join"):
        wait_until(flag(f"without {fault.victim}").exists)
        os.kill(int(lost.read_text()), signal.SIGKILL)


def job(index, faults, layout, settings):
    own = next((fault for fault in faults if fault.victim == index), None)
    victims = {fault.victim for fault in faults}
    if own and own.moment != "step":
        own.arm()
    if index >= SIZE:
        await_turn(faults[index - SIZE])

    def hook(state, place):
        if own and (own.moment, own.count) == ("step", place):
            own.strike()
        if place == "stepped":
            comm = meshcore.init_device_mesh(state.world.device.type, (-1,)).comm()
            members = comm.all_gather_object(index)
            for victim in victims.difference(members):
                if flag(f"lost {victim}").exists():
                    flag(f"without {victim}").touch()
            time.sleep(0.02 if len(members) < SIZE else 0)
            return (
                len(members) == SIZE
                and victims.isdisjoint(members)
                and all(other in members or other in victims for other in range(SIZE + len(faults)))
            )

    return elastic.run(**settings)(train)(layout, hook, steps=10**6)


def draw_faults(draw):
    def fault(victim, moment, count):
        how = draw.choice(["kill", "kill", "freeze"])
        return Fault(
            victim, how, moment, count, draw.uniform(0, 0.03 if moment == "step" else 0.003)
        )

    victim = draw.choice([0, *range(SIZE)])
    first = fault(victim, draw.choice(["step", "step", "snapshot", "copy"]), draw.randint(2, 4))
    moment = draw.choice([None, "restore", "join"])
    if moment is None:
        return [first]
    others = [index for index in range(SIZE) if index != victim]
    return [first, fault(draw.choice([*others, SIZE, SIZE]), moment, 1)]


def trial(seed, backend):
    draw = random.Random(seed)
    faults, layout = draw_faults(draw), draw.choice(["ddp", "fsdp", "fsdp", "hsdp", "tp"])
    settings = {
        "snapshot_every": draw.choice([1, 1, 3, None]),
        "multiple_of": 2 if layout in ("hsdp", "tp") else 1,
        "device": "cuda" if backend == "nccl" else "cpu",
    }

    def env(index):
        while index >= SIZE:  # A replacement takes the device of the rank that it replaces.
            index = faults[index - SIZE].victim
        uses_shm = backend is None and seed % 2
        return {
            "MESHCORE_SHM": int(uses_shm),
            "MESHCORE_ABORT_AFTER": ABORT_AFTER,
            "LOCAL_RANK": index,
        }

    victims = [fault.victim for fault in faults]
    kind = ", then ".join(f"{fault.how} in a {fault.moment}" for fault in faults)
    main = partial(job, faults=faults, layout=layout, settings=settings)
    try:
        found = with_newcomers(SIZE, len(faults), main, env=env, unawaited=victims, deadline=120)
        results = values(found, *victims)
        assert_trained(results, SIZE, steps=len(results[0].steps), atol=1e-4)
    except Exception as error:
        print(f"seed {seed}, {layout}, {settings}, {faults}: {error!r}", file=sys.stderr)
        return kind, False
    return kind, True


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["nccl"], help="default: Gloo and shm in turn")
    options = trials.parse(parser)
    if options.backend:  # Importing Inductor would make CUDA unusable in forks.
        forkserver.set_forkserver_preload(["torch._dynamo", "support.elastic_jobs"])
        forkserver.ensure_running()
    sys.exit(trials.run(partial(trial, backend=options.backend), options))
