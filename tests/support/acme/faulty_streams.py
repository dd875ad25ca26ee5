"""Stream transports with one deliberate fault each, which the conformance kit must catch."""

import torch
from acme_streams import AcmeBackend, AcmeTransport

import meshcore


class TakesTheDefaultStream(AcmeTransport):
    def __init__(self, spec):
        super().__init__(spec)
        self.default = torch.accelerator.current_stream()

    def all_gather(self, out, t, stream):
        super().all_gather(out, t, self.default)


class StartsEarly(AcmeTransport):
    def all_reduce(self, t, op, stream):
        super().all_reduce(t, op, own := torch.Stream())
        stream.wait_stream(own)


class EndsLate(AcmeTransport):
    def all_reduce(self, t, op, stream):
        (own := torch.Stream()).wait_stream(stream)
        super().all_reduce(t, op, own)


class BlocksTheHost(AcmeTransport):
    def all_gather(self, out, t, stream):
        super().all_gather(out, t, stream)
        stream.synchronize()


class DoesNotGroup(AcmeTransport):
    def group_start(self):
        pass

    group_end = group_start


class PollRaisesWhileBusy(AcmeTransport):
    def poll(self):
        raise RuntimeError("in progress")


class DoesNotAbort(AcmeTransport):
    def abort(self):
        pass


def _backend(transport):
    members = {"name": transport.__name__.lower(), "connect": lambda self, spec: transport(spec)}
    return type(transport.__name__, (AcmeBackend,), {"priority": -1, **members})()


@meshcore.hookimpl
def meshcore_backends():
    return list(map(_backend, AcmeTransport.__subclasses__()))
