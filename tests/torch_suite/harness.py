"""Imports `torch.testing._internal.distributed.distributed_test`, and runs one test on one rank.

The suite decides at import, from a backend's name, which tests to skip, and would skip most of them
for a name that it does not know. So it is imported as for Gloo, and each rank then sets the name.
"""

import gc
import importlib
import itertools
import os
import unittest
from datetime import timedelta
from unittest import mock

import torch.distributed as dist
from torch.testing._internal import common_distributed, common_utils

import meshcore

_USUAL_SIZE = 3
_NEEDS_FOUR_RANKS = "Test requires an exact world size of 4"
_TIMEOUT = timedelta(seconds=60)

#: These tests match an error against Gloo's text. They are given meshcore's in its place.
_OWN_MESSAGES = {
    "test_barrier_timeout_full_group": "barrier on .* timed out after 1 s",
    "test_barrier_timeout_global": "barrier on .* timed out after 1 s",
    "test_barrier_timeout_group": "barrier on .* timed out after 5 s",
    "test_monitored_barrier_gloo_rank_0_timeout": "ranks 1.*2 did not come to monitored_barrier",
}


def _mark_for_gpu(test):
    test.needs_gpu = True
    return test


def _unchanged(test):
    return test


def _import_suite():
    decorators = mock.patch.multiple(
        common_distributed,
        # torch's versions look for a GPU only once the ranks have been started.
        skip_if_no_gpu=_mark_for_gpu,
        skip_if_lt_x_gpu=lambda count, allow_cpu=False: _unchanged if allow_cpu else _mark_for_gpu,
        # It asks for 8 ranks, except on MPI, but the tests under it use only ranks 0 to 2.
        skip_if_small_worldsize=_unchanged,
    )
    variables = {"BACKEND": "gloo", "WORLD_SIZE": str(_USUAL_SIZE), "INIT_METHOD": "file://"}
    with decorators, mock.patch.dict(os.environ, variables):
        return importlib.import_module("torch.testing._internal.distributed.distributed_test")


suite = _import_suite()


class Case(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    def _barrier(self, wait_for=None, timeout=None):
        """torch's version polls files ten times a second, and gives up after 10 s."""
        key = f"barrier/{next(self.barrier_numbers)}"
        if self.store.add(f"{key}/arrived", 1) == (wait_for or int(self.world_size)):
            self.store.set(key, "")
        self.store.wait([key], _TIMEOUT)

    def assertRaisesRegex(self, kind, pattern, *arguments, **keywords):  # noqa: N802
        pattern = _OWN_MESSAGES.get(self._testMethodName, pattern)
        return super().assertRaisesRegex(kind, pattern, *arguments, **keywords)  # noqa: PT027


TESTS = unittest.TestLoader().getTestCaseNames(Case)


def reason_to_skip(name):
    """Why torch would not run this test on the CPU, with Gloo or with MPI. None if it would."""
    if getattr(getattr(Case, name), "needs_gpu", False):
        return "needs a GPU"
    reason = _torchs_reason(name)
    if reason == _NEEDS_FOUR_RANKS or reason.startswith("Only MPI supports"):
        return None
    return reason or None


def size_for(name):
    return 4 if _torchs_reason(name) == _NEEDS_FOUR_RANKS else _USUAL_SIZE


def _torchs_reason(name):
    """torch marks a skipped test with an attribute, and the test still runs when it is called."""
    return getattr(getattr(Case, name), "__unittest_skip_why__", "")


def run_on_rank(backend, name, folder, rank):
    """Returns True once the test's body has passed. A test that skips itself raises."""
    meshcore.register_plugin(importlib.import_module("acme_sockets"))
    meshcore.register_with_torch()
    # These tests read the name only to choose a CPU model, and have none for an unknown name.
    suite.BACKEND = "mpi" if name.startswith("test_accumulate_gradients_no_sync") else backend
    suite.INIT_METHOD = f"file://{folder}/second_store"
    os.environ.update(BACKEND=backend, INIT_METHOD=suite.INIT_METHOD, TEMP_DIR=str(folder))
    (folder / "test_dir").mkdir(exist_ok=True)

    case = Case(name)
    case.rank, case.file_name = rank, str(folder / "store")
    case.store, case.barrier_numbers = dist.FileStore(str(folder / "barriers")), itertools.count()
    dist.init_process_group(backend, case.init_method, _TIMEOUT, size_for(name), rank)
    assert dist.group.WORLD.name() == backend
    common_utils.set_rng_seed()
    getattr(case, name)()
    case.barrier_numbers = iter(["end"])  # Ranks outside a test's group skip its barriers.
    case._barrier()
    dist.destroy_process_group()
    return True


gc.freeze()  # A forked rank's collector would otherwise copy every page that it inherits.
