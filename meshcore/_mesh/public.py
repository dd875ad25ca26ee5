"""Exports `meshcore.DeviceMesh`. Importing that name also lets `torch.load` open DTensors.

`torch.load` trusts DTensor's classes only once they are imported, which takes half a second. A job
that only calls `init_device_mesh` does not import this module, and so saves that time.
"""

from meshcore._mesh.mesh import DeviceMesh
from meshcore._torch.compat import has_distributed
from meshcore._torch.torch_mesh import let_torch_load_dtensors

__all__ = ["DeviceMesh"]

if has_distributed():
    let_torch_load_dtensors()
