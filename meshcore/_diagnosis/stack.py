"""Where in the user's code a rank is. It does not import torch."""

import contextlib
import functools
import gc
import importlib.util
import os
import re
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from itertools import takewhile
from types import FrameType

from meshcore._util.formatting import format_error

#: A file, a line and a function.
Place = tuple[str, int, str]

_MESHCORE = os.path.dirname(os.path.dirname(__file__)) + "/"
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + "/"
_PLUGINS = tuple(
    f"/meshcore_{name}/" for name in ("gloo", "mpi", "nccl", "shm", "two_level", "xccl")
)
_GENERATED = ("<frozen", "<eval_with_key>", "/torchinductor_")


@contextlib.contextmanager
def no_collection() -> Iterator[None]:
    """On CPython 3.11 the collector can run inside `sys._current_frames()`, and deadlock there."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def frame_of(thread: int) -> FrameType | None:
    with no_collection():
        return sys._current_frames().get(thread)


def places_from(frame: FrameType | None) -> list[Place]:
    """Return the stack, innermost frame first."""
    return _places(traceback.walk_stack(frame)) if frame else []


def places_in(error: BaseException) -> list[Place]:
    return _places(traceback.walk_tb(error.__traceback__))[::-1]


def script_folder() -> str:
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    folder = os.path.dirname(script) if script else ""
    return folder and f"{folder}/"


def locate(places: Iterable[Place], folder: str) -> str | None:
    """The innermost frame of the user's code, and that of a package which it has called.

    Files in `folder` are named relative to it.
    """
    package = None
    for path, line, function in places:
        if not is_hidden(path):
            _, installed, inside = path.rpartition("-packages/")
            place = f"{inside.removeprefix(folder)}:{line} in {function}"
            if not installed:
                return f"{place} (inside {package})" if package else place
            package = package or place
    return package


def place_in(where: str) -> Place | None:
    """The inverse of `locate`, for the user's frame."""
    match = re.fullmatch(r"(.*?):(\d+) in (.*?)(?: \(inside .*\))?", where)
    return (match[1], int(match[2]), match[3]) if match else None


def describe_exception(error: BaseException, folder: str) -> str:
    where = locate(places_in(error), folder)
    text = format_error(error)[:100].rstrip(".")
    return f"{text}, raised at {where}" if where else text


def choose_thread(
    stacks: Mapping[int, list[Place]], preferred: Iterable[int | None], folder: str
) -> int:
    """The first of the `preferred` threads, or else of all, that is in the user's code."""
    threads = [thread for thread in (*preferred, *stacks) if thread in stacks]
    return next((t for t in threads if t is not None and locate(stacks[t], folder)), 0)


def is_in_loader(places: Iterable[Place]) -> bool:
    """Whether the user's innermost frame waits for a `DataLoader`."""
    hidden = takewhile(lambda place: is_hidden(place[0]), places)
    return any(path.endswith("/torch/utils/data/dataloader.py") for path, _, _ in hidden)


@functools.lru_cache(maxsize=4096)
def is_hidden(path: str) -> bool:
    """Whether a file is meshcore's, torch's, Python's own, or generated."""
    generated = any(part in path for part in _GENERATED)
    return is_ours(path) or is_torch(path) or is_standard(path) or generated


def is_ours(path: str) -> bool:
    return path.startswith(_MESHCORE) or any(plugin in path for plugin in _PLUGINS)


def is_torch(path: str) -> bool:
    return path.startswith(_torch_folders())


def is_standard(path: str) -> bool:
    return path.startswith(_STANDARD_LIBRARY) and "-packages" not in path


@functools.cache
def _torch_folders() -> tuple[str, ...]:
    spec = importlib.util.find_spec("torch")
    folders = spec.submodule_search_locations if spec else None
    return tuple(f"{folder}/" for folder in folders or ())


def _places(frames: Iterable[tuple[FrameType, int]]) -> list[Place]:
    return [(frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in frames]
