"""Events for `torch.profiler`, which c10d records only for calls that are made in C++."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch.autograd import profiler

#: Every call checks this, and this form costs a third of torch's own function.
is_profiling: Callable[[], bool] = partial(vars(profiler).__getitem__, "_is_profiler_enabled")


@contextlib.contextmanager
def record_until_ended(name: str) -> Iterator[Callable[[], Callable[[], None]]]:
    """Record an event for the block, and yield a function that extends it beyond the block.

    That function returns a second one, which ends the event.
    """

    def extend() -> Callable[[], None]:
        ended: torch.futures.Future[None] = torch.futures.Future()
        event._call_end_callbacks_on_future(ended)
        return partial(ended.set_result, None)

    with profiler.record_function(name) as event:
        yield extend
