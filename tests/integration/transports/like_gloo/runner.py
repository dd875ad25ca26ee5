"""Runs cases on Gloo and on each transport in one job, and reports those that differ.

`LIKE_GLOO_SEED` selects other random cases. `LIKE_GLOO_ONLY` is a pattern for the forms to run.
"""

import contextlib
import faulthandler
import importlib
import json
import os
import re
import time
import traceback
import warnings
from collections import defaultdict
from functools import partial

import torch
import torch.distributed as dist

import meshcore
from integration.transports.like_gloo.caller import Caller
from integration.transports.like_gloo.cases import TIMEOUT, draw
from integration.transports.like_gloo.compare import differences
from support.ranks import outcomes

TRANSPORTS = ("shm", "sockets")
#: Seconds after which a case has ignored its timeout, and its job is ended.
HANG = 2 * TIMEOUT.total_seconds()


def on_loopback(rank):
    return {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}


def register_transports():
    meshcore.register_plugin(importlib.import_module("acme_sockets"))
    meshcore.register_with_torch()


def _cases(module, size):
    seed, only = os.environ.get("LIKE_GLOO_SEED", "0"), os.environ.get("LIKE_GLOO_ONLY", "")
    forms = [f for f in module.FORMS if size in f.sizes and re.search(only, f.name)]
    return [case for form in forms for case in draw(form, f"{seed} {size}")]


class _Rank:
    def __init__(self, journal, given_up):
        self._journal, self._given_up, self._groups = journal, given_up, {}
        self._store = dist.distributed_c10d._get_default_store()

    def compare(self, index, case):
        expected = None
        if not case.form.computed:
            ran, expected = self._attempt(index, case, "gloo")
            if not ran:
                return
        for backend in TRANSPORTS:
            ran, found = self._attempt(index, case, backend)
            if ran:
                pair = found["returned"] if case.form.computed else (found, expected)
                for difference in differences(*pair):
                    self._note(index, backend, difference)

    def _attempt(self, index, case, backend):
        """Whether the case succeeded on all ranks, and what this rank observed."""
        if (case.form.name, backend) in self._given_up:
            return False, None
        self._note(index, backend, None)
        if backend not in self._groups:
            self._groups[backend] = dist.new_group(backend=backend, timeout=TIMEOUT)
        store = dist.PrefixStore(f"{index} {backend}", self._store)
        caller, seen = Caller(case, backend, self._groups[backend], store), None
        faulthandler.dump_traceback_later(HANG, exit=True)
        began = time.monotonic()
        try:
            seen = caller.observe()
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = f"{os.path.basename(frame.filename)}:{frame.lineno}"
            self._note(index, backend, f"{place} {type(error).__name__}: {str(error)[:200]}")
        faulthandler.dump_traceback_later(HANG, exit=True)
        state = torch.tensor([seen is None, time.monotonic() - began > TIMEOUT.total_seconds()])
        dist.all_reduce(state, dist.ReduceOp.MAX)
        failed, timed_out = state.tolist()
        if failed:  # The group may be broken, or hold half of an operation.
            caller.groups.append(self._groups.pop(backend))
        if failed and timed_out:
            self._given_up.add((case.form.name, backend))
            self._note(index, backend, "timed out, so the form's later cases were not run")
        for group in caller.groups:
            with contextlib.suppress(Exception):
                dist.destroy_process_group(group)
        faulthandler.cancel_dump_traceback_later()
        return not failed, seen

    def _note(self, index, backend, problem):
        print(json.dumps([index, backend, problem]), file=self._journal, flush=True)


def _main(module_name, size, start, given_up, folder, rank):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    register_transports()
    cases = _cases(importlib.import_module(module_name), size)
    dist.init_process_group("gloo")
    with (folder / f"{start}.{rank}").open("w") as journal:
        member = _Rank(journal, given_up)
        for index in range(start, len(cases)):
            member.compare(index, cases[index])
    dist.barrier()
    dist.destroy_process_group()
    return True


def differing(module, size, folder):
    """A report on the cases of `module.FORMS`, which is empty if all behave as on Gloo."""
    cases, start, given_up = _cases(module, size), 0, set()
    problems = defaultdict(dict)
    while start < len(cases):
        main = partial(_main, module.__name__, size, start, given_up, folder)
        ended = outcomes(size, main, env=_environment, any_code=True, deadline=280)
        notes = [
            (rank, *json.loads(line))
            for rank in range(size)
            for line in (folder / f"{start}.{rank}").read_text().splitlines()
        ]
        for rank, index, backend, problem in notes:
            if problem:
                problems[index, backend].setdefault(rank, problem)
        if all(outcome.value for outcome in ended):
            break
        # After a crash or a hang, that form is skipped, and a new job runs the remaining cases.
        _, index, backend, _ = max(reversed(notes), key=lambda note: note[1])
        codes = [outcome.code for outcome in ended]
        problems[index, backend]["all"] = f"hung or crashed, with exit codes {codes}"
        given_up.add((cases[index].form.name, backend))
        start = index + 1
    return _report(cases, problems)


def _environment(rank):
    choices = {name: os.environ.get(name) for name in ("LIKE_GLOO_SEED", "LIKE_GLOO_ONLY")}
    return {**on_loopback(rank), **choices}


def _report(cases, problems):
    lines, gloo_errors = [], defaultdict(list)
    for (index, backend), by_rank in sorted(problems.items()):
        case, first_rank_with = cases[index], {}
        for rank, problem in by_rank.items():
            first_rank_with.setdefault(" ".join(problem.split()), rank)
        details = "; ".join(f"rank {rank}: {problem}" for problem, rank in first_rank_with.items())
        line = f"{backend}: {case.form.name}: {case}: {details}"
        if backend == "gloo" and "all" not in by_rank and "timed out, so" not in details:
            print("not compared:", line)
            gloo_errors[case.form].append(line)
        else:
            lines.append(line)
    for form, errors in gloo_errors.items():
        if 3 * len(errors) > 2 * form.draws:
            lines.append(f"Gloo raised on too many cases for a useful test, such as {errors[0]}")
    return "\n".join(lines)
