"""The shared-memory plugin's results, and its place among the backends."""

import functools
import shutil
import sys
import sysconfig
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.tensor.debug import CommDebugMode

import meshcore
from meshcore import init_device_mesh
from meshcore._torch.compat import RELEASE
from meshcore.testing._tools import batch, small_model, split_across
from meshcore_shm._codes import DTYPES
from support.programs import ROOT, execute, need
from support.ranks import on_ranks, run

pytestmark = pytest.mark.shm

IN_ORDER = {"sum": torch.add, "prod": torch.mul, "min": torch.minimum, "max": torch.maximum}


def reduced_in_order(parts, op):
    wide = torch.float32 if parts[0].itemsize == 2 else parts[0].dtype
    total = functools.reduce(IN_ORDER.get(op, torch.add), [part.to(wide) for part in parts])
    return (total / len(parts) if op == "avg" else total).to(parts[0].dtype)


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("size", [2, 3])
def test_floats_are_reduced_in_rank_order_and_rounded_once(size):
    def main(rank):
        comm = init_device_mesh("cpu", (size,)).comm()
        assert comm.backend == "shm"
        torch.manual_seed(0)
        for dtype in (torch.float32, torch.float64, torch.float16, torch.bfloat16):
            for count in (33, 20_011, 65_537, 200_003):  # Each algorithm, with ragged ends.
                parts = torch.randn(size, size * count).to(dtype)
                for op in ("sum", "avg"):
                    expected = reduced_in_order(parts, op)
                    t = parts[rank, :count].clone()
                    comm.all_reduce(t, op)
                    assert_equal(t, expected[:count])
                    comm.reduce_scatter(t, parts[rank], op)
                    assert_equal(t, expected.chunk(size)[rank])

    run(size, main)


@on_ranks(2)
def test_every_16_bit_value_on_both_sets_of_loops(rank):
    from meshcore_shm import _native

    comm = init_device_mesh("cpu", (2,)).comm()
    bits = torch.arange(-(2**15), 2**15).to(torch.int16)
    torch.manual_seed(0)
    partners = torch.cat([bits, bits.roll(1), bits[torch.randperm(2**16)], 0 * bits])
    for portable in (True, False):
        assert _native.use_loops(portable) == "portable" or not portable
        for dtype in (torch.float16, torch.bfloat16):
            parts = bits.repeat(4).view(dtype), partners.view(dtype)
            for op in (*IN_ORDER, "avg"):
                t = parts[rank].clone()
                comm.all_reduce(t, op)
                assert_equal(t, reduced_in_order(parts, op))


@on_ranks(2)
def test_tensors_of_any_shape_and_address(rank):
    comm = init_device_mesh("cpu", (2,)).comm()
    odd = torch.frombuffer(bytearray(4003), dtype=torch.float32, offset=3).view(10, 100)
    comm.all_reduce(odd.fill_(rank + 1))
    assert odd.unique().tolist() == [3]
    loss = torch.ones(2, 2, requires_grad=True) * (rank + 1)
    comm.all_reduce(loss)
    assert loss.tolist() == [[3, 3], [3, 3]]
    negated = torch.tensor([1 + 2j]).conj().imag
    comm.all_reduce(negated)
    assert negated.tolist() == [-4]


@pytest.mark.bridge
@on_ranks(2)
def test_the_c_code_takes_plain_tensors_and_declines_all_others(rank):
    comm = init_device_mesh("cpu", (2,)).comm()
    unchecked = comm._group.connection.unchecked_all_reduce()
    for dtype in DTYPES:
        whole = torch.ones(2, 3, 1, dtype=dtype)
        assert unchecked(whole[1], "sum", 60)
        assert whole.flatten().tolist() == [1, 1, 1, 2, 2, 2]
    original = torch.ones(3)
    assert unchecked(copy := torch._lazy_clone(original), "sum", 60)
    assert (copy.tolist(), original.tolist()) == ([2] * 3, [1] * 3)

    def with_storage(nbytes):
        t = torch.ones(8)[4:]
        t.untyped_storage().resize_(nbytes)
        return t

    others = [
        *(None, [1.0], torch.nn.Parameter(torch.ones(2)), torch.ones(0), torch.ones(4)[::2]),
        *(torch.ones(2, 2).T, torch.ones(1).expand(2), torch._neg_view(torch.ones(2))),
        *(torch.ones(2).to_sparse(), torch.ones(2, device="meta"), torch._efficientzerotensor(2)),
        *(torch.ones(2, dtype=dtype) for dtype in (torch.bool, torch.complex64, torch.uint16)),
        *(torch.nested.as_nested_tensor([torch.ones(2)]), torch.ones(2).to(torch.float8_e5m2)),
        *(with_storage(0), with_storage(31)),
    ]
    assert [unchecked(t, "sum", 60) for t in others] == [False] * len(others)
    for t, op in ((torch.ones(2), "bor"), (torch.ones(2).int(), "avg"), (torch.ones(2), None)):
        assert not unchecked(t, op, 60)
    with pytest.raises(meshcore.MeshError, match="storage"):
        comm.all_reduce(with_storage(31))
    with pytest.raises(meshcore.MeshError):
        torch.func.functionalize(lambda t: comm.all_reduce(t[1:]))(torch.ones(4))
    assert comm._group.collectives == 0


