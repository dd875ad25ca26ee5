"""A job in which rank 1 stalls, for launchers that start their own ranks. No meshcore here."""

import sys
import time

import torch
import torch.distributed as dist


def next_batch():
    if dist.get_rank() == 1:
        time.sleep(600)
    return torch.ones(2, 4)


def train():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    model(next_batch()).sum().backward()


def with_accelerate():
    from accelerate import Accelerator

    Accelerator(cpu=True)
    train()


def with_deepspeed():
    import deepspeed

    deepspeed.init_distributed("gloo")
    train()


def with_lightning():
    import pytorch_lightning as lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 4)

        def training_step(self, batch, index):
            return self.layer(next_batch()).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", barebones=True)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(16, 4)))


def with_ray():
    import ray
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    how = {"_node_ip_address": "127.0.0.1", "_temp_dir": sys.argv[-1]}
    ray.init(num_cpus=4, include_dashboard=False, object_store_memory=10**8, **how)
    run = RunConfig(storage_path=sys.argv[-1])
    TorchTrainer(train, scaling_config=ScalingConfig(num_workers=2), run_config=run).fit()


if __name__ == "__main__":
    globals()[next(word for word in sys.argv if word.startswith("with_"))]()
