"""The API, flags and stored formats of each release in tests/releases still work."""

import json
import pickle
from pathlib import Path

import griffe
import pytest

from support import release

RELEASES = sorted((release.TESTS / "releases").iterdir())
for_each_release = pytest.mark.parametrize("folder", RELEASES, ids=lambda folder: folder.name)
#: The changes for which CHANGELOG.md has an upgrade step.
IN_CHANGELOG = {"meshcore.World.shrink(min_size): Parameter default was changed"}


def describe(breakage):
    path = breakage.obj.path
    if breakage.kind is griffe.BreakageKind.PARAMETER_CHANGED_DEFAULT:
        path += f"({breakage.old_value.name})"
    return f"{path}: {breakage.kind.value}"


def breakages(old, new):
    def load(name, lines):
        collection = griffe.ModulesCollection()
        module = griffe.visit(
            name.replace(".", "_"), Path(name), "\n".join(lines), modules_collection=collection
        )
        collection.set_member(module.name, module)
        return module

    return [
        describe(found)
        for name, lines in old.items()
        for found in griffe.find_breaking_changes(load(name, lines), load(name, new[name]))
        # A later backend may read more variables.
        if found.obj.name != "variables"
    ]


@for_each_release
def test_the_public_api(folder):
    released, now = json.loads((folder / "api.json").read_text()), release.api()
    assert set(breakages(released, now)) <= IN_CHANGELOG
    renamed = {name: [line.replace("abort=", "force=") for line in now[name]] for name in now}
    assert "meshcore.World.close: Parameter was removed" in breakages(released, renamed)


@for_each_release
def test_the_commands_flags(folder):
    now = release.flags()
    for command, flags in json.loads((folder / "flags.json").read_text()).items():
        assert set(flags) <= set(now[command]), command


@for_each_release
def test_pickled_layouts(folder):
    found = pickle.loads((folder / "layouts.pickle").read_bytes())
    assert found == release.layouts()
    assert [(layout.shape, layout.names, layout.ranks) for layout in found] == [
        ((2, 3), None, (0, 1, 2, 3, 4, 5)),
        ((2, 3), ("dp", "tp"), (7, 2, 5, 0, 3, 1)),
        ((3,), ("tp",), (0, 3, 1)),
        ((6,), ("tp_dp",), (7, 0, 2, 3, 5, 1)),
    ]


@pytest.mark.parametrize(
    "sample", sorted(release.TESTS.glob("releases/*/report.jsonl")), ids=lambda p: p.parent.name
)
def test_the_report_keeps_its_fields(sample, tmp_path):
    release.write_report(tmp_path / "report.jsonl")
    now = json.loads((tmp_path / "report.jsonl").read_text())
    released = json.loads(sample.read_text())
    assert {name: now.get(name) for name in released} == released
