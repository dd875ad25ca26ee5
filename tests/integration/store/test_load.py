"""What a world asks of its store's host: connections, open files and bytes."""

import contextlib
import resource
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch.distributed as dist

import meshcore
from meshcore import LaunchError
from meshcore._diagnosis.responder import Responder
from meshcore._diagnosis.status import Status
from meshcore._store import rendezvous
from meshcore._store.client import StoreClient
from meshcore._store.codec import encode
from meshcore._store.identity import Process
from meshcore._store.proposals import Proposal, decode_proposals
from meshcore._store.rendezvous import JoinRequest, Rendezvous
from meshcore._store.socket_store import Query, SocketStore
from meshcore._util.deadline import Clock, Deadline
from meshcore._util.processes import free_port
from meshcore._util.timeouts import Timeouts
from support.expect import assert_all_raise, works
from support.programs import TORCHRUN, execute
from support.ranks import outcomes, run
from support.watched import eventually

TOO_LOW = r"may have 200 files open. A world of 50 ranks needs at least 214 .*ulimit -Hn"


def serve(**how):
    listener = socket.create_server(("127.0.0.1", 0))
    port, how["master_listen_fd"] = listener.getsockname()[1], listener.detach()
    return dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, **how)


@pytest.mark.slow
@pytest.mark.parametrize("warn_after", [30, 0])
def test_the_connections_of_a_healthy_rank(warn_after):
    port = free_port()

    def main(rank):
        assert works()
        time.sleep(1.5 + rank)  # The others poll while they wait.
        assert works()
        links = psutil.Process().net_connections()
        return sum(bool(link.raddr) and link.raddr.port == port for link in links)

    found = run(3, main, env=lambda _: {"MASTER_PORT": port, "MESHCORE_WARN_AFTER": warn_after})
    assert found == [3, 2, 2]


@pytest.mark.parametrize("use_libuv", [True, False])
def test_calls_and_questions_share_a_socket_and_cancel_no_wait(use_libuv, monkeypatch):
    server, described, sent = serve(use_libuv=use_libuv), [], set()
    send = socket.socket.sendall
    monkeypatch.setattr(socket.socket, "sendall", lambda *a: (sent.add(a[1][0]), send(*a)))

    def join(rank):
        shared = SocketStore.over(socket.create_connection(("127.0.0.1", server.port)))
        client, status = StoreClient(server, socket_store=shared), Status(Process(rank))
        return client, Responder(client, Process(rank), lambda _: described.append(rank) or status)

    def count(amount):
        for _ in range(200):
            busy.call(lambda store: store.add("count", amount))

    (busy, asked), (other, asking) = join(0), join(1)
    count(1)
    assert described == []
    with ThreadPoolExecutor(2) as pool:
        counting = pool.map(count, [2, 3])
        assert [asking.survey([0])[0].survey for _ in range(20)] == list(range(1, 21))
        list(counting)
    assert busy.call(lambda store: store.add("count", 0)) == 1200
    for ending in (asked, asking, busy, other):
        ending.close()
    assert Query.WAIT in sent
    assert Query.CANCEL_WAIT not in sent


def test_rank_zero_reads_the_arrivals_once(monkeypatch):
    monkeypatch.setattr(rendezvous, "TIMEOUTS", Timeouts(late_arrivals=60))
    monkeypatch.setattr(Deadline, "log_waiting", lambda *_: None)
    store, read, decode = dist.HashStore(), [], rendezvous.decode_proposals
    monkeypatch.setattr(rendezvous, "decode_proposals", lambda *a: read.append(a) or decode(*a))

    def join(rank):
        time.sleep(1.2 * rank)  # Rank 0 polls between any two.
        with contextlib.closing(StoreClient(store)) as client:
            return rendezvous.join_store(client, JoinRequest(rank, 3), Deadline(60))[1].rank

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(join, range(3))) == [0, 1, 2]
    assert len(read) == 1


