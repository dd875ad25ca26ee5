"""`TwoLevelBackend` and its options."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from meshcore import (
    BackendUnavailableError,
    CompositeBackend,
    ConnectPart,
    GroupSpec,
    Options,
    Transport,
    get_backend,
)

#: With fewer members on a host, Gloo has measured faster at some sizes.
_FEWEST = 4


@dataclass(frozen=True)
class _ByDeviceType:
    """A hashable form of a mapping."""

    pairs: tuple[tuple[str, Any], ...]


@dataclass(frozen=True, kw_only=True)
class TwoLevelOptions(Options):
    #: The backend inside an island, as a mesh takes it, or a mapping from device types to such.
    #: None chooses the best.
    inner: Any = None
    #: The backend between islands, which gets CPU tensors. None chooses the best.
    outer: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.inner, Mapping):
            by_type = {str(kind).strip().lower(): given for kind, given in self.inner.items()}
            object.__setattr__(self, "inner", _ByDeviceType(tuple(sorted(by_type.items()))))

    def inner_for(self, device_type: str) -> Any:
        if isinstance(self.inner, _ByDeviceType):
            return dict(self.inner.pairs).get(device_type)
        return self.inner


class TwoLevelBackend(CompositeBackend):
    name = "two_level"
    priority = 15
    options_class = TwoLevelOptions

    def unsuitable_reason(self, spec: GroupSpec) -> str | None:
        if not spec.automatic:
            return None
        if spec.one_host or spec.agree("smallest host", spec.host, _smallest_count) < _FEWEST:
            return f"it is always faster only on several hosts, each with {_FEWEST} members or more"
        try:
            get_backend("shm")
        except BackendUnavailableError:
            return "it is faster only with 'shm' inside each host"
        return None

    def named_parts(self, options: Options, device_type: str) -> Sequence[Any]:
        assert isinstance(options, TwoLevelOptions)
        return options.inner_for(device_type), options.outer

    def compose(self, spec: GroupSpec, connect_part: ConnectPart) -> Transport:
        from meshcore_two_level._connect import connect

        assert isinstance(spec.options, TwoLevelOptions)
        return connect(spec, connect_part, *self.named_parts(spec.options, spec.device.type))


def _smallest_count(hosts: list[str]) -> int:
    return min(Counter(hosts).values())
