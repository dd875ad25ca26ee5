"""Short training jobs as each framework's users write them. None of them knows of meshcore.

Each returns its losses. The fork server imports this, so that ranks need not import the frameworks.
"""

import dataclasses
import itertools
import sys
from types import SimpleNamespace

import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin, ParallelismConfig, PartialState
from accelerate.utils import DistributedType
from lightning_fabric import Fabric
from lightning_fabric.strategies import ModelParallelStrategy
from torch.distributed.fsdp import FSDPModule, fully_shard
from torchtitan.config import ConfigManager
from torchtitan.models import llama3
from torchtitan.protocols.train_spec import register_train_spec
from torchtitan.train import Trainer as TitanTrainer
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from meshcore.testing._tools import batch, small_model, split_across

STEPS = 3
#: With CUDA devices, the jobs need none of the changes that let them run on CPUs.
ON_CPU = not torch.cuda.device_count()


def tell_torchtitan_of_the_cpu():
    """With no accelerator it assumes CUDA, and several of its modules copy that at import."""
    device = SimpleNamespace(
        set_device=torch.cpu.set_device,
        synchronize=torch.cpu.synchronize,
        current_device=lambda: 0,
        get_device_name=lambda device: "cpu",
        get_device_properties=lambda device: SimpleNamespace(total_memory=2**30),
        memory_stats=lambda device: {},
        reset_peak_memory_stats=lambda: None,
        empty_cache=lambda: None,
    )
    for name, module in sys.modules.items():
        if name.startswith("torchtitan.") and vars(module).get("device_type") == "cuda":
            module.device_type, module.device_module = "cpu", device


def tokens(seed, rows):
    return torch.randint(64, (rows, 17), generator=torch.Generator().manual_seed(seed))


def torchtitan_llama(folder, parallelism):
    def random_text(dp_rank, **_):
        for step in itertools.count():
            text = tokens(100 * step + dp_rank, 2)
            yield {"input": text[:, :-1]}, text[:, 1:]

    if ON_CPU:
        tell_torchtitan_of_the_cpu()
    spec = dataclasses.replace(
        llama3.get_train_spec(), build_tokenizer_fn=None, build_dataloader_fn=random_text
    )
    register_train_spec("random_llama", spec)
    flags = f"""
        --model.name random_llama --model.flavor debugmodel --job.dump_folder {folder}
        --training.steps {STEPS} --training.seq_len 16 --training.local_batch_size 2
        --training.mixed_precision_param float32 --optimizer.implementation foreach
        --lr_scheduler.warmup_steps 1 --debug.seed 0 --metrics.log_freq 1
        --activation_checkpoint.mode none {parallelism}
    """
    trainer, losses = TitanTrainer(ConfigManager().parse_args(flags.split())), []
    for module in trainer.model_parts[0].modules():
        if ON_CPU and isinstance(
            module, FSDPModule
        ):  # Gloo lacks the PREMUL_SUM that it would use.
            module.set_force_sum_reduction_for_comms(True)
    trainer.metrics_processor.log = lambda step, loss, *_, **__: losses.append(loss)
    trainer.train()
    trainer.close()
    return losses


def take_cpus_for_devices():
    """accelerate offers FSDP2 only to ranks that have accelerators."""
    PartialState(cpu=True).distributed_type = DistributedType.MULTI_GPU


def three_steps(model, optimizer, backward, share, shares):
    losses, device = [], next(model.parameters()).device
    for step in range(STEPS):
        loss = model(batch(step).chunk(shares)[share].to(device)).square().mean()
        backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.5, foreach=False)


def accelerate_fsdp2(folder, replicas):
    if ON_CPU:
        take_cpus_for_devices()
    accelerator = Accelerator(
        fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=2),
        parallelism_config=ParallelismConfig(dp_replicate_size=replicas, dp_shard_size=2),
    )
    model, optimizer = accelerator.prepare(model := small_model(), sgd(model))
    rank, size = accelerator.process_index, accelerator.num_processes
    return three_steps(model, optimizer, accelerator.backward, rank, size)


def hugging_face_trainer(folder, fsdp):
    sharding = {}
    if fsdp:
        config = ParallelismConfig(dp_shard_size=2)
        sharding = {"fsdp": True, "fsdp_config": {"version": 2}, "parallelism_config": config}
    if fsdp and ON_CPU:
        take_cpus_for_devices()
        sharding["accelerator_config"] = {"use_configured_state": True}
    arguments = TrainingArguments(
        str(folder),
        use_cpu=ON_CPU,
        max_steps=STEPS,
        per_device_train_batch_size=2,
        learning_rate=0.01,
        optim="adamw_torch",
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        **sharding,
    )
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=64, num_hidden_layers=2, **sizes))
    data = [{"input_ids": row, "labels": row} for row in tokens(0, 16)]
    trainer = Trainer(model, arguments, train_dataset=data)
    trainer.train()
    assert trainer.is_fsdp_enabled == fsdp
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def lightning_fabric(folder, fsdp):
    def parallelize(model, mesh):
        return fully_shard(split_across(model, mesh["tensor_parallel"]), mesh=mesh["data_parallel"])

    strategy = ModelParallelStrategy(parallelize, 2, 2) if fsdp else "ddp"
    accelerator = "cpu" if ON_CPU else "cuda"
    fabric = Fabric(accelerator=accelerator, strategy=strategy, devices=4 if fsdp else 2)
    fabric.launch()
    model = fabric.setup_module(small_model())
    optimizer = fabric.setup_optimizers(sgd(model))
    share = fabric.strategy.distributed_sampler_kwargs["rank"]
    return three_steps(model, optimizer, fabric.backward, share, 2)
