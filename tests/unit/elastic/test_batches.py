"""`Batches` neither repeats nor skips a sample, whatever the sizes."""

from itertools import islice

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import meshcore
from meshcore import MeshError
from meshcore.elastic import Batches


def on_mesh(shape, rank, *arguments, **keywords):
    with meshcore.World.simulated(torch.Size(shape).numel(), rank) as world:
        return Batches(
            *arguments[:2], meshcore.init_device_mesh("cpu", shape, world=world), **keywords
        )


@settings(max_examples=15)
@given(st.integers(1, 30), st.integers(6, 9), st.lists(st.integers(1, 6), min_size=8, max_size=8))
def test_each_epoch_has_each_sample_once_while_the_size_changes(length, batch_size, sizes):
    taken = []
    for step, size in enumerate(sizes):
        ranks = [on_mesh((size,), rank, length, batch_size) for rank in range(size)]
        batch = [sample for batches in ranks for sample in batches[step]]
        assert batch == on_mesh((1,), 0, length, batch_size)[step]
        mean = sum(b.weight * sum(b[step]) / len(b[step]) for b in ranks) / size
        assert mean == pytest.approx(sum(batch) / batch_size)
        taken += batch
    for start in range(0, len(taken) - length + 1, length):
        assert sorted(taken[start : start + length]) == list(range(length))


def test_the_order():
    first, again, other = (on_mesh((1,), 0, 20, 20, seed=seed) for seed in (1, 1, 2))
    assert first[1] == again[1]
    assert len({tuple(first[0]), tuple(first[1]), tuple(other[0]), tuple(range(20))}) == 4
    assert on_mesh((2, 2), 2, 10, 8, shuffle=False)[1] == [2, 3]


def test_a_loader_goes_on_from_a_step():
    batches = on_mesh((2,), 1, 10, 5)
    loader = DataLoader(range(10), batch_sampler=batches.since(3))
    assert [batch.tolist() for batch in islice(loader, 2)] == [batches[3], batches[4]]
    with pytest.raises(MeshError, match="A second pass"):
        next(iter(loader))
    with pytest.raises(MeshError, match=r"Use since\(state.step\)"):
        next(iter(DataLoader(range(10), batch_sampler=batches)))


def test_a_batch_needs_a_sample_for_each_rank():
    with pytest.raises(MeshError, match="at least the mesh's size, 4, got 3"):
        on_mesh((4,), 0, 10, 3)
