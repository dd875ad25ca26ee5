"""torch's tools, in a job whose only backend is shm, against the same job on Gloo."""

import faulthandler
import gc
import pickle
import traceback
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist

import meshcore
from integration.transports.like_gloo.cases import TIMEOUT
from integration.transports.like_gloo.compare import differences, snapshot
from integration.transports.like_gloo.runner import HANG, on_loopback
from support.ranks import outcomes

pytestmark = [pytest.mark.bridge, pytest.mark.shm]

# A sum of two numbers does not depend on the order, so results are equal to the last bit.
_SIZE = 2


def _jobs(folder):
    """Importing the tools takes a second, so it is not done during collection."""
    with warnings.catch_warnings(action="ignore"):
        from integration.transports.like_gloo.jobs import all_jobs
    return all_jobs(folder)


def _main(backend, names, folder, rank):
    warnings.simplefilter("ignore")
    meshcore.register_with_torch()
    torch.set_num_threads(1)
    gc.freeze()  # So that the jobs' collections are quick.
    dist.init_process_group(backend, timeout=2 * TIMEOUT)
    jobs = _jobs(folder)
    for name in names:
        faulthandler.dump_traceback_later(1.5 * HANG, exit=True)
        result = snapshot(jobs[name]())
        dist.barrier()
        (folder / f"{name}.{rank}").write_bytes(pickle.dumps(result))
    faulthandler.cancel_dump_traceback_later()
    meshcore.shutdown()
    dist.destroy_process_group()


def _results(backend, folder):
    """The ranks' results by job, and the failures. After a failure, new ranks run the rest."""
    folder.mkdir()
    left, results, failures = list(_jobs(folder)), {}, []
    while left:
        main = partial(_main, backend, left, folder)
        ended = outcomes(_SIZE, main, env=on_loopback, any_code=True)
        for name in left:
            paths = [folder / f"{name}.{rank}" for rank in range(_SIZE)]
            if not all(path.exists() for path in paths):
                break
            results[name] = [pickle.loads(path.read_bytes()) for path in paths]
        left = [name for name in left if name not in results]
        if left or any(outcome.code for outcome in ended):
            errors = [_failure(outcome) for outcome in ended]
            failures.append(f"{backend}: {left.pop(0) if left else 'at exit'}: {errors}")
    return results, failures


def _failure(outcome):
    if outcome.error:
        return "".join(traceback.format_exception_only(outcome.error))[:300]
    return f"hung or crashed, with exit code {outcome.code}" if outcome.code else "succeeded"


def test_the_tools_give_the_same_results(tmp_path):
    expected, on_gloo = _results("gloo", tmp_path / "gloo")
    found, on_shm = _results("shm", tmp_path / "shm")
    different = [
        f"shm: {name}: {difference}"
        for name in found
        if name in expected
        for difference in differences(found[name], expected[name], "rank")
    ]
    if problems := on_gloo + on_shm + different:
        pytest.fail("\n".join(problems), pytrace=False)
