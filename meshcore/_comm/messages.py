"""`Messages`: how a group's sends and receives are checked, staged and started."""

import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor, uint8, zeros

from meshcore._comm import arguments
from meshcore._comm.derived.lowering import Lowering
from meshcore._comm.derived.mailbox import MONITORED_BARRIER, Receive
from meshcore._comm.staging import Staging, apart_from, as_bytes
from meshcore._comm.work import Work, pending_of
from meshcore._util.wording import name_ranks
from meshcore.errors import CommTimeoutError, MeshError, UnsupportedError

if TYPE_CHECKING:
    from meshcore._comm.group import Group


class Messages:
    """A message with a `tag` is torch's, and follows Gloo's rules. One without matches tag 0."""

    def __init__(self, group: "Group", lower: Lowering, check_pair: Callable[..., object]) -> None:
        self._check_pair = check_pair
        self._group, self._lower, self._fast = group, lower, group.fast_path
        self._rank, self._ranks = group.connection.spec.rank, group.ranks
        self._matches_tags = group.connection.matches_tags

    def send(
        self, t: Tensor, dst: int, *, async_op: bool = False, tag: int | None = None
    ) -> Work | None:
        dst = self._as_peer(dst, "dst")
        staging = self._stage("send", t, dst, tag)
        return self._deliver(async_op, self._group.start("send", staging, async_op, dst, None))

    def recv(
        self, t: Tensor, src: int | None, *, async_op: bool = False, tag: int | None = None
    ) -> Work | None:
        if src is None and tag is not None:
            return self._recv_from_any(t, tag)
        src = self._as_peer(src, "src")
        staging = self._stage("recv", t, src, tag)
        return self._deliver(async_op, self._group.start("recv", staging, async_op, None, src))

    def _recv_from_any(self, t: Tensor, tag: int) -> Work:
        self._require_tags("a receive from any rank", "Pass src")
        if len(self._ranks) == 1:
            raise MeshError("A group of one rank has nobody to receive from.")
        started = self._group.start("recv", self._stage("recv", t, None, tag), True, None, None)
        started[1].when_ended(partial(self._count_sender, started[1]))
        return Work(self._group, started)

    def _count_sender(self, receive: Receive) -> None:
        if receive.src is not None:
            self._group.count_received(receive.src)

    def sendrecv(
        self, out: Tensor, t: Tensor, dst: int, src: int, *, async_op: bool = False
    ) -> Work | None:
        group, staging = self._group, Staging()
        self._check_pair(out, t)
        self._lower.require_move("sendrecv", t.dtype)
        if arguments.as_member(dst, "dst", self._ranks) == self._rank == src:
            group.require_sound()
            if out.numel() != t.numel():
                raise MeshError(f"out must have the {t.numel()} elements of t, got {out.numel()}.")
            target, source = staging.pair(out, t)
            staging.later(source, target.copy_)
            staging.finish()
            return self._deliver(async_op)
        dst, src = self._as_peer(dst, "dst"), self._as_peer(src, "src")
        if self._matches_tags or not (out.numel() and t.numel()):
            # A transport's two directions each have their own order, and so their own queue.
            sent = self._stage("send", apart_from(out, t), dst, None)
            received = self._stage("recv", out, src, None)
            sending = group.start("sendrecv", sent, True, dst, None)
            receiving = group.start("sendrecv", received, async_op, None, src)
            return self._deliver(async_op, receiving, sending)
        staging.step = self._lower.move(staging, "sendrecv", *staging.pair(out, t), dst, src)
        return self._deliver(async_op, group.start("sendrecv", staging, async_op, dst, src))

    def monitored_barrier(self, seconds: float | None) -> None:
        """As on Gloo, only the first member counts the time, from its own arrival."""
        self._require_tags("monitored_barrier", "Call it on get_cpu_group(share=False)")
        group, others = self._group, range(1, len(self._ranks))
        nothing = zeros(0, dtype=uint8, device=group.connection.spec.device)
        if self._rank:
            self.send(nothing, 0, tag=MONITORED_BARRIER)
            self.recv(nothing, 0, tag=MONITORED_BARRIER)
            return
        seconds = group.seconds if seconds is None else seconds
        deadline, absent = time.monotonic() + seconds, []
        works: list[Any] = [
            self.recv(nothing, member, async_op=True, tag=MONITORED_BARRIER) for member in others
        ]
        for member, work in zip(others, works, strict=True):
            (arrival,) = pending_of(work)
            if not arrival.ends_within(deadline - time.monotonic()) or arrival.error:
                absent.append(self._ranks[member])
        if absent:
            text = f"{name_ranks(absent)} did not come to monitored_barrier within {seconds:g} s."
            group.mark_failed(CommTimeoutError(f"On {group.label}, {text}", ranks=absent))
            group.wake_peers()
            group.require_sound()
        for member in others:
            self.send(nothing, member, tag=MONITORED_BARRIER)

    def _stage(self, operation: str, t: Tensor, peer: int | None, tag: int | None) -> Staging:
        staging, connection = Staging(), self._group.connection
        if tag:
            self._require_tags(f"tag={tag}", "Leave the tag out, and keep messages in order")
        if self._matches_tags and self._fast.run(t, None, 0, 0) and not t.is_conj():
            staging.step, staging.tag = (operation, as_bytes(staging.dense(t)), peer), tag
            return staging
        arguments.check_tensor(t, "t", connection.devices)
        if operation == "recv":
            arguments.check_writable(t, "t")
        self._lower.require_move(operation, t.dtype)
        if t.numel() or connection.compares_calls or (self._matches_tags and tag is not None):
            # With a tag, the message may be too short to fill the tensor.
            write = staging.write if tag is None else staging.update
            pair = (None, staging.read(t)) if operation == "send" else (write(t), None)
            staging.step, staging.tag = self._lower.move(staging, operation, *pair, peer), tag
        return staging

    def _require_tags(self, what: str, cure: str) -> None:
        if not self._matches_tags:
            raise UnsupportedError(
                f"{self._group.backend.name!r} runs on a stream, where messages match in the order "
                f"of the calls, and so cannot serve {what}. {cure}."
            )

    def _deliver(self, async_op: bool, *started: Any) -> Work | None:
        """Wait for messages now, or leave that to the caller."""
        work = Work(self._group, *started)
        if not async_op:
            work.wait()
            return None
        if self._group.is_native:
            self._group.unawaited.add(work)
        return work

    def _as_peer(self, rank: object, name: str) -> int:
        peer = arguments.as_member(rank, name, self._ranks)
        if peer == self._rank:
            raise MeshError(f"{name}={peer} is this rank itself. Copy the tensor instead.")
        return peer
