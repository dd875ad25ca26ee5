"""torch's batches of messages reach a stream transport as one group, in each kind of torch group.

From torch 2.14 that relies on `supports_coalescing`, and before it on the caller's frame.
"""

import sys

import pytest
import torch
import torch.distributed as dist

import meshcore
from meshcore._torch.compat import RELEASE
from support.plugins import register
from support.programs import ROOT
from support.ranks import run

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


class ThroughTheHost(meshcore.StreamTransport):
    """Moves small messages over sockets, and logs the calls that it gets."""

    def __init__(self, sockets, log):
        self._sockets, self._log, self._receives = sockets, log, []

    def group_start(self):
        self._log.append("start")

    def send(self, t, dst, stream):
        self._log.append("send")
        self._sockets.send(t.cpu(), dst, 30)

    def recv(self, t, src, stream):
        self._log.append("recv")
        self._receives.append((t, src))

    def group_end(self):
        self._log.append("end")
        while self._receives:
            t, src = self._receives.pop(0)
            on_host = torch.empty_like(t, device="cpu")
            self._sockets.recv(on_host, src, 30)
            t.copy_(on_host)

    def poll(self):
        pass

    def close(self):
        self._sockets.close()

    abort = close


@pytest.mark.parametrize("kind", ["alone", "with hooks", "beside gloo"])
def test_a_batch_is_one_group(kind):
    if kind != "alone" and RELEASE < (2, 14):
        pytest.skip("needs torch 2.14")

    def main(rank):
        sys.path.append(str(ROOT / "examples" / "socket_backend"))
        from acme_sockets import SocketTransport

        log = []

        class Backend(meshcore.Backend):
            name, device_types, shares_devices = "throughhost", ("cuda",), True

            def connect(self, spec):
                return ThroughTheHost(SocketTransport(spec), log)

        register(Backend())
        meshcore.register_with_torch()
        dist.init_process_group(
            "cpu:gloo,cuda:throughhost" if kind == "beside gloo" else Backend.name
        )
        if kind == "with hooks":
            dist.group.WORLD.register_pre_hook(1, lambda _: None)
        received, sent = torch.zeros(1, device="cuda"), torch.full((1,), rank + 1.0, device="cuda")
        batch = [dist.P2POp(dist.irecv, received, 1 - rank), dist.P2POp(dist.isend, sent, 1 - rank)]
        works = dist.batch_isend_irecv(batch)
        assert log == ["start", "recv", "send", "end"]
        for work in works:
            work.wait()
        assert received.item() == 2 - rank
        dist.destroy_process_group()

    run(2, main, env=lambda rank: {"GLOO_SOCKET_IFNAME": "lo"})
