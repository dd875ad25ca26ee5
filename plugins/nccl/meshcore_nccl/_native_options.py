"""Translates between `NcclOptions` and torch's `ProcessGroupNCCL.Options`."""

from typing import Any

from meshcore import UnsupportedError
from meshcore_nccl._engines import native_class
from meshcore_nccl._options import CONFIG_TYPES, NcclOptions


def to_native(options: NcclOptions) -> Any:
    import torch

    native = native_class().Options()
    native.is_high_priority_stream = options.high_priority_stream
    for name, kind in CONFIG_TYPES.items():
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
    """A setting that `NcclOptions` has no field for is an error, so that it is never dropped."""
    unset = native_class().Options()
    changed = _changed(native.config, unset.config)
    carried = {"config", "is_high_priority_stream", "lazy_init"}
    carried |= {"global_ranks_in_group", "group_name", "group_desc"}  # torch writes to these.
    lost = (changed.keys() - CONFIG_TYPES.keys()) | (_changed(native, unset).keys() - carried)
    if lost:
        raise UnsupportedError(
            f"meshcore cannot pass on {', '.join(sorted(lost))} from torch's NCCL options. "
            "Leave that at its default; to split communicators, use NcclOptions(split=True)."
        )
    return NcclOptions(
        # torch's object always has a timeout. If that is torch's default, the mesh's is used.
        timeout=None if native._timeout == unset._timeout else native._timeout,
        high_priority_stream=native.is_high_priority_stream,
        lazy=getattr(native, "lazy_init", False),
        **{name: CONFIG_TYPES[name](value) for name, value in changed.items()},
    )


def _changed(given: Any, unset: Any) -> dict[str, Any]:
    values = {name: getattr(given, name) for name in dir(unset) if not name.startswith("_")}
    return {n: v for n, v in values.items() if not callable(v) and v != getattr(unset, n)}
