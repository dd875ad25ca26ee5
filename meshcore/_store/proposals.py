"""What each rank proposes in a round of agreement, and the decision that all of them read."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import msgspec

from meshcore import errors
from meshcore._store.codec import decode, decode_lines
from meshcore._store.identity import Process, format_hosts, format_ranks_with_hosts

T = TypeVar("T")

_CURES = {
    "call": "Every rank must make the same collective calls in the same order.",
    "world size": "Every rank must be given the same world size.",
    "mesh": "Every rank must pass the same mesh_shape, ranks and names.",
    "device type": "Every rank must ask for the same device type, and have such a device.",
    "backend": "Every rank must ask for the same backend, with the same plugins usable.",
    "options": "Every rank must pass the same options and timeout.",
    "shape": (
        "Every rank must give the same shape. Pad tensors whose lengths differ, or gather them "
        "with all_gather_object, or torch.distributed.all_gather with a list."
    ),
}
_MAX_VALUES_SHOWN = 8


@dataclass(frozen=True)
class Proposal(Generic[T]):
    process: Process
    #: What must be equal on all ranks, by topic.
    same: dict[str, str]
    offer: T


class _RawProposal(msgspec.Struct, gc=False):
    process: Process
    same: msgspec.Raw
    offer: msgspec.Raw


def decode_proposals(raw: bytes, offer: type[T]) -> list[Proposal[T]]:
    """Decode the proposals that were appended to a key. Parts that are equal are decoded once."""
    try:
        lines = msgspec.json.Decoder(_RawProposal).decode_lines(raw)
    except msgspec.DecodeError:  # msgspec rejects text that was not valid UTF-8.
        return decode_lines(raw, Proposal[offer])  # type: ignore[valid-type]
    same = functools.cache(lambda text: decode(text, dict[str, str]))
    offered = functools.cache(lambda text: decode(text, offer))
    return [Proposal(p.process, same(bytes(p.same)), offered(bytes(p.offer))) for p in lines]


@dataclass(frozen=True)
class ErrorRecord:
    """One of `meshcore.errors`, for other ranks to raise."""

    kind: str
    message: str
    ranks: tuple[int, ...] | None

    @classmethod
    def of(cls, error: errors.MeshcoreError) -> "ErrorRecord":
        return cls(type(error).__name__, str(error), getattr(error, "ranks", None))

    def rebuild(self) -> errors.MeshcoreError:
        kind = getattr(errors, self.kind, errors.CommError)
        return kind(self.message) if self.ranks is None else kind(self.message, ranks=self.ranks)


@dataclass(frozen=True)
class Decision(Generic[T]):
    value: T | None = None
    error: ErrorRecord | None = None

    @classmethod
    def failure(cls, error: errors.MeshcoreError) -> "Decision[T]":
        return cls(error=ErrorRecord.of(error))

    def unwrap(self) -> T:
        if self.error is not None:
            raise self.error.rebuild()
        return self.value  # type: ignore[return-value]


def by_value(claims: Iterable[tuple[str, Process]]) -> dict[str, list[Process]]:
    """Group the processes by their value, with the largest group first."""
    found: dict[str, list[Process]] = {}
    for value, process in claims:
        found.setdefault(value, []).append(process)
    return dict(sorted(found.items(), key=lambda item: -len(item[1])))


def differences(proposals: Sequence[Proposal[T]]) -> dict[str, dict[str, list[Process]]]:
    """The topics on which ranks differ, each with the processes that hold each value."""
    if all(proposal.same == proposals[0].same for proposal in proposals):
        return {}
    ordered = sorted(proposals, key=lambda proposal: proposal.process.rank)
    topics = {
        topic: by_value((p.same.get(topic, "nothing"), p.process) for p in ordered)
        for topic in dict.fromkeys(topic for proposal in ordered for topic in proposal.same)
    }
    return {topic: values for topic, values in topics.items() if len(values) > 1}


def mismatch(proposals: Sequence[Proposal[T]], context: str = "") -> errors.MismatchError | None:
    """The first of the differences, as an error."""
    for topic, values in differences(proposals).items():
        odd = [process for holders in list(values.values())[1:] for process in holders]
        heads = [
            f"{format_ranks_with_hosts(who)}:" for who in list(values.values())[:_MAX_VALUES_SHOWN]
        ]
        width = max(map(len, heads))
        cure = _CURES.get(topic.partition(" of ")[0], f"Every rank must give the same {topic}.")
        lines = [
            f"ranks disagree on the {topic}{context}.",
            *(f"  {head:<{width}} {value}" for head, value in zip(heads, values, strict=False)),
            f"{cure} Check the code and configuration on {format_hosts(odd)}.",
        ]
        return errors.MismatchError("\n".join(lines), ranks=[process.rank for process in odd])
    return None
