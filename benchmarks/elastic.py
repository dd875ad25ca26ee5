"""What elastic training costs, on distilgpt2 with FSDP2 and AdamW, under torchrun.

The peers are plain torch: a restart from a checkpoint on disk, and `dcp.async_save`.
"""

import argparse
import functools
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


def step(model: Any, optimizer: torch.optim.Optimizer, kill_in: Path | None = None) -> None:
    tokens = torch.randint(50_000, (BATCH // dist.get_world_size(), CONTEXT))
    loss = model(input_ids=tokens, labels=tokens).loss
    if kill_in and os.environ["RANK"] == VICTIM and not (kill_in / "killed").exists():
        (kill_in / "killed").write_text(str(time.monotonic()))
        os.kill(os.getpid(), signal.SIGKILL)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def record(folder: Path, **figures: float) -> None:
    (folder / f"{os.getpid()}.json").write_text(json.dumps(figures))


def healing(folder: Path) -> None:
    import meshcore.elastic

    @meshcore.elastic.run(snapshot_every=1)
    def train(state: meshcore.elastic.State) -> float:
        mesh = meshcore.init_device_mesh("cpu", (-1,))
        model, optimizer = build(mesh, with_weights=not state.restored)
        state.track(model=model, optimizer=optimizer)
        for number in state.steps(FATAL_STEP + 1):
            step(model, optimizer, folder if number == FATAL_STEP else None)
            stepped = time.monotonic()
        return stepped

    record(folder, stepped=train())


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
    step(model, optimizer, folder)
    record(folder, stepped=time.monotonic())
    dist.destroy_process_group()


def state_of(model: Any, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    return dict(zip("mo", get_state_dict(model, optimizer), strict=True))


def snapshotting(folder: Path) -> None:
    """Snapshots and `async_save` take turns, each with a step to itself."""
    import meshcore.elastic

    @meshcore.elastic.run(snapshot_every=3)
    def train(state: meshcore.elastic.State) -> None:
        mesh = meshcore.init_device_mesh("cpu", (-1,))
        model, optimizer = build(mesh, with_weights=True)
        state.track(model=model, optimizer=optimizer)
        group, between, saves, ended = dist.new_group(backend="gloo"), [], [], 0.0
        for number in state.steps(23):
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
        blocked = [between[number] + between[number + 1] for number in range(9, 22, 3)]
        tensors = [*model.parameters(), *(t for s in optimizer.state.values() for t in s.values())]
        shards = sum(getattr(t, "to_local", lambda t=t: t)().nbytes for t in tensors)
        buffers = (m for m in psutil.Process().memory_maps() if m.path.startswith("/dev/zero"))
        record(
            folder,
            snapshot=statistics.median(blocked),
            save=statistics.median(saves[3:]),
            memory=sum(each.rss for each in buffers) / shards,
        )

    train()


def by_default(folder: Path) -> None:
    """The share of the time that goes to snapshots, with the slowing of the step after each."""
    import meshcore.elastic

    @meshcore.elastic.run()
    def train(state: meshcore.elastic.State) -> None:
        model, optimizer = build(meshcore.init_device_mesh("cpu", (-1,)), with_weights=True)
        state.track(model=model, optimizer=optimizer)
        ends, versions = [], []
        for _ in state.steps(70):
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
    """The ranks' largest value of each figure."""
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += [f"--nproc-per-node={RANKS}"]
    command += ["--max-restarts=1"] if job == "restarting" else []
    command += ["-m", "meshcore", "run", "--respawn=1"] if job == "healing" else []
    variables = {"MESHCORE_SHM": str(int(shm)), "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    with tempfile.TemporaryDirectory() as name:
        command += [__file__, "--job", job, "--folder", name]
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        ranks = [json.loads(path.read_text()) for path in Path(name).glob("*.json")]
        figures = {key: max(rank[key] for rank in ranks) for key in ranks[0]}
        if "stepped" in figures:
            figures["recovery"] = figures["stepped"] - float(Path(name, "killed").read_text())
        return figures


def compare_recoveries(rounds: int) -> None:
    jobs = [functools.partial(launch, "healing", shm=shm) for shm in (False, True)]
    jobs.insert(0, functools.partial(launch, "restarting"))
    runs = [[job()["recovery"] for job in jobs] for _ in range(rounds)]
    restart, gloo, shm = map(statistics.median, zip(*runs, strict=True))
    print(
        f"From the kill to the next finished step: restart {restart:.1f} s, Gloo {gloo:.1f} s "
        f"({restart / gloo:.1f}x sooner), shm {shm:.1f} s ({restart / shm:.1f}x sooner)"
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
