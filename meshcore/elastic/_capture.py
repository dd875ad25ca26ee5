"""Copies the tracked objects' states into bundles. It does not communicate."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.distributed.checkpoint import DefaultSavePlanner
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from meshcore._store.identity import digest
from meshcore.elastic import _bundles
from meshcore.elastic._bundles import Bundle, Chunk, Manifest, Memory, SavedObject, TensorInfo
from meshcore.elastic._tracked import Tracked, is_plain, pickle_without, tensors_in
from meshcore.errors import MeshError

_ALIGNMENT, _SAMPLES = 64, 16


@dataclass(frozen=True)
class Captured:
    bundles: dict[str, Bundle]
    #: A line for each shared tensor. They must be the same on all ranks.
    outline: list[str]
    #: A few values from each bundle of shards whose mesh is only a part of the world.
    samples: dict[str, list[float]]


@dataclass
class _Packer:
    manifest: Manifest = field(default_factory=Manifest)
    nbytes: int = 0
    #: Tied weights are stored once, so this is by the memory that a tensor views.
    sources: dict[Hashable, tuple[Tensor, Chunk]] = field(default_factory=dict)

    def add(self, key: str, offsets: tuple[int, ...], local: Tensor) -> None:
        sizes = tuple(local.shape)
        view: Hashable = key
        if is_plain(local):
            view = local.device, local.data_ptr(), local.dtype, offsets, sizes, local.stride()
        if view not in self.sources:
            self.sources[view] = local, Chunk(offsets, sizes, local.dtype, self.nbytes)
            self.nbytes += -(-local.numel() * local.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
        self.manifest.chunks[key] = self.sources[view][1]

    def pack(self, memory: Memory) -> Bundle:
        data = memory.take(self.nbytes)
        for local, chunk in self.sources.values():
            _bundles.view_of(data, chunk).copy_(local)
        return Bundle.of(self.manifest, data)

    def sample(self, data: Tensor) -> list[float]:
        chunk = max(self.manifest.chunks.values(), key=lambda chunk: math.prod(chunk.sizes))
        values = _bundles.view_of(data, chunk).flatten()
        return values[:: len(values) // _SAMPLES + 1].abs().float().tolist()

    def id(self) -> str:
        return digest([(key, c.offsets, c.sizes) for key, c in self.manifest.chunks.items()])


@torch.no_grad()
def capture(objects: Mapping[str, Tracked], slot: int, world_size: int, memory: Memory) -> Captured:
    replicated, own = _Packer(), _Packer()
    by_layout: dict[tuple[int, Hashable], _Packer] = {}
    meshes: dict[DeviceMesh, int] = {}
    outline = []
    for name, tracked in objects.items():
        state = tracked.value.state_dict()
        tensors = tensors_in(name, state)
        infos = {key: _describe(key, t, meshes, tracked.is_own) for key, t in tensors.items()}
        plain = own if tracked.is_own else replicated
        plain.manifest.objects[name] = SavedObject(pickle_without(name, state, tensors), infos)
        planner = DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner(tensors)
        for item in planner.create_local_plan().items:
            assert item.tensor_data
            info, local = infos[item.index.fqn], planner.resolve_data(item)
            assert isinstance(local, Tensor)
            packer = plain
            if info.mesh is not None:
                packer = by_layout.setdefault((info.mesh, info.placements), _Packer())
            packer.add(item.index.fqn, tuple(item.tensor_data.chunk.offsets), local)
        if not tracked.is_own:
            outline += [f"{key} of {list(i.shape)} {i.dtype}" for key, i in infos.items()]
    bundles, samples = {_bundles.REPLICATED: replicated.pack(memory)}, {}
    if own.manifest.objects:
        bundles[_bundles.own_id(slot)] = own.pack(memory)
    partial_meshes = {number for mesh, number in meshes.items() if mesh.size() < world_size}
    for (mesh, _), packer in by_layout.items():
        name = packer.id()
        bundles[name] = packer.pack(memory)
        if mesh in partial_meshes:
            samples[name] = packer.sample(bundles[name].data)
    return Captured(bundles, outline, samples)


def _describe(key: str, tensor: Tensor, meshes: dict[DeviceMesh, int], is_own: bool) -> TensorInfo:
    shape, is_on_cpu = tuple(tensor.shape), tensor.device.type == "cpu"
    if not isinstance(tensor, DTensor):
        return TensorInfo(shape, tensor.dtype, is_on_cpu)
    if is_own:
        raise MeshError(f"{key} is a DTensor, and so is no rank's own. Track it without own().")
    if any(placement.is_partial() for placement in tensor.placements):
        raise MeshError(
            f"{key} is a partial sum, which cannot be resharded. Let state_dict return its "
            "full_tensor()."
        )
    mesh = meshes.setdefault(tensor.device_mesh, len(meshes))
    return TensorInfo(shape, tensor.dtype, is_on_cpu, mesh, tuple(tensor.placements))
