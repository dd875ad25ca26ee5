"""meshcore with CUDA graphs, whose capture an event query on any thread can invalidate."""

import contextlib
import sys
import time

import pytest
import torch

import meshcore
from meshcore._util.processes import plain_environments
from support.on_nccl import OnNccl
from support.programs import finish, started
from support.ranks import run

KEEPS_ITS_GRAPH = """
import torch, meshcore
comm = meshcore.init_device_mesh("cuda", (2,)).comm()
t, graph = torch.ones(1, device="cuda"), torch.cuda.CUDAGraph()
comm.all_reduce(t.clone())
with torch.cuda.graph(graph):
    comm.all_reduce(t)
graph.replay()
print("sum", int(t), flush=True)
"""


def captured_all_reduce(comm, pause=0):
    t, graph = torch.ones(1, device="cuda"), torch.cuda.CUDAGraph()
    comm.all_reduce(t.clone())
    with torch.cuda.graph(graph):
        comm.all_reduce(t)
        time.sleep(pause)
    return t, graph


class TestGraphs(OnNccl):
    @pytest.mark.parametrize("survive", [False, True])
    def test_a_capture_outlasts_the_timeout_of_an_earlier_call(self, survive):
        """The stream monitor then queries the device about that call."""

        def main(rank):
            meshcore.init(survive=survive)
            mesh = self.mesh(2)
            mesh.comm().barrier()
            mesh.set_timeout(4)
            t, graph = captured_all_reduce(mesh.comm(), pause=4.5)
            graph.replay()
            graph.replay()
            return t.item()

        assert run(2, main, env=self.env(2)) == [4, 4]

    @pytest.mark.parametrize(("ending", "code"), [("pass", 0), ("raise KeyError", 1)])
    def test_a_job_ends_with_its_graph_alive(self, ending, code):
        """In new interpreters, since a forked rank does not free its globals at exit."""
        command = [sys.executable, "-c", KEEPS_ITS_GRAPH + ending]
        with contextlib.ExitStack() as stack:
            ranks = [
                stack.enter_context(started(command, env=env | self.env(2)(rank)))
                for rank, env in enumerate(plain_environments(2))
            ]
            for rank in ranks:
                output = finish(rank, code=code, deadline=120)
                assert "sum 2" in output
                assert "Aborting" not in output
