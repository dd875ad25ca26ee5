"""How compiled code names a group: by a number in a tensor, which is an input of the graph.

No graph or cache then refers to a group, and one graph serves any number of groups.
"""

import itertools
import weakref

import torch
from torch import Tensor

from meshcore._comm.calls import Calls
from meshcore._torch.compat import dispatch_modes_off
from meshcore.errors import ClosedError

_numbers = itertools.count()
_calls: weakref.WeakValueDictionary[int, Calls] = weakref.WeakValueDictionary()


def new_handle(calls: Calls) -> Tensor:
    number = next(_numbers)
    _calls[number] = calls
    with dispatch_modes_off(), torch.inference_mode(False):  # A backward pass may need it saved.
        return torch.scalar_tensor(number, dtype=torch.int64, device="cpu")


def calls_at(handle: Tensor) -> Calls:
    calls = _calls.get(int(handle))
    if calls is None:
        raise ClosedError("The communicator is closed. Make a new mesh, and take it from that.")
    return calls
