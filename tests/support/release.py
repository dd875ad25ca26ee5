"""What a release promises, in forms that can be kept and compared.

To record one, unpack `git archive COMMIT` into a folder, put that folder and each of its
plugins/* on PYTHONPATH, and run `python tests/support/release.py COMMIT`.
"""

import builtins
import contextlib
import importlib
import inspect
import io
import json
import pickle
import re
import shutil
import sys
from pathlib import Path

import meshcore
from meshcore._watchdog import report
from meshcore.cli import main

TESTS = Path(__file__).parents[1]
_MODULES = ["meshcore", "meshcore.backend", "meshcore.errors", "meshcore.testing"]
_MODULES += [f"meshcore_{name}" for name in ("gloo", "mpi", "nccl", "shm", "xccl")]
_SPECIAL = ("__init__", "__contains__", "__getitem__", "__enter__", "__exit__")
_NOT_BUILT_BY_USERS = ("Work", "Communicator")


class _Default:
    def __init__(self, value):
        self.value = value

    def __repr__(self):
        return _literal(self.value)


def _literal(value):
    return repr(value) if isinstance(value, bool | int | float | str | tuple | None) else "..."


def _members(cls):
    """The names of a class's public fields, and of the public members that meshcore defines."""
    names = set()
    for base in cls.__mro__:
        names.update(vars(base).get("__annotations__", ()))
        if base.__module__.startswith("meshcore"):
            names.update(vars(base))
    if cls.__name__ in _NOT_BUILT_BY_USERS:
        names.discard("__init__")
    return sorted(name for name in names if not name.startswith("_") or name in _SPECIAL)


def _is_shown(member, class_name, manual):
    if manual is None:
        return True
    if member == "__init__":
        # Options are built from a table of their fields. Other classes need a call in the manual.
        return class_name.endswith("Options") or f"{class_name}(" in manual
    return member in _SPECIAL or re.search(rf"\b{member}\b", manual) is not None


def _declare(name, value, manual):
    """The lines of a stub for one class, function or constant."""
    if inspect.isclass(value) and value.__module__.startswith("meshcore"):
        bases = [b.__name__ for b in value.__mro__[1:-1] if not b.__name__.startswith("_")]
        bases = [b for b in bases if hasattr(builtins, b) or _is_shown(b, None, manual)]
        yield f"class {name}({', '.join(bases)}):"
        yield "    ..."
        for member in _members(value):
            if _is_shown(member, name, manual):
                for line in _declare(member, getattr(value, member, ...), manual):
                    yield f"    {line}"
    elif inspect.isfunction(value) or inspect.ismethod(value):
        parameters = []
        for parameter in inspect.signature(value).parameters.values():
            if parameter.default is not parameter.empty:
                parameter = parameter.replace(default=_Default(parameter.default))
            parameters.append(parameter.replace(annotation=parameter.empty))
        yield f"def {name}{inspect.Signature(parameters)}: ..."
    else:
        yield f"{name} = {_literal(value)}"


def code_in_manual(root):
    """Everything that the README and docs/ set as code, in blocks or inline."""
    pages = [root / "README.md", *sorted(root.glob("docs/*.md"))]
    text = "\n".join(page.read_text() for page in pages)
    return "\n".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))


def api(manual=None):
    """Each public module as a stub. Given a `manual`, names that it never shows are left out."""
    stubs = {}
    for module in map(importlib.import_module, _MODULES):
        names = getattr(module, "__all__", None) or [
            name for name in meshcore.__all__ if vars(module).get(name) is getattr(meshcore, name)
        ]
        stubs[module.__name__] = [
            line
            for name in sorted(names)
            if _is_shown(name, None, manual)
            for line in _declare(name, getattr(module, name), manual)
        ]
    return stubs


def _usage(*command):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main([*command, "--help"])
    return text.getvalue()


def flags():
    """Each command's options, with the values that they take."""
    found = {}
    for command in ["", *re.findall(r"^    (\w+)  ", _usage(), re.MULTILINE)]:
        usage = " ".join(_usage(*command.split()).partition("\n\n")[0].split())
        found[command] = re.findall(r"\[(-(?:[^\[\]]|\[[^\]]*\])*)\]", usage)
        found[command] += sorted(set(re.findall(r"(?<= )--[\w-]+", _usage(*command.split()))))
    return found


def layouts():
    mesh = meshcore.DeviceMesh(
        "cpu",
        [[7, 2, 5], [0, 3, 1]],
        mesh_dim_names=("dp", "tp"),
        world=meshcore.World.simulated(8, 3),
    )
    return [
        meshcore.Layout((2, 3)),
        mesh.layout,
        mesh["tp"].layout,
        mesh["tp", "dp"].flatten().layout,
    ]


def write_report(path):
    """Write one line of the watchdog's report, with every field of the first release filled."""
    entry = report.ReportEntry(
        kind="absent",
        ranks=(1,),
        message="rank 1 is busy.",
        hosts=("node-a",),
        only_waiting=(0, 2),
        seconds=30.5,
        time="2026-01-01T00:00:00+00:00",
    )
    report.append(entry, path)


def record(folder):
    root = Path(meshcore.__file__).parents[1]
    folder.mkdir()
    (folder / "api.json").write_text(json.dumps(api(code_in_manual(root)), indent=0) + "\n")
    (folder / "flags.json").write_text(json.dumps(flags(), indent=0) + "\n")
    (folder / "layouts.pickle").write_bytes(pickle.dumps(layouts()))
    write_report(folder / "report.jsonl")
    for plugin in root.glob("examples/*_backend/acme_*.py"):
        shutil.copy(plugin, folder)


if __name__ == "__main__":
    record(TESTS / "releases" / sys.argv[1])
