"""Builds torch's NCCL backend for one group."""

from dataclasses import replace
from typing import Any

from meshcore import GroupSpec
from meshcore_nccl import _error_handling
from meshcore_nccl._engines import engine, takes_device, uses_new_engine
from meshcore_nccl._graphs import track_graphs
from meshcore_nccl._native_options import to_native
from meshcore_nccl._options import NcclOptions


def connect(spec: GroupSpec) -> Any:
    assert isinstance(spec.options, NcclOptions)
    if _error_handling.aborts_only():  # Setting that mode by hand implies survive=True.
        _error_handling.prepare_to_survive(spec.timeout)
    track_graphs()
    lazy, blocking = spec.options.lazy, spec.options.blocking
    if blocking is None:
        blocking = _error_handling.blocking_for_timeouts(new_engine=uses_new_engine(), lazy=lazy)
    options = to_native(replace(spec.options, blocking=blocking))
    options._timeout = spec.timeout
    options.global_ranks_in_group = list(spec.ranks)
    options.group_name = spec.name
    if hasattr(options, "group_desc"):  # From torch 2.16.
        options.group_desc = spec.description
    if spec.split_from is not None:
        if uses_new_engine():
            return spec.split_from.split(spec.store, list(spec.ranks), options)
        options.split_from = spec.split_from
        options.split_color = min(spec.ranks)  # The groups of one split are disjoint.
    device = [spec.device] if takes_device() else []
    return engine(lazy=lazy)(spec.store, spec.rank, spec.size, options, *device)
