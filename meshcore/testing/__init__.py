"""The conformance kit: tests any backend against the whole contract, on real processes."""

from collections.abc import Sequence
from typing import Any

from meshcore.testing._checks import CHECKS
from meshcore.testing._runner import Result, check_backend

__all__ = ["BackendConformance", "Result", "check_backend"]


class BackendConformance:
    """Subclass it under a name that pytest collects, and name the backend:

        class TestAcme(meshcore.testing.BackendConformance):
            backend = "acme"

    Each check becomes a test. One that the backend's capabilities rule out is skipped.
    """

    backend: str
    #: The most ranks to use. The default is 4, or the number of devices if that is less.
    ranks: int | None = None
    #: The default is the backend's first device type.
    device_type: str | None = None
    #: Modules to register as plugins, for a backend that is not installed.
    plugins: Sequence[str] = ()

    def pytest_generate_tests(self, metafunc: Any) -> None:
        if metafunc.function.__name__ == "test_conforms":
            metafunc.parametrize("check", [check.name for check in CHECKS])

    def test_conforms(self, check: str) -> None:
        import pytest

        subclass = type(self)
        if subclass not in _results:
            found = check_backend(
                self.backend, self.ranks, device_type=self.device_type, plugins=self.plugins
            )
            _results[subclass] = {result.name: result for result in found}
        result = _results[subclass][check]
        if result.failure:
            pytest.fail(result.failure, pytrace=False)
        if result.status in ("unsupported", "skipped"):
            pytest.skip(f"{self.backend} cannot do this, or has too few ranks for it")


# Starting processes is the main cost, so all of a subclass's checks run with its first test.
_results: dict[type, dict[str, Result]] = {}
