"""`meshcore.DeviceMesh`. Whoever imports that name can `torch.load` DTensors.

`torch.load` trusts DTensor's classes only once they are imported, which takes half a second. A job
that only calls `init_device_mesh` does not come here, and so does not pay for it.
"""

import importlib

from meshcore._mesh.mesh import DeviceMesh
from meshcore._torch.compat import has_distributed

__all__ = ["DeviceMesh"]

if has_distributed():
    importlib.import_module("torch.distributed.tensor")
