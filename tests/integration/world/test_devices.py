"""Device choice, splitting, CPU groups and streams, with a plugin that reports its own devices."""

import re
import time
from datetime import timedelta
from typing import ClassVar

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import meshcore
from meshcore import BackendUnavailableError, DeviceError, DeviceMesh, init_device_mesh
from support.expect import assert_all_raise
from support.hosts import dealt, two_hosts
from support.plugins import Accelerator, OtherGloo, OtherOptions, register
from support.ranks import on_ranks, outcomes, run

pytestmark = pytest.mark.skipif(torch.accelerator.is_available(), reason="the mock is no match")

FOUR = {"MOCK_DEVICES": "d0 d1 d2 d3"}


def device_index(rank, *, current=0, device=None):
    register(mock := Accelerator())
    mock.state.current = current
    if device is not None:
        meshcore.init(device=device)
    mesh = init_device_mesh("auto", (-1,))
    t = torch.ones(1)
    mesh.comm().all_reduce(t)
    assert (t.item(), mesh.comm().backend, mesh.device.type) == (mesh.size(), "mock", "hpu")
    assert set(mock.state.bound) == {mesh.device.index}, "another rank's device was touched"
    return mesh.world.device.index


@pytest.mark.parametrize(
    ("variables", "choice", "expected"),
    [
        (lambda rank: FOUR | {"LOCAL_RANK": 2 - rank}, lambda rank: {}, [2, 1, 0]),
        (lambda rank: FOUR | {"LOCAL_RANK": None}, lambda rank: {}, [0, 1, 2]),
        (lambda rank: {"MOCK_DEVICES": f"d{rank}", "LOCAL_RANK": 3}, lambda rank: {}, [0, 0, 0]),
        (lambda rank: FOUR, lambda rank: {"current": 3 * (rank == 1)}, [0, 3, 2]),
        (lambda rank: FOUR, lambda rank: {"device": f"hpu:{2 - rank}"}, [2, 1, 0]),
    ],
    ids=["local rank", "counted", "one visible", "current device", "device argument"],
)
def test_device_choice(variables, choice, expected):
    assert run(3, lambda rank: device_index(rank, **choice(rank)), env=variables) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pattern", "counts", "expected"),
    [
        ("a" * 8 + "b" * 8, (8, 8), [*range(8), *range(8)]),
        ("ababb", (2, 3), [0, 0, 1, 1, 2]),
    ],
)
def test_two_hosts_with_no_device_chosen(tmp_path, pattern, counts, expected):
    def devices(host):
        return " ".join(f"d{index}" for index in range(counts[host.name == "node-b"]))

    with two_hosts(tmp_path) as hosts:
        env = dealt(hosts, pattern, MOCK_DEVICES=devices)
        assert run(len(pattern), device_index, env=env) == expected


@pytest.mark.parametrize(("visible", "ranks"), [("d0 d1", (0, 2)), ("d0", (0, 1, 2))])
def test_ranks_on_one_device_are_refused(visible, ranks):
    def main(rank):
        register(mock := Accelerator())
        try:
            meshcore.init()
        finally:
            assert not mock.events

    found = outcomes(3, main, env=lambda rank: {"MOCK_DEVICES": visible})
    message = r"needs one hpu device for each rank.*use hpu:0 \(id d0\).*at most as many ranks"
    assert_all_raise(found, DeviceError, message, ranks)
    assert "GPU" not in str(found[0].error)


@on_ranks(2, env=lambda rank: {"MOCK_DEVICES": "d0"})
def test_a_backend_that_shares_devices_is_exempt(rank):
    register(Accelerator(shares_devices=True))
    assert meshcore.init().device == torch.device("hpu:0")


def test_a_device_that_is_not_there():
    found = outcomes(
        2, lambda rank: device_index(rank, device=f"hpu:{9 * rank}"), env=lambda _: FOUR
    )
    assert_all_raise(found, DeviceError, "rank 1 asked for hpu:9, but it sees 4", (1,))


def test_one_rank_sees_no_device():
    found = outcomes(3, device_index, env=lambda rank: {} if rank == 1 else FOUR)
    assert_all_raise(found, meshcore.MismatchError, r"device type.*rank 1 .*: +cpu", (1,))


