"""Elastic jobs lose and regain ranks, and end with the weights of one undisturbed process."""

import pytest
import torch
from torch.utils.data import DataLoader

import meshcore
from meshcore import CommError, elastic
from meshcore.elastic import _restore, _snapshots
from support.elastic_jobs import (
    BATCH,
    SAMPLES,
    STEPS,
    Log,
    assert_trained,
    await_newcomers,
    flag,
    once,
    train,
    values,
    whole_batches,
    with_newcomers,
)
from support.shrinking import kill, wait_until

pytestmark = pytest.mark.bridge


def replacing(victim, size, layout="fsdp", *, spares=0, dies_at=3, **settings):
    """The victim dies, and a newcomer comes once the job has made a step without it."""

    def main(index):
        begun = []

        def hook(state, place):
            if index == victim and place == dies_at:
                kill()
            if place == "tracked":
                begun.append((state.world.size, state.step))
            if state.world.size < size and place == dies_at + 1:
                flag("shrunk").touch()
                await_newcomers(state.world, 1 + spares)

        if index == size:
            wait_until(flag("shrunk").exists)
        return elastic.run(**settings)(train)(layout, hook), begun

    found = with_newcomers(size, 1, main, unawaited=[victim])
    results, begun = zip(*values(found, victim), strict=True)
    assert_trained(results, size)
    return results, begun


@pytest.mark.parametrize(
    ("layout", "victim"), [pytest.param("ddp", 2, marks=pytest.mark.slow), ("fsdp", 0)]
)
def test_a_rank_is_lost_and_replaced(backend, layout, victim):
    results, begun = replacing(victim, 4, layout, snapshot_every=1)
    assert begun[0] in ([(4, 0), (3, step), (4, 5)] for step in (2, 3))
    # Each rank has logged its samples in its own state, and the victim's log was kept.
    for step, batch in enumerate(whole_batches()):
        taken = [s for result in results for at, part in result.own if at == step for s in part]
        assert sorted(taken) == sorted(batch)


@pytest.mark.slow
@pytest.mark.every_release
@pytest.mark.parametrize(("layout", "size", "victim"), [("hsdp", 4, 1), ("tp", 6, 2)])
def test_a_spare_waits_until_the_size_fits(layout, size, victim):
    _, begun = replacing(victim, size, layout, spares=1, multiple_of=2, snapshot_every=1)
    assert [size for size, _ in begun[0]] == [size, size - 2, size]


@pytest.mark.slow
@pytest.mark.parametrize("every", [3, None])
def test_a_fault_costs_the_steps_since_the_last_snapshot(every):
    def main(index):
        def hook(state, place):
            if (index, place) == (1, 5):
                kill()
            if place == "tracked":
                begun.append((state.restored, state.step))

        begun = []
        return elastic.run(snapshot_every=every)(train)("fsdp", hook), begun

    results, begun = zip(*values(with_newcomers(3, 0, main, unawaited=[1]), 1), strict=True)
    assert_trained(results, 2)
    assert every is None or begun == ([(False, 0), (True, 3)],) * 2


@pytest.mark.slow
@pytest.mark.parametrize("compiled", [False, True])
def test_no_snapshot_falls_inside_an_accumulation_of_gradients(compiled):
    def main(index):
        @elastic.run(snapshot_every=1)
        def function(state):
            model = torch.nn.ParameterList([torch.zeros(1)])
            optimizer = torch.optim.SGD(model.parameters(), lr=1)
            update = torch.compile(optimizer.step, backend="eager") if compiled else optimizer.step
            state.track(model=model, optimizer=optimizer)
            begun = state.step
            for step in state.steps(12):
                model[0].sum().backward()
                if (index, step) == (1, 6):
                    kill()
                if step % 4 == 3:
                    update()
                    optimizer.zero_grad()
            return begun, model[0].item()

        return function()

    assert values(with_newcomers(2, 0, main, unawaited=[1]), 1) == [(4, -12)]


@pytest.mark.slow
def test_a_loader_with_workers_and_buffers_that_differ_by_rank():
    def main(index):
        @elastic.run(snapshot_every=2)
        def function(state):
            mesh = meshcore.init_device_mesh("cpu", (-1,))
            norm, seen = torch.nn.BatchNorm1d(1).bfloat16(), Log()
            state.track(norm=norm, seen=seen)
            sampler = elastic.Batches(SAMPLES, BATCH, mesh).since(state.step)
            loader = DataLoader(
                range(SAMPLES), batch_sampler=sampler, num_workers=1, multiprocessing_context="fork"
            )
            for step, batch in zip(state.steps(STEPS), loader, strict=False):
                norm(batch.bfloat16()[:, None])
                if (index, step) == (0, 3):
                    kill()
                parts = mesh.comm().all_gather_object(batch.tolist())
                seen.items.append([sample for part in parts for sample in part])
            return seen.items, norm.num_batches_tracked.item()

        return function()

    found = with_newcomers(3, 0, main, env=lambda index: {"MESHCORE_CHECK": 1}, unawaited=[0])
    assert values(found, 0) == [(whole_batches(), STEPS)] * 2


