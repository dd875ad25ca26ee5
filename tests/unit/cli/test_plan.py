"""`meshcore plan`."""

import json
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

import meshcore
from meshcore.cli import main
from meshcore.cli.plan.placement import Placement
from support.programs import ROOT


@pytest.fixture
def plan(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")

    def call(line, *more):
        assert main(["plan", *line.split(" "), *map(str, more)]) == 0
        output = capsys.readouterr().out
        return json.loads(output) if "--json" in line else output

    return call


@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.integers(1, 20))
def test_against_enumeration(shape, per_host):
    layout = meshcore.Layout(shape, list("abcd"[: len(shape)]))
    placement = Placement(layout, per_host)
    for dim in placement.dimensions:
        groups = layout.groups(dim.name)
        hosts = [len({rank // per_host for rank in group}) for group in groups]
        assert [tuple(dim.group(number)) for number in range(dim.groups)] == groups
        assert [placement.hosts_of(dim.group(n)) for n in range(dim.groups)] == hosts
        assert dim.groups_across_hosts == sum(count > 1 for count in hosts)
        assert all(dim.number_of(r) == n for n, group in enumerate(groups) for r in group)
    if order := placement.better_order():
        reordered = meshcore.Layout([dim.size for dim in order], [dim.name for dim in order])
        assert not Placement(reordered, per_host).innermost.groups_across_hosts


@pytest.mark.parametrize("shape", [(2, 4), (8,), (1, 8, 1), (2, 1, 2, 2)])
def test_it_counts_communicators_as_a_world_does(plan, shape):
    dims = " ".join(f"d{index}={size}" for index, size in enumerate(shape))
    with meshcore.World.simulated(8, rank=5) as world:
        world.install()
        meshcore.init_device_mesh("cpu", shape)
        assert plan(f"{dims} --json")["communicators"] == len(world.communicators)


def test_groups_and_one_ranks_place(plan):
    line = "dp=-1 tp=8 --world-size 64 --ranks-per-host 8"
    report = plan(f"{line} --rank 13 --json")
    assert [dim["groups_across_hosts"] for dim in report["dimensions"]] == [8, 0]
    assert report["warning"] is None
    assert report["rank"]["coordinate"] == {"dp": 1, "tp": 5}
    assert report["rank"]["groups"]["dp"] == list(range(5, 64, 8))
    assert "{7,15,..,63}" in plan(line)
    assert "Rank 13 is local rank 5 of host 1." in plan(f"{line} --rank 13")


def test_the_warning_suggests_an_order(plan):
    assert "\n  dp=16 tp=4\n" in plan("tp=4 dp=16 --ranks-per-host 8")
    assert "no other order helps" in plan("dp=3 tp=3 --ranks-per-host 4 --json")["warning"]
    assert plan("a=2 b=16 c=1 --ranks-per-host 8 --json")["better_order"] == ["b", "c", "a"]


def test_spaces_and_commas_are_accepted(plan):
    clean = plan("dp=2 tp=4 --ranks-per-host 4")
    for line in ("dp=2,tp=4", "dp = 2, tp= 4\r\n", "dp=-1 --world-size 8 tp=4"):
        assert plan(f"{line} --ranks-per-host 4") == clean


def test_names_are_not_treated_as_markup(plan, tmp_path):
    name = "<b>&[red]:smile:é"
    assert name in plan(f"{name}=2 tp=2 --svg", tmp_path / "plan.svg")
    root = ElementTree.parse(tmp_path / "plan.svg").getroot()
    panels = root.findall("{*}g")
    assert panels[0].find("{*}text").text == f"{name}: 2 groups of 2"
    fills = [[cell.get("fill") for cell in panel.findall("{*}rect")] for panel in panels]
    assert [[row.index(fill) for fill in row] for row in fills] == [[0, 1, 0, 1], [0, 0, 2, 2]]


def test_the_readmes_picture_is_current(plan, tmp_path):
    line = "pp=2 dp=4 tp=4 --ranks-per-host 8 --svg"
    assert f"meshcore plan {line}" in (ROOT / "README.md").read_text()
    plan(line, tmp_path / "plan.svg")
    assert (tmp_path / "plan.svg").read_text() == (ROOT / "docs" / "plan.svg").read_text()