@on_ranks(1, env=lambda rank: FOUR)
def test_an_accelerator_is_never_quietly_replaced(rank):
    torch.accelerator.current_accelerator = lambda **_: torch.device("mps")
    assert meshcore.init().device.type == "cpu"
    meshcore.shutdown()

    torch.accelerator.current_accelerator = lambda **_: torch.device("hpu")
    with pytest.raises(BackendUnavailableError, match=r"No usable backend serves .* on 'hpu'"):
        init_device_mesh("auto", (1,))
    register(mock := Accelerator())
    mock.named_only_device_types = ("hpu", "cpu")
    with pytest.raises(BackendUnavailableError, match="only when named: backend='mock'"):
        init_device_mesh("auto", (1,))
    assert init_device_mesh("auto", (1,), backend="mock").device.type == "hpu"


@on_ranks(4)
def test_every_rank_takes_part_in_every_split(rank):
    register(other := OtherGloo())
    meshcore.init(backend="other")
    other.events.clear()
    split = OtherOptions(split=True)

    def events_of(make):
        other.events.clear()
        return make(), other.events.copy()

    mesh, events = events_of(lambda: init_device_mesh("cpu", (2, 2), backend=split))
    assert events == [("split", mesh.comm(dim).ranks) for dim in (0, 1)]
    # Ranks 0 and 1 have this group already, and the others are outside the mesh.
    assert events_of(lambda: DeviceMesh("cpu", [0, 1], backend=split))[1] == [("skip", ())]
    _, events = events_of(lambda: DeviceMesh("cpu", [3, 0], backend=split))
    assert events == [("split", (3, 0)) if rank in (0, 3) else ("skip", ())]
    assert events_of(lambda: mesh.comm(1, 0))[1] == [("connect", (0, 2, 1, 3))]


@on_ranks(2)
def test_splitting_under_another_default_backend(rank):
    register(other := OtherGloo())
    meshcore.init()
    init_device_mesh("cpu", (2, 1), backend=OtherOptions(split=True))
    assert other.events == [("connect", (0, 1)), ("split", (0, 1)), ("split", (rank,))]


@on_ranks(4)
def test_ranks_with_a_retimed_group_still_take_part_in_a_split(rank):
    register(other := OtherGloo())
    meshcore.init(backend="other")
    mesh = DeviceMesh("cpu", [0, 1], backend=OtherOptions(split=True))
    mesh.set_timeout(20)
    del mesh
    other.events.clear()
    DeviceMesh("cpu", [0, 1], backend=OtherOptions(split=True))
    assert other.events == [("split", (0, 1)) if rank < 2 else ("skip", ())]


@on_ranks(2)
def test_a_first_mesh_splits_torchs_default_group(rank):
    register(other := OtherGloo())
    init_device_mesh("cpu", (2, 1), backend=OtherOptions(split=True))
    assert other.events == [("connect", (0, 1)), ("skip", ()), ("split", (rank,))]
    assert dist.group.WORLD.group_desc == "default_pg"


@on_ranks(4, env=lambda rank: FOUR)
def test_cpu_groups_on_demand(rank):
    register(Accelerator(carries_cpu=False))
    mesh = init_device_mesh("hpu", (2, 2), mesh_dim_names=("dp", "tp"))
    backends = lambda: sorted(comm.backend for comm in mesh.world.communicators)  # noqa: E731
    assert backends() == ["mock"] * 3
    with pytest.raises(meshcore.MeshError, match=r"on cpu.*hpu:\d.*get_cpu_group"):
        mesh.comm("dp").all_reduce(torch.ones(1))

    group = mesh.get_cpu_group("dp")
    assert group is mesh["dp"].get_cpu_group() is init_device_mesh("hpu", (2, 2)).get_cpu_group(0)
    assert group is init_device_mesh("cpu", (2, 2)).get_cpu_group(0)
    names = [None] * 4
    dist.all_gather_object(names, f"rank {rank}", mesh.get_cpu_group("tp", "dp"))
    assert names == ["rank 0", "rank 2", "rank 1", "rank 3"]
    assert backends() == ["gloo"] * 3 + ["mock"] * 3
    assert len({group, *(mesh.get_cpu_group("dp", share=False) for _ in range(2))}) == 3


@on_ranks(2)
def test_a_cpu_mesh_is_its_own_cpu_group(rank):
    mesh = init_device_mesh("cpu", (2, 1), timeout=17)
    assert mesh.get_cpu_group(0) is mesh.get_cpu_group() is mesh.get_group(0)
    apart = mesh.get_cpu_group(0, share=False)
    assert apart is not mesh.get_group(0)
    assert apart._get_backend(torch.device("cpu")).options._timeout == timedelta(seconds=17)


