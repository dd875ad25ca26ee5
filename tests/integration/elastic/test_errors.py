"""What an elastic job does not hide, and whom it does not admit."""

import os
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import meshcore
from meshcore import CommError, MeshError, MismatchError, elastic
from support import elastic_jobs
from support.elastic_jobs import (
    Log,
    assert_trained,
    await_newcomers,
    flag,
    once,
    train,
    values,
    with_newcomers,
)
from support.ranks import on_ranks
from support.shrinking import assert_no_leak, kill, wait_until


@pytest.mark.slow
@pytest.mark.parametrize("kind", [ValueError, RuntimeError, SystemExit])
def test_one_ranks_own_exception_is_raised_as_it_is(kind):
    def main(index):
        def hook(state, place):
            if (index, place) == (1, 2):
                calls.append(place)
                raise bug

        calls, bug = [], kind("a bug")
        with pytest.raises((kind, CommError)) as raised:
            elastic.run()(train)("fsdp", hook)
        if index == 1:
            assert (raised.value, calls) == (bug, [2])
        else:
            assert raised.match(rf"rank 1 \(.*\) has raised {kind.__name__}: a bug")
            assert raised.value.ranks == (1,)

    values(with_newcomers(3, 0, main))


@pytest.mark.slow
@on_ranks(2)
def test_all_ranks_raise_their_own_even_if_one_is_late(rank):
    @elastic.run()
    def function(state):
        time.sleep(1.5 * rank)
        raise RuntimeError("a bug")

    with pytest.raises(RuntimeError, match=r"^a bug$"):
        function()


@pytest.mark.slow
def test_a_fault_that_repeats_at_one_step_ends_the_job():
    def main(index):
        def hook(state, place):
            if place == 3:
                meshcore.init_device_mesh("cpu", (-1,)).comm().barrier()
                if state.world.rank == 1:
                    kill()

        with pytest.raises(CommError, match=r"failed 2 times without getting past step 3"):
            elastic.run(snapshot_every=2, max_tries=2)(train)("ddp", hook)

    values(with_newcomers(4, 0, main, unawaited=[1, 2]), 1, 2)


@pytest.mark.slow
def test_a_failure_of_communication_is_tried_again():
    def main(index):
        def hook(state, place):
            if (index, place) == (0, 3) and once("failed"):
                raise CommError("a link was down")

        return elastic.run(snapshot_every=2)(train)("fsdp", hook)

    assert_trained(values(with_newcomers(2, 0, main)), 2)


def wider_model():
    model = elastic_jobs.Model()
    model.block = nn.Sequential(nn.Linear(10, 20), nn.Tanh(), nn.Linear(20, 10))
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("difference", "reason"),
    [
        ("model", "size mismatch for block.0.weight"),
        ("object", r"rank 0 calls steps\(\), where rank 2 calls track\(extra\)"),
        ("settings", "snapshot_every=2.*the job runs .*snapshot_every=1"),
        ("call", "it runs call 1 of train.*the job runs call 2 of train"),
        ("host", "FileNotFoundError"),
    ],
)
def test_a_newcomer_that_does_not_fit_is_refused(difference, reason):
    def main(index):
        def hook(state, place):
            if index == 0 and place == 2 and once("asked"):
                await_newcomers(state.world)
            if index == 2 and place == "tracked":
                if difference == "object":
                    state.track(extra=Log())
                elif difference == "host":
                    open(flag("no such dataset")).close()

        if index < 2:
            if difference == "call":
                elastic.run()(train)(steps=0)
            return elastic.run(snapshot_every=1, max_tries=1)(train)("fsdp", hook)
        wait_until(flag("asked").exists)
        if difference == "model":
            elastic_jobs.new_model = wider_model
        every = 2 if difference == "settings" else 1
        with pytest.raises(MismatchError, match=f"(?s)refused this process: .*{reason}"):
            elastic.run(snapshot_every=every, max_tries=1)(train)("fsdp", hook)

    assert_trained(values(with_newcomers(2, 1, main))[:2], 2)


@on_ranks(2)
def test_state_that_differs_by_rank_must_be_marked(rank):
    @elastic.run()
    def function(state, mark):
        state.track(stage=mark(nn.Linear(2, 2 + rank)))
        return list(state.steps(2))

    assert function(elastic.own) == [0, 1]
    with pytest.raises(MismatchError, match=r"stage/weight of \[2, 2\].* on rank 0, .*own\(\)"):
        function(lambda module: module)


@pytest.mark.slow
@on_ranks(2)
def test_stages_of_a_pipeline_are_not_taken_for_replicas(rank):
    @elastic.run()
    def function(state, seed):
        mesh = meshcore.init_device_mesh("cpu", (2, 1), mesh_dim_names=("pp", "dp"))
        torch.manual_seed(seed)
        state.track(stage=fully_shard(nn.Linear(8, 8), mesh=mesh["dp"]))
        return list(state.steps(1))

    assert function(0) == [0]
    with pytest.raises(MismatchError, match="cannot be stages of a pipeline"):
        function(rank)


@pytest.mark.slow
def test_a_spare_succeeds_if_the_function_has_ended_the_world():
    def main(index):
        def function(state):
            await_newcomers(state.world)
            dist.destroy_process_group()

        try:
            return elastic.run(multiple_of=2)(function)()
        except SystemExit as request:
            return request.code

    assert values(with_newcomers(3, 0, main)) == [None, None, 0]


@pytest.mark.slow
@on_ranks(2)
def test_the_loop_goes_on_from_a_checkpoints_step(rank):
    @elastic.run(snapshot_every=1)
    def function(state):
        state.step, seen = 10, []
        for step in state.steps(20):
            seen.append((step, state.step))
            if step == 11:
                break
        return [*seen, state.step]

    assert function() == [(10, 10), (11, 11), 12]


@pytest.mark.slow
@on_ranks(2)
def test_a_function_may_end_its_world_and_calls_leak_nothing(rank):
    assert_no_leak(lambda: elastic.run(snapshot_every=1)(train)(steps=2))

    @elastic.run()
    def function(state):
        dist.destroy_process_group()
        return os.getpid()

    assert function() == os.getpid()


@on_ranks(1)
def test_a_single_process(rank):
    assert_trained([elastic.run(snapshot_every=3)(train)("ddp")], 1)

    def fails(message, function, **settings):
        with pytest.raises(MeshError, match=message):
            elastic.run(**settings)(function)()

    def tracking(value):
        def function(state):
            state.track(value=value)
            list(state.steps(1))

        return function

    fails("too few for min_size=2", train, min_size=2)
    fails("snapshot_every must be 1 or more", train, snapshot_every=0)
    fails("a Tensor lacks state_dict", tracking(torch.ones(1)))
    fails("state_dict of 'value' cannot be kept", tracking(Log([lambda: 1])))
    fails("before the loop", lambda state: [state.track(a=Log()) for _ in state.steps(1)])
    fails("only once", lambda state: [list(state.steps(stop)) for stop in (1, 2)])
    fails("Call its to_empty", tracking(nn.Linear(1, 1, device="meta")))
    fails("'a' is tracked already", lambda state: [state.track(a=Log()) for _ in "12"])
    fails("cannot call another", lambda state: elastic.run()(train)())
    with pytest.raises(MeshError, match="needs its parentheses"):
        elastic.run(train)
