"""Fine-tune a Hugging Face language model on a text file, with FSDP2. It needs `transformers`.

torchrun --standalone --nproc-per-node 2 finetune.py my.txt
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

import meshcore

CONTEXT, WINDOWS_PER_RANK = 32, 2

parser = argparse.ArgumentParser(description="Fine-tune a language model on a text file.")
parser.add_argument("text", type=Path)
parser.add_argument(
    "--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder"
)
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--output", type=Path, default=Path("finetuned"))
options = parser.parse_args()
if not options.text.is_file():
    parser.error(f"there is no file {options.text}")

tokenizer: Any = AutoTokenizer.from_pretrained(options.model)
text = options.text.read_text(encoding="utf-8-sig", errors="replace")
tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
if len(tokens) < CONTEXT:
    parser.error(f"the text needs at least {CONTEXT} tokens, and has {len(tokens)}")
windows = tokens.unfold(0, CONTEXT, 1)

mesh = meshcore.init_device_mesh("auto", (-1,), mesh_dim_names=("dp",))
dp = mesh.comm("dp")
model: Any = AutoModelForCausalLM.from_pretrained(options.model).train()
for module in model.modules():
    if type(module).__name__ in model._no_split_modules:  # The transformer's blocks.
        fully_shard(module, mesh=mesh)
fully_shard(model, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

torch.manual_seed(dp.rank)
for step in range(options.steps):
    batch = windows[torch.randint(len(windows), (WINDOWS_PER_RANK,))].to(mesh.device)
    loss = model(input_ids=batch, labels=batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    dp.all_reduce(loss.detach(), op="avg")
    if dp.rank == 0:
        print(f"step {step:3}  loss {loss.item():.3f}", flush=True)

on_rank_zero = StateDictOptions(full_state_dict=True, cpu_offload=True)
weights = get_model_state_dict(model, options=on_rank_zero)
dp.barrier()  # On a GPU the calls were only queued. This raises if one failed.
if dp.rank == 0:
    model.save_pretrained(options.output, state_dict=weights)
    tokenizer.save_pretrained(options.output)
    print(f"saved the model in {options.output}")