@on_ranks(2, env=lambda rank: FOUR | {"GLOO_SOCKET_IFNAME": "lo" if rank else "nope"})
def test_a_broken_cpu_network_fails_only_the_cpu_group(rank):
    register(Accelerator(carries_cpu=False))
    mesh = init_device_mesh("hpu", (2,))
    with pytest.raises(meshcore.MeshcoreError, match="GLOO_SOCKET_IFNAME is 'nope'"):
        mesh.get_cpu_group()
    t = torch.ones(1)
    mesh.get_group()._get_backend(mesh.device).allreduce([t]).wait()
    assert t.item() == 2
    assert init_device_mesh("hpu", (1, 2)).comm(1) is mesh.comm()


@pytest.mark.slow
def test_a_stuck_stream_is_explained_before_its_timeout():
    def main(rank):
        class Streamed(OtherGloo):
            """Like NCCL's, its calls return before the peers have come."""

            stream_ordered = has_watchdog = True

            def mark_stream(self, work, device):
                return work.is_completed

        register(Streamed())
        mesh = init_device_mesh(
            "cpu", (2, 2), mesh_dim_names=("dp", "tp"), backend="other", timeout=9
        )
        for dim in ("tp", "dp"):
            mesh.comm(dim).barrier()
            _stop_waits_from_blocking(mesh.comm(dim))
        if rank in (0, 2):
            mesh.comm("dp" if rank == 0 else "tp").all_reduce(torch.ones(1))
        time.sleep(8)
        meshcore.init().close(abort=True)

    found = outcomes(4, main)
    assert [outcome.error for outcome in found] == [None] * 4
    for rank, dim in ((0, "dp"), (2, "tp")):
        expected = rf"all_reduce on dimension '{dim}'.* unfinished after 4.5 s.*\n  rank 3 "
        assert re.search(expected, found[rank].log)
    assert "Only waiting: rank 2" in found[0].log


def _stop_waits_from_blocking(comm):
    class OnStream:
        def __init__(self, work):
            self.is_completed = work.is_completed

        def wait(self):
            pass

    connection = comm._group.connection
    issue = connection._issuer("all_reduce", "sum")
    connection._issuer = lambda *_: lambda *arguments: OnStream(issue(*arguments))


class _Recording(meshcore.Transport):
    """For one rank."""

    seen: ClassVar = set()
    send = recv = close = lambda *_: None

    def supports(self, operation, dtype, op):
        return dtype is not torch.float64

    def all_gather(self, out, t, timeout):
        self.seen.add(t.dtype)
        out.copy_(t)

    def all_reduce(self, t, op, timeout):
        self.seen.add(t.dtype)


@on_ranks(1)
def test_a_dtype_that_is_denied_arrives_as_bytes_or_not_at_all(rank):
    class Denying(meshcore.Backend):
        name, device_types = "denying", ("cpu",)

        def connect(self, spec):
            return _Recording()

    class NoBytes(OtherGloo):
        def supports(self, operation, dtype, op):
            return dtype is torch.float32

    register(Denying(), NoBytes())
    comm, t = init_device_mesh("cpu", (1,), backend="denying").comm(), torch.ones(1).double()
    comm.all_gather(t.clone(), t)
    comm.all_reduce(t)
    assert _Recording.seen == {torch.uint8}
    with pytest.raises(meshcore.UnsupportedError, match="has no all_gather"):
        init_device_mesh("cpu", (1,), backend="other").comm().all_reduce(t)


@on_ranks(2)
def test_no_tensor_is_made_in_a_dtype_that_the_devices_lack(rank):
    class Made(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **keywords or {})
            dtypes.add(getattr(result, "dtype", torch.uint8))
            return result

    dtypes, held = set(), {torch.uint8, torch.float16, torch.float32, torch.uint32}
    register(OtherGloo(dtypes=held))
    comm = init_device_mesh("cpu", (2,), backend="other").comm()
    t, unsigned = (
        torch.tensor([rank, torch.nan if rank else 0.0]),
        torch.ones(1, dtype=torch.uint32),
    )
    with Made():
        comm.all_reduce(t, "max")  # With int32, it would go as ordered integers.
        with pytest.raises(meshcore.UnsupportedError, match=r"devices have no torch\.int64"):
            comm.all_reduce(unsigned)
    assert dtypes <= held
    assert str(t.tolist()) == "[1.0, nan]"
