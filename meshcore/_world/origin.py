"""`Origin`: where a world's ranks come from."""

from collections.abc import Callable
from dataclasses import dataclass

from meshcore._launch.launcher import Launch
from meshcore._store.assignment import RankAssignment
from meshcore._store.client import StoreClient
from meshcore._store.rendezvous import JoinRequest
from meshcore._util.deadline import Deadline


@dataclass(frozen=True)
class Origin:
    request: JoinRequest
    #: Finds the other ranks. None if there are none to find.
    join: Callable[[JoinRequest, Deadline], tuple[StoreClient, RankAssignment]] | None = None
    simulated: bool = False
    #: Set if `join` is the ranks' first meeting.
    launch: Launch | None = None
