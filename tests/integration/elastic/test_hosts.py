"""Elastic jobs that lose a whole host."""

import socket

import pytest

import meshcore
from meshcore import elastic
from support.elastic_jobs import (
    assert_trained,
    await_newcomers,
    flag,
    train,
    values,
    with_newcomers,
)
from support.hosts import dealt, three_hosts, two_hosts
from support.programs import execute
from support.shrinking import kill, wait_until

pytestmark = pytest.mark.slow


def losing(lost, size, lose, layout="fsdp", **settings):
    """The processes in `lost` call `lose` in step 3. As many newcomers come after step 4."""

    def main(index):
        def hook(state, place):
            if place == 3 and index in lost:
                flag(f"leaving {index}").touch()
                wait_until(lambda: all(flag(f"leaving {other}").exists() for other in lost))
                lose()
            if state.world.size < size and place == 4:
                flag("shrunk").touch()
                await_newcomers(state.world, len(lost))

        if index >= size:
            wait_until(flag("shrunk").exists)
        result = elastic.run(snapshot_every=1, **settings)(train)(layout, hook)
        comm = meshcore.init_device_mesh("cpu", (-1,)).comm()
        return result, "".join(name[-1] for name in comm.all_gather_object(socket.gethostname()))

    return main


def vanish():
    """As at a power cut, no packet tells the other hosts."""
    execute(["ip", "link", "set", "eth0", "down"])
    kill()


def test_the_host_of_the_store_vanishes(tmp_path):
    """Only the watchdog notices it. The newcomers know the first port, and the hosts' names."""
    with three_hosts(tmp_path) as hosts:
        env = dealt(hosts, "aabbccbc", MESHCORE_ABORT_AFTER=8)
        main = losing([0, 1], 6, vanish)
        found = with_newcomers(6, 2, main, env=env, master="node-c,node-a", unawaited=[0, 1])
    results, orders = zip(*values(found, 0, 1), strict=True)
    assert_trained(results, 6)
    assert set(orders) == {"bbbccc"}


@pytest.mark.parametrize("layout", ["fsdp", "tp"])
def test_all_ranks_of_one_of_two_hosts_die(layout, tmp_path):
    """The replicas of what TP does not shard are on one host, so they need a copy too."""
    with two_hosts(tmp_path) as hosts:
        main = losing([0, 1], 4, kill, layout, min_size=2, multiple_of=2)
        env = dealt(hosts, "aabbaa")
        found = with_newcomers(4, 2, main, env=env, master="node-a,node-b", unawaited=[0, 1])
    results, orders = zip(*values(found, 0, 1), strict=True)
    assert_trained(results, 4)
    assert set(orders) == {"bbaa"}


def test_the_first_address_leads_to_a_store_on_another_host(tmp_path):
    with two_hosts(tmp_path) as hosts:
        main, env = losing([0], 4, kill), dealt(hosts, "abbab")
        found = with_newcomers(4, 1, main, env=env, master="node-a", unawaited=[0])
    results, orders = zip(*values(found, 0), strict=True)
    assert_trained(results, 4)
    assert set(orders) == {"bbba"}
