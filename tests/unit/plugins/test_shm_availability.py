"""The shared-memory plugin says why it cannot run."""

import sys

import pytest

import meshcore
from meshcore import BackendUnavailableError

pytestmark = pytest.mark.shm


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda patch: patch.setattr(sys, "platform", "darwin"), "needs Linux.*darwin"),
        (lambda patch: patch.setenv("MESHCORE_SHM", " Off\n"), "MESHCORE_SHM switches it off"),
        (lambda patch: patch.setitem(sys.modules, "meshcore_shm._native", None), "C compiler"),
    ],
)
def test_why_it_is_unavailable(monkeypatch, change, reason):
    meshcore.get_backend("shm")
    with monkeypatch.context() as patch:
        change(patch)
        with pytest.raises(BackendUnavailableError, match=reason):
            meshcore.get_backend("shm")
