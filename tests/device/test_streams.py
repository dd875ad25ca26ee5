"""Behaviour that is specific to streams: ordering, the lifetime of tensors, and failures."""

import ctypes
import os
import re
import time
from datetime import timedelta
from pathlib import Path

import acme_streams
import pytest
import torch
import torch.distributed as dist
import torch_acme
from acme_c10d import C10dBackend
from acme_sockets import SocketBackend, SocketTransport
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.parallel import DistributedDataParallel

import meshcore
from meshcore import CommTimeoutError, init_device_mesh
from meshcore._comm.communicator import group_of
from meshcore.testing._tools import require_trained_alike, small_model, train
from support.plugins import register
from support.programs import ROOT
from support.ranks import on_ranks, outcomes, run
from support.watched import eventually

both_routes = pytest.mark.parametrize("route", ["acmeccl", "acmec10d"])


def ones(count=1):
    return torch.ones(count, device="acme")


def late(value, count=4):
    """A tensor that holds 1 until a slow kernel has passed."""
    t = ones(count)
    torch_acme.synchronize()
    torch_acme.sleep(0.1)
    return t.fill_(value)


@on_ranks(1)
def test_on_the_device_a_missing_wait_gives_wrong_numbers(rank):
    t, main, side = late(7), torch_acme.current_stream(), torch.Stream()
    with side:
        assert t.tolist() == [1] * 4
        side.wait_stream(main)
        assert t.tolist() == [7] * 4
        torch_acme.sleep(0.1)
        copy = t + 0
    del t
    torch.full((4,), -1.0, device="acme")
    side.synchronize()
    assert copy.tolist() == [-1] * 4


def test_the_example_is_short():
    assert len(Path(acme_streams.__file__).read_text().splitlines()) < 150


@on_ranks(2)
def test_the_tutorial_picks_the_backend(rank):
    tutorial = (ROOT / "docs" / "writing-a-backend.md").read_text()
    last_example, names = re.findall(r"```python\n(.*?)```", tutorial, re.DOTALL)[-1], {}
    exec(last_example, names)
    comm = names["mesh"].comm("tp")
    assert (comm.backend, comm.timeout.seconds) == ("acmeccl", 60)


@on_ranks(3)
def test_options_reach_the_transport_and_unsupported_operations_are_derived(rank):
    acme_streams.AcmeTransport.all_reduce = lambda *_: pytest.fail("supports() returned False")
    options = acme_streams.AcmeOptions(reduces=False)
    comm = init_device_mesh("auto", (-1,), backend=options).comm()
    for count in (3, 100_000):
        t = late(rank, count)
        comm.all_reduce(t)
        assert set(t.tolist()) == {3}


@on_ranks(2)
def test_tensors_live_until_the_device_is_done_and_no_longer(rank):
    mesh = init_device_mesh("acme", (2,))
    comm, on_cpu = mesh.comm(), mesh.get_cpu_group()
    if rank:
        on_cpu.barrier().wait()
        t = ones(1000)
        comm.recv(t, 0)
        assert set(t.tolist()) == {5}
    else:
        t = ones(1000) * 5
        comm.send(t, 1, async_op=True)
        memory = StorageWeakRef(t.untyped_storage())
        del t
        torch.zeros(1000, device="acme")  # It would reuse the memory.
        assert not memory.expired()
        on_cpu.barrier().wait()
        eventually(memory.expired, 10)


@both_routes
def test_a_staged_tensor_outlives_a_wait_on_another_stream(route):
    def main(rank):
        comm = init_device_mesh("acme", (2,), backend=route).comm()
        m, side = torch.ones(64, 2, device="acme"), torch.Stream()
        work = comm.all_reduce(m[:, 0], async_op=True)
        with side:
            torch_acme.sleep(0.3)
            work.wait()
        del work
        time.sleep(0.1)  # The collective finishes meanwhile, and the side stream is still busy.
        _ = [torch.full((64,), -1.0, device="acme") for _ in range(4)]
        side.synchronize()
        return m.cpu().unique(dim=0).tolist()

    assert run(2, main) == [[[2, 1]]] * 2


