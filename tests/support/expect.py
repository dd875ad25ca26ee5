"""What tests of faults expect."""

import re

import torch

from meshcore import init_device_mesh


def assert_all_raise(found, kind, message, ranks=None):
    for outcome in found:
        assert isinstance(outcome.error, kind), outcome
        assert re.search(message, str(outcome.error), re.DOTALL), outcome.error
        assert ranks is None or outcome.error.ranks == ranks


def works():
    mesh = init_device_mesh("cpu", (-1,))
    t = torch.ones(1)
    mesh.comm().all_reduce(t)
    return t.item() == mesh.size()
