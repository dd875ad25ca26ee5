"""DTensor operations on a meshcore mesh, compared with the same on torch's mesh.

The backend is torch's fake one, so that only the work that a mesh can change is timed.
"""

from collections.abc import Callable
from typing import Any

import torch
from timing import medians
from torch.distributed.device_mesh import init_device_mesh as torch_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import meshcore


def operations(mesh: Any) -> dict[str, Callable[[], object]]:
    local, rows = torch.ones(8, 8), [Shard(0), Replicate()]
    a = DTensor.from_local(local, mesh, rows)
    b = DTensor.from_local(local, mesh, [Replicate(), Shard(1)])
    # Slicing twice gives two objects, which DTensor then has to compare.
    c, d = (DTensor.from_local(local, mesh[mesh.mesh_dim_names[1]], [Shard(0)]) for _ in "cd")
    return {
        "add": lambda: a + a,
        "add, on two slices": lambda: c + d,
        "matmul": lambda: a @ b,
        "from_local": lambda: DTensor.from_local(local, mesh, rows),
        "redistribute": lambda: b.redistribute(mesh, rows).to_local() + 0,
        "full_tensor": lambda: c.full_tensor() + 0,
    }


def main() -> None:
    meshcore.World.simulated(8).install()
    # With the same names the two would hash alike, and slow each other in DTensor's caches.
    ours = operations(meshcore.init_device_mesh("cpu", (4, 2), mesh_dim_names=("a", "b")))
    theirs = operations(torch_mesh("cpu", (4, 2), mesh_dim_names=("x", "y")))
    for name in ours:
        found = medians({"ours": ours[name], "theirs": theirs[name]}, 61, 200)
        print(
            f"{name}: {1e6 * found['ours']:.1f} us against {1e6 * found['theirs']:.1f} "
            f"({found['ours'] / found['theirs']:.2f}x)"
        )


if __name__ == "__main__":
    main()
