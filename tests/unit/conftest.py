"""These tests run in pytest's own process. One that starts another belongs in integration/."""

import multiprocessing.process
import subprocess

import pytest


@pytest.fixture(autouse=True)
def _no_processes(monkeypatch):
    def refuse(*arguments, **keywords):
        pytest.fail("A unit test may not start a process. Move it to tests/integration.")

    monkeypatch.setattr(subprocess.Popen, "_execute_child", refuse)
    monkeypatch.setattr(multiprocessing.process.BaseProcess, "start", refuse)
