"""Train a small transformer on a text file, with FSDP2 and tensor parallelism.

torchrun --standalone --nproc-per-node 4 train.py --text my.txt
srun python train.py
mpirun -n 4 python train.py
"""

import argparse
import pydoc_data.topics
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional

import meshcore

WIDTH, HEAD_WIDTH, LAYERS, CONTEXT, BATCH = 64, 16, 2, 48, 16

TP_PLAN = {
    **{name: ColwiseParallel() for name in ("query", "key", "value", "up")},
    **{name: RowwiseParallel() for name in ("mix", "down")},
}


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.mix = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        # With tensor parallelism each rank has only some of the heads, hence the -1.
        query, key, value = (
            project(normed).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return torch.add(x, self.down(functional.gelu(self.up(self.mlp_norm(x)))))


class Transformer(nn.Module):
    """Predicts a text's next byte."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.position = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, windows: Tensor) -> Tensor:
        """The loss on windows of CONTEXT + 1 bytes."""
        logits = self.head(self.blocks(self.embed(windows[:, :-1]) + self.position.weight))
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def read_text(path: Path) -> Tensor:
    return torch.tensor(list(path.read_bytes()), dtype=torch.uint8)


def sample(text: Tensor, step: int) -> Tensor:
    """The whole batch of a step, which is the same on every rank."""
    generator = torch.Generator().manual_seed(step)
    starts = torch.randint(len(text) - CONTEXT, (BATCH, 1), generator=generator)
    return text[starts + torch.arange(CONTEXT + 1)].long()


def parallel_model(dp: meshcore.DeviceMesh, tp: meshcore.DeviceMesh) -> nn.Module:
    torch.manual_seed(0)
    model = Transformer().to(dp.device)
    for block in model.blocks:
        parallelize_module(block, tp, TP_PLAN)
        fully_shard(block, mesh=dp)
    fully_shard(model, mesh=dp)
    return model


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    # foreach=False, because the weights that TP splits are on a different mesh from the rest.
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=False)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small transformer on a text file.")
    parser.add_argument("--text", type=Path, default=Path(pydoc_data.topics.__file__))
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--tp", type=int, default=2, choices=(1, 2, 4))
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint"))
    options = parser.parse_args()
    if not options.text.is_file() or options.text.stat().st_size <= CONTEXT:
        parser.error(f"--text must be a file of more than {CONTEXT} bytes, got {options.text}")
    text = read_text(options.text)

    mesh = meshcore.init_device_mesh("auto", (-1, options.tp), mesh_dim_names=("dp", "tp"))
    dp, reporting = mesh.comm("dp"), mesh.get_rank() == 0
    if BATCH % dp.size:
        parser.error(f"{dp.size} data-parallel ranks cannot share a batch of {BATCH} evenly")
    if reporting:
        print(f"{mesh}, ranks {mesh.mesh.tolist()}")
        print(f"dp on {dp.backend}, tp on {mesh.comm('tp').backend}")

    model = parallel_model(mesh["dp"], mesh["tp"])
    optimizer = make_optimizer(model)

    for step in range(options.steps):
        loss = model(sample(text, step).chunk(dp.size)[dp.rank].to(mesh.device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0 or step == options.steps - 1:
            dp.all_reduce(loss.detach(), op="avg")
            if reporting:
                print(f"step {step:3}  loss {loss.item():.3f}", flush=True)

    dcp.save(model.state_dict(), checkpoint_id=options.checkpoint)
    if reporting:
        print(f"saved a distributed checkpoint in {options.checkpoint}")


if __name__ == "__main__":
    main()