@on_ranks(2)
def test_comm_debug_mode_counts_the_collectives_of_tensor_parallelism(rank):
    counts = []
    for backend in ("gloo", "shm"):
        model = split_across(small_model(), init_device_mesh("cpu", (2,), backend=backend))
        with CommDebugMode() as mode:
            model(batch(0).requires_grad_()).sum().backward()
        counts.append(mode.get_total_counts())
    assert counts == [2, 2]


@pytest.mark.sanitized
def test_the_c_code_under_sanitizers(tmp_path):
    need("gcc")
    source, package = ROOT / "plugins" / "shm", tmp_path / "meshcore_shm"
    shutil.copytree(source / "meshcore_shm", package, ignore=shutil.ignore_patterns("*.so"))
    flags = ["-O1", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    flags += [
        "-fvisibility=hidden",
        "-Wall",
        "-Wextra",
        "-Werror",
        f"-I{sysconfig.get_path('include')}",
    ]
    execute(
        ["gcc", "-shared", "-fPIC", *flags, *source.glob("csrc/*.c"), "-o", package / "_native.so"]
    )
    libraries = [execute(["gcc", f"-print-file-name={n}"]) for n in ("libasan.so", "libstdc++.so")]
    env = {
        "PYTHONPATH": f"{tmp_path}:{ROOT / 'tests'}",
        "LD_PRELOAD": " ".join(map(str.strip, libraries)),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python and torch leave memory to the process's end.
    }
    find = "import meshcore_shm._native as native; print(native.__file__)"
    assert execute([sys.executable, "-c", find], env=env).startswith(str(package))
    soak = [sys.executable, ROOT / "tests" / "stress" / "shm_soak.py", "--operations", 10_000]
    assert execute(soak, env=env).count("were right") == 3


@pytest.mark.bridge
def test_its_name_in_init_process_group_twice_on_one_store(tmp_path):
    def main(rank):
        if RELEASE < (2, 14):
            meshcore.register_with_torch()
        store = dist.FileStore(str(tmp_path / "store"), -1)
        for value in (1000.0, 1.0):
            if rank == 0:  # Rank 1 must not take the first group's keys for the second's.
                time.sleep(0.5)
            dist.init_process_group("shm", store=store, rank=rank, world_size=2)
            t = torch.tensor([value])
            dist.all_reduce(t)
            assert (t.item(), dist.get_backend()) == (2 * value, "shm")
            dist.destroy_process_group()

    run(2, main)


@pytest.mark.bridge
@on_ranks(2)
def test_a_wait_that_times_out_can_be_repeated(rank):
    mesh = init_device_mesh("cpu", (2,))
    group = mesh.get_group()
    t = torch.zeros(2)

    work = dist.irecv(t, 1 - rank, group)
    with pytest.raises(RuntimeError, match=r"timed out: it had 0\.1 s"):
        work.wait(timedelta(seconds=0.1))
    dist.barrier()
    dist.send(torch.full((2,), 5.0), 1 - rank, group)
    work.wait(timedelta(seconds=30))
    assert t.tolist() == [5, 5]


@pytest.mark.bridge
def test_a_ddp_hook_that_waits_inside_a_callback():
    def main(rank):
        found = []
        for backend in ("shm", "gloo"):
            group = init_device_mesh("cpu", (2,), backend=backend).get_group()
            model = torch.nn.parallel.DistributedDataParallel(small_model(), process_group=group)
            state = powerSGD_hook.PowerSGDState(
                group, start_powerSGD_iter=2, min_compression_rate=1
            )
            model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
            for step in range(4):
                model(batch(step + rank)).square().mean().backward()
            found.append([parameter.grad for parameter in model.parameters()])
        torch.testing.assert_close(*found)

    run(2, main, env=lambda rank: {"CUDA_VISIBLE_DEVICES": ""})
