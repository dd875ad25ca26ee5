"""The example plugins of earlier releases pass today's conformance kit."""

import sys

import pytest

from support import release
from support.programs import execute

RELEASES = sorted((release.TESTS / "releases").iterdir())


def distinct_plugins():
    """The releases' example plugins for the CPU. Of identical files, only one is listed."""
    by_content = {}
    for folder in RELEASES:
        for backend, module in (("acme", "acme_native"), ("sockets", "acme_sockets")):
            source = (folder / f"{module}.py").read_bytes()
            case = pytest.param(folder, backend, module, id=f"{folder.name}-{backend}")
            by_content.setdefault(source, case)
    return list(by_content.values())


@pytest.mark.releases
@pytest.mark.parametrize(("folder", "backend", "module"), distinct_plugins())
def test_released_example_plugins_pass_the_kit(folder, backend, module):
    source = f"""
from meshcore.testing import check_backend
results = check_backend({backend!r}, 2, plugins=[{module!r}])
assert [result.failure for result in results if result.failure] == []
assert sum(result.status not in ("skipped", "unsupported") for result in results) > 20
"""
    execute([sys.executable, "-c", source], env={"PYTHONPATH": folder})
