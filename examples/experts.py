"""Two meshes over one world, for dense layers and for experts. Equal groups are shared.

torchrun --standalone --nproc-per-node 8 experts.py
"""

import torch

import meshcore

dense = meshcore.init_device_mesh("auto", (-1, 2, 2), mesh_dim_names=("dp", "cp", "tp"))
sparse = dense.flatten("world").unflatten(0, (-1, 4), ("efsdp", "ep"))

# Each rank has a token for each expert. Expert e multiplies what it gets by e.
experts = sparse.comm("ep")
tokens = torch.full((experts.size, 1), dense.get_rank() + 1.0, device=dense.device)
arrived = torch.empty_like(tokens)
experts.all_to_all(arrived, tokens)
experts.all_to_all(tokens, arrived * experts.rank)

loss = tokens.sum()
dense["dp", "cp"].flatten("batch").comm().all_reduce(loss, op="avg")
sparse.flatten().comm().barrier()  # On a GPU the calls were only queued. This raises if one failed.

if dense.get_rank() == 0:
    print(f"{dense}\n{sparse}\ntokens {tokens.flatten().tolist()}, loss {loss.item()}")
    print(f"dp and efsdp share a communicator: {dense.comm('dp') is sparse.comm('efsdp')}")
