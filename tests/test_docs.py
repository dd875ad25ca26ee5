import re

from support.programs import ROOT
from support.ranks import run


def test_the_readmes_example():
    (source,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)

    def main(rank):
        exec(source, names := {})
        return names["loss"].item()

    first, second = run(2, main)
    assert first == second > 0


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\(([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)


def test_the_tutorial_matches_its_examples():
    examples = ROOT / "examples"
    tutorial = (ROOT / "docs" / "writing-a-backend.md").read_text()
    assert (examples / "socket_backend" / "pyproject.toml").read_text() in tutorial
    assert len((examples / "socket_backend" / "acme_sockets.py").read_text().splitlines()) < 100
    assert len((examples / "native_backend" / "acme_native.py").read_text().splitlines()) < 50
