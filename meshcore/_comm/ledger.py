"""A group's progress on this rank. After a failure, the ledgers show who is behind."""

from collections import Counter
from collections.abc import Sequence

from meshcore._wording import name_ranks

#: An operation; its number among the group's collectives, or 0 if it is between two members; and
#: the members that it sends to and receives from in that case.
Call = tuple[str, int, int | None, int | None]


class Ledger:
    __slots__ = (
        "checks",
        "collectives",
        "id",
        "interrupted",
        "labels",
        "ranks",
        "received",
        "sent",
        "timed_out",
        "waiting",
    )

    def __init__(self, group_id: str, ranks: Sequence[int], label: str) -> None:
        #: The same on all members, and never reused within a world.
        self.id = group_id
        self.ranks = ranks
        #: What the group serves, such as "dimension 'dp'". A shared group has several.
        self.labels = [label]
        self.collectives = 0
        self.checks = 0
        self.sent: Counter[int] = Counter()
        self.received: Counter[int] = Counter()
        #: The call that this rank is in, or failed in.
        self.waiting: Call | None = None
        self.timed_out = False
        self.interrupted = False

    def calls(self) -> int:
        return self.collectives + sum([*self.sent.values(), *self.received.values()])

    def add_label(self, label: str) -> None:
        if label not in self.labels:
            self.labels.append(label)

    def describe(self) -> str:
        # The world's label comes first, but a dimension's says more.
        labels = [label for label in self.labels if label != "the world"] or self.labels
        return f"{' / '.join(labels[:4])} ({name_ranks(self.ranks)})"
