"""`Messages`: how a group's sends and receives are checked, staged and started."""

from typing import Any

from torch import Tensor

from meshcore._comm import arguments
from meshcore._comm.fast_path import FastPath
from meshcore._comm.lowering import Lowering
from meshcore._comm.staging import Staging, apart_from, as_bytes
from meshcore._comm.state import GroupState
from meshcore._comm.work import Work
from meshcore.errors import MeshError, UnsupportedError


class Messages:
    """Only torch passes a `tag`, and Gloo's rules then apply. No tag is the same as tag 0."""

    def __init__(self, group: GroupState, fast_path: FastPath, lower: Lowering) -> None:
        self._group, self._lower, self._fast = group, lower, fast_path
        self._rank, self._ranks = group.connection.spec.rank, group.ranks
        self._matches_tags = group.connection.matches_tags

    def send(
        self, t: Tensor, dst: int, *, async_op: bool = False, tag: int | None = None
    ) -> Work | None:
        dst = self._as_peer(dst, "dst")
        staging = self._stage("send", t, dst, tag)
        return self._wait_or_return(
            async_op, self._group.start("send", staging, async_op, dst, None)
        )

    def recv(
        self, t: Tensor, src: int, *, async_op: bool = False, tag: int | None = None
    ) -> Work | None:
        src = self._as_peer(src, "src")
        staging = self._stage("recv", t, src, tag)
        return self._wait_or_return(
            async_op, self._group.start("recv", staging, async_op, None, src)
        )

    def sendrecv(
        self, out: Tensor, t: Tensor, dst: int, src: int, *, async_op: bool = False
    ) -> Work | None:
        group, staging = self._group, Staging()
        self._lower.require_move("sendrecv", t.dtype)
        dst = arguments.as_member(dst, "dst", self._ranks)
        if dst == src == self._rank:
            group.check_healthy()
            if out.numel() != t.numel():
                raise MeshError(f"out must have the {t.numel()} elements of t, got {out.numel()}.")
            target, source = staging.pair(out, t)
            staging.later(source, target.copy_)
            staging.finish()
            return self._wait_or_return(async_op)
        dst, src = self._as_peer(dst, "dst"), self._as_peer(src, "src")
        if self._matches_tags or not (out.numel() and t.numel()):
            # A transport queues each direction separately, so this takes two calls.
            sent = self._stage("send", apart_from(out, t), dst, None)
            received = self._stage("recv", out, src, None)
            sending = group.start("sendrecv", sent, True, dst, None)
            receiving = group.start("sendrecv", received, async_op, None, src)
            return self._wait_or_return(async_op, receiving, sending)
        staging.step = self._lower.move(staging, "sendrecv", *staging.pair(out, t), dst, src)
        return self._wait_or_return(async_op, group.start("sendrecv", staging, async_op, dst, src))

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
            if operation == "send":
                staging.step = self._lower.move(staging, "send", None, staging.read(t), peer)
            else:
                # With a tag, the message may be too short to fill the tensor.
                out = staging.write(t) if tag is None else staging.update(t)
                staging.step = self._lower.move(staging, "recv", out, None, peer)
            staging.tag = tag
        return staging

    def _require_tags(self, what: str, cure: str) -> None:
        if not self._matches_tags:
            raise UnsupportedError(
                f"{self._group.backend.name!r} runs on a stream, where messages match in the order "
                f"of the calls, and so cannot serve {what}. {cure}."
            )

    def _wait_or_return(self, async_op: bool, *started: Any) -> Work | None:
        """Wait for the messages now, or return a `Work` for the caller to wait on."""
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
