"""`SignalFlag`: noting a signal in C, without a handler that Python or the script would see.

`faulthandler` could do that, but it reads the stacks of running threads, and can crash. The handler
here is libc's `siginterrupt`. Called as a handler, with a second argument that is not 0, all it
does is to clear the `SA_RESTART` flag of its own action, which any thread can read.
"""

import ctypes
import signal

_SA_SIGINFO, _SA_RESTART = 0x4, 0x10000000


class _Action(ctypes.Structure):
    """Linux's `struct sigaction`."""

    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_char * 128),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


class SignalFlag:
    """It takes the signal only from the default action. `signal.signal` replaces it unnoticed."""

    def __init__(self, number: signal.Signals) -> None:
        self._number = number
        self._libc = ctypes.PyDLL(None)  # These calls are too short to give up the GIL for.
        self._handler = ctypes.cast(self._libc.siginterrupt, ctypes.c_void_p).value
        if self._action().handler is None:
            self._set(_Action(handler=self._handler, flags=_SA_SIGINFO | _SA_RESTART))

    def is_set(self) -> bool:
        action = self._action()
        return bool(action.handler == self._handler and not action.flags & _SA_RESTART)

    def restore_default(self) -> bool:
        """Returns whether the signal had come."""
        if self._action().handler != self._handler:
            return False
        return not self._set(_Action()).flags & _SA_RESTART

    def _action(self) -> _Action:
        return self._set(None)

    def _set(self, new: _Action | None) -> _Action:
        old = _Action()
        self._libc.sigaction(self._number, new and ctypes.byref(new), ctypes.byref(old))
        return old
