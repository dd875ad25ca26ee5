"""`init(survive=True)` on NCCL: survivors are freed at the timeout, wherever they wait."""

import contextlib
import os
import runpy
import time
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist

import meshcore
from meshcore_nccl import NcclOptions
from meshcore_nccl._engines import engine
from support.expect import assert_all_raise
from support.on_nccl import NEW_ENGINE, OnNccl, on_separate_hosts, wait_for
from support.programs import ROOT, blocks
from support.ranks import outcomes, run
from support.shrinking import BROKEN, fails, kill, strike, survive

TIMEOUT = 6
MODE = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
SHRINKING = ROOT / "docs" / "shrinking.md"


def count_ranks():
    dist.all_reduce(t := torch.ones(1, device="cuda"))
    return t.item()


def train_until_it_fails(group=None):
    """The abort lets `item` return, and the call after that raises."""
    for _ in range(2):
        tensors = [torch.ones(1, device="cuda") for _ in range(3)]
        for t in tensors:
            dist.all_reduce(t, group=group)
        tensors[-1].item()


class TestSurvivors(OnNccl):
    @pytest.mark.parametrize("culprit", [0, 2])
    @pytest.mark.parametrize("route", ["argument", "variable", "network"])
    def test_in_torchs_calls(self, route, culprit):
        def main(rank):
            world = meshcore.init(timeout=TIMEOUT, survive=route != "variable")
            count_ranks()
            strike(world, kill, culprit)
            fails(train_until_it_fails)
            return world.shrink().size, count_ranks()

        # torchrun sets the mode to 1.
        usual = self.env_with(3, **{MODE: 2 if route == "variable" else 1})
        env = on_separate_hosts if route == "network" else usual
        assert survive(3, main, [culprit], env=env) == [(2, 2)] * 2

    @pytest.mark.skipif(not NEW_ENGINE, reason="the old engine's abort joins no thread")
    def test_in_a_call_made_while_torch_is_still_aborting(self):
        """A second abort hangs the call only at times, so the test also looks for that abort."""

        def main(rank):
            abort, errors_at_abort = engine().abort, []

            def note_abort(native):
                errors_at_abort.append(native.get_error().name)
                abort(native)

            engine().abort = note_abort
            world = meshcore.init(timeout=TIMEOUT, survive=True)
            count_ranks()
            strike(world, kill, 2)
            with contextlib.suppress(*BROKEN):  # The error may come before the call.
                count_ranks()
            fails(train_until_it_fails)
            size = world.shrink().size
            assert set(errors_at_abort) <= {"SUCCESS"}
            return size, count_ranks()

        def env(rank):
            return on_separate_hosts(rank) | {"STANDIN_ABORT_MS": 500}

        assert survive(3, main, [2], env=env) == [(2, 2)] * 2

    def test_in_the_first_call_of_a_group_that_torch_made(self):
        def main(rank):
            world = meshcore.init(timeout=TIMEOUT, survive=True)
            group = dist.new_group(timeout=timedelta(seconds=TIMEOUT))
            strike(world, kill, 2)
            fails(partial(train_until_it_fails, group))
            return world.shrink().size, count_ranks()

        assert survive(3, main, [2], env=self.env(3)) == [(2, 2)] * 2

    @pytest.mark.parametrize("through", ["torch", "comm"])
    @pytest.mark.parametrize(("caller", "culprit"), [(0, 2), (2, 1)])
    def test_in_a_lazy_connection(self, through, caller, culprit):
        """The lower rank of a pair waits in NCCL, and the higher one on the store."""

        def main(rank):
            world = meshcore.init(backend=NcclOptions(lazy=True), timeout=TIMEOUT, survive=True)
            send = dist.send if through == "torch" else self.mesh(3).comm().send
            strike(world, kill, culprit)
            if rank == caller:
                fails(partial(send, torch.ones(1, device="cuda"), culprit))
            # meshcore does not see torch's call, so only the default timeout covers it.
            return world.shrink(timeout=3 if through == "comm" else None).size, count_ranks()

        assert survive(3, main, [culprit], env=self.env(3)) == [(2, 2)] * 2

    def test_with_a_default_group_that_torch_made(self):
        def main(rank):
            torch.cuda.set_device(rank % torch.cuda.device_count())
            dist.init_process_group("nccl", timeout=timedelta(seconds=TIMEOUT))
            world = meshcore.init()
            count_ranks()
            strike(world, kill, 2)
            fails(train_until_it_fails)
            return world.shrink().size, count_ranks()

        (exports,) = [b for b in blocks(SHRINKING, "sh") if MODE in b]
        variables = dict(word.split("=") for word in exports.split() if "=" in word)
        assert survive(3, main, [2], env=self.env_with(3, **variables)) == [(2, 2)] * 2

    def test_survive_after_a_group_raises(self):
        def main(rank):
            self.mesh(2)
            before = dict(os.environ)
            try:
                meshcore.init(survive=True)
            finally:
                assert dict(os.environ) == before

        found = outcomes(2, main, env=self.env(2))
        assert_all_raise(found, meshcore.MeshError, "too late: a group on 'nccl' exists")


