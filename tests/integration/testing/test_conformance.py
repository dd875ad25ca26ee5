"""Our own backends, through the kit that vendors use."""

import pytest

from meshcore.testing import BackendConformance
from support.programs import ROOT


@pytest.fixture(autouse=True)
def _examples_importable(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples" / "socket_backend")


@pytest.mark.slow
@pytest.mark.bridge
class TestGloo(BackendConformance):
    backend = "gloo"


@pytest.mark.bridge
@pytest.mark.shm
class TestShm(BackendConformance):
    backend = "shm"


@pytest.mark.slow
class TestLocal(BackendConformance):
    backend = "local"
    ranks = 1


@pytest.mark.slow
class TestDerivedFromSendAndRecv(BackendConformance):
    backend = "sockets"
    plugins = ("acme_sockets",)
