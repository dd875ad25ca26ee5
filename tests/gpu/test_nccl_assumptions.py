"""What the stand-in assumes about NCCL, as plain torch tests that a real GPU can refute.

The numbers are those in tests/support/cuda_standin/csrc/nccl/communicator.h.
"""

import ctypes
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from support.on_nccl import NEW_ENGINE, OnNccl, on_separate_hosts, wait_for
from support.ranks import outcomes, run
from support.shrinking import kill

#: Seconds within which a call that is not blocked has surely finished.
A_WHILE = 1.5
#: A number of elements that is too large for NCCL's buffers and for its small-message algorithm.
LARGE = 2**24


def connect(rank, *, blocking=True):
    """Makes a communicator of two ranks, and returns torch's backend for it."""
    device = torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    options = dist.ProcessGroupNCCL.Options()
    options.config.blocking = int(blocking)
    options._timeout = timeout = timedelta(minutes=2)
    dist.init_process_group("nccl", device_id=device, pg_options=options, timeout=timeout)
    return dist.group.WORLD._get_backend(device)


def ones(count=1):
    return torch.ones(count, device="cuda")


def warm_up(*counts):
    for count in counts:
        dist.all_reduce(ones(count))
    torch.cuda.synchronize()


def finishes(stream=None):
    stream, deadline = stream or torch.cuda.current_stream(), time.monotonic() + A_WHILE
    while not stream.query() and time.monotonic() < deadline:
        time.sleep(0.01)
    return stream.query()


def blocks_host(call, rank, folder):
    """Whether rank 0's call returns only after rank 1 has made its own, which it does late."""
    if rank == 1:
        wait_for(folder / "calling")
        time.sleep(A_WHILE)
        (folder / "peer calls").touch()
    else:
        (folder / "calling").touch()
    call()
    blocked = (folder / "peer calls").exists()
    torch.cuda.synchronize()
    dist.destroy_process_group()
    return blocked


def first_message():
    if dist.get_rank() == 0:
        dist.send(ones(), 1)
    else:
        dist.recv(ones(), 0)