class TestWrongValues(OnNccl):
    @pytest.mark.parametrize("maker", ["meshcore", "torch"])
    @pytest.mark.parametrize("check", ["barrier", "all_gather_object"])
    def test_no_rank_gets_past_a_check_after_torch_aborted_a_call(self, maker, check, tmp_path):
        """The other rank is only late, so the group that checks could itself succeed."""

        def main(rank):
            meshcore.init(survive=True)
            comm, t = self.mesh(2).comm(), torch.ones(1, device="cuda")
            confirm = comm.barrier if check == "barrier" else partial(comm.all_gather_object, 1)
            if maker == "torch":
                group = dist.new_group(timeout=timedelta(seconds=TIMEOUT))
            else:
                group = self.mesh(2, timeout=TIMEOUT).get_group()
            dist.all_reduce(t, group=group)
            confirm()
            if rank == 0:
                dist.all_reduce(t, group=group)
                wait_for(tmp_path / "checking")
                t.item()
                with pytest.raises(meshcore.CommError, match=r"failed|timed out"):
                    confirm()
            else:
                (tmp_path / "checking").touch()
                confirm()
                (tmp_path / "passed").touch()

        found = outcomes(2, main, env=self.env(2), unawaited=[1])
        assert found[0].error is None
        assert "what it has computed since is wrong" in found[0].log
        assert check != "barrier" or not (tmp_path / "passed").exists()

    def test_no_snapshot_has_the_values_of_an_aborted_call(self):
        """Rank 1 misses a call once. Rank 0 then ends its step with a wrong sum, and no error."""

        def main(rank):
            calls = []

            @meshcore.elastic.run(snapshot_every=1)
            def function(state):
                calls.append(state.step)
                group = dist.new_group(timeout=timedelta(seconds=2 * TIMEOUT))
                total = torch.nn.ParameterList([torch.zeros(1, device="cuda")]).requires_grad_(
                    False
                )
                state.track(total=total)
                for step in state.steps(4):
                    t = torch.ones(1, device="cuda")
                    if (rank, step, len(calls)) != (1, 2, 1):
                        dist.all_reduce(t, group=group)
                    total[0].add_(t).item()
                return total[0].item()

            return function(), calls

        assert run(2, main, env=self.env(2)) == [(8, [0, 2])] * 2


class TestManual(OnNccl):
    @pytest.mark.parametrize("dies_at", [1, 3])
    def test_the_loop_notices_a_death(self, dies_at):
        def main(rank):
            calls, all_reduce = [], meshcore.Communicator.all_reduce

            def counted(*arguments):
                calls.append(None)
                if (rank, len(calls)) == (2, dies_at):
                    torch.cuda.synchronize()
                    kill()
                return all_reduce(*arguments)

            meshcore.Communicator.all_reduce = counted
            exec(blocks(SHRINKING, "python")[0], names := {})
            return names["world"].size, names["steps"]

        env = self.env_with(3, MESHCORE_TIMEOUT=TIMEOUT, NCCL_RUNTIME_CONNECT=0)
        assert survive(3, main, [2], env=env) == [(2, 3)] * 2

    @pytest.mark.parametrize(
        "name", ["README.md", "examples/collectives.py", "examples/experts.py"]
    )
    def test_no_example_succeeds_after_a_death(self, name):
        """The last rank dies in place of its all_reduce, once its peers have queued theirs."""

        def die(*arguments, **keywords):
            time.sleep(2)
            kill()

        def main(rank):
            if rank == 3:
                meshcore.Communicator.all_reduce = die
            if name.endswith(".py"):
                runpy.run_path(str(ROOT / name))
            else:
                exec(blocks(ROOT / name, "python")[0], {})

        env = self.env_with(4, MESHCORE_TIMEOUT=10, NCCL_RUNTIME_CONNECT=0, **{MODE: 2})
        for outcome in outcomes(4, main, env=env, unawaited=[3])[:3]:
            assert isinstance(outcome.error, BROKEN)
