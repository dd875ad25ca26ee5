"""What worked with a release, or was stored by one, works with this. See tests/releases."""

import json
import pickle
import sys
from pathlib import Path

import griffe
import pytest

from support import release
from support.programs import execute

RELEASES = sorted((release.TESTS / "releases").iterdir())
pytestmark = pytest.mark.parametrize("folder", RELEASES, ids=lambda folder: folder.name)


def breakages(old, new):
    def load(name, lines):
        collection = griffe.ModulesCollection()
        module = griffe.visit(
            name.replace(".", "_"), Path(name), "\n".join(lines), modules_collection=collection
        )
        collection.set_member(module.name, module)
        return module

    return [
        f"{found.obj.path}: {found.kind.value}"
        for name, lines in old.items()
        for found in griffe.find_breaking_changes(load(name, lines), load(name, new[name]))
        # A backend may come to read more variables.
        if found.obj.name != "variables"
    ]


def test_the_public_api(folder):
    released, now = json.loads((folder / "api.json").read_text()), release.api()
    assert breakages(released, now) == []
    renamed = {name: [line.replace("abort=", "force=") for line in now[name]] for name in now}
    assert "meshcore.World.close: Parameter was removed" in breakages(released, renamed)


def test_the_commands_flags(folder):
    now = release.flags()
    for command, flags in json.loads((folder / "flags.json").read_text()).items():
        assert set(flags) <= set(now[command]), command


def test_pickled_layouts(folder):
    found = pickle.loads((folder / "layouts.pickle").read_bytes())
    assert found == release.layouts()
    assert [(layout.shape, layout.names, layout.ranks) for layout in found] == [
        ((2, 3), None, (0, 1, 2, 3, 4, 5)),
        ((2, 3), ("dp", "tp"), (7, 2, 5, 0, 3, 1)),
        ((3,), ("tp",), (0, 3, 1)),
        ((6,), ("tp_dp",), (7, 0, 2, 3, 5, 1)),
    ]


@pytest.mark.releases
@pytest.mark.parametrize(("name", "module"), [("acme", "acme_native"), ("sockets", "acme_sockets")])
def test_the_example_plugins_as_they_stood(folder, name, module):
    source = f"""
from meshcore.testing import check_backend
results = check_backend({name!r}, 2, plugins=[{module!r}])
assert [result.failure for result in results if result.failure] == []
assert sum(result.status not in ("skipped", "unsupported") for result in results) > 20
"""
    execute([sys.executable, "-c", source], env={"PYTHONPATH": folder})
