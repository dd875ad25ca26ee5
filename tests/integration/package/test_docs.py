"""The manual's Python blocks run."""

import pytest

from support.programs import ROOT, blocks
from support.ranks import run

PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]
#: The code on these pages has its own tests.
TESTED_ELSEWHERE = [
    ROOT / "docs" / f"{n}.md" for n in ("writing-a-backend", "frameworks", "cluster")
]


@pytest.mark.shm
@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if blocks(p, "python") and p not in TESTED_ELSEWHERE],
    ids=lambda p: p.name,
)
def test_python_blocks_run_in_order(page):
    source = "\n".join(blocks(page, "python"))

    def job(rank):
        names = {}
        exec(source, names)
        return names["mesh"].size()

    assert run(4, job) == [4] * 4
