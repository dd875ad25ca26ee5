"""Transports with one deliberate fault each, which the conformance kit must catch."""

import contextlib
import functools
import itertools
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from acme_sockets import SocketBackend, SocketTransport

import meshcore
from meshcore_gloo import GlooBackend


class Faulty(SocketTransport):
    def __init__(self, spec):
        super().__init__(spec)
        self.rank, self.size, self.held = spec.rank, spec.size, None

    def gather_all(self, t, timeout):
        """Every member's tensor, in rank order."""
        parts = [t.clone() if m == self.rank else torch.empty_like(t) for m in range(self.size)]
        for src, dst in itertools.permutations(range(self.size), 2):
            if self.rank in (src, dst):
                move, peer = (self.send, dst) if self.rank == src else (self.recv, src)
                move(parts[src].view(torch.uint8), peer, timeout)
        return parts


class WrongOrder(Faulty):
    def all_gather(self, out, t, timeout):
        out.copy_(torch.cat(self.gather_all(t, timeout)[::-1]))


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


class OneReceiveAtATime(Faulty):
    receiving = threading.Lock()

    def recv(self, t, src, timeout):
        with self.receiving:
            super().recv(t, src, min(timeout, 3))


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
            t.copy_(sum(self.gather_all(t, timeout)))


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


class IgnoredSendTimeout(Faulty):
    def send(self, t, dst, timeout):
        super().send(t, dst, None)


class BuffersWithoutLimit(Faulty):
    """This one is correct. As in ZeroMQ, a send returns at once, and a thread delivers it."""

    def __init__(self, spec):
        super().__init__(spec)
        self.senders = [ThreadPoolExecutor(1) for _ in range(self.size)]

    def send(self, t, dst, timeout):
        self.senders[dst].submit(super().send, t.clone(), dst, None)


class IgnoredGatherTimeout(Faulty):
    def all_gather(self, out, t, timeout):
        out.copy_(torch.cat(self.gather_all(t, None)))


class CloseDoesNotWake(Faulty):
    def close(self):
        pass


class IgnoresDeath(Faulty):
    def all_reduce(self, t, op, timeout):
        with contextlib.suppress(ConnectionError):
            self.gather_all(t, timeout)


class RootIsAlwaysFirst(Faulty):
    def broadcast(self, t, src, timeout):
        t.copy_(self.gather_all(t, timeout)[0])


class WrongWhenVeryLarge(Faulty):
    def recv(self, t, src, timeout):
        super().recv(t, src, timeout)
        t[2**25 :] = 0


class MovesLargeHalvesBadly(Faulty):
    def all_gather(self, out, t, timeout):
        out.copy_(torch.cat(self.gather_all(t, timeout)))
        if t.dtype is torch.bfloat16 and t.nbytes >= 2**21:
            out[-1] = 0


class RejectsWhatItDeclares(Faulty):
    def all_gather(self, out, t, timeout):
        if t.dtype is torch.int16:
            raise meshcore.UnsupportedError("no int16")
        out.copy_(torch.cat(self.gather_all(t, timeout)))


class Correct(Faulty):
    """A correct transport. Each subclass breaks one step of its reductions."""

    COMBINE = {  # noqa: RUF012
        "sum": torch.add,
        "prod": torch.mul,
        "min": torch.minimum,
        "max": torch.maximum,
        "bxor": torch.bitwise_xor,
    }

    def supports(self, operation, dtype, op):
        integers = dtype in (torch.int8, torch.int64)
        floats = dtype in (torch.float16, torch.float32, torch.float64) and op != "bxor"
        return (integers or floats) and op in self.COMBINE

    def combine(self, parts, op):
        return functools.reduce(self.COMBINE[op], parts)

    def all_reduce(self, t, op, timeout):
        t.copy_(self.combine(self.gather_all(t, timeout), op))

    def reduce_scatter(self, out, t, op, timeout):
        out.copy_(self.combine(self.gather_all(t, timeout), op).chunk(self.size)[self.own_part()])

    def own_part(self):
        return self.rank


class WrongPart(Correct):
    def own_part(self):
        return 0


class LargeIntegersLoseARank(Correct):
    def combine(self, parts, op):
        large = parts[0].dtype is torch.int64 and parts[0].nbytes >= 2**21
        return super().combine(parts[:1] if large else parts, op)


class MediumHalvesLoseTheirMinimum(Correct):
    def combine(self, parts, op):
        hit = (parts[0].dtype, op) == (torch.float16, "min") and 2**12 < parts[0].nbytes < 2**17
        return super().combine(parts, "max" if hit else op)


class OddRanksLoseAFactor(Correct):
    def combine(self, parts, op):
        return super().combine(parts[:2] if op == "prod" and self.size == 3 else parts, op)


class SumsDoublesAsFloats(Correct):
    def combine(self, parts, op):
        doubles = parts[0].dtype is torch.float64 and len(parts) > 1
        return super().combine([part.float() for part in parts] if doubles else parts, op)


class LosesTheLastBit(Correct):
    def combine(self, parts, op):
        total = super().combine(parts, op)
        hit = total.dtype is torch.float64 and op == "sum" and len(parts) > 1
        return (total.view(torch.int64) & -2).view(total.dtype) if hit else total


class NumbersBeatNan(Correct):
    COMBINE = Correct.COMBINE | {"max": torch.fmax}


class NanWinsOnlyFromTheFirst(Correct):
    COMBINE = Correct.COMBINE | {"min": lambda a, b: torch.where(b < a, b, a)}


class ClampsInfinity(Correct):
    def combine(self, parts, op):
        return super().combine(parts, op).nan_to_num(torch.nan)


class ComparesBytesUnsigned(Correct):
    def combine(self, parts, op):
        if parts[0].dtype is not torch.int8:
            return super().combine(parts, op)
        return super().combine([part.view(torch.uint8) for part in parts], op).view(torch.int8)


class XorIsOr(Correct):
    COMBINE = Correct.COMBINE | {"bxor": torch.bitwise_or}


class BreaksPremulSum(GlooBackend):
    """Declares PREMUL_SUM, which Gloo does not have."""

    name, priority, takes_premul_sum = "breakspremulsum", -1, True


def _backend(transport):
    members = {"name": transport.__name__.lower(), "connect": lambda self, spec: transport(spec)}
    return type(transport.__name__, (SocketBackend,), members)()


@meshcore.hookimpl
def meshcore_backends():
    transports = *Faulty.__subclasses__(), *Correct.__subclasses__(), DifferentBits
    return [*map(_backend, transports), BreaksPremulSum()]
