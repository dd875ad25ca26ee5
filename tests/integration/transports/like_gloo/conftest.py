import pytest

from support.programs import ROOT


@pytest.fixture(autouse=True)
def _examples_importable(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples" / "socket_backend")
