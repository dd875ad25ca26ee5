"""What the default world announces. The watchdog subscribes, and the core does not know of it."""

import contextlib
from dataclasses import dataclass

from meshcore._launch.launcher import Launch
from meshcore._plugins.registry import registry


@dataclass(frozen=True)
class Resized:
    """The result of a shrink or a grow. The ranks are the old world's."""

    message: str
    ranks_at_fault: tuple[int, ...]
    hosts_at_fault: tuple[str, ...]
    #: Whether this process is the new world's rank 0.
    is_rank_zero: bool
    has_grown: bool


class Subscriber:
    """Each method does nothing unless it is overridden."""

    def joining(self, launch: Launch, seconds: float) -> contextlib.AbstractContextManager[None]:
        """Encloses the first meeting of the ranks that a launcher has started."""
        return contextlib.nullcontext()

    def joined(self, rank: int, store: tuple[str, int]) -> None:
        """That meeting may have renumbered this rank, or moved the store."""

    def interrupted(self) -> None:
        """A shrink or grow is ending the world. Any thread may announce it, and more than once."""

    def replaced(self, scope: str, launchers_store: tuple[str, int] | None) -> None:
        """The new world is about to connect. `scope` is unique to it."""

    def resized(self, result: Resized) -> None:
        """Announced once the new world is connected."""

    def closing(self, crash: BaseException | None) -> None:
        """The world is about to close, and torch's default group with it."""


subscribers: list[Subscriber] = []


def load_subscribers() -> None:
    """Let the installed hooks subscribe, if the environment asks for them."""
    for hook in registry().world_hooks:
        hook.load()()