@on_ranks(2)
def test_calls_on_different_streams_stay_in_order_and_each_stream_may_wait(rank):
    comm = init_device_mesh("acme", (2,)).comm()
    first, second, side = ones(), ones() * 10, torch.Stream()
    torch_acme.synchronize()
    torch_acme.sleep(0.2 * rank)
    work = comm.all_reduce(first, async_op=True)
    work.wait()
    with torch.Stream():
        work.wait()
        assert first.item() == 2
    torch_acme.sleep(0.2 * rank)
    comm.all_reduce(first)
    with side:
        comm.all_reduce(second)
        assert (second.item(), first.item()) == (20, 4)


class ByAddress(SocketTransport):
    operations_by_address = frozenset({"broadcast"})

    def broadcast(self, t, src, timeout):
        raise NotImplementedError

    def by_address(self, operation, dtype, op):
        def broadcast(address, src, nbytes, timeout):
            memory = (ctypes.c_char * nbytes).from_address(address)
            if src in self.incoming:
                self.incoming[src].recv_into(memory)
            else:
                for link in self.outgoing.values():
                    link.sendall(memory)

        return broadcast if operation == "broadcast" else None


@on_ranks(2)
def test_a_blocking_transport_waits_for_queued_kernels_on_every_path(rank):
    class OnDevice(SocketBackend):
        device_types, priority = ("acme",), 99

        def connect(self, spec):
            return ByAddress(spec)

    register(OnDevice())
    comm = init_device_mesh("acme", (2,)).comm()
    assert comm.backend == "sockets"
    t = late(5 + rank)
    comm.broadcast(t, 1)
    assert t.tolist() == [6] * 4
    for count, async_op in ((4, False), (4, True), (100_000, False)):
        t = late(3, count)
        work = comm.all_reduce(t, async_op=async_op)
        if async_op:
            work.wait()
        assert set(t.tolist()) == {6}
    parts = [ones(4), ones(4)]
    dist.all_gather(parts, late(rank + 2), async_op=True).get_future().wait()
    assert [part[0].item() for part in parts] == [2, 3]


