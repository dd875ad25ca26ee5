"""Random chains of slice, flatten, unflatten and concatenate, against brute force and torch."""

import itertools
import math
import warnings

import numpy as np
import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st
from torch.distributed.device_mesh import DeviceMesh as TorchMesh

import meshcore

shapes = st.lists(st.sampled_from([1, 2, 2, 3, 4]), min_size=1, max_size=4)


def has_strides(line):
    """Whether some sizes and strides produce these positions, by trying every inner size."""
    if len(line) == 1:
        return True
    for inner in range(2, len(line) + 1):
        if len(line) % inner == 0:
            rows = line.reshape(-1, inner)
            evenly_spaced = rows[:, :1] + np.arange(inner) * (line[1] - line[0])
            if np.array_equal(rows, evenly_spaced) and has_strides(rows[:, 0]):
                return True
    return False


def draw_step(data, positions, names, own, fresh):
    """Draw a step. Return a function that applies it to a mesh, and the new positions and names.

    The positions are None if the step must fail. `prefix` is "_" for torch's private methods.
    """
    kind = data.draw(st.sampled_from(["slice", "flatten", "unflatten", "concatenate"]))
    if kind in ("slice", "concatenate"):
        kept = data.draw(st.lists(st.sampled_from(names), unique=True, min_size=1))
        place = np.argwhere(positions == own)[0]
        index = tuple(slice(None) if name in kept else place[i] for i, name in enumerate(names))
        order = [name for name in names if name in kept]
        after = positions[index].transpose([order.index(name) for name in kept])
        if kind == "slice":
            return lambda mesh, prefix: mesh[tuple(kept)], after, kept
        return lambda mesh, prefix: mesh._concatenate([mesh[name] for name in kept]), after, kept
    if kind == "flatten":
        name = next(fresh)
        return (
            lambda mesh, prefix: getattr(mesh, f"{prefix}flatten")(name),
            positions.ravel(),
            [name],
        )
    dim = data.draw(st.sampled_from(range(len(names))))
    size = positions.shape[dim]
    outer = data.draw(st.sampled_from([n for n in range(1, size + 1) if size % n == 0]))
    sizes, new = (outer, size // outer), (next(fresh), next(fresh))
    after = positions.reshape(*positions.shape[:dim], *sizes, *positions.shape[dim + 1 :])
    grid = np.moveaxis(after, (dim, dim + 1), (-2, -1)).reshape(-1, *sizes)[0]
    separable = np.array_equal(grid, grid[:, :1] + grid[:1] - grid[0, 0])
    if not (separable and has_strides(grid[:, 0]) and has_strides(grid[0])):
        after = None

    def step(mesh, prefix):
        return getattr(mesh, f"{prefix}unflatten")(dim, sizes, new)

    return step, after, [*names[:dim], *new, *names[dim + 1 :]]


def chain(data, shape, ranks, own, world, prefix=""):
    """Yield each step with the view after it, once that has been checked against brute force."""
    fresh = (f"n{number}" for number in itertools.count())
    names = [f"d{dim}" for dim in range(len(shape))]
    positions = np.arange(len(ranks)).reshape(shape)
    mesh = meshcore.DeviceMesh("cpu", ranks[positions], mesh_dim_names=names, world=world)
    for _ in range(5):
        step, after, new_names = draw_step(data, positions, names, own, fresh)
        if after is None:
            with pytest.raises(meshcore.MeshError, match="no form as sizes and strides"):
                step(mesh, prefix)
            continue
        mesh, positions, names = step(mesh, prefix), after, new_names
        place = tuple(np.argwhere(positions == own)[0])
        assert mesh.mesh.tolist() == ranks[positions].tolist()
        assert (mesh.mesh_dim_names, mesh.get_coordinate()) == (tuple(names), place)
        for dim, name in enumerate(names):
            line = positions[(*place[:dim], slice(None), *place[dim + 1 :])]
            assert mesh.comm(name).ranks == tuple(ranks[line])
            assert mesh.comm(name).rank == place[dim]
        yield step, mesh


@pytest.mark.slow
@settings(max_examples=300)
@given(shapes, st.data())
def test_against_brute_force(shape, data):
    size = math.prod(shape)
    ranks = np.array(data.draw(st.permutations(range(size + 2))))[:size]
    own = data.draw(st.integers(0, size - 1))
    world = meshcore.World.simulated(size + 2, int(ranks[own]))
    for _, mesh in chain(data, shape, ranks, own, world):
        assert mesh.layout == meshcore.Layout(mesh.shape, mesh.mesh_dim_names, mesh.mesh)


@pytest.mark.slow
@pytest.mark.bridge
def test_against_torch():
    compared = 0

    @settings(max_examples=100)
    @given(shapes.filter(lambda shape: math.prod(shape) <= 48), st.data())
    def compare(shape, data):
        nonlocal compared
        size = math.prod(shape)
        own = data.draw(st.integers(0, size - 1))
        with meshcore.World.simulated(size, own) as world, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            world.install()
            names = tuple(f"d{dim}" for dim in range(len(shape)))
            theirs = TorchMesh("cpu", np.arange(size).reshape(shape), mesh_dim_names=names)
            for step, ours in chain(data, shape, np.arange(size), own, world, "_"):
                assert type(ours) is meshcore.DeviceMesh
                assert ours.to_torch(allow_permuted=True).mesh.tolist() == ours.mesh.tolist()
                try:
                    theirs = theirs and step(theirs, "_")
                except (KeyError, RuntimeError, AssertionError, NotImplementedError):
                    event("torch rejected the step")
                    theirs = None
                if theirs is not None:
                    compared += 1
                    assert ours.mesh.tolist() == theirs.mesh.tolist()
                    assert ours.get_coordinate() == tuple(theirs.get_coordinate())
                    assert (ours.mesh_dim_names, ours.shape) == (
                        theirs.mesh_dim_names,
                        theirs.shape,
                    )
                    grids = (
                        mesh._layout.remap_to_tensor(mesh._rank_map) for mesh in (ours, theirs)
                    )
                    assert np.array_equal(*grids)

    compare()
    assert compared > 100
