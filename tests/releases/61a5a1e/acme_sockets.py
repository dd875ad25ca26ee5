"""A whole meshcore backend in Python: one Unix socket for each pair of ranks."""

import contextlib
import ctypes
import socket
import tempfile

import torch

import meshcore


def memory_of(t: torch.Tensor) -> memoryview:
    return memoryview((ctypes.c_char * t.nbytes).from_address(t.data_ptr()))


class SocketTransport(meshcore.Transport):
    def __init__(self, spec: meshcore.GroupSpec) -> None:
        # A socket for each direction, so that a send and a receive can have their own timeouts.
        self.outgoing: dict[int, socket.socket] = {}
        self.incoming: dict[int, socket.socket] = {}
        peers = [peer for peer in range(spec.size) if peer != spec.rank]
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"{folder}/socket")
            listener.listen(spec.size)
            listener.settimeout(spec.timeout.total_seconds())
            spec.store.set(f"path/{spec.rank}", listener.getsockname())
            for peer in peers:
                spec.store.wait([f"path/{peer}"], spec.timeout)
                self.outgoing[peer] = link = socket.socket(socket.AF_UNIX)
                link.connect(spec.store.get(f"path/{peer}"))
                link.sendall(spec.rank.to_bytes(4))
            for _ in peers:
                link, _ = listener.accept()
                self.incoming[int.from_bytes(link.recv(4, socket.MSG_WAITALL))] = link

    def send(self, t: torch.Tensor, dst: int, timeout: float) -> None:
        self.outgoing[dst].settimeout(timeout)
        self.outgoing[dst].sendall(memory_of(t))

    def recv(self, t: torch.Tensor, src: int, timeout: float) -> None:
        self.incoming[src].settimeout(timeout)
        unfilled = memory_of(t)
        while unfilled:
            count = self.incoming[src].recv_into(unfilled)
            if count == 0:
                raise ConnectionError(f"member {src} closed the connection")
            unfilled = unfilled[count:]

    def close(self) -> None:
        for link in (*self.outgoing.values(), *self.incoming.values()):
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)  # This wakes calls that are blocked on it.
            link.close()


class SocketBackend(meshcore.Backend):
    name = "sockets"
    device_types = ("cpu",)

    def unsuitable_reason(self, spec: meshcore.GroupSpec) -> str | None:
        return None if spec.one_host else "Unix sockets do not reach other hosts"

    def connect(self, spec: meshcore.GroupSpec) -> meshcore.Transport:
        return SocketTransport(spec)


@meshcore.hookimpl
def meshcore_backends() -> list[meshcore.Backend]:
    return [SocketBackend()]
