"""What a release promises, in forms that can be kept and compared.

To record one: `python tests/support/release.py COMMIT`, with that commit checked out.
"""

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
from meshcore.cli import main

TESTS = Path(__file__).parents[1]
_MODULES = ["meshcore", "meshcore.backend", "meshcore.errors", "meshcore.testing"]
_MODULES += [f"meshcore_{name}" for name in ("gloo", "mpi", "nccl", "shm", "xccl")]
_SPECIAL = ("__init__", "__contains__", "__getitem__", "__enter__", "__exit__")


class _Default:
    def __init__(self, value):
        self.value = value

    def __repr__(self):
        return _literal(self.value)


def _literal(value):
    return repr(value) if isinstance(value, bool | int | float | str | tuple | None) else "..."


def _declare(name, value):
    if inspect.isclass(value) and value.__module__.startswith("meshcore"):
        bases = [b.__name__ for b in value.__mro__[1:-1] if not b.__name__.startswith("_")]
        yield f"class {name}({', '.join(bases)}):"
        yield "    ..."
        fields = {name for kind in value.__mro__ for name in vars(kind).get("__annotations__", ())}
        for member in sorted(fields | set(dir(value))):
            found = getattr(value, member, ...)
            # A `Work` and a `Communicator` are handed out, and never made by users.
            made = member == "__init__" and name in ("Work", "Communicator")
            ours = any(
                member in vars(k) for k in value.__mro__ if k.__module__.startswith("meshcore")
            )
            if (ours or member in fields) and (member[0] != "_" or member in _SPECIAL) and not made:
                yield from (f"    {line}" for line in _declare(member, found))
    elif inspect.isfunction(value) or inspect.ismethod(value):
        parameters = [
            p.replace(
                annotation=p.empty, default=p.empty if p.default is p.empty else _Default(p.default)
            )
            for p in inspect.signature(value).parameters.values()
        ]
        yield f"def {name}{inspect.Signature(parameters)}: ..."
    else:
        yield f"{name} = {_literal(value)}"


def api():
    """Each public module as a stub."""
    stubs = {}
    for module in map(importlib.import_module, _MODULES):
        names = getattr(module, "__all__", None) or [
            name for name in meshcore.__all__ if vars(module).get(name) is getattr(meshcore, name)
        ]
        stubs[module.__name__] = [
            line for name in sorted(names) for line in _declare(name, getattr(module, name))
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


if __name__ == "__main__":
    folder = TESTS / "releases" / sys.argv[1]
    folder.mkdir()
    for name, record in (("api", api), ("flags", flags)):
        (folder / f"{name}.json").write_text(json.dumps(record(), indent=0) + "\n")
    (folder / "layouts.pickle").write_bytes(pickle.dumps(layouts()))
    for plugin in Path(meshcore.__file__).parents[1].glob("examples/*_backend/acme_*.py"):
        shutil.copy(plugin, folder)
