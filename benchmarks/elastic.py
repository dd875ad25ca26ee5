"""What elastic training costs, on distilgpt2 with FSDP2 and AdamW, under torchrun.

The peers are plain torch: a restart from a checkpoint on disk, and `dcp.async_save`.
"""

import argparse
import gc
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

MODEL, RANKS, BATCH, CONTEXT = "distilbert/distilgpt2", 4, 12, 16
FATAL_STEP, VICTIM = 3, "2"


def build(mesh: DeviceMesh, *, with_weights: bool) -> tuple[Any, torch.optim.Optimizer]:
    """Both recoveries skip the weights that they are about to overwrite."""
    from transformers import AutoConfig, AutoModelForCausalLM

    model: Any
    if with_weights:
        model = AutoModelForCausalLM.from_pretrained(MODEL)
    else:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL))  # type: ignore[no-untyped-call]
    for part in (*model.transformer.h, model):
        fully_shard(part, mesh=mesh)
    if not with_weights:
        model.to_empty(device="cpu")
    return model, torch.optim.AdamW(model.parameters(), lr=1e-4)


def step(
    model: Any, optimizer: torch.optim.Optimizer, kill_in: Path | None = None
) -> dict[str, float]:
    """Returns when it has begun and ended."""
    began = time.monotonic()
    tokens = torch.randint(50_000, (BATCH // dist.get_world_size(), CONTEXT))
    loss = model(input_ids=tokens, labels=tokens).loss
    if kill_in and os.environ["RANK"] == VICTIM and not (kill_in / "killed").exists():
        (kill_in / "killed").write_text(str(time.monotonic()))
        os.kill(os.getpid(), signal.SIGKILL)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return {"begun": began, "ended": time.monotonic()}


def record(folder: Path, **figures: float) -> None:
    (folder / f"{os.getpid()}.json").write_text(json.dumps(figures))


def healing(folder: Path) -> None:
    import meshcore.elastic

    @meshcore.elastic.run(snapshot_every=1)
    def train(state: meshcore.elastic.State) -> dict[str, float]:
        mesh = meshcore.init_device_mesh("cpu", (-1,))
        model, optimizer = build(mesh, with_weights=not state.restored)
        state.track(model=model, optimizer=optimizer)
        for number in state.steps(FATAL_STEP + 1):
            times = step(model, optimizer, folder if number == FATAL_STEP else None)
        return times

    record(folder, **train())


def restarting(folder: Path) -> None:
    """Its checkpoint is of the step before the kill, and is still in the page cache."""
    # The agent's store still holds the first attempt's addresses.
    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    checkpoint = folder / "checkpoint"
    is_restart = checkpoint.exists()
    model, optimizer = build(init_device_mesh("cpu", (size,)), with_weights=not is_restart)
    if is_restart:
        dcp.load(state := state_of(model, optimizer), checkpoint_id=checkpoint)
        set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
    else:
        step(model, optimizer)
        dcp.save(state_of(model, optimizer), checkpoint_id=checkpoint)
    record(folder, **step(model, optimizer, folder))
    dist.destroy_process_group()


def state_of(model: Any, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    return dict(zip("mo", get_state_dict(model, optimizer), strict=True))


def snapshotting(folder: Path) -> None:
    """Snapshots and `async_save` take turns, each with a step to itself."""
    import meshcore.elastic

    @meshcore.elastic.run(snapshot_every=3)
    def train(state: meshcore.elastic.State) -> tuple[Any, torch.optim.Optimizer, int]:
        mesh = meshcore.init_device_mesh("cpu", (-1,))
        model, optimizer = build(mesh, with_weights=True)
        state.track(model=model, optimizer=optimizer)
        group, between, saves, ended = dist.new_group(backend="gloo"), [], [], 0.0
        for number in state.steps(20):
            between.append(time.monotonic() - ended)
            if number % 3 == 1:
                dist.barrier()
                began, path = time.monotonic(), folder / "checkpoint"
                saving: Any = dcp.async_save(
                    state_of(model, optimizer), checkpoint_id=path, process_group=group
                )
                saves.append(time.monotonic() - began)
            step(model, optimizer)
            if number % 3 == 1:
                saving.result()
            dist.barrier()
            ended = time.monotonic()
        # A snapshot blocks when it is taken, and a step later if its copies are still in flight.
        blocked = [between[number] + between[number + 1] for number in range(9, 19, 3)]
        figures.update(snapshot=statistics.median(blocked), save=statistics.median(saves[3:]))
        return model, optimizer, resident_bytes()

    figures: dict[str, float] = {}
    model, optimizer, with_snapshots = train()
    tensors = [*model.parameters(), *(t for s in optimizer.state.values() for t in s.values())]
    shards = sum(t.to_local().nbytes for t in tensors if isinstance(t, DTensor))
    record(folder, **figures, memory=(with_snapshots - resident_bytes()) / shards)


def resident_bytes() -> int:
    gc.collect()
    return int(psutil.Process().memory_info().rss)


def by_default(folder: Path) -> None:
    """The share of the time that goes to snapshots, with the slowing of the step after each."""
    import meshcore.elastic

    @meshcore.elastic.run()
    def train(state: meshcore.elastic.State) -> None:
        model, optimizer = build(meshcore.init_device_mesh("cpu", (-1,)), with_weights=True)
        state.track(model=model, optimizer=optimizer)
        ends, versions = [], []
        for _ in state.steps(50):
            step(model, optimizer)
            ends.append(time.monotonic())
            versions.append(state._snapshots.held[-1].version)
        steps = range(2, len(ends))
        marked = [n for n in steps if versions[n] != versions[n - 1]]
        usual = statistics.mean(ends[n] - ends[n - 1] for n in steps if n not in marked)
        extra = statistics.mean(ends[n] - ends[n - 1] - usual for n in marked[1:])
        interval = (marked[-1] - marked[1]) / (len(marked) - 2)
        record(folder, share=extra / (extra + interval * usual), interval=interval, step=usual)

    train()


JOBS: dict[str, Callable[[Path], None]] = {
    job.__name__: job for job in (healing, restarting, snapshotting, by_default)
}


def launch(job: str, *, shm: bool = False) -> dict[str, float]:
    """The ranks' largest value of each figure. Times count from the kill, if there is one."""
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += [f"--nproc-per-node={RANKS}"]
    command += ["--max-restarts=1"] if job == "restarting" else []
    command += ["-m", "meshcore", "run", "--respawn=1"] if job == "healing" else []
    variables = {"MESHCORE_SHM": str(int(shm)), "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    variables["THP_MEM_ALLOC_ENABLE"] = "1"  # Or page faults take most of a step, in every job.
    with tempfile.TemporaryDirectory() as name:
        command += [__file__, "--job", job, "--folder", name]
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        ranks = [json.loads(path.read_text()) for path in Path(name).glob("*.json")]
        figures = {key: max(rank[key] for rank in ranks) for key in ranks[0]}
        killed = Path(name, "killed")
        since = float(killed.read_text()) if killed.exists() else 0
        return {key: value - since for key, value in figures.items()}


def compare_recoveries(rounds: int) -> None:
    runs = [
        (launch("restarting"), launch("healing"), launch("healing", shm=True))
        for _ in range(rounds)
    ]
    for moment in ("ended", "begun"):
        restart, gloo, shm = (
            statistics.median(r[moment] for r in job) for job in zip(*runs, strict=True)
        )
        print(
            f"From the kill until the next step has {moment}: restart {restart:.1f} s, "
            f"Gloo {gloo:.1f} s ({restart / gloo:.1f}x), shm {shm:.1f} s ({restart / shm:.1f}x)"
        )


def compare_snapshots(rounds: int) -> None:
    found = launch("snapshotting")
    print(
        f"The step is blocked for {found['snapshot']:.2f} s by a snapshot, and {found['save']:.2f} "
        f"s by async_save ({found['snapshot'] / found['save']:.2f}x). A rank's snapshots take "
        f"{found['memory']:.2f} times its shards."
    )


def show_default(rounds: int) -> None:
    found = launch("by_default")
    print(
        f"By default, a snapshot comes every {found['interval']:.0f} steps of {found['step']:.2f} "
        f"s, and snapshots take {found['share']:.1%} of the time."
    )


PARTS = {"recovery": compare_recoveries, "snapshot": compare_snapshots, "default": show_default}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="of the recoveries")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--job", choices=JOBS, help="be one rank of it")
    parser.add_argument("--folder", type=Path)
    options = parser.parse_args()
    if options.job:
        JOBS[options.job](options.folder)
    else:
        from huggingface_hub import hf_hub_download

        for file in ("config.json", "generation_config.json", "model.safetensors"):
            hf_hub_download(MODEL, file)
        for part in options.parts:
            PARTS[part](options.rounds)
