"""The tests of `make test-gpu`, on the test device: as a stream transport and as a c10d backend."""

import torch_acme
from acme_c10d import C10dOptions

from support.accelerator_suite import (
    FOR_TRANSPORTS,
    Faults,
    Groups,
    Kit,
    Shrinking,
    Splitting,
)
from support.watched_suite import Watched


class OnAcme:
    backend, device_type = "acmeccl", "acme"

    def devices_with_context(self):
        return torch_acme.devices_with_context()

    def keep_stream_busy(self):
        torch_acme.sleep(1)


class TestKit(OnAcme, Kit):
    unsupported = frozenset(("tags", "receives from any rank", "sparse tensors"))


class TestC10dKit(OnAcme, Kit):
    backend, ranks = "acmec10d", 2
    unsupported = FOR_TRANSPORTS | {"PREMUL_SUM"}
    test_tools_on_two_ranks = None


class TestGroups(OnAcme, Groups):
    test_speed_beside_torch = None


class TestC10dGroups(OnAcme, Groups, Splitting):
    backend, split = "acmec10d", C10dOptions(split=True)

    def test_speed_beside_torch(self):
        super().test_speed_beside_torch(sizes=[2], rounds=1)


class TestFaults(OnAcme, Faults):
    pass


class TestWatched(OnAcme, Watched):
    pass


class TestC10dWatched(OnAcme, Watched):
    backend = "acmec10d"


class TestC10dFaults(OnAcme, Faults):
    backend = "acmec10d"


class TestShrinking(OnAcme, Shrinking):
    pass


class TestC10dShrinking(OnAcme, Shrinking):
    backend = "acmec10d"
