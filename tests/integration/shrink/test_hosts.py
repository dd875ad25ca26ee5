"""`World.shrink` on two hosts, whose link can be cut or put behind a firewall."""

import os
import time

import pytest
import torch.distributed as dist

import meshcore
from meshcore import CommError, LeftOutError
from support.expect import assert_all_raise
from support.hosts import dealt, two_hosts
from support.programs import execute, need
from support.ranks import await_exit, outcomes, run
from support.shrinking import (
    file_barrier,
    freeze,
    is_stopped,
    kill,
    listening,
    meet,
    members,
    shrink_port,
    strike,
    survive,
    wait_until,
    wake,
)


@pytest.fixture
def hosts(tmp_path):
    with two_hosts(tmp_path) as pair:
        yield pair


def cut_link():
    """Packets vanish, in both directions, and no error comes back."""
    execute(["ip", "link", "set", "eth0", "address", "02:00:00:00:00:99", "arp", "off"])
    execute(["ip", "neighbour", "flush", "dev", "eth0"])


def set_link(state):
    execute(["ip", "link", "set", "eth0", state])


@pytest.fixture
def firewall():
    need("nft")


def reject(match):
    """This host's firewall answers the matching packets as if no process listened."""
    chain = f"type filter hook input priority 0; {match} reject with tcp reset;"
    execute(["nft", f"table inet test {{ chain input {{ {chain} }}; }}"])


def reject_other_host():
    reject('iifname "eth0" tcp flags & rst == 0')


def stop_rejecting():
    execute(["nft", "delete table inet test"])


def split(world, cut, folder, cutters=(0,)):
    meet(world)
    file_barrier(folder, "met", world.rank, world.size)
    if world.rank in cutters:
        cut()
    file_barrier(folder, "cut", world.rank, world.size)


def assert_only_a_majority_went_on(found, pattern):
    for side in "ab":
        ranks = [rank for rank, host in enumerate(pattern) if host == side]
        if 2 * len(ranks) > len(pattern):
            assert [found[rank].value for rank in ranks] == [ranks] * len(ranks)
        else:
            others = tuple(rank for rank in range(len(pattern)) if rank not in ranks)
            assert_all_raise([found[r] for r in ranks], CommError, "without a majority", others)


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pattern", "cut"),
    [("aaabb", cut_link), ("aabbb", cut_link), ("aabb", lambda: set_link("down"))],
)
def test_only_a_majority_goes_on_when_the_network_splits(hosts, pattern, cut, tmp_path):
    def main(rank):
        split(world := meshcore.init(), cut, tmp_path)
        return members(world.shrink(timeout=2), rank)

    found = outcomes(len(pattern), main, env=dealt(hosts, pattern))
    assert_only_a_majority_went_on(found, pattern)


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["aabb", "abb"])
def test_only_a_majority_goes_on_behind_a_firewall_that_rejects(hosts, firewall, pattern, tmp_path):
    def main(rank):
        split(world := meshcore.init(), reject_other_host, tmp_path, (0, len(pattern) - 1))
        return members(world.shrink(), rank)

    found = outcomes(len(pattern), main, env=dealt(hosts, pattern))
    assert_only_a_majority_went_on(found, pattern)


