import doctest
import itertools
import math
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshcore import Layout, MeshError
from meshcore._launch import hostlist
from meshcore._layout import strides


@pytest.mark.parametrize("module", [strides, hostlist])
def test_worked_examples(module):
    failed, attempted = doctest.testmod(module)
    assert attempted
    assert not failed


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.data())
def test_agrees_with_brute_force(shape, data):
    size = math.prod(shape)
    ranks = data.draw(st.none() | st.permutations(range(size + 3)).map(lambda p: p[:size]))
    dims = data.draw(st.lists(st.sampled_from(range(len(shape))), unique=True, min_size=1))
    grid = np.array(range(size) if ranks is None else ranks).reshape(shape)
    layout = Layout(shape, ranks=ranks)

    others = [dim for dim in range(len(shape)) if dim not in dims]
    rows = grid.transpose(others + dims).reshape(-1, math.prod(shape[dim] for dim in dims))
    assert layout.groups(*dims) == [tuple(row) for row in rows]
    for row in rows:
        assert layout.group(row[-1], *dims) == tuple(row)
    for coordinate in itertools.product(*map(range, shape)):
        assert layout.coordinate(grid[coordinate]) == coordinate
    for outsider in set(range(-2, 2 * size + 3)) - set(grid.flat):
        assert layout.coordinate(outsider) is None


def test_dimensions_by_name_or_index():
    layout = Layout((2, 3), ("dp", "tp"))
    assert layout.group(4, "dp") == layout.group(4, 0) == layout.group(4, -2) == (1, 4)
    assert layout.group(4) == (0, 1, 2, 3, 4, 5)
    assert (layout.size(), layout.size("tp"), layout.ndim) == (6, 3, 2)


def test_layouts_with_the_same_ranks_and_names_are_equal():
    counted, listed = Layout((2, 2)), Layout((2, 2), ranks=[[0, 1], [2, 3]])
    assert counted == listed
    assert (
        len({counted, listed, Layout((2, 2), ("a", "b")), Layout((2, 2), ranks=[0, 2, 1, 3])}) == 3
    )
    with pytest.raises(AttributeError):
        counted.shape = (4,)


def test_the_largest_layout_stays_small():
    layout = Layout((2**12, 2**9, 8), ("a", "b", "c"))
    assert layout.group(2**24 - 1, "c") == tuple(range(2**24 - 8, 2**24))
    assert len(pickle.dumps(layout)) < 200
    assert pickle.loads(pickle.dumps(layout)) == layout


FORMAT_1 = bytes.fromhex(
    "80049574000000000000008c086d657368636f7265948c064c61796f75749493942981947d94288c06666f726d"
    "6174944b018c0461786573944b024b02869485944b024b018694859486948c056e616d6573948c026470948c02"
    "74709486948c057374617274944b008c0572616e6b7394284b034b024b014b00749475622e"
)


def test_format_1_still_opens():
    layout = pickle.loads(FORMAT_1)
    assert (layout.shape, layout.names, layout.ranks) == ((2, 2), ("dp", "tp"), (3, 2, 1, 0))


def test_a_newer_format_is_rejected():
    state = {**Layout((2,)).__getstate__(), "format": 2}
    with pytest.raises(MeshError, match=r"format 2.*Upgrade"):
        Layout((2,)).__setstate__(state)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((4,), r"tuple of sizes.*got 4"),
        (((),), "1 to 32 dimensions, got 0"),
        (((1,) * 33,), "1 to 32 dimensions, got 33"),
        (((2**12, 2**12, 2),), r"at most 2\^24"),
        (((2, 0),), "1 or more"),
        (((2, -1),), "1 or more"),
        (((2.0,),), "must be an integer, got 2.0"),
        (((True,),), "must be an integer, got True"),
        (((2, 2), "ab"), "must be a tuple"),
        (((2, 2), {"a", "b"}), "must be a tuple"),
        (((2, 2), ("a",)), "one name for each of the 2"),
        (((2, 2), ("a", "a")), "repeats 'a'"),
        (((2,), (" ",)), "not blank"),
        (((2,), None, [0, 0]), "repeats rank 0"),
        (((2,), None, [0, -1]), "0 or more"),
        (((2,), None, [0, 1, 2]), "needs 2 ranks"),
        (((2, 2), None, [[0, 1], [2]]), "rectangular"),
        (((2,), None, range(2**40)), r"at most 2\^24"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(MeshError, match=message):
        Layout(*arguments)


def test_bad_queries():
    layout = Layout((2, 2), ("dp", "tp"))
    with pytest.raises(MeshError, match=r"no dimension 'pp'.*'dp', 'tp'"):
        layout.groups("pp")
    with pytest.raises(MeshError, match="rank 4 is not in"):
        layout.group(4, "dp")
    with pytest.raises(MeshError, match="once"):
        layout.groups("dp", 0)
