"""`MESHCORE_CHECK`: comparing each collective call across its members before it is made."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

from meshcore._diagnosis.diagnoser import Diagnoser
from meshcore._store.agreement import Series
from meshcore._store.proposals import Proposal
from meshcore.errors import MismatchError

_log = logging.getLogger("meshcore")


@dataclass(frozen=True)
class Splits:
    """How many elements an all_to_all takes from each member, and gives to each."""

    incoming: Sequence[int] = ()
    outgoing: Sequence[int] = ()


class CallCheck:
    def __init__(self, diagnoser: Diagnoser, group_id: str, ranks: Sequence[int]) -> None:
        self._diagnoser = diagnoser
        self._ranks = ranks
        self._series = Series(f"check/{group_id}")
        self._has_warned = False

    def compare(
        self, call: str, same: dict[str, str], timeout: timedelta, *splits: Sequence[int]
    ) -> None:
        """Raise `MismatchError` unless all members are about to make the same call."""
        if self._diagnoser.client:
            with self._diagnoser.agreement(self._series, self._ranks, call, timeout) as agreement:
                agreement.conclude(Splits(*splits), self._match_splits, **same)
        elif not self._has_warned:
            self._has_warned = True
            _log.warning("MESHCORE_CHECK needs meshcore.init() on all ranks before from_group.")

    def _match_splits(self, proposals: list[Proposal[Splits]]) -> Splits:
        splits = {proposal.process.rank: proposal.offer for proposal in proposals}
        for index, sender in enumerate(self._ranks):
            for receiver, sent in zip(self._ranks, splits[sender].outgoing, strict=False):
                if sent != (expected := splits[receiver].incoming[index]):
                    raise MismatchError(
                        f"ranks disagree on the splits of an all_to_all.\n  rank {sender} sends "
                        f"{sent} elements to rank {receiver}, which expects {expected}.\n"
                        "Each rank's out_splits must hold what the others' in_splits give it.",
                        ranks={sender, receiver},
                    )
        return Splits()