#: Where a second rank dies, and at which call of it.
MOMENTS = {
    "while it takes a snapshot": (_snapshots, "capture", 7),
    "before it sends its snapshot": (_snapshots, "_copy", 7),
    "during the restore": (_restore.Restorer, "_transfer", 1),
}


@pytest.mark.slow
@pytest.mark.parametrize("moment", MOMENTS)
def test_the_backup_of_the_first_victim_dies_too(moment):
    def main(index):
        owner, name, fatal = MOMENTS[moment]
        real, calls = getattr(owner, name), []

        def dying(*arguments):
            calls.append(None)
            return kill() if len(calls) == fatal else real(*arguments)

        if index == 2:
            setattr(owner, name, dying)

        def hook(state, place):
            if (index, place) == (1, 3):
                kill()
            if place == "built" and state.world.size == 3:  # The first loss is repaired by now.
                state._snapshots.wait()
                state._links.control.barrier()

        return elastic.run(snapshot_every=1)(train)("fsdp", hook)

    assert_trained(values(with_newcomers(4, 0, main, unawaited=[1, 2]), 1, 2), 2)


@pytest.mark.slow
@pytest.mark.parametrize("place", ["built", "done"])
def test_a_rank_dies_outside_the_steps(place):
    def main(index):
        def hook(state, now):
            if (index, now) == (0, place):
                kill()

        return elastic.run(snapshot_every=3)(train)("fsdp", hook)

    assert_trained(values(with_newcomers(3, 0, main, unawaited=[0]), 0), 2)


@pytest.mark.slow
def test_when_every_copy_of_a_shard_is_gone_all_ranks_raise():
    def main(index):
        def hook(state, place):
            if place == 3:
                flag(f"stepping {index}").touch()
                if index in (1, 2):
                    wait_until(lambda: all(flag(f"stepping {i}").exists() for i in range(4)))
                    kill()

        with pytest.raises(CommError, match=r"every copy of a shard of the snapshot of step 3"):
            elastic.run(snapshot_every=1)(train)("fsdp", hook)

    values(with_newcomers(4, 0, main, unawaited=[1, 2]), 1, 2)


@pytest.mark.slow
def test_below_min_size_the_job_waits_for_a_newcomer():
    def main(index):
        def hook(state, place):
            sizes.add(state.world.size)
            if (index, place) == (0, 3):
                flag("dying").touch()
                kill()

        sizes = set()
        if index == 3:
            wait_until(flag("dying").exists)
        return elastic.run(min_size=3, snapshot_every=2)(train)("fsdp", hook), sizes

    results, sizes = zip(*values(with_newcomers(3, 1, main, unawaited=[0]), 0), strict=True)
    assert_trained(results, 3)
    assert sizes == ({3},) * 3


@pytest.mark.slow
def test_below_min_size_the_job_ends_if_none_comes():
    def main(index):
        def hook(state, place):
            if (index, place) == (2, 1):
                kill()

        with pytest.raises(meshcore.CommTimeoutError, match=r"2 rank\(s\) left.*min_size=3"):
            elastic.run(min_size=3, timeout=8)(train)("ddp", hook)

    values(with_newcomers(3, 0, main, unawaited=[2]), 2)


@pytest.mark.slow
def test_a_spare_steps_in_and_one_that_never_trains_gets_the_result():
    def main(index):
        def hook(state, place):
            if place == 2 and once("spares"):
                await_newcomers(state.world, 2)
            if (index, place) == (1, 3):
                kill()

        result = elastic.run(multiple_of=3, snapshot_every=1)(train)("fsdp", hook)
        return result, torch.distributed.get_world_size()

    results, sizes = zip(*values(with_newcomers(5, 0, main, unawaited=[1]), 1), strict=True)
    assert_trained(results, 3)
    assert sizes == (4,) * 4


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "shares"), [("ddp", 0), ("hsdp", 0), ("fsdp", 1)])
def test_state_is_sent_only_if_no_other_rank_holds_it(layout, shares):
    def main(index):
        real, sent = _snapshots._copy, set()

        def noting(comm, copies, *rest):
            sent.update(copy.bundle for copy in copies if copy.src == comm.rank)
            return real(comm, copies, *rest)

        _snapshots._copy = noting
        elastic.run(snapshot_every=STEPS)(train)(layout)
        return len([bundle for bundle in sent if not bundle.startswith("own/")])

    assert values(with_newcomers(4, 0, main)) == [shares] * 4
