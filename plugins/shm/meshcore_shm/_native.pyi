"""The C extension. It trusts the addresses that it is given, and releases the GIL in every call."""

from meshcore_shm._faults import ErrorFactory

MOST_MEMBERS: int

def bytes_needed(size: int, /) -> int:
    """The bytes of shared memory that a group of `size` needs, for tensors of any size."""

def use_loops(portable: bool, /) -> str:
    """Switch this process to the portable reductions, or back to the best. Returns their name."""

def use_torch(tensor: type, storage: type, ops: tuple[str, ...], /) -> bool:
    """Prepare `try_all_reduce`. False if this torch lacks DLPack's C exchange interface."""

class Member:
    """One member's view of zeroed `memory`, which stays mapped as long as this lives."""

    def __new__(
        cls, memory: memoryview, rank: int, size: int, oversubscribed: bool, errors: ErrorFactory, /
    ) -> Member: ...
    def collective(
        self, operation: int, root: int, how: int, out: int, t: int, nbytes: int, timeout: float, /
    ) -> None:
        """`nbytes` is one member's part. An absent address is 0, and an absent root is -1.

        For a broadcast, `t` holds the root.
        """

    def try_all_reduce(self, t: object, op: object, timeout: float, /) -> bool:
        """False, with nothing sent, unless `t` is a plain tensor that has this reduction."""

    def all_to_all(
        self,
        out: int,
        t: int,
        out_counts: list[int],
        in_counts: list[int],
        itemsize: int,
        timeout: float,
        /,
    ) -> None: ...
    def message(self, sends: bool, t: int, nbytes: int, peer: int, timeout: float, /) -> None: ...
