"""Tracks whether any CUDA graph is alive, since a graph may hold a communicator."""

import weakref
from functools import cache
from typing import Any

_graphs: weakref.WeakSet[Any] = weakref.WeakSet()


@cache
def track_graphs() -> bool:
    """Start tracking. Returns False before torch 2.14, which has no hook for captures."""
    from torch.cuda import graphs

    register = getattr(graphs, "register_graph_capture_start_hook", None)
    if register is not None:
        register(_graphs.add)
    return register is not None


def graphs_may_be_alive() -> bool:
    import torch

    if track_graphs():
        return bool(_graphs)
    return torch.cuda.graph.default_capture_stream is not None  # The first capture sets it.
