"""The connection of a fake dimension that has several ranks."""

import dataclasses
from typing import Any, NoReturn

from meshcore._comm.connections.transport import TransportConnection
from meshcore.errors import MeshError


@dataclasses.dataclass
class _RefusingCalls:
    rank: int
    size: int
    label: str
    backend: str = "fake"
    collectives: int = 0

    def __getattr__(self, operation: str) -> NoReturn:
        raise MeshError(
            f"{operation} was called on {self.label}, which is 'fake' and so has no communicator. "
            "Leave it out of backend_override."
        )


class UnusedConnection(TransportConnection):
    """torch's calls are refused before they start, so that the group does not count as failed."""

    def torch_side(self, group: Any) -> Any:
        calls = _RefusingCalls(self.spec.rank, self.spec.size, group.label)
        return dataclasses.replace(super().torch_side(group), calls=calls)
