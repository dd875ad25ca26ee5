"""The kit on two-level groups of the test device."""

import acme_streams
import pytest

import meshcore
from meshcore.testing._checks import CHECKS
from meshcore.testing._operations import OPERATIONS
from support.hosts import dealt, two_hosts
from support.ranks import run
from support.two_level import assert_conforms, check_collectives, parts_of

pytestmark = pytest.mark.shm


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    with two_hosts(tmp_path_factory.mktemp("hosts")) as made:
        yield made


def within_one_host(rank):
    """The test device's library cannot cross hosts. A vendor's plugin would say so like this."""
    acme_streams.AcmeBackend.unsuitable_reason = lambda _, spec: None if spec.one_host else "no"
    return "acme"


def test_each_host_is_an_island_if_the_backend_cannot_cross_hosts(hosts):
    def main(rank):
        comm = meshcore.init_device_mesh(within_one_host(rank), (5,), backend="two_level").comm()
        check_collectives(comm, "acme", lengths=[5, 100_003])
        return [ranks for backend, ranks in parts_of(comm).values() if backend == "acmeccl"]

    a, b = [(0, 2, 3)], [(1, 4)]
    assert run(5, main, env=dealt(hosts, "abaab")) == [a, b, a, a, b]


@pytest.mark.parametrize(
    "names",
    [
        ["all_reduce", "reduce_scatter", "broadcast", "all_to_all", "sendrecv"],
        [c.name for c in CHECKS if c.name not in OPERATIONS and not c.destructive],
        *([c.name] for c in CHECKS if c.destructive),
    ],
    ids=lambda names: names[0],
)
def test_the_kit_passes_on_two_islands(hosts, tmp_path, names):
    assert_conforms(4, names, tmp_path, within_one_host, env=dealt(hosts, "abab"))
