"""Says why a call cannot finish. The C code asks, and raises the answer."""

from collections.abc import Sequence

from meshcore import CommError, MismatchError
from meshcore_shm._codes import DTYPES, NONE, OPERATIONS, OPS
from meshcore_shm._segment import Segment

#: An operation, the bytes of a member's part, a root, a dtype and a reduction.
_Claim = tuple[int, int, int, int, int]


class Judge:
    def __init__(self, segment: Segment, ranks: Sequence[int], rank: int) -> None:
        self._segment = segment
        self._ranks = ranks
        self._rank = rank

    def obstacle(self, awaited: int, overdue: int) -> Exception | None:
        """Why there is no point in waiting any longer for one member, or for all."""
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

    def different_calls(self, claims: list[_Claim]) -> MismatchError:
        camps: dict[_Claim, list[int]] = {}
        for rank, claim in zip(self._ranks, claims, strict=True):
            camps.setdefault(claim, []).append(rank)
        ordered = sorted(camps.items(), key=lambda camp: -len(camp[1]))
        lines = [
            f"  rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}: {_describe(claim)}"
            for claim, ranks in ordered
        ]
        cure = "Every rank must make the same calls in the same order, with tensors of one size."
        if _gathers_unevenly(claims):
            cure = (
                "The lengths differ between ranks, or the dtypes. Pad the tensors to one length, "
                "or use all_gather_object, or torch.distributed.all_gather with a list."
            )
        odd = [rank for _, ranks in ordered[1:] for rank in ranks]
        return MismatchError("\n".join([*lines, cure]), ranks=odd)

    def different_sizes(
        self, sender: int, receiver: int, sent: int, expected: int
    ) -> MismatchError:
        pair = self._ranks[sender], self._ranks[receiver]
        return MismatchError(
            f"  rank {pair[0]} sends {sent} bytes to rank {pair[1]}, which expects {expected}.\n"
            "Both must agree on the size and the dtype of what passes between them.",
            ranks=set(pair),
        )


def _gathers_unevenly(claims: list[_Claim]) -> bool:
    operations = {OPERATIONS[claim[0]] for claim in claims}
    return operations == {"all_gather"} and len({claim[1] for claim in claims}) > 1


def _describe(claim: _Claim) -> str:
    operation, nbytes, root, dtype, op = claim
    words = [OPERATIONS[operation].replace("barrier", "barrier, or a call on empty tensors")]
    words += [f"of {nbytes} bytes"] * bool(nbytes)
    words += [f"({OPS[op]} of {DTYPES[dtype]})"] * (op != NONE)
    words += [f"with member {root} as its root"] * (root != NONE)
    return " ".join(words)
