"""How compiled code names a group: by a number in a tensor, which is an input of the graph.

No graph or cache then holds anything of a group, and one graph serves any number of groups.
"""

import itertools
import weakref
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from meshcore._torch.compat import real_tensors
from meshcore.errors import ClosedError

if TYPE_CHECKING:
    from meshcore._comm.group import Group

_numbers = itertools.count()
_groups: "weakref.WeakValueDictionary[int, Group]" = weakref.WeakValueDictionary()


def new_handle(group: "Group") -> Tensor:
    _groups[number := next(_numbers)] = group
    with real_tensors(), torch.inference_mode(False):  # A backward pass may need it saved.
        return torch.tensor(number, dtype=torch.int64)


def group_at(handle: Tensor) -> "Group":
    group = _groups.get(int(handle))
    if group is None:
        raise ClosedError("The communicator is closed. Make a new mesh, and take it from that.")
    return group
