"""Telling a signal handler's exception from that of the call which the signal interrupted."""

import inspect
import traceback
from types import FrameType


def from_signal_handler(error: BaseException) -> bool:
    """An alarm's `TimeoutError`, or a data loader's `RuntimeError`, looks like a backend's."""
    return any(_is_handler(frame) for frame, _ in traceback.walk_tb(error.__traceback__))


def _is_handler(frame: FrameType) -> bool:
    """Python passes a handler the frame that it interrupted, which is also its caller's."""
    names, rest, _, values = inspect.getargvalues(frame)
    arguments = [values.get(name) for name in names]
    if rest and isinstance(values.get(rest), tuple):
        arguments += values[rest]
    return frame.f_back is not None and any(argument is frame.f_back for argument in arguments)


def reraise_from_signal_handler(error: BaseException) -> None:
    """Begin each `except` around a wait with this."""
    if from_signal_handler(error):
        raise error
