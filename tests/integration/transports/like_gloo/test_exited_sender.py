"""A receive from any rank still works after one of the senders has exited."""

import os
import time

import psutil
import pytest
import torch
import torch.distributed as dist

from integration.transports.like_gloo.cases import TIMEOUT
from integration.transports.like_gloo.runner import TRANSPORTS, on_loopback, register_transports
from support.ranks import run

pytestmark = [pytest.mark.bridge, pytest.mark.shm]


@pytest.mark.parametrize("name", ["gloo", *TRANSPORTS])
def test_a_receive_from_any_rank_after_a_sender_has_exited(name):
    def main(rank):
        register_transports()
        dist.init_process_group(name, timeout=2 * TIMEOUT)
        pids, t = [None] * 3, torch.tensor([rank])
        dist.all_gather_object(pids, os.getpid())
        if rank == 1:
            dist.send(t, 0)
            return dist.destroy_process_group()
        received = [(dist.recv(t), t.item())] if rank == 0 else []
        while psutil.pid_exists(pids[1]):
            time.sleep(0.005)
        if rank == 0:
            received.append((dist.recv(t), t.item()))
        else:
            dist.send(t, 0)
        dist.destroy_process_group()
        return received

    assert run(3, main, env=on_loopback, deadline=20)[0] == [(1, 1), (2, 2)]
