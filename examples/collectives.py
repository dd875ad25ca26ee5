"""Collectives along each dimension of a mesh.

torchrun --standalone --nproc-per-node 4 collectives.py
"""

import torch

import meshcore

mesh = meshcore.init_device_mesh("auto", (-1, 2), mesh_dim_names=("dp", "tp"))
dp, tp = mesh.comm("dp"), mesh.comm("tp")
own = torch.tensor([float(mesh.get_rank())], device=mesh.device)

mean = own.clone()
dp.all_reduce(mean, op="avg")

row = own.new_empty(tp.size)
gathering = tp.all_gather(row, own, async_op=True)

# `dst` and `src` are ranks within the group, so this ring works for any shape of mesh.
previous = torch.empty_like(own)
dp.sendrecv(previous, own, dst=(dp.rank + 1) % dp.size, src=(dp.rank - 1) % dp.size)

assert gathering is not None
gathering.wait()
mesh.flatten().comm().barrier()  # On a GPU the calls were only queued. This raises if one failed.
if mesh.get_rank() == 0:
    print(f"mean over dp: {mean.item()}; along tp: {row.tolist()}; before me: {previous.item()}")
