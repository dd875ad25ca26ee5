"""The examples that lose a rank, compared with plain torch jobs from the recovered state."""

import contextlib
import copy
import time
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import meshcore
from support.ranks import outcomes, run
from support.shrinking import kill, load_example

STEPS = 8


def whole(value):
    return value.full_tensor() if hasattr(value, "full_tensor") else value


def snapshot(trainer):
    parameters = getattr(trainer, "shards", None) or list(trainer.model.parameters())
    states = [{k: whole(v) for k, v in trainer.optimizer.state[p].items()} for p in parameters]
    return copy.deepcopy((trainer.step, [whole(p).detach() for p in parameters], states))


def survivors_of(name, size, seed, arrange=None):
    """For each survivor: its state just after the recovery, its final state, and its losses."""

    def main(rank):
        example, recovered = load_example(name), []
        base = load_example("shrink_ddp")
        trainer, loss_of = example.Trainer(meshcore.init()), base.loss_of

        def recording_loss(model, step, world):
            if world.size < size and not recovered:
                recovered.append(snapshot(trainer))
            return loss_of(model, step, world)

        base.loss_of = recording_loss
        (arrange or example.plan_a_death)(trainer, STEPS, seed)
        with contextlib.suppress(meshcore.LeftOutError):
            trainer.train(STEPS)
            return recovered[0], snapshot(trainer), trainer.losses

    found = outcomes(size, main, any_code=True)
    assert sorted(outcome.code for outcome in found) == [-9] + [0] * (size - 1)
    return [outcome.value for outcome in found if outcome.value]


def plain_job(size, start=(0, (), ())):
    def main(rank):
        dist.init_process_group("gloo")
        example, (first, weights, states) = load_example("shrink_ddp"), start
        model = example.make_model()
        optimizer, losses = torch.optim.Adam(model.parameters(), lr=3e-3), {}
        for parameter, weight, state in zip(model.parameters(), weights, states, strict=False):
            parameter.data, optimizer.state[parameter] = weight, state
        ddp = DistributedDataParallel(model)
        place = SimpleNamespace(rank=rank, size=size, device="cpu")
        for step in range(first, STEPS):
            optimizer.zero_grad()
            (loss := example.loss_of(ddp, step, place)).backward()
            optimizer.step()
            dist.all_reduce(loss := loss.detach())
            losses[step] = loss.item() / size
        del ddp  # As the group's last owner, it would join Gloo's threads with the GIL held.
        dist.destroy_process_group()
        return losses

    return run(size, main)[0]


def assert_recovered(survivors, size):
    assert len(survivors) == size
    (start, end, losses), *others = survivors
    for other in others:
        torch.testing.assert_close(other[:2], (start, end), rtol=0, atol=0)
    assert 0 < start[0] < end[0] == STEPS
    assert {state["step"].item() for state in start[2]} == {start[0]}
    expected = plain_job(size, start)
    assert {step: losses[step] for step in expected} == pytest.approx(expected, rel=1e-5)
    # The batch is the same on any number of ranks, so a step that was lost or half made shows.
    assert losses == pytest.approx(plain_job(1), rel=1e-4)


def die_once_some_have_stepped(trainer, steps, seed):
    """One step's barrier succeeds on all ranks except rank 1."""
    rank, barrier = trainer.world.rank, meshcore.Communicator.barrier

    def late_barrier(comm):
        barrier(comm)
        if trainer.step == 3 and trainer.world.size == first_size:
            if rank == 1:
                raise meshcore.CommError("the barrier failed")
            if rank == first_size - 1:
                time.sleep(0.3)
                kill()

    first_size, meshcore.Communicator.barrier = trainer.world.size, late_barrier


@pytest.mark.slow
@pytest.mark.bridge
@pytest.mark.parametrize(("name", "size", "left"), [("shrink_ddp", 4, 3), ("shrink_hsdp", 6, 4)])
class TestExample:
    def test_a_death_in_the_backward_pass(self, backend, name, size, left):
        seed = {"gloo": 2, "shm": 0}[backend]  # Rank 0 dies, and rank 3.
        assert_recovered(survivors_of(name, size, seed), left)

    def test_survivors_that_are_a_step_apart(self, name, size, left):
        assert_recovered(survivors_of(name, size, 0, die_once_some_have_stepped), left)
