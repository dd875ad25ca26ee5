"""The checks that import plugins or torch. They run in a child process, because they may crash."""

import gc
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import meshcore
from meshcore._plugins import catalog
from meshcore._plugins.registry import registry
from meshcore._util.formatting import format_error

_TIMEOUT = 180


def ask() -> tuple[dict[str, Any], str | None]:
    """Returns the child's results by topic and, if some are missing, the reason."""
    with tempfile.TemporaryDirectory(prefix="meshcore-doctor-") as folder:
        path = Path(folder, "answers")
        path.touch()
        command = [sys.executable, "-X", "faulthandler", "-m", __name__, str(path)]
        try:
            ended = subprocess.run(command, capture_output=True, timeout=_TIMEOUT)
            failure = _explain(ended.returncode, ended.stderr.decode(errors="replace"))
        except subprocess.TimeoutExpired:
            failure = f"it hung for {_TIMEOUT} s"
        answers = dict(map(json.loads, path.read_text().splitlines()))
    if missing := [doing for topic, (doing, _) in TOPICS.items() if topic not in answers]:
        return answers, f"{missing[0]} failed: {failure}"
    return answers, None


def _explain(code: int, log: str) -> str:
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    if code < 0:
        crash = log.rpartition("Fatal Python error")[2].splitlines()
        places = [line.strip() for line in crash if line.startswith('  File "/')]
        where = f", at {places[0]}" if places else ""
        return f"signal {-code} ended the process{where}"
    return lines[-1] if lines else f"the process ended with code {code}"


def _torch() -> dict[str, Any]:
    import torch

    builds = {name: getattr(torch.version, name, None) for name in ("cuda", "hip", "xpu")}
    return {
        "version": str(torch.__version__),
        "built_for": {name: str(version) for name, version in builds.items() if version},
        "distributed": torch.distributed.is_available(),
    }


def _devices() -> dict[str, Any]:
    import torch

    from meshcore._world.devices import automatic_type

    kind = automatic_type()
    if kind == "cpu":
        return {"type": kind, "names": []}
    module = getattr(torch, kind, None)
    if hasattr(module, "get_device_name"):
        names = [module.get_device_name(i) for i in range(module.device_count())]  # type: ignore[union-attr]
    else:
        backends = catalog.usable_backends(kind)
        names = [kind for _ in backends[0].device_ids(kind)] if backends else []
    return {"type": kind, "names": names}


def _backends() -> list[dict[str, Any]]:
    rows, alone = [], _is_alone()
    for info in (*meshcore.list_backends(), *catalog.missing_backends()):
        if info.name == "fake":
            continue
        backend = meshcore.get_backend(info.name) if info.available else None
        kinds = catalog.automatic_types(backend) if backend else []
        failure = _try_alone(info.name, kinds[0]) if alone and kinds else None
        rows.append({**vars(info), "device_types": kinds, "failure": failure})
    return rows


def _is_alone() -> bool:
    """Backends are tried only without a launcher, or all ranks would use the first device."""
    try:
        return meshcore.detect_launch(os.environ).world_size == 1
    except meshcore.LaunchError:
        return False


def _try_alone(name: str, device_type: str) -> str | None:
    import torch

    try:
        with meshcore.World(None, 0, 1, device=device_type, timeout=60) as world:
            mesh = meshcore.init_device_mesh(device_type, (1,), backend=name, world=world)
            mesh.comm().all_reduce(torch.ones(1, device=mesh.device))
    except Exception as error:
        return str(error) if isinstance(error, meshcore.MeshcoreError) else format_error(error)
    return None


def _plugins() -> list[str]:
    """The variables that the plugins use."""
    return [
        name for offer in registry().offers if offer.backend for name in offer.backend.variables
    ]


TOPICS: dict[str, tuple[str, Callable[[], object]]] = {
    "plugins": ("Loading the plugins", _plugins),
    "torch": ("Importing torch", _torch),
    "devices": ("Listing the devices", _devices),
    "backends": ("Trying the backends", _backends),
}

if __name__ == "__main__":
    gc.disable()  # Collection takes a third of torch's import, and this process is brief.
    for topic, (_, answer) in TOPICS.items():
        line = json.dumps([topic, answer()])
        with open(sys.argv[1], "a") as answers:
            print(line, file=answers)
