"""Backends, which connect groups, and what they are told about a group."""

from __future__ import annotations

import contextlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

from meshcore._util.settings import as_timeout
from meshcore.errors import MeshError, UnsupportedError

if TYPE_CHECKING:
    import torch

#: The version of this contract. It changes only when existing plugins would stop working.
CONTRACT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Options:
    """A group's settings. Subclasses add a backend's own, as hashable fields with defaults."""

    #: Seconds or a timedelta. None uses the mesh's timeout.
    timeout: float | timedelta | None = None
    #: False gives the group a communicator that no equal group shares.
    share: bool = True

    def __post_init__(self) -> None:
        if self.timeout is not None:
            as_timeout(self.timeout)
        if not isinstance(self.share, bool):
            raise MeshError(f"share must be True or False, got {self.share!r}.")


@dataclass(frozen=True, kw_only=True)
class GroupSpec:
    """What one member knows about a group that is to be connected."""

    #: The members' global ranks. A member's index here is its rank in the group.
    ranks: tuple[int, ...]
    #: This member's rank in the group.
    rank: int
    device: torch.device
    #: An instance of the backend's `options_class`.
    options: Options
    timeout: timedelta
    #: A `torch.distributed.Store` for this group alone. None if torch has no distributed package.
    store: Any
    #: The name that torch knows the group by: the same on all members, and from run to run.
    name: str
    #: A label for profiles and logs, such as "mesh_dp".
    description: str
    #: Whether all members share one host's loopback interface.
    one_host: bool
    #: The address at which this member reaches the store, if the store is on the network.
    master_addr: str | None = None
    #: The world's c10d backend, if this group is to be split from it.
    split_from: Any = None
    #: The same text on the members that share this one's host, and on no others.
    host: str = ""
    #: Whether meshcore is choosing the backend, since the user has named none.
    automatic: bool = False

    @property
    def size(self) -> int:
        return len(self.ranks)

    def agree(self, topic: str, own: Any, decide: Callable[[list[Any]], Any]) -> Any:
        """Return `decide` of all members' values, in their order. All call it, once for a topic.

        The values and the result travel as JSON. Only the last to arrive reads all values.
        """
        store = self.store
        if self.size == 1:
            return json.loads(json.dumps(decide([own])))
        store.append(f"{topic}/values", json.dumps([self.rank, own]) + "\n")
        if store.add(f"{topic}/count", 1) == self.size:
            values = dict(map(json.loads, store.get(f"{topic}/values").splitlines()))
            store.set(topic, json.dumps(decide([values[member] for member in range(self.size)])))
        store.wait([topic], self.timeout)
        return json.loads(store.get(topic))


class Backend(ABC):
    """A way to connect groups. One instance serves the whole process."""

    #: Lower-case letters, digits and underscores.
    name: str
    #: The torch device types whose tensors the backend carries.
    device_types: tuple[str, ...]
    #: Those of `device_types` that it serves only when the user names it.
    named_only_device_types: tuple[str, ...] = ()
    #: With no backend named, the suitable backend with the highest priority is chosen.
    priority: int = 0
    options_class: type[Options] = Options
    #: The `CONTRACT_VERSION` that the backend was written for.
    contract_version: int = 1
    #: Whether two members of a group may use one accelerator.
    shares_devices: bool = False
    #: Whether the other ranks keep running when one dies. Under mpiexec they do not.
    survives_peer_death: bool = True
    #: The dtypes that its devices can hold, `torch.uint8` among them. None means all.
    dtypes: Collection[torch.dtype] | None = None
    #: The environment variables that it reads. `meshcore doctor` prints them.
    variables: tuple[str, ...] = ()

    def unavailable_reason(self) -> str | None:
        """Why the backend cannot run here and how to fix that, or None. It must start nothing."""
        return None

    def unsuitable_reason(self, spec: GroupSpec) -> str | None:
        """Why the backend cannot serve this group, or None.

        All members ask at the same point, so they may exchange facts through `spec.store`.
        A reason from one member rules the backend out. If `connect` follows, it gets the same
        `spec` object.
        """
        return None

    def start(self) -> None:  # noqa: B027
        """Start a runtime that all ranks must enter together, as with `MPI_Init`.

        This is called before every `connect`, on the caller's thread. When a mesh prefers this
        backend, the ranks outside the mesh call it too.
        """

    @abstractmethod
    def connect(self, spec: GroupSpec) -> Any:
        """Join the other members, and return a `Transport` or a `StreamTransport`.

        Only members call this, all at once, on a separate thread with this rank's device bound.
        """

    def prepare_to_survive(self, timeout: timedelta) -> None:  # noqa: B027
        """Configure the backend so that a peer's death does not end or hang this process.

        `meshcore.init(survive=True)` calls it before it makes a group, with the world's timeout.
        """

    def exit_failing(self, code: int) -> None:  # noqa: B027
        """Learn that this process is exiting with `code`, which is not 0.

        A runtime whose shutdown waits for all ranks, as `MPI_Finalize` does, must then not wait.
        It is called with 1 after an uncaught exception. It is not called for `sys.exit`, whose code
        Python does not tell an exit hook.
        """

    def launcher_command(self, ranks: int) -> Sequence[str] | None:
        """For a backend that needs its own launcher, the command that `meshcore check` uses."""
        return None

    def device_sharing_variables(self, rank: int) -> Mapping[str, str] | None:
        """Variables with which a rank may share its device, slowly, or None if there are none.

        `meshcore check` sets them when it is asked for more ranks than there are devices.
        """
        return None

    def options_from_native(self, native: object) -> Options | None:
        """Translate one of torch's options objects, or return None if it is not this backend's."""
        return None

    def device_ids(self, device_type: str) -> Sequence[str]:
        """An id for each visible accelerator, by index, that is the same in every process."""
        module = _device_module(device_type)
        with _or_override(self, "device_ids"):
            count = module.device_count()
            return [str(module.get_device_properties(index).uuid) for index in range(count)]

    def current_device(self, device_type: str) -> int:
        """The index of this thread's accelerator, found without starting the runtime."""
        module = _device_module(device_type)
        with _or_override(self, "current_device"):
            return int(module.current_device()) if module.is_initialized() else 0

    def bind_device(self, device: torch.device) -> None:
        """Make an accelerator current on the calling thread."""
        with _or_override(self, "bind_device"):
            _device_module(device.type).set_device(device)


