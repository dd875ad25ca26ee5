import pytest

from support.programs import ROOT


@pytest.fixture(scope="session")
def preloaded():
    return ["support.preload", "torch_suite.harness"]


@pytest.fixture(autouse=True)
def _example_importable(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples" / "socket_backend")