def test_power_sgd_with_several_buckets_in_flight():
    def main(rank, device_type):
        mesh = init_device_mesh(device_type, (2,))
        group, buckets = mesh.get_group(), set()
        torch.manual_seed(0)
        layers = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(4))).to(mesh.device)
        model = DistributedDataParallel(layers, process_group=group, bucket_cap_mb=0.001)

        def hook(state, bucket):
            buckets.add(bucket.index())
            future = powerSGD_hook.powerSGD_hook(state, bucket)
            if device_type == "cpu":  # On Gloo, the callbacks' collectives have no fixed order.
                future.wait()
            return future

        model.register_comm_hook(powerSGD_hook.PowerSGDState(group, 2, start_powerSGD_iter=2), hook)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
        for step in range(5):
            batch = torch.randn(8, 32, generator=torch.Generator().manual_seed(2 * step + rank))
            model(batch.to(mesh.device)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        assert len(buckets) > 1
        return mesh.comm().backend, [p.flatten().tolist() for p in model.parameters()]

    _, expected = run(2, lambda rank: main(rank, "cpu"))[0]
    assert run(2, lambda rank: main(rank, "acme")) == [("acmeccl", expected)] * 2


@on_ranks(2)
def test_a_callback_keeps_its_tensors_until_its_kernels_have_run(rank):
    group = init_device_mesh("acme", (2,), backend="acmeccl").get_group()

    def add_later(addend):
        def callback(future):
            torch_acme.sleep(0.3)
            return [future.value()[0].add_(addend)]

        return callback

    future = dist.all_reduce(ones(4), group=group, async_op=True).get_future()
    future = future.then(add_later(ones(4))).then(add_later(ones(4)))
    reused = [torch.zeros(4, device="acme") for _ in range(4)]
    assert future.wait()[0].tolist() == [4] * len(reused)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        future.then(lambda _: 1 / 0).wait()


@both_routes
def test_a_stuck_call_is_aborted_and_fails_all_groups_on_the_device(route, tmp_path):
    failed = tmp_path / "failed"

    def main(rank):
        mesh = init_device_mesh("acme", (2, 1), backend=route)
        mesh.set_timeout(2)
        if rank == 0:
            t = ones()
            mesh.comm(0).all_reduce(t)
            began = time.monotonic()
            t.item()
            assert time.monotonic() - began > 1.5
            with pytest.raises(CommTimeoutError, match=r"all_reduce on .* after 2 s") as raised:
                mesh.comm(1).all_reduce(t)
            assert raised.value.ranks == (1,)
            failed.touch()
        else:
            eventually(failed.exists)
        t = ones()
        init_device_mesh("acme", (2,), backend=route).comm().all_reduce(t)
        return t.item()

    found = outcomes(2, main)
    assert [(outcome.error, outcome.value) for outcome in found] == [(None, 2)] * 2
    assert re.search(r"rank 1 .* has not made the call.*were aborted", found[0].log, re.DOTALL)


def test_a_call_that_is_queued_behind_a_stuck_one_blames_the_same_rank(tmp_path):
    failed = tmp_path / "failed"

    def main(rank):
        mesh = init_device_mesh("acme", (2, 2), mesh_dim_names=("dp", "tp"))
        if rank == 3:
            eventually(failed.exists)
            return
        if rank == 0:  # Its partner in dp is rank 2, whose device waits for rank 3 in tp.
            mesh.set_timeout(2)
        tp, dp = mesh.comm("tp"), mesh.comm("dp")
        tp.all_reduce(ones())
        dp.all_reduce(ones())
        if rank == 0:
            eventually(lambda: group_of(dp).failed)
            with pytest.raises(CommTimeoutError) as raised:
                dp.all_reduce(ones())
            assert raised.value.ranks == (3,)
            failed.touch()
        eventually(failed.exists)
        mesh.world.close(abort=True)

    run(4, main)


def test_a_device_that_hangs_in_a_kernel_is_at_fault():
    def main(rank):
        mesh = init_device_mesh("acme", (2,))
        mesh.set_timeout(2)
        torch_acme.sleep(4 * rank)
        with pytest.raises(CommTimeoutError) as raised:
            mesh.comm().barrier()
        torch_acme.synchronize()
        return raised.value.ranks

    assert run(2, main) == [(1,), (1,)]


def test_a_dead_peer_is_found_by_polling_long_before_the_timeout():
    def main(rank):
        comm = init_device_mesh("acme", (2,)).comm()
        if rank:
            os._exit(0)
        comm.barrier()

    survivor = outcomes(2, main)[0]
    assert (type(survivor.error), survivor.error.ranks) == (meshcore.CommError, (1,))
    assert "acmeCommGetAsyncError" in str(survivor.error)


def test_a_backend_that_cannot_abort_has_its_process_ended():
    class LikeXccl(C10dBackend):
        name, can_abort = "likexccl", False

        def abort(self, native):
            pass

    def main(rank):
        register(LikeXccl())
        mesh = init_device_mesh("acme", (2,), backend="likexccl")
        mesh.set_timeout(3)
        if rank == 1:
            time.sleep(60)  # The stall that rank 0 cannot abort.
        t = ones()
        mesh.comm().all_reduce(t)
        t.item()

    stuck = outcomes(2, main, unawaited=[1], any_code=True)[0]
    assert stuck.code == 75
    assert re.search(r"The job will be ended .*\n  rank 1 ", stuck.log)


def test_without_a_mesh_a_call_is_aborted_at_torchs_timeout(tmp_path):
    failed = tmp_path / "failed"

    def main(rank):
        meshcore.register_with_torch()
        torch_acme.set_device(rank)
        dist.init_process_group("acmeccl")
        brief = dist.new_group(timeout=timedelta(seconds=2))
        if rank == 0:
            with pytest.raises(CommTimeoutError):
                dist.barrier(brief)
            with pytest.raises(CommTimeoutError):  # The abort has failed the other groups too.
                dist.all_reduce(ones())
            failed.touch()
        else:
            eventually(failed.exists)

    run(2, main)


@on_ranks(2)
def test_a_call_that_fails_and_finishes_between_polls_is_reported(rank):
    def fail(transport):
        raise OSError("a link is down")

    comm = init_device_mesh("acme", (2,)).comm()
    comm.all_reduce(ones())
    torch_acme.synchronize()
    eventually(lambda: group_of(comm).connection._succeeded, 10)
    acme_streams.AcmeTransport.poll = fail
    comm.all_reduce(ones())
    eventually(lambda: group_of(comm).failed, 10)
    with pytest.raises(meshcore.CommError, match="a link is down"):
        comm.all_reduce(ones())


@both_routes
def test_a_call_may_be_awaited_after_its_timeout_and_again_after_shutdown(route):
    def main(rank):
        mesh = init_device_mesh("acme", (2,), backend=route)
        mesh.set_timeout(2)
        t = ones()
        work = mesh.comm().all_reduce(t, async_op=True)
        time.sleep(2.2)
        torch_acme.sleep(0.6)
        work.wait()
        total = t.item()
        mesh.comm().barrier()
        meshcore.shutdown()
        work.wait()
        return total

    assert run(2, main) == [2, 2]


@both_routes
def test_ddp_with_buckets_and_unused_parameters_and_a_batch_beside_gloo(route):
    def main(rank):
        meshcore.init(backend=f"cpu:gloo,acme:{route}")
        model = small_model("acme")
        model[0].unused = torch.nn.Parameter(ones())
        how = {"bucket_cap_mb": 1e-4, "find_unused_parameters": True}
        train(torch.nn.parallel.DistributedDataParallel(model, **how), rank, 2, "acme")
        del model[0].unused
        require_trained_alike(model, "DDP")
        with torch.inference_mode():
            out = ones()
            moves = (dist.isend, ones() * rank), (dist.irecv, out)
            for work in dist.batch_isend_irecv([dist.P2POp(*move, 1 - rank) for move in moves]):
                work.wait()
        return out.item()

    assert run(2, main) == [1, 0]


@on_ranks(2)
def test_calls_that_a_stream_cannot_serve_raise_and_leave_the_group_usable(rank):
    group = init_device_mesh("acme", (2,), backend="acmeccl").get_group()
    for call, message in (
        (lambda: dist.send(ones(), 1 - rank, group, tag=1), "tag=1. Leave the tag out"),
        (lambda: dist.recv(ones(), group=group), "a receive from any rank. Pass src"),
        (group.monitored_barrier, "monitored_barrier. Call it on get_cpu_group"),
        (lambda: group.split_group([0, 1]), "Use dist.new_group"),
    ):
        with pytest.raises(meshcore.UnsupportedError, match=message):
            call()
    with dist._coalescing_manager(group, torch.device("acme"), async_ops=True) as calls:
        t = late(3)
        dist.all_reduce(t, group=group)
        other = late(4)
        dist.all_reduce(other, group=group)
    calls.wait()
    assert (t[0].item(), other[0].item()) == (6, 8)


@pytest.mark.parametrize("accelerator_known", [True, False])
def test_a_host_with_the_plugin_and_none_of_its_devices_uses_the_cpu(accelerator_known):
    def main(rank):
        if not accelerator_known:
            torch.accelerator.current_accelerator = lambda **_: None
        mesh = init_device_mesh("auto", (2,))
        return mesh.device.type, mesh.comm().backend

    assert run(2, main, env=lambda rank: {"ACME_DEVICES": 0}) == [("cpu", "gloo")] * 2


@on_ranks(1)
def test_a_device_module_that_lacks_a_function(rank):
    del torch_acme.get_device_properties
    with pytest.raises(meshcore.UnsupportedError, match=r"Override \w+Backend\.device_ids"):
        init_device_mesh("acme", (1,), backend="acmeccl")
