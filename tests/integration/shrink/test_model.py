"""spin checks the election's model, tests/models/election.pml, for at most one new world."""

import shutil

import pytest

from support.programs import ROOT, execute, need

MODEL = ROOT / "tests" / "models" / "election.pml"
#: Three ranks on one host. Any of them may be excluded.
SMALL = {"RANKS": 3, "DECISIONS": 3, "HOST_A": 0b111, "EXCLUDABLE": 0b111}
#: Ranks 2 and 3 become candidates only in a later roster.
FEW_CANDIDATES = {"RANKS": 4, "DECISIONS": 3, "HOST_A": 0b1111, "EXCLUDABLE": 0, "CANDIDATES": 0b11}
#: Two ranks on one host, and two newcomers on another.
GROWING = {"RANKS": 4, "DECISIONS": 3, "HOST_A": 0b0011, "EXCLUDABLE": 0, "NEWCOMERS": 0b1100}
#: One of three ranks would be a majority with the two newcomers.
OUTNUMBERED = GROWING | {"RANKS": 5, "NEWCOMERS": 0b11000, "MORTAL": 0}


def search(folder, bounds, *variants):
    """Return the verifier's report."""
    need("spin", "gcc")
    shutil.copy(MODEL, folder)
    defines = [f"-D{name}={value}" for name, value in bounds.items()]
    defines += [f"-D{name}" for name in variants]
    execute(["spin", *defines, "-a", MODEL.name], cwd=folder)
    level = "-O0" if variants else "-O1"  # A counterexample is found at once.
    execute(["gcc", level, "-w", "-DSAFETY", "-DNOREDUCE", "-o", "pan", "pan.c"], cwd=folder)
    return execute([folder / "pan", "-w22"], cwd=folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    "bounds",
    [
        SMALL,
        SMALL | {"HOST_A": 0b011},
        {"RANKS": 4, "DECISIONS": 3, "HOST_A": 0b0111, "EXCLUDABLE": 0},
        FEW_CANDIDATES,
        GROWING,
        OUTNUMBERED,
    ],
    ids=[
        "3 ranks on one host",
        "3 on two hosts",
        "4 on two hosts",
        "4 on one host",
        "2 join 2",
        "2 join 3",
    ],
)
def test_at_most_one_world_comes_of_one(bounds, tmp_path):
    report = search(tmp_path, bounds)
    assert "errors: 0" in report
    assert "Full statespace search" in report
    for sign_of_a_partial_search in ("Search not completed", "depth too small", "out of memory"):
        assert sign_of_a_partial_search not in report


FLAWS = {
    "NO_MAJORITY": SMALL,
    "NO_CONFIRMATION": SMALL,
    "REFUSAL_IS_DEATH": SMALL,
    "NO_WARNING": SMALL,
    "NO_OUTSIDERS": SMALL,
    "NEW_CANDIDATES_DISCOUNT": FEW_CANDIDATES,
    "EARLY_ADMISSION": OUTNUMBERED,
}


@pytest.mark.slow
@pytest.mark.parametrize("flaw", FLAWS)
def test_without_any_one_rule_two_worlds_can_form(flaw, tmp_path):
    report = search(tmp_path, FLAWS[flaw], flaw)
    assert "errors: 1" in report
    assert "assertion violated" in report


@pytest.mark.parametrize(
    ("claim", "bounds"),
    [("NO_WORLD", SMALL), ("NO_WORLD_OF_A_MINORITY", SMALL), ("NO_WORLD_OF_NEWCOMERS", GROWING)],
)
def test_a_new_world_can_form(claim, bounds, tmp_path):
    """The model asserts that it cannot, and spin finds a run in which it does."""
    report = search(tmp_path, bounds, claim)
    assert "errors: 1" in report
    assert "assertion violated" in report
