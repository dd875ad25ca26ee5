"""Where in the user's code a rank is."""

import dis
import functools
import sys
import sysconfig
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import CodeType, FrameType

from meshcore._torch.waits import in_communicating_code, in_torch

#: Frames with their lines, the innermost first.
Frames = Sequence[tuple[FrameType, int]]

_MESHCORE = f"{Path(__file__).parents[1]}/"
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_GENERATED = ("<frozen", "<eval_with_key>", "/torchinductor_")


def frames_of(thread: int) -> Frames:
    frame = sys._current_frames().get(thread)
    return list(traceback.walk_stack(frame)) if frame else []


def frames_in(error: BaseException) -> Frames:
    return list(traceback.walk_tb(error.__traceback__))[::-1]


def locate(frames: Frames) -> str | None:
    """The innermost frame of the user's code, and that of a package which it has called."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    package, script_folder = None, f"{Path(script).parent}/" if script else ""
    for frame, line in frames:
        path = frame.f_code.co_filename
        if path.startswith(f"{_MESHCORE}cli/run/"):
            break
        if not _is_skipped(frame):
            _, installed, inside = path.rpartition("-packages/")
            place = f"{inside.removeprefix(script_folder)}:{line} in {frame.f_code.co_name}"
            if not installed:
                return f"{place} (inside {package})" if package else place
            package = package or place
    return package


def is_communicating(frames: Frames) -> bool:
    """Whether a thread is in a call of meshcore's or of torch's that may wait for other ranks."""
    frame = next((frame for frame, _ in frames if not _is_standard(frame)), None)
    if frame is None:
        return False
    return _is_ours(frame) or in_communicating_code(frame) or is_calling_wait(frame)


def is_calling_wait(frame: FrameType) -> bool:
    """`Work.wait` is compiled, so a thread that is in it shows only the line that called it."""
    return not _is_standard(frame) and "wait" in _names_loaded(frame.f_code, frame.f_lasti)


@functools.lru_cache(maxsize=256)
def _names_loaded(code: CodeType, offset: int) -> frozenset[str]:
    """The attributes that the expression at `offset` has loaded."""
    done = [step for step in dis.get_instructions(code) if step.offset <= offset]
    lines = [step.positions and step.positions.lineno for step in done]
    return frozenset(
        step.argval
        for step, line in zip(done, lines, strict=True)
        if line == lines[-1] and step.opname in ("LOAD_ATTR", "LOAD_METHOD")
    )


def _is_standard(frame: FrameType) -> bool:
    path = frame.f_code.co_filename
    return path.startswith(_STANDARD_LIBRARY) and "-packages" not in path


def _is_ours(frame: FrameType) -> bool:
    of_plugin = str(frame.f_globals.get("__package__")).partition("_")[0] == "meshcore"
    return of_plugin or frame.f_code.co_filename.startswith(_MESHCORE)


def _is_skipped(frame: FrameType) -> bool:
    generated = any(part in frame.f_code.co_filename for part in _GENERATED)
    return _is_ours(frame) or in_torch(frame) or _is_standard(frame) or generated