@contextlib.contextmanager
def _or_override(backend: Backend, method: str) -> Iterator[None]:
    try:
        yield
    except AttributeError as error:
        raise UnsupportedError(
            f"The device module of the backend {backend.name!r} lacks what meshcore uses by "
            f"default ({error}). Override {type(backend).__name__}.{method}."
        ) from error


def _device_module(device_type: str) -> Any:
    import torch

    return torch.get_device_module(device_type)


class NativeBackend(Backend):
    """A backend that is a c10d backend, such as `ProcessGroupGloo`.

    torch uses the c10d backend directly. `comm()` gives it contiguous tensors, and derives the
    operations for which `supports` returns False.
    """

    #: Whether operations run on a device's stream, so that `Work.wait()` does not block the host.
    stream_ordered: bool = False
    #: Whether it ends the process when an operation on its stream times out, as NCCL does.
    #: If not, meshcore calls `abort` when one of `comm()`'s does.
    has_watchdog: bool = False
    #: Whether `abort` ends the operations on its stream. If not, meshcore ends the process.
    can_abort: bool = True
    #: Whether it takes torch's PREMUL_SUM, which FSDP2 uses to scale gradients.
    takes_premul_sum: bool = False
    #: Operations whose `Work.wait(timeout)` may expire and be repeated without harm. Others that
    #: block the host are awaited on a thread, which costs tens of microseconds.
    pollable_operations: frozenset[str] = frozenset()
    #: Operations that take CPU tensors only. `comm()` copies other tensors there and back.
    cpu_only_operations: frozenset[str] = frozenset()

    @abstractmethod
    def connect(self, spec: GroupSpec) -> Any:
        """Join the other members, and return the c10d backend."""

    def supports(self, operation: str, dtype: torch.dtype, op: str | None) -> bool:
        """Whether the c10d backend gets `operation` right. `op` is None unless it reduces.

        Moving `torch.uint8` must work in `broadcast`, `all_gather`, `all_to_all`, `send` and
        `recv`, or the operation raises `UnsupportedError`.
        """
        dtypes = ("torch.uint8", "torch.int32", "torch.int64", "torch.float32", "torch.float64")
        return str(dtype) in dtypes and op in (None, "sum", "prod", "min", "max")

    def prepare_group(self, group: Any, native: Any, spec: GroupSpec) -> None:
        """Finish setting up, now that `native` is attached to the `ProcessGroup` `group`."""

    def set_timeout(self, native: Any, timeout: timedelta) -> None:
        native.set_timeout(timeout)

    def abort(self, native: Any) -> None:
        """Make the operations in flight fail, without waiting for any peer."""
        native.abort()

    def failure(self, native: Any) -> Exception | None:
        """An error that a stream-ordered backend has found by itself, in any caller's call.

        Unless `has_watchdog` is set, meshcore polls this, and then aborts all groups on the device.
        """
        return None

    def closes_at_exit(self) -> bool:
        """False if ending a group now could wait for something that lives until the exit.

        Worlds that are open at exit then leave their groups open, as plain torch does.
        """
        return True

    def connects_lazily(self, options: Options | None) -> bool:
        """Whether a stream-ordered group creates communicators in calls that cannot be aborted.

        `comm()` then issues its first collective, and its first message to or from each peer, on
        a thread that it can abandon at the timeout. `options` is None for a group that torch made.
        """
        return False

    def splits(self, options: Options) -> bool:
        """Whether a mesh's groups with these options are split from the world's communicator.

        If so, for each dimension every rank of the world calls either `connect`, with
        `spec.split_from` set, or `skip_split`.
        """
        return False

    def binds_default_group(self, spec: GroupSpec) -> bool:
        """Whether a stream-ordered group keeps its `bound_device_id` as torch's default group.

        torch then splits every `new_group` from it, which hangs unless all ranks take part.
        """
        return self.splits(spec.options)

    def skip_split(self, parent: Any, device: torch.device) -> None:
        """Take part in a split of `parent` without getting a group."""
        parent.perform_nocolor_split(device)

    def mark_stream(self, work: Any, device: torch.device) -> Callable[[], bool] | None:
        """Return a test of whether the device has finished `work`, which was just awaited.

        Only stream-ordered backends are asked. None means that it cannot be known.
        """
        import torch

        from meshcore._util.cuda import query_beside_captures

        module = _device_module(device.type)
        if getattr(module, "is_current_stream_capturing", bool)():
            return None
        event = torch.Event(device)
        event.record(torch.accelerator.current_stream(device))
        return partial(query_beside_captures, event.query) if device.type == "cuda" else event.query
