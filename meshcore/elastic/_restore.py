"""`Restorer`: loads a snapshot into the objects of a new world, which may shard them otherwise."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest

import torch
from torch import Tensor, nn
from torch.distributed import checkpoint as dcp
from torch.distributed import tensor as dtensor
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.distributed.tensor import DTensor

from meshcore._comm.communicator import Communicator
from meshcore.elastic._bundles import (
    REPLICATED,
    Manifest,
    SavedObject,
    TensorInfo,
    is_own,
    own_id,
)
from meshcore.elastic._placement import Holdings, holders_of
from meshcore.elastic._snapshots import Snapshot
from meshcore.elastic._tracked import Tracked, is_plain, tensors_in, unpickle_with
from meshcore.errors import MismatchError


@dataclass(frozen=True)
class _Read:
    bundle: str
    key: str
    offsets: tuple[int, ...]
    lengths: tuple[int, ...]


class Restorer:
    def __init__(
        self,
        comm: Communicator,
        device: torch.device,
        snapshot: Snapshot,
        holdings: Holdings,
        slots: list[int],
    ) -> None:
        self._comm, self._device, self._snapshot = comm, device, snapshot
        self._holders, self._slots = holders_of(holdings), slots
        #: Tensors of the new objects, by what the saved tensor of the same key had.
        self._examples: dict[Hashable, Tensor] = {}

    @property
    def names(self) -> set[str]:
        """The objects that all ranks have tracked. The first use is collective."""
        return set(self._manifests[REPLICATED].objects)

    @torch.no_grad()
    def load(self, objects: Mapping[str, Tracked]) -> None:
        """Collective. An object that the snapshot lacks stays as it is."""
        saved = {name: s for name, t in objects.items() if (s := self._saved(name, t))}
        fresh = {name: tensors_in(name, objects[name].value.state_dict()) for name in saved}
        for name, tensors in fresh.items():
            self._note_examples(saved[name].tensors, tensors)
        targets: dict[str, Tensor] = {}
        infos: dict[str, TensorInfo] = {}
        for name, found in saved.items():
            infos |= found.tensors
            targets |= self._targets(objects[name].value, found.tensors, fresh[name])
        self._transfer(self._plan_reads(targets, infos))
        for name, found in saved.items():
            objects[name].value.load_state_dict(unpickle_with(found.pickled, targets))

    @cached_property
    def _manifests(self) -> dict[str, Manifest]:
        """Those of all shared bundles, and of this rank's own."""
        rank, held, published = self._comm.rank, self._snapshot.bundles, {}
        owners = {own_id(slot): owner for owner, slot in enumerate(self._slots)}
        for bundle, holders in self._holders.items():
            is_wanted = not is_own(bundle) or (bundle in owners and owners[bundle] not in holders)
            if holders[0] == rank and is_wanted:
                published[bundle] = held[bundle].manifest
        manifests: dict[str, Manifest] = {}
        for part in self._comm.all_gather_object(published):
            manifests |= part
        # What counts as replicated may differ a little, as running statistics do.
        own = own_id(self._slots[rank])
        manifests |= {name: held[name].manifest for name in (REPLICATED, own) if name in held}
        return {name: m for name, m in manifests.items() if name == own or not is_own(name)}

    def _saved(self, name: str, tracked: Tracked) -> SavedObject | None:
        bundle = own_id(self._slots[self._comm.rank]) if tracked.is_own else REPLICATED
        return self._manifests.get(bundle, Manifest()).objects.get(name)

    def _note_examples(self, infos: Mapping[str, TensorInfo], fresh: Mapping[str, Tensor]) -> None:
        for key, tensor in fresh.items():
            if (info := infos.get(key)) and info.mesh is not None:
                self._examples.setdefault((info.mesh, info.placements), tensor)
                self._examples.setdefault(info.mesh, tensor)

    def _targets(
        self, value: object, infos: Mapping[str, TensorInfo], fresh: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """The tensors to read into. A module's own are used, which saves the device's memory."""
        parameters, targets = _parameters(value), {}
        for key, info in infos.items():
            example = fresh.get(key)
            fits = example is not None and (example.shape, example.dtype) == (
                info.shape,
                info.dtype,
            )
            if fits and isinstance(value, nn.Module):
                targets[key] = fresh[key]
                continue
            # A new optimizer has no state yet, and shards it as it does the parameter.
            parameter = parameters.get(key.partition("/")[2].rpartition("/")[0])
            if example is None and parameter is not None and parameter.shape == info.shape:
                example = parameter if info.shape else None
            targets[key] = self._allocate(key, info, example)
        return targets

    def _allocate(self, key: str, info: TensorInfo, example: Tensor | None) -> Tensor:
        placements = None
        if example is None and info.mesh is not None:
            example = self._examples.get((info.mesh, info.placements))
            if example is None:
                example, placements = self._examples.get(info.mesh), info.placements
            if example is None:
                raise MismatchError(
                    f"{key} was a DTensor, and nothing that is tracked shows its new mesh. Track "
                    "the model first, or let the new object's state_dict have this tensor."
                )
        if isinstance(example, DTensor):
            mesh, placements = example.device_mesh, placements or example.placements
            return dtensor.empty(
                info.shape, dtype=info.dtype, device_mesh=mesh, placements=placements
            )
        device = "cpu" if info.is_on_cpu else self._device
        return torch.empty(info.shape, dtype=info.dtype, device=device)

    def _plan_reads(
        self, targets: dict[str, Tensor], infos: Mapping[str, TensorInfo]
    ) -> list[tuple[_Read, Tensor]]:
        """torch.distributed.checkpoint finds the saved boxes that each new shard is made of."""
        stored = {
            key: dcp.TensorStorageMetadata(TensorProperties(i.dtype), torch.Size(i.shape), [])
            for key, i in infos.items()
        }
        bundles: dict[tuple[str, torch.Size], str] = {}
        for bundle, manifest in self._manifests.items():
            for key, chunk in manifest.chunks.items():
                offsets = torch.Size(chunk.offsets)
                if key in stored and all(chunk.sizes):
                    if (key, offsets) not in bundles:
                        box = dcp.ChunkStorageMetadata(offsets, torch.Size(chunk.sizes))
                        stored[key].chunks.append(box)
                    if (key, offsets) not in bundles or bundle in self._snapshot.bundles:
                        bundles[key, offsets] = bundle
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner(targets, dcp.Metadata(dict(stored)))
        reads: dict[Hashable, tuple[_Read, Tensor]] = {}
        for item in planner.create_local_plan().items:
            source, target = item.storage_index, planner.resolve_tensor(item)
            assert source.offset is not None
            bundle = bundles[source.fqn, source.offset]
            read = _Read(bundle, source.fqn, tuple(item.storage_offsets), tuple(item.lengths))
            if target.numel():  # Tied weights are read once.
                view = (
                    (target.data_ptr(), target.shape, target.stride()) if is_plain(target) else read
                )
                reads[view] = read, target
        return list(reads.values())

    def _transfer(self, reads: list[tuple[_Read, Tensor]]) -> None:
        comm, held = self._comm, self._snapshot.bundles
        by_source: dict[int, list[tuple[_Read, Tensor]]] = {}
        for read, target in reads:
            if read.bundle in held:
                target.copy_(held[read.bundle].box(read.key, read.offsets, read.lengths))
            else:
                holders = self._holders[read.bundle]
                by_source.setdefault(holders[comm.rank % len(holders)], []).append((read, target))
        own = {source: [read for read, _ in pairs] for source, pairs in by_source.items()}
        requests = comm.all_gather_object(own)
        for shift in range(1, comm.size):
            dst, src = (comm.rank + shift) % comm.size, (comm.rank - shift) % comm.size
            asked = requests[dst].get(comm.rank, [])
            boxes = (held[r.bundle].box(r.key, r.offsets, r.lengths) for r in asked)
            targets = (target for _, target in by_source.get(src, []))
            for box, target in zip_longest(boxes, targets):
                _exchange(comm, box, dst, target, src)


def _exchange(
    comm: Communicator, box: Tensor | None, dst: int, target: Tensor | None, src: int
) -> None:
    """One box at a time, so that staging takes little memory."""
    sending = None if box is None else comm.send(_as_bytes(box.contiguous()), dst, async_op=True)
    if target is not None:
        if is_plain(target) and target.is_cpu and target.is_contiguous():
            comm.recv(_as_bytes(target), src)
        else:
            staged = torch.empty(target.shape, dtype=target.dtype, device="cpu")
            comm.recv(_as_bytes(staged), src)
            target.copy_(staged)
    if sending:
        sending.wait()


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


def _parameters(value: object) -> dict[str, Tensor]:
    """An optimizer's parameters, by the keys under which its state_dict has their state."""
    groups = value.param_groups if isinstance(value, torch.optim.Optimizer) else []
    parameters = (parameter for group in groups for parameter in group["params"])
    return {f"state/{index}": parameter for index, parameter in enumerate(parameters)}
