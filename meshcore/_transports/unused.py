"""The connection of a fake dimension that has several ranks."""

import dataclasses
from typing import Any, NoReturn

from meshcore._comm.group import Group
from meshcore._transports.blocking import TransportConnection
from meshcore.errors import MeshError


@dataclasses.dataclass
class _FailingCalls:
    rank: int
    size: int
    label: str
    backend: str = "fake"
    collectives: int = 0

    @property
    def messages(self) -> "_FailingCalls":
        return self

    fast_path = messages

    def __getattr__(self, operation: str) -> NoReturn:
        raise MeshError(
            f"{operation} was called on {self.label}, which is 'fake' and so has no communicator. "
            "Leave it out of backend_override."
        )


class UnusedConnection(TransportConnection):
    """torch's calls raise before they start, so that the group does not count as failed."""

    def torch_side(self, group: Group) -> Any:
        calls = _FailingCalls(self.spec.rank, self.spec.size, group.label)
        return dataclasses.replace(super().torch_side(group), calls=calls)
