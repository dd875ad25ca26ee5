"""Running a script or a module as `python` would."""

import builtins
import os
import pkgutil
import runpy
import sys
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType

from meshcore.errors import MeshError


@dataclass(frozen=True)
class Program:
    argv: list[str]
    #: What comes first on `sys.path`.
    folder: str
    #: One of these two is set.
    module: str | None = None
    file: str | None = None


def find(words: list[str]) -> Program:
    first, *rest = words
    if first.startswith("-m"):
        module, *rest = rest if first == "-m" else [first[2:], *rest]
        return Program(["-m", *rest], os.getcwd(), module=module)
    path = os.path.join(os.getcwd(), first)
    if not os.path.exists(path):
        raise MeshError(
            f"There is no script {first!r}. Name the script itself, with no 'python' before it."
        )
    if pkgutil.get_importer(path) is not None:  # A folder or a zip file.
        return Program(words, path, module="__main__")
    return Program(words, str(Path(path).resolve().parent), file=path)


def execute(program: Program) -> int:
    """Exceptions go on to the interpreter, which alone ends a process exactly as it does."""
    sys.argv = program.argv
    if not sys.flags.safe_path:
        sys.path[0] = program.folder
    elif program.module == "__main__":
        sys.path.insert(0, program.folder)
    # Unlike runpy's, this module stays after the script's end, for its exit hooks and threads.
    sys.modules["__main__"] = main = ModuleType("__main__")
    vars(main).update(__builtins__=builtins)
    try:
        if program.file:
            loader = SourceFileLoader("__main__", program.file)
            vars(main).update(__file__=program.file, __cached__=None, __loader__=loader)
            source = Path(program.file).read_bytes()
            exec(compile(source, program.file, "exec", dont_inherit=True), vars(main))
        else:
            runpy._run_module_as_main(program.module, program.module != "__main__")  # type: ignore[attr-defined]
    except BaseException as error:
        if not isinstance(error, SystemExit):
            _hide_our_frames(error.__traceback__ and error.__traceback__.tb_next)
        # Before the interpreter waits for the script's threads, and before its exit hooks.
        if watchdog := sys.modules.get("meshcore._watchdog.watch"):
            watchdog.leave(error, final=True)
        raise
    return 0


def _hide_our_frames(script_frames: TracebackType | None) -> None:
    show = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, _: TracebackType | None) -> None:
        sys.excepthook, sys.last_traceback = show, script_frames
        show(kind, error.with_traceback(script_frames), script_frames)

    sys.excepthook = hook
