"""The exceptions that meshcore raises."""

from collections.abc import Iterable


class MeshcoreError(Exception):
    """The base of all meshcore errors."""


class _RanksAtFaultError(MeshcoreError):
    ranks: tuple[int, ...]

    def __init__(self, message: str, *, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = tuple(sorted(ranks))


class MeshError(MeshcoreError, ValueError):
    """An argument is wrong. Nothing was sent."""


class BackendUnavailableError(MeshcoreError):
    """The backend is not installed, or cannot run here."""


class LaunchError(MeshcoreError):
    """The launcher's environment does not describe one consistent job."""


class UnsupportedError(MeshcoreError):
    """The backend, or this torch, cannot do what was asked. Nothing was sent."""


class ClosedError(MeshcoreError):
    """The world or communicator was closed by this process."""


class DeviceError(_RanksAtFaultError):
    """A rank has no device of its own. `ranks` holds the global ranks at fault."""


class MismatchError(_RanksAtFaultError):
    """Ranks disagree. `ranks` holds the global ranks that differ from the majority."""


class CommError(_RanksAtFaultError):
    """Communication failed. `ranks` holds the global ranks at fault, and is empty if unknown."""


class LeftOutError(CommError):
    """The other ranks have shrunk the world, and continue without this rank."""


class CommTimeoutError(CommError, TimeoutError):
    """Some ranks did not take part in time."""
