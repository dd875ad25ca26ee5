"""The watchdog on NCCL."""

import math
import re
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import meshcore
from support.on_nccl import NEW_ENGINE, OnNccl, fail_device
from support.watched import watched
from support.watched_suite import Watched, stall


class TestWatched(OnNccl, Watched):
    @pytest.mark.parametrize("warn_after", [4, 100])
    @pytest.mark.parametrize("handling", ["1", "2", "3"])
    def test_faults_that_last_until_the_timeout(self, warn_after, handling):
        """NCCL's watchdog ends the ranks that wait. torchrun sets the error handling to 1.

        With 2 it only aborts, so the scripts' exit always wins the race that 1 has.
        """

        def main(rank):
            t = self.begin(timeout=timedelta(seconds=10))
            for step in range(2):  # After an abort, the script runs on to its end.
                if (rank, step) == (2, 1):
                    stall()
                dist.all_reduce(t)
                t.item()

        env = self.env_with(
            3, TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC="100", TORCH_NCCL_ASYNC_ERROR_HANDLING=handling
        )
        with watched(3, main, env, warn_after=warn_after) as job:
            job.until(lambda: job.ranks.exit_codes().count(None) == 1)
            job.verdict()
            assert job.faults() == [("absent", [2])]

    def test_faults_behind_a_host_that_goes_on_making_calls(self):
        def main(rank):
            t = self.begin()
            for step in range(900):  # A real device's queue takes about a thousand.
                if (rank, step) == (1, 2):
                    stall()
                dist.all_reduce(t)
                time.sleep(0.1)

        kind, ranks, message = self.fault_of(2, main)
        assert (kind, ranks) == ("absent", [1])
        assert "in all_reduce 3 on" in message

    def test_faults_with_blocking_waits(self):
        def main(rank):
            t = self.begin()
            dist.all_reduce(t)
            time.sleep(3)  # Reading torch's flight recorder now would hang the rank.
            dist.all_reduce(t)
            if rank:
                stall()
            else:
                dist.all_reduce(t)
            t.item()

        env = self.env_with(2, TORCH_NCCL_BLOCKING_WAIT="1", TORCH_NCCL_CUDA_EVENT_CACHE="0")
        with watched(2, main, env, warn_after=2.5) as job:
            job.until(lambda: "all_reduce 3" in job.log())
            assert job.until(job.faults)[-1] == ("absent", [1])

    def test_faults_of_two_ranks_on_one_gpu(self):
        def main(rank):
            meshcore.watch()
            dist.init_process_group("nccl")
            dist.all_reduce(torch.ones(1, device="cuda:0"))

        with watched(2, main, lambda rank: {"CUDA_VISIBLE_DEVICES": "0"}, warn_after=30) as job:
            entry = job.verdict(then=0)
            assert (entry["kind"], entry["ranks"]) == ("backend", [])
            assert re.search("DistBackendError|NCCL", entry["message"])

    def test_faults_of_calls_that_differ(self):
        def main(rank):
            t = self.begin()
            dist.all_reduce(t.repeat(2**20))
            dist.all_reduce(t.repeat(2**21 if rank == 1 else 2**20))
            t.item()

        kind, ranks, message = self.fault_of(3, main)
        assert (kind, ranks) == ("mismatch", [1])
        assert "called all_reduce 2 of 2,097,152 x float32" in message

    def test_faults_under_torchs_nan_check_name_the_rank_whose_input_held_it(self):
        def main(rank):
            weight = self.begin().requires_grad_()
            optimizer = torch.optim.SGD([weight], lr=0.1)
            for step in range(6):  # The host runs ahead of the check that fails.
                weight.grad = torch.full_like(weight, math.nan if (rank, step) == (1, 3) else 1)
                dist.all_reduce(weight.grad)
                optimizer.step()
            weight.item()

        check = "TORCH_DIST_NAN_CHECK" if NEW_ENGINE else "TORCH_NCCL_NAN_CHECK"
        with watched(3, main, self.env_with(3, **{check: "1"}), warn_after=30) as job:
            entry = job.until(job.entries)[0]
        assert (entry["kind"], entry["ranks"], entry["step"]) == ("nan", [1], 3), entry
        assert entry["where"][0]["function"] == "main"

    @pytest.mark.parametrize("moment", ["before the call", "as it returns", "before the wait"])
    def test_faults_of_a_device_that_the_recorder_meets_first(self, moment):
        def main(rank):
            t = self.begin()
            dist.all_reduce(t)
            t.item()
            current_stream = torch.accelerator.current_stream

            def fail_first(device=None):
                torch.accelerator.current_stream = current_stream
                fail_device()
                return current_stream(device)

            if (rank, moment) == (1, "before the call"):
                fail_device()
            if (rank, moment) == (1, "as it returns"):
                torch.accelerator.current_stream = fail_first
            work = dist.all_reduce(t, async_op=moment == "before the wait")
            if work:
                if rank == 1:
                    fail_device()
                work.wait()
            dist.all_reduce(t)
            t.item()

        with watched(3, main, self.env(3), warn_after=30) as job:
            entry = job.until(job.entries)[0]
            # NCCL's watchdog may meet the error too, and then aborts the process.
            assert entry["kind"] in ("ended", "died"), job.log()
            assert entry["ranks"] == [1], job.log()
            assert "the watchdog has failed" not in job.log()

    def test_faults_leave_a_stuck_devices_tensors_readable_on_another_stream(self, tmp_path):
        def main(rank):
            t = self.begin()
            dist.all_reduce(t)
            weights = t * 21
            torch.cuda.synchronize()

            def save(fault):
                with torch.cuda.stream(torch.cuda.Stream(weights.device)):
                    torch.save(weights.cpu(), tmp_path / f"{fault.kind}-{rank}")

            meshcore.watch(abort_after=3, on_fault=save)
            if rank:
                stall()
            dist.all_reduce(t)
            t.item()

        with watched(2, main, self.env(2), warn_after=30) as job:
            assert job.exit_codes() == [75, 75]
        assert [torch.load(tmp_path / f"aborted-{rank}").item() for rank in (0, 1)] == [42, 42]

    def test_tools_find_a_replica_that_differs(self):
        def main(rank):
            torch.manual_seed(0)
            model = torch.nn.Linear(4, 4).to(self.begin().device)
            torch.cuda.set_device(0)  # As in a script that only moves its model.
            meshcore.check_replicas(model)
            model.bias.data[2] += rank == 1
            with pytest.raises(meshcore.MismatchError, match="parameter bias") as caught:
                meshcore.check_replicas(model)
            assert caught.value.ranks == (1,)
            dist.destroy_process_group()

        with watched(3, main, self.env(3), warn_after=30) as job:
            assert job.exit_codes() == [0] * 3, job.log()

    def test_graphs_are_captured_and_replayed_without_a_verdict(self):
        def main(rank):
            t, graph = self.begin(), torch.cuda.CUDAGraph()
            dist.all_reduce(t)
            torch.cuda._sleep(1_000_000_000)
            dist.all_reduce(t)  # The recorder asks about this call during the capture.
            with torch.cuda.Stream():
                graph.capture_begin()
                dist.all_reduce(t)
                dist.all_reduce(t, async_op=True).wait()
                t.clamp_(max=3)
                time.sleep(1.5)
                graph.capture_end()
            torch.cuda.synchronize()
            meshcore.watch(warn_after=2, abort_after=2)
            for _ in range(50):
                graph.replay()
                time.sleep(0.1)
            assert t.item() == 3
            graph.reset()
            dist.destroy_process_group()

        with watched(2, main, self.env(2), warn_after=30) as job:
            assert (job.exit_codes(), job.entries()) == ([0, 0], []), job.log()

    def test_tools_keep_no_more_memory_while_the_host_runs_ahead(self):
        from torch.distributed._functional_collectives import all_reduce, wait_tensor

        def kept(t):
            for _ in range(2):  # The new engine frees finished calls only in a later one.
                dist.all_reduce(t)
                torch.cuda.synchronize()
                time.sleep(1.2)
            before = torch.cuda.memory_allocated()
            torch.cuda._sleep(2_000_000_000)
            for _ in range(20):
                wait_tensor(all_reduce(t, "sum", dist.group.WORLD))
            return torch.cuda.memory_allocated() - before

        def main(rank):
            t = self.begin().repeat(2**18)
            while_watched = kept(t)
            meshcore.watch().stop()
            assert while_watched <= kept(t) + t.nbytes
            dist.destroy_process_group()

        with watched(2, main, self.env(2), warn_after=30) as job:
            assert job.exit_codes() == [0, 0], job.log()
