"""`NcclOptions`, and its translation to and from `ProcessGroupNCCL.Options`."""

import os
from dataclasses import dataclass, fields
from typing import Any

from meshcore import MeshError, Options, UnsupportedError


@dataclass(frozen=True, kw_only=True)
class NcclOptions(Options):
    """Fields from `blocking` on are those of NCCL's `ncclConfig_t`. None leaves one to NCCL."""

    high_priority_stream: bool = False
    #: Whether the mesh constructors split the world's communicator, and do not connect afresh.
    split: bool = False
    #: Whether each pair of ranks connects by itself at its first message. Pairs then do not wait
    #: for one another, which pipelines need.
    lazy: bool = False

    blocking: bool | None = None
    split_share: bool | None = None
    collnet_enable: bool | None = None
    min_ctas: int | None = None
    max_ctas: int | None = None
    nvls_ctas: int | None = None
    cta_policy: int | None = None
    cga_cluster_size: int | None = None
    traffic_class: int | None = None
    max_p2p_peers: int | None = None
    nvls_host_mode: int | None = None
    net_name: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, kind in (_SWITCHES | _CONFIG).items():
            value = getattr(self, name)
            if value is None and name in _CONFIG:
                continue
            if hasattr(value, "item"):  # NumPy's scalars.
                object.__setattr__(self, name, value := value.item())
            switch = kind is bool and name in _CONFIG and value in (0, 1)
            if not (switch or type(value) is kind) or (kind is int and not 0 <= value < 2**31):
                raise MeshError(f"{name} must be {_WANTED[kind]}, got {value!r}.")
        if self.lazy and self.split:
            raise MeshError("A split connects eagerly. Leave out either lazy or split.")
        if None not in (self.min_ctas, self.max_ctas) and self.min_ctas > self.max_ctas:  # type: ignore[operator]
            raise MeshError(
                f"min_ctas must not exceed max_ctas, got {self.min_ctas} and {self.max_ctas}."
            )


_SWITCHES: dict[str, type] = dict.fromkeys(("high_priority_stream", "split", "lazy"), bool)
_WANTED = {bool: "True or False", int: "a whole number, 0 or more", str: "a string"}
_CONFIG: dict[str, type] = {
    field.name: field.type.__args__[0]  # type: ignore[union-attr]
    for field in fields(NcclOptions)
    if field.default is None and field.name != "timeout"
}


def native_class() -> Any:
    """`ProcessGroupNCCL`, or None if this torch lacks it."""
    import torch.distributed as dist

    return getattr(dist, "ProcessGroupNCCL", None)


def engine(*, lazy: bool = False) -> Any:
    """The class to connect. The new engine is torch's own from 2.16, and optional in 2.14."""
    import torch

    classes = torch._C._distributed_c10d
    new = getattr(classes, "ProcessGroupNCCL2", None)
    if new is None or not (native_class() is new or os.environ.get("TORCH_DIST_USE_NCCL2") == "1"):
        return native_class()
    return getattr(classes, "ProcessGroupNCCLLazy") if lazy else new  # noqa: B009


def to_native(options: NcclOptions) -> Any:
    import torch

    native = native_class().Options()
    native.is_high_priority_stream = options.high_priority_stream
    for name, kind in _CONFIG.items():
        if (value := getattr(options, name)) is None:
            continue
        if not hasattr(native.config, name):
            raise UnsupportedError(
                f"torch {torch.__version__} has no NCCL setting {name!r}. "
                "Leave it out of NcclOptions, or upgrade torch."
            )
        setattr(native.config, name, int(value) if kind is bool else value)
    return native


def from_native(native: Any) -> NcclOptions:
    """Settings that `NcclOptions` has no field for are refused, and never dropped."""
    unset = native_class().Options()
    changed = _changed(native.config, unset.config)
    carried = {"config", "is_high_priority_stream", "lazy_init"}
    carried |= {"global_ranks_in_group", "group_name", "group_desc"}  # torch writes to these.
    if lost := (changed.keys() - _CONFIG.keys()) | (_changed(native, unset).keys() - carried):
        raise UnsupportedError(
            f"meshcore cannot pass on {', '.join(sorted(lost))} from torch's NCCL options. "
            "Leave that at its default; to split communicators, use NcclOptions(split=True)."
        )
    return NcclOptions(
        # torch's object always holds a timeout. Its default is no choice, and yields to the mesh's.
        timeout=None if native._timeout == unset._timeout else native._timeout,
        high_priority_stream=native.is_high_priority_stream,
        lazy=getattr(native, "lazy_init", False),
        **{name: _CONFIG[name](value) for name, value in changed.items()},
    )


def _changed(given: Any, unset: Any) -> dict[str, Any]:
    values = {name: getattr(given, name) for name in dir(unset) if not name.startswith("_")}
    return {n: v for n, v in values.items() if not callable(v) and v != getattr(unset, n)}