class TestNccl(OnNccl):
    def test_1_a_call_returns_at_once_and_holds_its_stream(self, tmp_path):
        def main(rank):
            connect(rank)
            warm_up(1)
            t = ones()
            if rank == 1:
                wait_for(tmp_path / "checked")
            dist.all_reduce(t)
            if rank == 0:
                assert not finishes()
                (tmp_path / "checked").touch()
            return t.item()

        assert run(2, main, env=self.env(2)) == [2, 2]

    def test_2_calls_that_do_not_match_hang(self, tmp_path):
        def main(rank):
            backend = connect(rank)
            warm_up(LARGE, 2 * LARGE)
            dist.all_reduce(ones(LARGE * (rank + 1)))
            finished = finishes()
            (tmp_path / str(rank)).touch()
            wait_for(tmp_path / str(1 - rank))
            backend.abort()
            return finished

        assert not all(run(2, main, env=self.env(2)))

    @pytest.mark.parametrize("one_host", [True, False])
    def test_3_a_dead_peer_is_noticed_only_across_hosts(self, one_host, tmp_path):
        if one_host and torch.cuda.device_count() < 2:
            pytest.skip("needs two cuda devices")

        def main(rank):
            backend = connect(rank)
            warm_up(1)
            (tmp_path / str(rank)).touch()
            if rank == 1:
                wait_for(tmp_path / "0")
                kill()
            dist.all_reduce(ones())
            deadline = time.monotonic() + (2 * A_WHILE if one_host else 30)
            while backend.get_error().name == "SUCCESS" and time.monotonic() < deadline:
                time.sleep(0.05)
            error = backend.get_error().name
            backend.abort()
            return error

        def env(rank):
            keep_running = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": 2, "TORCH_NCCL_DUMP_ON_TIMEOUT": 0}
            keep_running["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = 0
            return keep_running if one_host else keep_running | on_separate_hosts(rank)

        assert run(2, main, env=env, unawaited=[1])[0] == ("SUCCESS" if one_host else "COMM_ERROR")

    def test_4_init_blocks_the_host(self, tmp_path):
        def main(rank):
            torch.cuda.set_device(device := torch.device("cuda", rank % torch.cuda.device_count()))
            dist.init_process_group("nccl", device_id=device)
            return blocks_host(lambda: dist.new_group([0, 1], device_id=device), rank, tmp_path)

        assert run(2, main, env=self.env(2))[0]

    @pytest.mark.parametrize(
        ("earlier", "call", "runtime_connect", "blocks"),
        [
            pytest.param([], lambda: dist.all_reduce(ones()), 1, True, id="first collective"),
            pytest.param([], lambda: dist.all_reduce(ones()), 0, False, id="connected at init"),
            pytest.param([1], lambda: dist.broadcast(ones(), 0), 1, True, id="new algorithm"),
            pytest.param([1], first_message, 0, True, id="first message"),
        ],
    )
    def test_4_connecting_blocks_the_host(self, earlier, call, runtime_connect, blocks, tmp_path):
        def main(rank):
            connect(rank)
            ones()
            warm_up(*earlier)
            return blocks_host(call, rank, tmp_path)

        # On two ranks NCCL might take rings for all, and so never need a second algorithm.
        env = self.env_with(2, NCCL_RUNTIME_CONNECT=runtime_connect, NCCL_ALGO="allreduce:tree")
        assert run(2, main, env=env)[0] == blocks

    def test_5_calls_run_in_order_whatever_their_streams(self):
        def main(rank):
            connect(rank)
            warm_up(1)
            first, second, tensors = torch.cuda.Stream(), torch.cuda.Stream(), [ones(), ones()]
            torch.cuda._sleep(1)
            torch.cuda.synchronize()
            with first:
                torch.cuda._sleep(12_000_000_000)  # About six seconds.
                dist.all_reduce(tensors[0])
            with second:
                dist.all_reduce(tensors[1])
            assert not finishes(second)
            torch.cuda.synchronize()
            return [t.item() for t in tensors]

        assert run(2, main, env=self.env(2)) == [[2, 2]] * 2

    def test_6_an_abort_frees_the_stream(self, tmp_path):
        def main(rank):
            backend = connect(rank)
            warm_up(1)
            if rank == 0:
                dist.all_reduce(ones())
                assert not finishes()
            else:
                wait_for(tmp_path / "aborted")
            backend.abort()
            assert finishes()
            (tmp_path / "aborted").touch()

        run(2, main, env=self.env(2))

    def test_7_an_abort_ends_a_call_that_is_connecting(self, tmp_path):
        """Each of torch's engines allows the abort in only one of the two modes."""

        def main(rank):
            backend = connect(rank, blocking=not NEW_ENGINE)
            if rank == 1:
                wait_for(tmp_path / "aborted")
                return backend.abort()
            abort = threading.Timer(A_WHILE, backend.abort)
            abort.start()
            with pytest.raises(RuntimeError, match="NCCL"):
                dist.all_reduce(ones())
            abort.join()
            return (tmp_path / "aborted").touch()

        run(2, main, env=self.env(2), deadline=60)

    @pytest.mark.skipif(NEW_ENGINE, reason="this engine does not give out its communicator")
    def test_8_a_nonblocking_communicator_connects_on_a_thread(self, tmp_path):
        """torch waits inside each of its calls, so this test calls NCCL directly."""
        success, invalid_argument, in_progress, float32, add = 0, 4, 7, 7, 0

        def main(rank):
            backend = connect(rank, blocking=False)
            nccl, t = ctypes.CDLL(None), ones()
            comm, data = ctypes.c_void_p(backend._comm_ptr()), ctypes.c_void_p(t.data_ptr())

            def state():
                nccl.ncclCommGetAsyncError(comm, ctypes.byref(found := ctypes.c_int()))
                return found.value

            def all_reduce():
                return nccl.ncclAllReduce(data, data, ctypes.c_size_t(1), float32, add, comm, None)

            while state() == in_progress:
                time.sleep(0.01)
            if rank == 1:
                wait_for(tmp_path / "never")
            results = all_reduce(), state(), all_reduce()
            (tmp_path / "results").write_text(repr(results))
            kill()  # NCCL treats the second call as fatal, and cannot be closed.

        outcomes(2, main, env=self.env(2), unawaited=[1], any_code=True)
        expected = [(first, in_progress, invalid_argument) for first in (in_progress, success)]
        assert (tmp_path / "results").read_text() in map(repr, expected)

    def test_9_two_ranks_on_one_gpu_fail_at_init(self):
        def main(rank):
            with pytest.raises(RuntimeError, match="invalid usage"):
                connect(0)

        run(2, main)

    def test_10_a_captured_call_holds_its_communicator(self):
        def main(rank):
            connect(rank)
            warm_up(1)
            t, graph = ones(), torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                dist.all_reduce(t)
            graph.replay()
            graph.replay()
            assert t.item() == 4
            with ThreadPoolExecutor(1) as thread:
                destroying = thread.submit(dist.destroy_process_group)
                time.sleep(A_WHILE)
                waited = not destroying.done()
                graph.reset()
                destroying.result()
            return waited

        assert run(2, main, env=self.env(2)) == [True, True]
