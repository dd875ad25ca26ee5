"""`World.shrink` on two hosts, whose link can be cut."""

import time

import pytest

import meshcore
from meshcore import CommError, LeftOutError
from support.expect import assert_all_raise
from support.hosts import dealt, two_hosts
from support.programs import execute
from support.ranks import outcomes
from support.shrinking import kill, listening, meet, members, strike


@pytest.fixture
def hosts(tmp_path):
    with two_hosts(tmp_path, dns_stalls=True) as pair:
        yield pair


def cut_link():
    """Packets vanish, in both directions, and no error comes back."""
    execute(["ip", "link", "set", "eth0", "address", "02:00:00:00:00:99", "arp", "off"])
    execute(["ip", "neighbour", "flush", "dev", "eth0"])


def set_link(state):
    execute(["ip", "link", "set", "eth0", state])


def split(world, cut, folder):
    meet(world)
    (folder / f"met-{world.rank}").touch()
    if world.rank == 0:
        while len(list(folder.glob("met-*"))) < world.size:
            time.sleep(0.01)
        cut()
        (folder / "cut").touch()
    while not (folder / "cut").exists():
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("pattern", "master"), [("aabb", "node-a"), ("abab", "10.77.0.1"), ("aabb", "[fd77::1]")]
)
def test_the_store_moves_from_host_to_host(hosts, pattern, master):
    def main(rank):
        world, found = meshcore.init(), []
        for _ in range(2):
            strike(world, kill, 0)
            world = world.shrink()
            found.append(members(world, rank))
        return found, listening()

    found = outcomes(4, main, env=dealt(hosts, pattern, MASTER_ADDR=master), unawaited=[0, 1])[2:]
    assert [outcome.value[0] for outcome in found] == [[[1, 2, 3], [2, 3]]] * 2
    own = {"127.0.0.1", hosts[1].address, hosts[1].address6}
    assert found[-1].value[1] <= own
    assert all(outcome.took < 12 for outcome in found), "a DNS lookup stalled"


@pytest.mark.parametrize(
    ("pattern", "cut"),
    [("aaabb", cut_link), ("aabbb", cut_link), ("aabb", lambda: set_link("down"))],
)
def test_only_a_majority_goes_on_when_the_network_splits(hosts, pattern, cut, tmp_path):
    def main(rank):
        split(world := meshcore.init(), cut, tmp_path)
        return members(world.shrink(timeout=2), rank)

    found = outcomes(len(pattern), main, env=dealt(hosts, pattern))
    for side in "ab":
        ranks = [rank for rank, host in enumerate(pattern) if host == side]
        if 2 * len(ranks) > len(pattern):
            assert [found[rank].value for rank in ranks] == [ranks] * len(ranks)
        else:
            others = tuple(rank for rank in range(len(pattern)) if rank not in ranks)
            assert_all_raise([found[r] for r in ranks], CommError, "without a majority", others)


def test_ranks_that_were_cut_off_hear_that_they_are_left_out_once_the_link_is_back(hosts, tmp_path):
    def main(rank):
        split(world := meshcore.init(), lambda: set_link("down"), tmp_path)
        try:
            world = world.shrink(timeout=1 if rank else 30)
        finally:
            (tmp_path / f"out-{rank}").touch()
        if rank == 1:
            hosts[0].shell("ip link set eth0 up")
        while not (tmp_path / "out-0").exists():
            time.sleep(0.05)
        return members(world, rank)

    found = outcomes(3, main, env=dealt(hosts, "abb"))
    assert_all_raise(found[:1], LeftOutError, r"rank 0 was left out \(did not answer\)")
    assert [outcome.value for outcome in found[1:]] == [[1, 2]] * 2
