"""Transports with one deliberate fault each, which the conformance kit must catch."""

import os
import time

import torch
from acme_sockets import SocketBackend, SocketTransport

import meshcore


class Faulty(SocketTransport):
    def __init__(self, spec):
        super().__init__(spec)
        self.rank, self.size, self.held = spec.rank, spec.size, None

    def everyones(self, t, timeout):
        """For two ranks: both tensors, in rank order."""
        theirs, peer = torch.empty_like(t), 1 - self.rank
        for sending in (self.rank == 0, self.rank == 1):
            move, data = (self.send, t) if sending else (self.recv, theirs)
            move(data.view(torch.uint8), peer, timeout)
        return [t.clone(), theirs][:: 1 if self.rank == 0 else -1]


class WrongOrder(Faulty):
    def all_gather(self, out, t, timeout):
        out.copy_(torch.cat(self.everyones(t, timeout)[::-1]) if self.size > 1 else t)


class DroppedTail(Faulty):
    def recv(self, t, src, timeout):
        whole = torch.empty_like(t)
        super().recv(whole, src, timeout)
        t[:65536] = whole[:65536]


class SwappedMessages(Faulty):
    def send(self, t, dst, timeout):
        if t.numel() == 16 and self.held is None:
            self.held = t.clone()
            return
        super().send(t, dst, timeout)
        if self.held is not None:
            super().send(self.held, dst, timeout)
            self.held = None


class FlippedBit(Faulty):
    def recv(self, t, src, timeout):
        super().recv(t, src, timeout)
        if t.numel() > 16:
            t[-1] ^= 1


class IgnoredTimeout(Faulty):
    def recv(self, t, src, timeout):
        super().recv(t, src, None)


class SwallowedTimeout(Faulty):
    def all_reduce(self, t, op, timeout):
        time.sleep(timeout)


class OnlySums(Faulty):
    def supports(self, operation, dtype, op):
        return dtype is torch.float32

    def all_reduce(self, t, op, timeout):
        if self.size > 1:
            t.copy_(sum(self.everyones(t, timeout)))


class DifferentBits(OnlySums):
    def all_reduce(self, t, op, timeout):
        super().all_reduce(t, op, timeout)
        t.view(torch.int32).add_(self.rank)


class ScribblesOnInput(Faulty):
    def send(self, t, dst, timeout):
        super().send(t, dst, timeout)
        t.zero_()


class EmptyBarrier(Faulty):
    def barrier(self, timeout):
        pass


class Leaks(Faulty):
    def __init__(self, spec):
        super().__init__(spec)
        os.open(os.devnull, os.O_RDONLY)


class Crashes(Faulty):
    def send(self, t, dst, timeout):
        os._exit(7)


def _backend(transport):
    members = {"name": transport.__name__.lower(), "connect": lambda self, spec: transport(spec)}
    return type(transport.__name__, (SocketBackend,), members)()


@meshcore.hookimpl
def meshcore_backends():
    return [_backend(transport) for transport in (*Faulty.__subclasses__(), DifferentBits)]
