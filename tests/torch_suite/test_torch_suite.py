"""Every test that torch runs on the CPU, with Gloo or with MPI, passes on the transports."""

from functools import partial

import pytest

from support.ranks import run
from torch_suite import harness

pytestmark = pytest.mark.shm

#: They call `dist.monitored_barrier`, which before torch 2.14 rejects any backend that is not named
#: "gloo", and they expect the text of Gloo's errors. The manual lists that limit.
EXCLUDED = {
    "test_monitored_barrier_failure_order",
    "test_monitored_barrier_gloo",
    "test_monitored_barrier_gloo_subgroup",
    "test_monitored_barrier_wait_all_ranks",
}
FOR_CPU = [name for name in harness.TESTS if harness.reason_to_skip(name) is None]
SELECTED = [name for name in FOR_CPU if name not in EXCLUDED]


def test_torch_does_not_skip_the_suite():
    assert EXCLUDED.issubset(FOR_CPU)
    assert len(SELECTED) >= 120
    for name in ("all_reduce_sum", "all_to_all", "send_recv", "DistributedDataParallelCPU"):
        assert f"test_{name}" in SELECTED


@pytest.mark.parametrize("name", SELECTED)
@pytest.mark.parametrize("backend", ["shm", "sockets"])
def test_passes(backend, name, tmp_path):
    main = partial(harness.run_on_rank, backend, name, tmp_path)
    size = harness.size_for(name)
    passed = run(size, main, env=lambda rank: {"GLOO_SOCKET_IFNAME": "lo"})
    assert passed == [True] * size