@pytest.mark.parametrize("size", [2, 2**14, 2**17])
def test_waiting_ranks_poll_at_a_bounded_rate_together(size, monkeypatch):
    pauses, client = [], StoreClient(dist.HashStore())
    deadline = Deadline(600, Clock(lambda: sum(pauses), wait=lambda *a: pauses.append(a[1])))
    monkeypatch.setattr(Rendezvous, "_start_waiting", lambda *_: None)
    with contextlib.closing(client), pytest.raises(meshcore.CommTimeoutError):
        Rendezvous(client, JoinRequest(size - 1, size), deadline).follow()
    assert pauses[0] == max(1, size / 2000)
    assert size * (len(pauses) - 1) <= 2000 * 600


@pytest.mark.parametrize("host", ["node", "caf\udce9"])
def test_proposals_keep_text_that_is_not_unicode(host):
    sent = [Proposal(Process(rank, host), {"file": "\udce9"}, rank // 2) for rank in range(3)]
    assert decode_proposals("".join(map(encode, sent)).encode(), int) == sent


def test_a_hard_limit_that_is_too_low_is_named_on_every_rank():
    def main(rank):
        if rank == 0:
            resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
        time.sleep(0.5 * rank)
        meshcore.init()

    assert_all_raise(outcomes(50, main, started=3), LaunchError, f"rank 0 hosts .*{TOO_LOW}")


def test_a_rank_that_the_store_had_no_room_for_hears_why():
    port = free_port()

    def main(rank):
        if rank == 0:
            resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
            return meshcore.init()
        crowd = []
        while len(crowd) < 250:
            with contextlib.suppress(ConnectionError):
                crowd.append(socket.create_connection(("127.0.0.1", port)))
            time.sleep(0.001)
        with pytest.raises(ConnectionError):
            SocketStore.over(crowd[-1]).contains("room")
        threading.Timer(0.5, lambda: [link.close() for link in crowd]).start()
        return meshcore.init()

    found = outcomes(50, main, started=2, env=lambda _: {"MASTER_PORT": port})
    assert_all_raise(found, LaunchError, TOO_LOW)


def test_a_store_that_the_user_hosts_is_checked_too():
    port = free_port()

    def main(rank):
        if rank == 0:
            resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
        store = dist.TCPStore("127.0.0.1", port, is_master=rank == 0, wait_for_workers=False)
        meshcore.World(store, rank, 50)

    assert_all_raise(outcomes(50, main, started=2), LaunchError, TOO_LOW)


def under_torchrun(limits, script, folder, **how):
    (folder / "script.py").write_text(script)
    launch = [*TORCHRUN, "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    launch += [f"--master-port={free_port()}", folder / "script.py"]
    limited = f"import os, resource, sys; resource.setrlimit({resource.RLIMIT_NOFILE}, {limits})"
    limited += "; os.execv(sys.argv[1], sys.argv[1:])"
    return execute([sys.executable, "-c", limited, *launch], **how)


@pytest.mark.slow
def test_the_soft_limit_of_torchruns_agent_is_raised(tmp_path):
    script = """
import os, resource, meshcore
meshcore.init(device="cpu")
assert resource.prlimit(os.getppid(), resource.RLIMIT_NOFILE) == (900, 900)
"""
    under_torchrun((200, 900), script, tmp_path)


@pytest.mark.slow
def test_the_hard_limit_of_torchruns_agent_is_named(tmp_path):
    script = """
import os, meshcore
os.environ["WORLD_SIZE"] = "50"
try:
    meshcore.init(device="cpu", timeout=60)
except meshcore.LaunchError as error:
    print(error)
"""
    output = under_torchrun((200, 200), script, tmp_path)
    assert output.count("rank 0's launcher (pid ") == output.count("needs at least 214") == 2


@pytest.mark.parametrize("checked", [0, 1])
def test_making_the_same_mesh_again_leaves_no_keys(checked):
    port = free_port()

    def main(rank):
        counts = []
        for _ in range(3):
            for _ in range(5):
                mesh = meshcore.init_device_mesh("cpu", (3, 1), mesh_dim_names=("a", "b"))
                mesh.flatten().comm().barrier()
            if rank == 0 and counts:  # Deletions run in the background. Three keys come and go.
                eventually(lambda: count_keys(port) <= counts[0] + 3)
            counts.append(rank == 0 and count_keys(port))
            dist.barrier()

    def count_keys(port):
        return dist.TCPStore("127.0.0.1", port).num_keys()

    run(3, main, env=lambda _: {"MASTER_PORT": port, "MESHCORE_CHECK": checked})