@pytest.mark.slow
def test_a_rank_that_is_cut_off_until_the_job_has_ended_does_not_go_on(hosts, tmp_path):
    def main(rank):
        world = meshcore.init()
        pids = members(world, os.getpid())
        split(world, lambda: set_link("down"), tmp_path)
        if rank:
            return members(world.shrink(timeout=1), rank)
        for pid in pids[1:]:
            await_exit(pid)
        set_link("up")
        return world.shrink().size

    found = outcomes(3, main, env=dealt(hosts, "abb"))
    assert_all_raise(found[:1], CommError, "without a majority.*pass min_size", (1, 2))
    assert [outcome.value for outcome in found[1:]] == [[1, 2]] * 2


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["aaa", "aaaab"])
def test_a_frozen_rank_that_was_never_told_does_not_go_on_after_the_job_has_ended(
    hosts, firewall, pattern, tmp_path
):
    """The deaths on its own host are real, but those ranks have finished in a world without it."""
    frozen = [0] if pattern == "aaa" else [0, 1]

    def main(rank):
        world = meshcore.init()
        pids = members(world, os.getpid())
        if rank in frozen:
            reject(f"tcp dport {shrink_port(world)}")
        strike(world, freeze, *frozen)
        if rank in frozen:
            return world.shrink(timeout=3).size
        wait_until(lambda: all(is_stopped(pids[other]) for other in frozen))
        with world.shrink(timeout=0.5) as world:
            found = members(world, rank)
        file_barrier(tmp_path, "closed", rank, len(found))
        if rank == 2:
            stop_rejecting()
            for other in frozen:
                wake(pids[other])
        return found

    found = outcomes(len(pattern), main, env=dealt(hosts, pattern))
    assert_all_raise(found[: len(frozen)], CommError, "without a majority")
    survivors = list(range(len(frozen), len(pattern)))
    assert [found[rank].value for rank in survivors] == [survivors] * len(survivors)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pattern", "min_sizes", "goes_on"),
    [
        ("aab", [None, None], True),
        ("aabb", [None, None], False),
        ("aabb", [2, None], False),
        ("aabb", [2, 1], True),
    ],
)
def test_deaths_on_another_host_need_a_majority_or_min_size(hosts, pattern, min_sizes, goes_on):
    dead = tuple(range(2, len(pattern)))

    def main(rank):
        strike(world := meshcore.init(), kill, *dead)
        return members(world.shrink(min_size=min_sizes[rank]), rank)

    if goes_on:
        assert survive(len(pattern), main, dead, env=dealt(hosts, pattern)) == [[0, 1]] * 2
    else:
        found = outcomes(len(pattern), main, env=dealt(hosts, pattern), unawaited=dead)
        assert_all_raise(found[:2], CommError, "without a majority.*refused connections", dead)


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["aa", "ab"])
def test_a_mesh_waits_for_a_late_rank_whose_port_is_rejected(hosts, firewall, pattern):
    def main(rank):
        world = meshcore.init()
        if rank == 1:
            reject(f"tcp dport {shrink_port(world)}")
        meet(world)
        if rank == 1:
            time.sleep(3.5)
        return members(world, rank)

    assert run(2, main, env=dealt(hosts, pattern)) == [[0, 1]] * 2


@pytest.mark.slow
def test_a_shrink_outlasts_a_stalled_name_lookup(tmp_path):
    """A process's first TCPStore stalls for 7 s. After a FileStore, that is in the shrink."""

    def main(rank):
        world = meshcore.World(dist.FileStore(str(tmp_path / "store"), 3), rank, 3, device="cpu")
        strike(world, kill, 0)
        began = time.monotonic()
        with world.shrink(timeout=1) as world:
            return time.monotonic() - began, members(world, rank)

    with two_hosts(tmp_path, dns_stalls=True) as hosts:
        env = dealt(hosts, "aaa", GLOO_SOCKET_IFNAME="lo")
        found = outcomes(3, main, env=env, unawaited=[0])[1:]
    assert [outcome.error for outcome in found] == [None, None]
    for seconds, ranks in (outcome.value for outcome in found):
        assert seconds >= 7, "no lookup stalled"
        assert ranks == [1, 2]


@pytest.mark.slow
def test_ranks_that_were_cut_off_learn_that_they_are_left_out_once_the_link_is_back(
    hosts, tmp_path
):
    def main(rank):
        split(world := meshcore.init(), lambda: set_link("down"), tmp_path)
        try:
            world = world.shrink(timeout=1 if rank else 30)
        finally:
            (tmp_path / f"out-{rank}").touch()
        if rank == 1:
            hosts[0].shell("ip link set eth0 up")
        wait_until((tmp_path / "out-0").exists)
        return members(world, rank)

    found = outcomes(3, main, env=dealt(hosts, "abb"))
    assert_all_raise(found[:1], LeftOutError, r"rank 0 was left out \(did not answer\)")
    assert [outcome.value for outcome in found[1:]] == [[1, 2]] * 2
