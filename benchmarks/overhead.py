"""What `import meshcore` costs, and what `comm()` adds to a call on the raw `ProcessGroup`.

The backend is torch's fake one, because a real call's jitter is far larger than the difference.
"""

import subprocess
import sys
import warnings
from typing import Any

import torch
import torch.distributed as dist
from timing import medians

import meshcore


def main() -> None:
    def python(source: str) -> Any:
        return lambda: subprocess.run([sys.executable, "-c", source], check=True)

    start = medians({"bare": python("pass"), "import": python("import meshcore")}, 15)
    print(f"import meshcore: {1e3 * (start['import'] - start['bare']):.1f} ms")

    # The names that all releases have are deprecated.
    warnings.simplefilter("ignore", FutureWarning)
    meshcore.World.simulated(2).install()
    mesh = meshcore.init_device_mesh("cpu", (2,))
    comm, t, out = mesh.comm(), torch.ones(256), torch.ones(512)
    group: Any = mesh.get_group()
    backend = group._get_backend(t.device)
    calls: dict[str, Any] = {
        "all_reduce": (
            lambda: comm.all_reduce(t),
            lambda: group.allreduce([t]).wait(),
            lambda: backend.allreduce([t]).wait(),
            lambda: dist.all_reduce(t, group=group),
        ),
        "broadcast": (
            lambda: comm.broadcast(t, 0),
            lambda: group.broadcast([t]).wait(),
            lambda: backend.broadcast([t]).wait(),
            lambda: dist.broadcast(t, 0, group=group),
        ),
        "all_gather": (
            lambda: comm.all_gather(out, t),
            lambda: group._allgather_base(out, t).wait(),
            lambda: backend._allgather_base(out, t).wait(),
            lambda: dist.all_gather_into_tensor(out, t, group=group),
        ),
    }
    for name, forms in calls.items():
        found = medians(dict(zip(("comm", "raw", "bare", "dist"), forms, strict=True)), 41, 500)
        comm_us, raw_us, bare_us, dist_us = (1e6 * seconds for seconds in found.values())
        print(
            f"{name}: raw {raw_us:.1f} us; comm() adds {comm_us - raw_us:.1f} "
            f"({comm_us - bare_us:.1f} to the bare backend), "
            f"torch.distributed adds {dist_us - raw_us:.1f}"
        )


if __name__ == "__main__":
    main()
