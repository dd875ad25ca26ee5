"""Gradients do not flow through a communicator's calls, and the warning names what to use."""

import inspect
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol

import meshcore
from meshcore import init_device_mesh
from meshcore._torch.compat import RELEASE
from support.programs import ROOT, python
from support.ranks import run


def test_the_first_call_on_a_tensor_of_a_graph_warns(backend):
    def calls(rank):
        mesh = init_device_mesh("cpu", (2,))
        comm, x = mesh.comm(), torch.full((2,), rank + 1.0, requires_grad=True)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            comm.broadcast(torch.nn.Parameter(torch.ones(2)), 0)
            comm.all_reduce((x * 2).detach())
            dist.broadcast(x * 2, 0, group=mesh.get_group())
            y = x * 2
            with torch.no_grad():
                comm.all_gather(torch.empty(4), y)
            assert not [w for w in caught if "comm()" in str(w.message)]
            line = inspect.currentframe().f_lineno + 1
            comm.all_reduce(y)
            comm.all_gather(torch.empty(4), y)
        (warning,) = [w for w in caught if "comm()" in str(w.message)]
        assert (warning.filename, warning.lineno) == (
            inspect.currentframe().f_code.co_filename,
            line,
        )
        assert "comm().all_reduce" in str(warning.message)
        assert funcol.__name__ in str(warning.message)
        y.sum().backward()
        assert (y.tolist(), x.grad.tolist()) == ([6, 6], [2, 2])

    run(2, calls)


@pytest.mark.bridge
@pytest.mark.parametrize("name", ["gloo", pytest.param("shm", marks=pytest.mark.shm), "sockets"])
def test_gradients_flow_through_the_functional_collectives(name):
    def gradients(rank):
        sys.path.append(str(ROOT / "examples" / "socket_backend"))
        meshcore.register_plugin(__import__("acme_sockets"))
        group = init_device_mesh("cpu", (2,), backend=name).get_group(0)
        suffix = "tensor" if RELEASE < (2, 13) else "single"
        gather = getattr(funcol, f"all_gather_{suffix}")
        scatter = getattr(funcol, f"reduce_scatter_{suffix}")
        warnings.simplefilter("error")
        for collective, expected in (
            (lambda x: funcol.all_reduce(x, "sum", group), [3, 3]),
            (lambda x: gather(x, 0, group), [3, 3]),
            (lambda x: scatter(x, "sum", 0, group), [1, 2]),
            (lambda x: funcol.all_to_all_single(x, None, None, group), [1, 2]),
        ):
            x = torch.ones(2, requires_grad=True)
            (collective(x) * (rank + 1)).sum().backward()
            assert x.grad.tolist() == expected

    run(2, gradients)


@pytest.mark.slow
@pytest.mark.bridge
@pytest.mark.skipif(RELEASE < (2, 12), reason="its compiler must be told of meshes in advance")
def test_eager_calls_do_not_import_the_compiler():
    python("""
import sys, torch, meshcore
comm = meshcore.init_device_mesh("cpu", (1,)).comm()
comm.all_reduce(torch.ones(1, requires_grad=True) * 2)
comm.all_gather_object(0)
assert "torch._dynamo" not in sys.modules
""")
