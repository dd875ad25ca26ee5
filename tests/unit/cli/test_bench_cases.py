"""`meshcore bench` notices wrong results."""

import pytest
import torch

from meshcore.cli import bench
from meshcore.cli.bench.cases import Case


@pytest.mark.parametrize("operation", sorted(set(bench.OPERATIONS) - {"barrier"}))
def test_a_call_that_does_nothing_is_wrong(operation):
    rank = 1 if operation == "broadcast" else 0  # A rank that should receive something.
    assert Case.make(operation, 1024, rank, 2, torch.device("cpu")).count_wrong(lambda: None)
