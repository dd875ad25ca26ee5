"""The manual's code runs, and its links and names lead somewhere."""

import inspect
import re
import shlex

import pytest

import meshcore
from meshcore.cli import main
from support.programs import ROOT
from support.ranks import run

PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = ROOT / "docs" / "writing-a-backend.md"
#: Their code has tests of its own.
APART = [TUTORIAL, ROOT / "docs" / "frameworks.md"]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.shm
@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p, "python") and p not in APART], ids=lambda p: p.name
)
def test_python_blocks_run_in_order(page):
    source = "\n".join(blocks(page, "python"))

    def job(rank):
        exec(source, names := {})
        return names["mesh"].size()

    assert run(4, job) == [4] * 4


def test_commands_are_accepted(monkeypatch, tmp_path):
    """Plans are made. The other commands, which have tests of their own, are only parsed."""
    for name in ("bench", "check", "doctor", "run", "status"):
        monkeypatch.setattr(f"meshcore.cli.{name}.run", lambda options: 0)
    monkeypatch.chdir(tmp_path)
    texts = [block for page in PAGES for block in blocks(page, "sh")]
    texts += [path.read_text() for path in ROOT.glob("meshcore/cli/**/*.py")]
    lines = re.findall(r"^(?:  )?(?:srun )?meshcore ([^>\n]*)", "\n".join(texts), re.MULTILINE)
    assert len(lines) > 15
    for line in lines:
        assert main(shlex.split(line, comments=True)) == 0


def test_links_lead_somewhere():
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
    exec(suite, names := {})
    assert names["TestSockets"].backend == "sockets"
    assert len((examples / "socket_backend" / "acme_sockets.py").read_text().splitlines()) < 100
    assert len((examples / "native_backend" / "acme_native.py").read_text().splitlines()) < 50
