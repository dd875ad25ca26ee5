"""Both implementations of `Store` behave alike, on a real TCPStore of either kind."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from meshcore._store.socket_store import SocketStore
from meshcore._store.torch_store import TorchStore


@pytest.fixture(params=[True, False], ids=["libuv", "poll"])
def server(request):
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    how = {"use_libuv": request.param, "master_listen_fd": listener.detach()}
    return dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, **how)


@pytest.fixture(params=["torch", "socket"])
def store(request, server):
    if request.param == "torch":
        yield TorchStore(server.clone()).with_prefix("a").with_prefix("b")
    else:
        connected = socket.create_connection(("127.0.0.1", server.port))
        with contextlib.closing(SocketStore.over(connected)) as store:
            yield store.with_prefix("a").with_prefix("b")


def test_reading_and_writing(store, server):
    store.set("text", "é")
    store.append("text", b"!")
    assert [store.add("count", 2), store.add("count", -5)] == [2, -3]
    assert [store.set_once("once", value) for value in "xy"] == [b"x", b"x"]
    assert store.get("text") == server.get("a/b/text") == "é!".encode()
    store.delete(["text", "never set"])
    assert (store.contains("text"), store.contains("once")) == (False, True)
    assert store.get("text") == store.get_if_set("text") == b""


def test_many_keys(store):
    values = {str(number): str(-number) for number in range(1200) if number != 777}
    store.set_many(values)
    found = store.get_many([str(number) for number in range(1200)])
    assert found == [values.get(str(number), "").encode() for number in range(1200)]


def test_a_wait_that_timed_out_leaves_the_connection_usable(store, server):
    assert not store.wait("first", 0.05)
    server.set("a/b/second", "2")
    assert store.wait_and_get("second", 30) == b"2"
    with pytest.raises(TimeoutError):
        store.wait_and_get("first", 0.05)
    assert store.add("count", 1) == 1


def test_listening_ends_when_the_key_is_set(store, server):
    with ThreadPoolExecutor(1) as pool:
        listening = pool.submit(store.listen, "ask")
        with pytest.raises(TimeoutError):
            listening.result(0.05)
        TorchStore(server).set_once("a/b/ask", "1")
        listening.result(30)
