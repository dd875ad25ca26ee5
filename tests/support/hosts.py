"""Hosts made of network, UTS and mount namespaces. They end with the processes that hold them."""

import contextlib
import ctypes
import os
from dataclasses import dataclass

from support.programs import execute, need, started, unavailable

_CLONE_FS = 0x200


@dataclass(frozen=True)
class Host:
    name: str
    pid: int
    address: str
    address6: str

    @property
    def prefix(self):
        """Put before a command, to run it on this host."""
        return ["nsenter", "-t", str(self.pid), "-n", "-u", "-m", "--wd=."]

    def shell(self, script):
        return execute([*self.prefix, "sh", "-ec", script])


def enter(pid):
    libc, here = ctypes.CDLL(None, use_errno=True), os.getcwd()
    assert libc.unshare(_CLONE_FS) == 0
    for kind in ("net", "uts", "mnt"):
        with open(f"/proc/{pid}/ns/{kind}") as namespace:
            assert libc.setns(namespace.fileno(), 0) == 0, os.strerror(ctypes.get_errno())
    os.chdir(here)


@contextlib.contextmanager
def _host(name, number, hosts_file, folder):
    (folder / f"{name}.hosts").write_text(f"127.0.0.1 localhost\n{hosts_file}")
    script = f"""
        hostname {name}; ip link set lo up
        mount --bind {folder}/{name}.hosts /etc/hosts
        mount --bind {folder}/resolv.conf /etc/resolv.conf
        echo ready; exec sleep 3600
    """
    with started(["unshare", "--net", "--uts", "--mount", "sh", "-ec", script]) as holder:
        if (answer := holder.stdout.readline().strip()) != "ready":
            unavailable(f"cannot make namespaces: {answer}")
        yield Host(name, holder.pid, f"10.77.0.{number}", f"fd77::{number}")


@contextlib.contextmanager
def two_hosts(folder, *, own_name="127.0.1.1", dns_stalls=False):
    """node-a and node-b. Each maps its own name to `own_name`: "real", an address, or None."""
    need("unshare", "nsenter", "ip", root=True)
    # Nothing answers at this address of the hosts' own network.
    mute = "nameserver 10.77.0.53\noptions timeout:7 attempts:1\n"
    (folder / "resolv.conf").write_text(mute * dns_stalls)

    def hosts_file(name, number, other):
        own = f"10.77.0.{number}" if own_name == "real" else own_name
        return f"10.77.0.{3 - number} {other}\n" + (f"{own} {name}\n" if own else "")

    with (
        _host("node-a", 1, hosts_file("node-a", 1, "node-b"), folder) as a,
        _host("node-b", 2, hosts_file("node-b", 2, "node-a"), folder) as b,
    ):
        a.shell(f"ip link add eth0 type veth peer name eth0 netns {b.pid}")
        for host in (a, b):
            host.shell(
                f"""ip address add {host.address}/24 dev eth0
                ip address add {host.address6}/64 dev eth0 nodad
                ip link set eth0 up
                ip neighbour add 10.77.0.53 lladdr 02:00:00:00:00:53 dev eth0"""
            )
        for host in (a, b):  # The kernel notes a link's carrier up to a second later.
            host.shell("until ip link show eth0 | grep -q 'state UP'; do sleep 0.05; done")
        yield a, b


@contextlib.contextmanager
def three_hosts(folder):
    """node-a, node-b and node-c, on a switch of their own, so that any one can vanish."""
    need("unshare", "nsenter", "ip", root=True)
    (folder / "resolv.conf").write_text("")
    names = [f"node-{letter}" for letter in "abc"]
    hosts_file = "".join(f"10.77.0.{number} {name}\n" for number, name in enumerate(names, 1))
    with contextlib.ExitStack() as stack:
        switch, *hosts = (
            stack.enter_context(_host(name, number, hosts_file, folder))
            for number, name in enumerate(["switch", *names])
        )
        switch.shell("ip link add br0 type bridge forward_delay 0; ip link set br0 up")
        for host in hosts:
            switch.shell(
                f"""ip link add {host.name} type veth peer name eth0 netns {host.pid}
                ip link set {host.name} master br0 up"""
            )
            host.shell(f"ip address add {host.address}/24 dev eth0; ip link set eth0 up")
        switch.shell("until [ $(bridge link | grep -c forwarding) = 3 ]; do sleep 0.05; done")
        yield hosts


def dealt(hosts, pattern, **variables):
    """The environments of ranks that lie on the hosts as in "aabb"."""

    def env(rank):
        host = hosts["abc".index(pattern[rank])]
        own = {name: v(host) if callable(v) else v for name, v in variables.items()}
        return {"TEST_HOST": host.pid, "MASTER_ADDR": "node-a", "LOCAL_RANK": None, **own}

    return env
