"""The manual's commands are valid, and its links and names exist."""

import inspect
import re
import shlex

import pytest

import meshcore
from meshcore.cli import main
from support.programs import ROOT, blocks

PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = ROOT / "docs" / "writing-a-backend.md"


def test_commands_are_accepted(monkeypatch, tmp_path):
    """`plan` really runs. The other commands have their own tests, and are only parsed here."""
    for name in ("bench", "check", "doctor", "explain", "run", "status"):
        monkeypatch.setattr(f"meshcore.cli.{name}.run", lambda options: 0)
    monkeypatch.chdir(tmp_path)
    texts = [block for page in PAGES for block in blocks(page, "sh")]
    texts += [path.read_text() for path in ROOT.glob("meshcore/cli/**/*.py")]
    lines = re.findall(r"^(?:  )?(?:srun )?meshcore ([^>\n]*)", "\n".join(texts), re.MULTILINE)
    assert len(lines) > 15
    for line in lines:
        assert main(shlex.split(line, comments=True)) == 0


def test_link_targets_exist():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)
            if anchor:
                titles = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
                assert anchor in [re.sub("[.,]", "", t).lower().replace(" ", "-") for t in titles]


@pytest.mark.parametrize("kind", ["DeviceMesh", "Layout", "World", "Communicator"])
def test_the_api_page_lists_every_member(kind):
    manual = (ROOT / "docs" / "api.md").read_text()
    for name in dir(getattr(meshcore, kind)):
        assert name.startswith("_") or re.search(rf"`{name}[`(]", manual), name


@pytest.mark.parametrize("contract", [meshcore.Transport, meshcore.StreamTransport])
def test_the_tutorial_shows_each_signature(contract):
    for name, method in vars(contract).items():
        if inspect.isfunction(method):
            arguments = ", ".join(list(inspect.signature(method).parameters)[1:])
            forms = arguments, re.sub("(timeout|stream)$", "...", arguments)
            assert any(f"`{name}({form})`" in TUTORIAL.read_text() for form in forms), name


def test_the_tutorial_matches_its_examples():
    examples = ROOT / "examples"
    assert blocks(TUTORIAL, "toml") == [
        (examples / "socket_backend" / "pyproject.toml").read_text()
    ]
    hook, suite, _ = blocks(TUTORIAL, "python")
    assert hook in (examples / "socket_backend" / "acme_sockets.py").read_text()
    names = {}
    exec(suite, names)
    assert names["TestSockets"].backend == "sockets"
    assert len((examples / "socket_backend" / "acme_sockets.py").read_text().splitlines()) < 100
    assert len((examples / "native_backend" / "acme_native.py").read_text().splitlines()) < 50
