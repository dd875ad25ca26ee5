"""Telling a signal handler's exception from that of the call which the signal interrupted."""

import inspect
import signal
import traceback
from types import FrameType

_SIGNALS = signal.valid_signals()


def from_signal_handler(error: BaseException) -> bool:
    """A handler's `TimeoutError` or `RuntimeError` would otherwise pass for a backend's error."""
    handlers = (signal.getsignal(number) for number in _SIGNALS)
    installed = {getattr(handler, "__code__", None) for handler in handlers if callable(handler)}
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(frame.f_code in installed or _is_handler(frame) for frame in frames)


def _is_handler(frame: FrameType) -> bool:
    """Recognize a wrapped or uninstalled handler: it is passed the frame of its own caller."""
    names, rest, _, values = inspect.getargvalues(frame)
    arguments = [values.get(name) for name in names]
    if rest and isinstance(values.get(rest), tuple):
        arguments += values[rest]
    return frame.f_back is not None and any(argument is frame.f_back for argument in arguments)


def reraise_from_signal_handler(error: BaseException) -> None:
    """Call this first in each `except` clause around a wait."""
    if from_signal_handler(error):
        raise error
