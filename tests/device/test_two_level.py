"""The kit on two-level groups of the test device, alone and beside CPU ranks."""

import pytest

from meshcore.testing import check_backend
from meshcore.testing._checks import CHECKS
from support.two_level import assert_conforms

#: DTensor's random state and FSDP2's shards belong to one device type.
ACROSS_DEVICES = [check.name for check in CHECKS if not check.destructive]


def test_one_island():
    only = ["all_reduce", "sendrecv", "tags", "FSDP2", "close and leaks", "timeouts", "dead peer"]
    results = check_backend("two_level", 2, device_type="acme", only=only)
    assert [result.failure for result in results if result.failure] == []


@pytest.mark.parametrize("name", [c.name for c in CHECKS])
def test_beside_cpu_ranks(tmp_path, name):
    assert_conforms(4, [name], tmp_path, lambda rank: "acme" if rank % 2 else "cpu")
