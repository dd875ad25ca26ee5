"""The watchdog's verdicts on plain torch jobs, for any backend."""

import os
import re
import time

import pytest
import torch
import torch.distributed as dist

import meshcore
from support.accelerator_suite import Target
from support.watched import KINDS, plain_job, set_flag, wait_for_flag, watched


def stall():
    time.sleep(600)


class Watched(Target):
    def begin(self, **how):
        """Returns a tensor on this rank's device."""
        meshcore.watch()
        meshcore.register_with_torch()
        if self.device_type != "cpu":
            index = int(os.environ["RANK"]) % torch.accelerator.device_count()
            torch.accelerator.set_device_index(index)
        dist.init_process_group(self.backend, **how)
        return torch.ones(1, device=self.device_type)

    def fault_of(self, size, main, **settings):
        """The job's one verdict, as its kind, its ranks and its text."""
        with watched(size, main, self.env(size), **{"warn_after": 4, **settings}) as job:
            entry = job.verdict(then=0)
            return entry["kind"], entry["ranks"], entry["message"]

    @pytest.mark.parametrize(
        ("job", "fault", "size"),
        [("ddp", "stall", 2), ("hsdp", "stall", 4), ("ddp", "kill", 2), ("hsdp", "kill", 4)],
    )
    def test_faults_of_a_training_job(self, job, fault, size):
        how = {"backend": self.backend, "device": self.device_type, "culprit": size - 1}
        with plain_job(job, fault, size, self.env(size), {"warn_after": 8}, **how) as running:
            message = running.verdict()["message"]
            assert running.faults() == [(KINDS[fault], [size - 1])]
            assert re.search(r" on \w+, at plain_job.py:\d+ in train", message)

    def test_faults_in_a_group_of_only_messages(self):
        def main(rank):
            t = self.begin()
            stages = dist.new_group()
            for step in range(3):
                if (rank, step) == (1, 2):
                    stall()
                if rank:
                    dist.send(t, 0, stages)
                else:
                    dist.recv(t, 1, stages)
                t.item()

        kind, ranks, message = self.fault_of(2, main)
        assert (kind, ranks) == ("absent", [1])
        assert re.search(r"recv from rank 1 on group 1, at \S+ in main.*\n.* in stall", message)

    def test_faults_before_a_first_send_leave_out_the_bystander(self):
        def main(rank):
            t = self.begin()
            if rank:
                stall()
            else:
                dist.send(t.repeat(2**22), 1)
                t.item()

        assert self.fault_of(3, main)[:2] == ("absent", [1])

    def test_faults_before_ddp_is_made(self):
        def main(rank):
            t = self.begin()
            if rank:
                stall()
            torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2).to(t.device))

        assert self.fault_of(2, main)[:2] == ("absent", [1])

    def test_faults_of_ranks_that_both_send_first(self):
        def main(rank):
            t = self.begin()
            for sender in (0, 1):
                (dist.send if rank == sender else dist.recv)(t, 1 - rank)
            dist.send(large := t.repeat(2**22), 1 - rank)
            dist.recv(large, 1 - rank)
            t.item()

        assert self.fault_of(2, main)[:2] == ("deadlock", [0, 1])

    def test_faults_of_a_rank_that_posts_a_receive_and_stalls(self):
        def main(rank):
            t = self.begin()
            dist.all_reduce(t)
            for sender in (0, 1):
                (dist.send if rank == sender else dist.recv)(t, 1 - rank)
            if rank:
                work = dist.irecv(t, 0)
                stall()
                work.wait()
            dist.all_reduce(t)
            t.item()

        assert self.fault_of(2, main)[:2] == ("absent", [1])

    def test_faults_in_a_batch_name_only_the_peer_that_is_behind(self):
        def main(rank):
            t = self.begin()
            dist.all_reduce(t)
            for step in range(2):
                if (rank, step) == (0, 1):
                    stall()
                sends = [dist.P2POp(dist.isend, t.clone(), rank + 1)] if rank < 2 else []
                receives = [dist.P2POp(dist.irecv, t, rank - 1)] if rank else []
                for work in dist.batch_isend_irecv([*sends, *receives]):
                    work.wait()
                t.item()
            stall()

        assert self.fault_of(3, main)[:2] == ("absent", [0])

    def test_faults_in_compiled_code(self):
        def main(rank):
            t = self.begin()

            @torch.compile(backend="aot_eager", fullgraph=True)
            def step(t):
                dist.all_reduce(t)
                return t + 1

            step(t).item()
            if rank:
                stall()
            step(t).item()

        kind, ranks, message = self.fault_of(2, main, warn_after=10)
        assert (kind, ranks) == ("absent", [1])
        assert re.search(r"all_reduce 2 on default_pg, at \S+:\d+ in step", message)

    def test_faults_of_calls_in_two_orders(self):
        def main(rank):
            t = self.begin()
            groups = [dist.new_group(), dist.new_group()]
            for group in groups * 2:
                dist.all_reduce(t, group=group)
            t.item()
            for group in groups[:: -1 if rank == 1 else 1]:
                dist.all_reduce(t, group=group)
            t.item()

        kind, ranks, message = self.fault_of(3, main)
        assert (kind, ranks) == ("mismatch", [1])
        assert re.search(r"rank 1 .* all_reduce 3 on group 2.*\n.*all_reduce 3 on group 1", message)

    def test_faults_are_not_found_in_a_call_from_an_expected_wait(self):
        """On a device the call is only queued, and the wait comes after the block."""

        def main(rank):
            t = self.begin()
            dist.all_reduce(t)
            t.item()
            if rank:
                with meshcore.expected_wait("the next request"):
                    set_flag("idle")
                    dist.broadcast(t, 0)
                t.item()
                stall()
            wait_for_flag("idle")
            meshcore.watch(warn_after=1.5)
            time.sleep(3.5)
            dist.broadcast(t, 0)
            dist.all_reduce(t)
            t.item()

        assert self.fault_of(2, main, warn_after=30)[:2] == ("absent", [1])

    def test_faults_are_not_found_in_busy_ranks_with_a_call_pending(self):
        def main(rank):
            t = self.begin()
            dist.all_reduce(t)
            t.item()
            meshcore.watch(warn_after=1.5)
            work = dist.all_reduce(t, async_op=True) if rank else None
            time.sleep(4)
            meshcore.watch(warn_after=30)
            if work:
                work.wait()
            else:
                dist.all_reduce(t)
            t.item()
            dist.destroy_process_group()

        with watched(2, main, self.env(2), warn_after=30) as job:
            assert (job.exit_codes(), job.entries()) == ([0] * 2, [])
