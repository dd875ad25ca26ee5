"""`CompositeBackend`: a backend that is built from groups of other backends."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from meshcore.backend._backend import Backend, GroupSpec, Options
from meshcore.backend._transport import Transport
from meshcore.errors import UnsupportedError

if TYPE_CHECKING:
    import torch


class ConnectPart(Protocol):
    def __call__(
        self, name: str, members: Sequence[int], device: torch.device, backend: Any = None
    ) -> Transport:
        """Connect a part of the group. Its `members`, which are ranks in the group, all call this.

        `name` differs from part to part, and `backend` is as for a mesh. If no backend suits the
        part, all its members get `BackendUnavailableError`. meshcore ends the part with the group.
        """


class CompositeBackend(Backend):
    """Its groups may mix device types. meshcore adds those of all other backends to its own."""

    device_types: tuple[str, ...] = ("cpu",)
    shares_devices = True  # Each part is checked by its own backend's rule.

    @abstractmethod
    def compose(self, spec: GroupSpec, connect_part: ConnectPart) -> Transport:
        """Like `connect`. Members must connect the parts that they share in the same order."""

    def named_parts(self, options: Options, device_type: str) -> Sequence[Any]:
        """The `backend` arguments that `compose` will pass, so that meshcore can `start` them."""
        return ()

    def connect(self, spec: GroupSpec) -> Any:
        raise UnsupportedError(f"{self.name!r} is composite, so meshcore calls its compose.")
