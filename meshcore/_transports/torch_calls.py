"""The calls that only torch makes on a transport. `Communicator` has none of them."""

import time
from functools import partial

import torch
from torch import Tensor

from meshcore._comm import arguments
from meshcore._comm.calls import Calls, ReduceOp
from meshcore._comm.fast_path import FastPath
from meshcore._comm.messages import Messages
from meshcore._comm.reductions import as_reduction
from meshcore._comm.state import GroupState
from meshcore._comm.work import Work, pending_of
from meshcore._transports.mailbox import MONITORED_BARRIER, Receive
from meshcore._transports.sparse import SparseSum
from meshcore._util.formatting import format_ranks
from meshcore.errors import CommTimeoutError, MeshError, UnsupportedError


class TorchCalls(Calls):
    """A group's collectives, and what else its `ProcessGroup` needs."""

    def __init__(self, group: GroupState, fast_path: FastPath) -> None:
        super().__init__(group, fast_path)
        self.backend = group.backend.name
        self.messages = TorchMessages(group, fast_path, self._lower)

    @property
    def collectives(self) -> int:
        return self.group.collectives

    def all_reduce_sparse(self, t: Tensor, op: ReduceOp, *, async_op: bool = False) -> Work | None:
        if as_reduction(op, t.dtype) != ("sum", None):
            raise UnsupportedError(f"Sparse tensors can only be summed, got {op!r}.")
        arguments.check_tensor(t._values(), "t", self.group.connection.devices)
        return self._collective("all_reduce", SparseSum(t, self.size), async_op)


class TorchMessages(Messages):
    def recv_from_any(self, t: Tensor, src: None, *, async_op: bool, tag: int) -> Work:
        """Takes the arguments of `recv`, and is always asynchronous."""
        self._require_tags("a receive from any rank", "Pass src")
        if len(self._ranks) == 1:
            raise MeshError("A group of one rank has no other rank to receive from.")
        staging = self._stage("recv", t, None, tag)
        call, receive = self._group.start("recv", staging, True, None, None)
        receive.when_ended(partial(self._count_sender, receive))
        return Work(self._group, (call, receive))

    def _count_sender(self, receive: Receive) -> None:
        if receive.src is not None:
            self._group.count_received(receive.src)

    def monitored_barrier(self, seconds: float | None) -> None:
        """As on Gloo, only the group's rank 0 applies the timeout, from when it arrives itself."""
        self._require_tags("monitored_barrier", "Call it on get_cpu_group(share=False)")
        group, peers = self._group, range(1, len(self._ranks))
        empty = torch.zeros(0, dtype=torch.uint8, device=group.connection.spec.device)
        if self._rank != 0:
            self.send(empty, 0, tag=MONITORED_BARRIER)
            self.recv(empty, 0, tag=MONITORED_BARRIER)
            return
        if seconds is None:
            seconds = group.seconds
        deadline = time.monotonic() + seconds
        works = [self.recv(empty, peer, async_op=True, tag=MONITORED_BARRIER) for peer in peers]
        absent = []
        for peer, work in zip(peers, works, strict=True):
            assert work is not None
            (arrival,) = pending_of(work)
            if not arrival.ends_within(deadline - time.monotonic()) or arrival.error:
                absent.append(self._ranks[peer])
        if absent:
            text = f"{format_ranks(absent)} did not come to monitored_barrier within {seconds:g} s."
            group.mark_failed(CommTimeoutError(f"On {group.label}, {text}", ranks=absent))
            group.wake_peers()
            group.check_healthy()
        for peer in peers:
            self.send(empty, peer, tag=MONITORED_BARRIER)
