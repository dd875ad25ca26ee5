"""`Settings`: the arguments of `run` that all ranks must share."""

from dataclasses import dataclass

from meshcore._layout.shapes import as_integer
from meshcore.errors import MeshError


@dataclass(frozen=True)
class Settings:
    min_size: int | None = None
    multiple_of: int = 1
    snapshot_every: int | None = None
    max_tries: int = 3

    @classmethod
    def checked(
        cls, min_size: object, multiple_of: object, snapshot_every: object, max_tries: object
    ) -> "Settings":
        return cls(
            None if min_size is None else as_positive(min_size, "min_size"),
            as_positive(multiple_of, "multiple_of"),
            None if snapshot_every is None else as_positive(snapshot_every, "snapshot_every"),
            as_positive(max_tries, "max_tries"),
        )

    def usable(self, processes: int) -> int:
        """How many of that many processes can train together. 0 if they are too few."""
        size = processes - processes % self.multiple_of
        return size if size >= (self.min_size or 1) else 0

    def describe_sizes(self) -> str:
        needs = [f"min_size={self.min_size}"] if self.min_size else []
        if self.multiple_of > 1:
            needs.append(f"multiple_of={self.multiple_of}")
        return " and ".join(needs)


def as_positive(value: object, name: str) -> int:
    number = as_integer(value, name)
    if number < 1:
        raise MeshError(f"{name} must be 1 or more, got {number}.")
    return number
