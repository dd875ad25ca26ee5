"""`meshcore plan` on huge worlds, in a new interpreter."""

import json

import pytest

from support.programs import python


def test_a_huge_world_fills_one_screen_and_needs_no_torch():
    output = python(
        """
import sys
from meshcore.cli import main
main("plan pp=16 dp=-1 cp=2 tp=16 --world-size 131072 --ranks-per-host 8".split())
assert "torch" not in sys.modules
""",
        env={"COLUMNS": 80},
    )
    assert "131,072 ranks on 16,384 hosts" in output
    assert len(output.splitlines()) <= 24
    assert max(map(len, output.splitlines())) <= 80


@pytest.mark.slow
def test_a_huge_group_is_listed_in_little_memory(tmp_path):
    """An eighth of the largest world, in an eighth of 2 GB."""
    python(
        """
import resource, sys
from meshcore.cli import main
resource.setrlimit(resource.RLIMIT_AS, (250_000_000, 250_000_000))
with open("plan.json", "w") as sys.stdout:
    main("plan dp=2097152 --rank 3 --json".split())
sys.stdout = sys.__stdout__
""",
        cwd=tmp_path,
    )
    assert json.loads((tmp_path / "plan.json").read_text())["rank"]["groups"]["dp"][-1] == 2**21 - 1
