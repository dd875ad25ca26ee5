"""With `abort_after`, the watchdog ends the rank that is stuck, and the job goes on."""

import json
import time

import pytest
import torch
import torch.distributed as dist

from meshcore import elastic
from meshcore._util.exits import ABORT_CODE
from support.elastic_jobs import (
    assert_trained,
    replace_one_of_three,
    train,
    values,
    with_newcomers,
)
from support.shrinking import freeze

pytestmark = pytest.mark.slow


def watched(report):
    return lambda index: {"MESHCORE_ABORT_AFTER": 6, "MESHCORE_REPORT": report}


def lines(report):
    return [(line["kind"], line["ranks"]) for line in map(json.loads, report.open())]


@pytest.mark.parametrize(
    ("fault", "victim", "code"), [(freeze, 0, -9), (lambda: time.sleep(600), 1, ABORT_CODE)]
)
def test_a_stuck_rank_is_ended_and_replaced(fault, victim, code, tmp_path):
    def main(index):
        hook = replace_one_of_three(index, victim, fault)
        return elastic.run(snapshot_every=1)(train)("fsdp", hook)

    found = with_newcomers(3, 1, main, env=watched(tmp_path / "report"), any_code=True)
    assert [outcome.code for outcome in found] == [code * (i == victim) for i in range(4)]
    assert_trained(values(found, victim), 3)
    expected = [("evicted", [victim]), ("shrunk", [victim]), ("grown", [])]
    assert [line for line in lines(tmp_path / "report") if line in expected] == expected


def test_a_deadlock_still_ends_the_job(tmp_path):
    def main(index):
        elastic.run()(lambda state: dist.recv(torch.ones(1), 1 - index))()

    found = with_newcomers(2, 0, main, env=watched(tmp_path / "report"), any_code=True)
    assert [outcome.code for outcome in found] == [ABORT_CODE] * 2
    assert [kind for kind, _ in lines(tmp_path / "report")] == ["deadlock", "aborted"]
