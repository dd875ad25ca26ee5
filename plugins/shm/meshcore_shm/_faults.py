"""Builds the exceptions for calls that cannot finish. The C code asks for them and raises them."""

from collections.abc import Sequence

from meshcore import CommError, MismatchError
from meshcore_shm._codes import DTYPES, NONE, OPERATIONS, OPS
from meshcore_shm._segment import Segment

#: An operation, the bytes of a member's part, a root, a dtype and a reduction.
_Signature = tuple[int, int, int, int, int]


class ErrorFactory:
    def __init__(self, segment: Segment, ranks: Sequence[int], rank: int) -> None:
        self._segment = segment
        self._ranks = ranks
        self._rank = rank

    def obstacle(self, awaited: int, overdue: int) -> Exception | None:
        """The error that ends a wait for one member, or for all. None if the wait should go on."""
        segment = self._segment
        if segment.has_left(self._rank):
            return ConnectionAbortedError("the group was closed")
        members = range(len(self._ranks)) if awaited == NONE else [awaited]
        if dead := [self._ranks[member] for member in members if segment.has_died(member)]:
            lines = [f"  rank {rank} has died: its process is gone." for rank in dead]
            cure = "Look in its log, and in the kernel's for the out-of-memory killer."
            return CommError("\n".join([*lines, cure]), ranks=dead)
        if overdue:
            return TimeoutError()
        if left := [self._ranks[member] for member in members if segment.has_left(member)]:
            return ConnectionResetError(f"rank {left[0]} has left the group")
        return None

    def different_calls(self, signatures: list[_Signature]) -> MismatchError:
        by_signature: dict[_Signature, list[int]] = {}
        for rank, signature in zip(self._ranks, signatures, strict=True):
            by_signature.setdefault(signature, []).append(rank)
        ordered = sorted(by_signature.items(), key=lambda item: -len(item[1]))
        lines = []
        for signature, ranks in ordered:
            noun = "ranks" if len(ranks) > 1 else "rank"
            lines.append(f"  {noun} {', '.join(map(str, ranks))}: {_describe(signature)}")
        cure = "Every rank must make the same calls in the same order, with tensors of one size."
        if _gathers_unevenly(signatures):
            cure = (
                "The lengths differ between ranks, or the dtypes. Pad the tensors to one length, "
                "or use all_gather_object, or torch.distributed.all_gather with a list."
            )
        minority = [rank for _, ranks in ordered[1:] for rank in ranks]
        return MismatchError("\n".join([*lines, cure]), ranks=minority)

    def different_sizes(
        self, sender: int, receiver: int, sent: int, expected: int
    ) -> MismatchError:
        pair = self._ranks[sender], self._ranks[receiver]
        return MismatchError(
            f"  rank {pair[0]} sends {sent} bytes to rank {pair[1]}, which expects {expected}.\n"
            "Both must agree on the size and the dtype of what passes between them.",
            ranks=set(pair),
        )


def _gathers_unevenly(signatures: list[_Signature]) -> bool:
    operations = {OPERATIONS[signature[0]] for signature in signatures}
    return operations == {"all_gather"} and len({signature[1] for signature in signatures}) > 1


def _describe(signature: _Signature) -> str:
    operation, nbytes, root, dtype, op = signature
    words = [OPERATIONS[operation].replace("barrier", "barrier, or a call on empty tensors")]
    if nbytes:
        words.append(f"of {nbytes} bytes")
    if op != NONE:
        words.append(f"({OPS[op]} of {DTYPES[dtype]})")
    if root != NONE:
        words.append(f"with member {root} as its root")
    return " ".join(words)
