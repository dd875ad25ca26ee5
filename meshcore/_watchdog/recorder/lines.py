"""`Lines`: quickly finds the line of the user's code that makes a call."""

from types import FrameType

from meshcore._diagnosis import stack
from meshcore._diagnosis.call_log import WHERE_BYTES

_HIDDEN, _PACKAGE, _OWN = range(3)
_CACHE_SIZE = 4096


class _Origins(dict[str, int]):
    def __missing__(self, path: str) -> int:
        if len(self) > _CACHE_SIZE:
            self.clear()
        if stack.is_hidden(path):
            origin = _HIDDEN
        elif "-packages/" in path:
            origin = _PACKAGE
        else:
            origin = _OWN
        self[path] = origin
        return origin


class Lines:
    """Caches the results of `stack.locate` by the frames' bytecode offsets."""

    def __init__(self, script_folder: str) -> None:
        self._script_folder = script_folder
        self._origins = _Origins()
        self._known: dict[tuple[object, ...], bytes] = {}

    def find(self, top: FrameType | None) -> bytes:
        """Empty if no frame is the user's, as on autograd's thread."""
        origins, frame = self._origins, top
        key: tuple[object, ...] = ()
        while frame is not None:
            code = frame.f_code
            origin = origins[code.co_filename]
            if origin == _OWN or (origin == _PACKAGE and not key):
                key += (code.co_filename, code.co_firstlineno, frame.f_lasti)
                if origin == _OWN:
                    break
            frame = frame.f_back
        if (line := self._known.get(key)) is None:
            if len(self._known) > _CACHE_SIZE:
                self._known.clear()
            place = stack.locate(stack.places_from(top), self._script_folder) or ""
            line = self._known[key] = place.encode(errors="backslashreplace")[-WHERE_BYTES:]
        return line
