"""Fine-tune a Hugging Face model with FSDP2, and go on if a rank dies. It needs `transformers`.

torchrun --standalone --nproc-per-node 4 -m meshcore run --respawn 3 finetune.py my.txt
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

import meshcore.elastic

CONTEXT, BATCH = 32, 8
parser = argparse.ArgumentParser(description="Fine-tune a language model on a text file.")
parser.add_argument("text", type=argparse.FileType(encoding="utf-8-sig", errors="replace"))
parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name, or a folder")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--output", type=Path, default=Path("finetuned"))
options = parser.parse_args()
tokenizer: Any = AutoTokenizer.from_pretrained(options.model)
tokens = torch.tensor(tokenizer(options.text.read(), verbose=False).input_ids)
if len(tokens) < CONTEXT:
    parser.error(f"the text needs at least {CONTEXT} tokens, and has {len(tokens)}")
windows = tokens.unfold(0, CONTEXT, 1)


@meshcore.elastic.run()
def train(state: meshcore.elastic.State) -> None:
    mesh = meshcore.init_device_mesh("auto", (-1,))
    model: Any = AutoModelForCausalLM.from_pretrained(options.model).train()
    blocks = [part for part in model.modules() if type(part).__name__ in model._no_split_modules]
    for part in (*blocks, model):
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    state.track(model=model, optimizer=optimizer)  # After a fault, this restores them.
    batches = meshcore.elastic.Batches(len(windows), BATCH, mesh)
    for step in state.steps(options.steps):
        batch = windows[batches[step]].to(mesh.device)
        loss = model(input_ids=batch, labels=batch).loss * batches.weight
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        mesh.comm().all_reduce(loss.detach(), op="avg")
        if mesh.get_rank() == 0:
            print(f"step {step:3} on {mesh.size()} ranks: loss {loss.item():.3f}", flush=True)
    weights = get_model_state_dict(model, options=StateDictOptions(True, cpu_offload=True))
    mesh.comm().barrier()  # On a GPU the calls were only queued. This raises if one failed.
    if mesh.get_rank() == 0:
        model.save_pretrained(options.output, state_dict=weights)
        tokenizer.save_pretrained(options.output)
        print(f"saved the model in {options.output}")


train()
