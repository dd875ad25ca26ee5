"""The objects that a script tracks, and their states as tensors and the rest."""

import io
import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from meshcore._util.formatting import format_error
from meshcore.errors import MeshError, UnsupportedError


@dataclass(frozen=True)
class Tracked:
    value: Any
    is_own: bool = False


def own(value: object) -> object:
    """Mark an object for `State.track` as this rank's own, where it would count as replicated.

    A lost rank's state is kept. At the full size, each rank's number has its own state again.
    """
    return Tracked(value, is_own=True)


def as_tracked(name: str, value: object) -> Tracked:
    tracked = value if isinstance(value, Tracked) else Tracked(value)
    inner = tracked.value
    if not all(callable(getattr(inner, m, None)) for m in ("state_dict", "load_state_dict")):
        raise MeshError(
            f"{name!r} cannot be tracked: a {type(inner).__name__} lacks state_dict or "
            "load_state_dict. Put it in an object that has both."
        )
    parts = inner.modules() if isinstance(inner, nn.Module) else ()
    if any(isinstance(part, FullyShardedDataParallel) for part in parts):
        raise UnsupportedError(
            f"{name!r} cannot be tracked: FSDP1's shards look like replicas. Use fully_shard."
        )
    if isinstance(inner, nn.Module) and any(weight.is_meta for weight in inner.parameters()):
        raise MeshError(f"{name!r} is on the meta device. Call its to_empty before tracking it.")
    return tracked


def tensors_in(name: str, state: object) -> dict[str, Tensor]:
    """The dense tensors in a state's dicts, lists and tuples, by keys such as "model/0.weight"."""
    found: dict[str, Tensor] = {}
    seen = set()
    for key, tensor in _walk(name, state):
        if id(tensor) not in seen:
            seen.add(id(tensor))
            while key in found:  # The keys 0 and "0" give the same text.
                key += "'"
            found[key] = tensor
    return found


def _walk(key: str, value: object) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, DTensor) or _is_dense(value):
        assert isinstance(value, Tensor)
        yield key, value
    elif isinstance(value, Mapping | list | tuple):
        for part, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _walk(f"{key}/{part}", item)


def _is_dense(value: Any) -> bool:
    return is_plain(value) and value.layout == torch.strided and not value.is_quantized


def is_plain(value: object) -> bool:
    return type(value) in (Tensor, nn.Parameter)


def pickle_without(name: str, state: object, tensors: Mapping[str, Tensor]) -> bytes:
    """Pickle the state with keys in place of these tensors."""
    keys = {id(tensor): key for key, tensor in tensors.items()}

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: object) -> str | None:
            if isinstance(value, DTensor) and id(value) not in keys:
                raise TypeError("a DTensor lies inside an object, and not in a dict or a list")
            return keys.get(id(value))

    stream = io.BytesIO()
    try:
        Pickler(stream, pickle.HIGHEST_PROTOCOL).dump(state)
    except (pickle.PicklingError, TypeError, AttributeError, MeshError) as error:
        raise MeshError(
            f"The state_dict of {name!r} cannot be kept ({format_error(error)}). Let it return "
            "only tensors and plain data."
        ) from error
    return stream.getvalue()


def unpickle_with(pickled: bytes, tensors: Mapping[str, Tensor]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: str) -> Tensor:
            return tensors[key]

    return Unpickler(io.BytesIO(pickled)).load()
