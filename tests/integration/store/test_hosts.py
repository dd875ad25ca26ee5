"""Two hosts, with their own names, interfaces and /etc/hosts."""

import socket

import pytest
import torch

import meshcore
from meshcore import CommError, MismatchError, init_device_mesh
from support.expect import assert_all_raise, works
from support.hosts import dealt, two_hosts
from support.plugins import OtherGloo, register
from support.ranks import outcomes, run
from support.shrinking import listening


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    with two_hosts(tmp_path_factory.mktemp("hosts")) as pair:
        yield pair


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variables", "address"),
    [
        ({}, "address"),
        ({"GLOO_SOCKET_IFNAME": "^lo,docker"}, "address"),
        ({"GLOO_SOCKET_IFNAME": " ib, eth "}, "address"),
        ({"MASTER_ADDR": "[fd77::1]"}, "address6"),
    ],
)
def test_gloo_listens_where_the_other_host_reaches_it(hosts, variables, address):
    def main(rank):
        assert socket.gethostbyname(socket.gethostname()) == "127.0.1.1"
        mesh = init_device_mesh("cpu", (2, 2))
        t = torch.ones(1)
        for dim in (0, 1):
            mesh.comm(dim).all_reduce(t)
        return t.item(), listening()

    found = outcomes(4, main, env=dealt(hosts, "aabb", **variables))
    for outcome, host in zip(found, [hosts[0]] * 2 + [hosts[1]] * 2, strict=True):
        assert outcome.value[0] == 4
        assert getattr(host, address) in outcome.value[1]


@pytest.mark.parametrize("local_size", [None, 2])
def test_one_host_whose_name_does_not_resolve(tmp_path, local_size):
    with two_hosts(tmp_path, own_name=None) as pair:
        env = dealt(pair, "aa", LOCAL_WORLD_SIZE=local_size)
        found = outcomes(2, lambda rank: works() and listening(), env=env)
    assert [outcome.value for outcome in found] == [{"127.0.0.1"}] * 2


@pytest.mark.slow
def test_a_job_outwaits_a_dns_server_that_is_down(tmp_path):
    """TCPStore looks up its peers' names, and blocks for longer than meshcore's own timeouts."""
    with two_hosts(tmp_path, dns_stalls=True) as pair:
        env = dealt(pair, "abb", MASTER_ADDR="10.77.0.1", MESHCORE_TIMEOUT=120)
        assert run(3, lambda rank: works(), env=env) == [True] * 3


def test_mixed_ip_families(hosts):
    def env(rank):
        return dealt(hosts, "abbb", MASTER_ADDR="fd77::1" if rank == 3 else "10.77.0.1")(rank)

    found = outcomes(4, lambda rank: works(), env=env)
    assert_all_raise(found, CommError, r"different IP families.*rank 3 has IPv6 \(fd77::2\)", (3,))


def test_a_mismatch_names_the_hosts(hosts):
    def main(rank):
        init_device_mesh("cpu", (4, 1) if rank == 3 else (2, 2))

    message = r"ranks 0-2 \(node-a\).*rank 3 \(node-b\).*configuration on node-b"
    assert_all_raise(outcomes(4, main, env=dealt(hosts, "aaab")), MismatchError, message)


@pytest.mark.parametrize(
    ("placement", "expected"), [("rank", [0, 1, 2, 3, 4]), (" Host ", [0, 3, 1, 4, 2])]
)
def test_placement(hosts, placement, expected):
    def main(rank):
        world = meshcore.init(placement=placement)
        assert works()
        assert torch.distributed.get_rank() == world.rank
        return world.rank

    assert run(5, main, env=dealt(hosts, "ababa")) == expected


def test_a_backend_for_one_host_serves_the_inner_dimension(hosts):
    def main(rank):
        class Local(OtherGloo):
            priority = 99

            def unsuitable_reason(self, spec):
                return None if spec.one_host else "it does not leave the host"

        register(Local())
        meshcore.init(placement="host")
        mesh = init_device_mesh("cpu", (2, 2))
        return [mesh.comm(dim).backend for dim in (0, 1)]

    assert run(4, main, env=dealt(hosts, "abab")) == [["gloo", "other"]] * 4
