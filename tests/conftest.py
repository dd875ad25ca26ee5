import multiprocessing.forkserver
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import meshcore

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

pytest.register_assert_rewrite("support")


def pytest_collection_modifyitems(items):
    """Long files go first, and those that compute take turns with those that wait."""
    first = ["launchers", "verdicts", "faults", "mpi", "failures", "conformance", "hosts"]
    first += ["harmless", "run", "startup", "compiled", "recovery", "process", "evidence"]
    first += ["on_fault", "expected", "grow", "errors", "respawn", "watched"]
    order = {f"test_{name}": index for index, name in enumerate(first)}
    items.sort(key=lambda item: order.get(item.path.stem, len(order)))


@pytest.fixture(scope="session")
def preloaded():
    return ["support.preload"]


@pytest.fixture(autouse=True, scope="session")
def _quick_processes(preloaded):
    tests = Path(__file__).parent
    startup = tests / "support" / "startup"
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(startup)
        patch.setenv("PYTHONPATH", f"{startup}{os.pathsep}{tests}", prepend=os.pathsep)
        # The first to start the fork server decides what it preloads.
        multiprocessing.forkserver.set_forkserver_preload(preloaded)
        multiprocessing.forkserver.ensure_running()
        yield


@pytest.fixture(autouse=True)
def _outside_any_job(monkeypatch, request):
    """Tests see no launcher and no settings but their own, and leave no default world."""
    prefixes = (
        "MESHCORE_",
        "SLURM_",
        "OMPI_COMM",
        "PMI",
        "PALS_",
        "TORCHELASTIC_",
        "MASTER_",
        "MV2_",
        "JSM_",
    )
    for name in os.environ:
        if name.startswith(prefixes) or name in ("RANK", "WORLD_SIZE", "GLOO_SOCKET_IFNAME"):
            monkeypatch.delenv(name)
    if not request.node.get_closest_marker("shm"):
        monkeypatch.setenv("MESHCORE_SHM", "0")
    yield
    meshcore.shutdown()


@pytest.fixture(params=["gloo", pytest.param("shm", marks=pytest.mark.shm)])
def backend(request):
    """Runs a test twice, with each of the two as the automatic choice."""
    return request.param
