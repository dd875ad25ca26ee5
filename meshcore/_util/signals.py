"""Telling a signal handler's exception from that of the call which the signal interrupted."""

import inspect
import signal
import traceback
from types import FrameType

_SIGNALS = signal.valid_signals()


def from_signal_handler(error: BaseException) -> bool:
    """An alarm's `TimeoutError`, or a data loader's `RuntimeError`, looks like a backend's."""
    handlers = (signal.getsignal(number) for number in _SIGNALS)
    installed = {getattr(handler, "__code__", None) for handler in handlers if callable(handler)}
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(frame.f_code in installed or _is_handler(frame) for frame in frames)


def _is_handler(frame: FrameType) -> bool:
    """For one that is wrapped, or no longer installed: it is passed its own caller's frame."""
    names, rest, _, values = inspect.getargvalues(frame)
    arguments = [values.get(name) for name in names]
    if rest and isinstance(values.get(rest), tuple):
        arguments += values[rest]
    return frame.f_back is not None and any(argument is frame.f_back for argument in arguments)


def reraise_from_signal_handler(error: BaseException) -> None:
    """Begin each `except` around a wait with this."""
    if from_signal_handler(error):
        raise error
