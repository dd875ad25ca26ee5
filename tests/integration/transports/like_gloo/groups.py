"""Making groups, and what happens when a rank does not make a call."""

import re
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from integration.transports.like_gloo.cases import TIMEOUT, Forms

FORMS = Forms(
    draws=1,
    sizes=(3,),
    dtypes=(torch.float32,),
    shapes=((5,),),
    endings=("awaited",),
    contexts=("plain",),
)
scenario = FORMS.scenario
_SHORT = timedelta(seconds=0.05)
#: A call that waited for this would be reported as hung.
_LONG = timedelta(minutes=5)


def _use(c, group):
    """torch takes global ranks, and gives the group its own."""
    t, parts, got = c.tensor(), c.tensors(), c.tensor()
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        return dist.all_reduce(t, group=group), dist.get_rank(group)
    ranks, source = dist.get_process_group_ranks(group), None
    dist.all_gather(parts[: len(ranks)], t, group)
    dist.broadcast(t, ranks[-1], group)
    dist.all_reduce(t, group=group)
    if len(ranks) > 1 and c.rank == ranks[-1]:
        dist.send(t, ranks[0], group, tag=3)
    elif len(ranks) > 1 and c.rank == ranks[0]:
        source = dist.recv(got, None, group, tag=3)
    return ranks, group.rank(), group.size(), source, dist.get_backend(group) == c.backend


@scenario("dist.new_group")
def subsets(c):
    groups = [c.new_group(ranks) for ranks in ([2, 0], [1, 2], [1])]
    return [_use(c, group) for group in groups]


@scenario("dist.new_subgroups", "dist.new_subgroups_by_enumeration")
def subgroups(c):
    how = {"timeout": TIMEOUT, "backend": c.backend}
    c.groups.append(dist.new_subgroups(1, **how)[0])
    c.groups.append(dist.new_subgroups_by_enumeration([[0], [1, 2]], **how)[0])
    return [_use(c, group) for group in c.groups]


@scenario()
def a_group_for_a_device_type(c):
    group = dist.new_group(timeout=TIMEOUT, backend=f"cpu:{c.backend}", group_desc="mine")
    c.groups.append(group)
    dist.all_reduce(c.tensor(), group=group)
    return group.group_desc, [device.type for device in group._device_types]


@scenario("group.split_group", "dist.split_group", computed=True)
def a_split(c):
    """Gloo is no reference here: its splits of one group now and then connect the wrong ranks."""
    ranks = [1] if c.rank == 1 else [0, 2]
    parts = [c.new_group().split_group(ranks, TIMEOUT, group_name=f"{c.backend} {ranks}")]
    if torch.__version__ >= "2.16":  # Until then, torch's function needs an accelerator.
        parts.append(dist.split_group(c.new_group(), [[0, 2], [1]], TIMEOUT))
        c.groups.append(parts[-1])
    found = []
    for part in parts:
        t = torch.tensor([c.rank + 1])
        part.allreduce([t]).wait()
        found.append([part.rank(), part.size(), t.item()])
    expected = [ranks.index(c.rank), len(ranks), sum(ranks) + len(ranks)]
    return found, [expected] * len(parts)


@scenario()
def two_groups_in_different_orders(c):
    calls = [(c.tensor(), group) for group in (c.group, c.new_group())]
    order = calls[::-1] if c.is_root else calls
    return [work.wait() for work in [dist.all_reduce(t, group=g, async_op=True) for t, g in order]]


@scenario(*(f"group.{un}register_{when}_hook" for un in ("", "un") for when in ("pre", "post")))
def hooks_around_a_collective(c):
    group, seen = c.new_group(), []
    group.register_pre_hook(1, lambda _: seen.append("before"))
    group.register_post_hook(1, lambda _: seen.append("after"))
    dist.all_reduce(c.tensor(), group=group)
    group.unregister_pre_hook(1)
    group.unregister_post_hook(1)
    dist.all_reduce(c.tensor(), group=group)
    return seen


def _error_of(call):
    try:
        call()
    except RuntimeError as error:
        return str(error)
    return None


def _alone(c, call):
    """Whether `call` raises on rank 0, while the other ranks do not make it."""
    if c.rank:
        return c.wait_for("over")
    try:
        return _error_of(call) is not None
    finally:
        c.announce("over")


@scenario()
def a_timeout_set_by_torch(c):
    group = c.new_group(timeout=_LONG)
    dist.distributed_c10d._set_pg_timeout(_SHORT, group)
    return _alone(c, lambda: dist.all_reduce(c.values(), group=group))


@scenario("group.set_timeout")
def a_timeout_set_on_the_group(c):
    group = c.new_group(timeout=_LONG)
    group.set_timeout(_SHORT)
    return _alone(c, lambda: dist.broadcast(c.values(), 1, group, async_op=True).wait())


@scenario("dist.set_timeout")
def a_timeout_set_by_the_public_function(c):
    group = c.new_group(timeout=_LONG)
    dist.set_timeout(_SHORT, group)
    return _alone(c, lambda: dist.barrier(group))


@scenario()
def a_timeout_in_the_options(c):
    group = c.new_group(timeout=_LONG)
    options = c.options("Allreduce", timeout=_SHORT)
    return _alone(c, lambda: group.allreduce([c.values()], options).wait())


@scenario("group.set_timeout")
def a_timeout_fails_the_future(c):
    group = c.new_group(timeout=_LONG)
    group.set_timeout(_SHORT)
    return _alone(c, lambda: group.allreduce([c.values()]).get_future().wait())


@scenario()
def a_collective_continues_after_a_wait_that_timed_out(c):
    if c.rank:
        c.wait_for("over")
    work = dist.all_reduce(c.tensor(), group=c.group, async_op=True)
    early = c.rank or (_alone(c, lambda: work.wait(_SHORT)), work.is_completed())
    return early, work.wait(TIMEOUT)


@scenario()
def a_wait_for_a_receive_times_out(c):
    group = c.new_group(timeout=_LONG)
    return _alone(c, lambda: dist.irecv(c.values(), 1, group).wait(_SHORT))


@scenario()
def a_wait_for_any_rank_times_out(c):
    group = c.new_group(timeout=_LONG)
    return _alone(c, lambda: dist.irecv(c.values(), None, group).wait(_SHORT))


@scenario("group.set_timeout")
def a_receive_is_timed_from_its_wait(c):
    group, t = c.new_group(), c.tensor()
    if c.rank == 0:
        group.set_timeout(_SHORT)
        work = dist.irecv(t, 1, group)
        time.sleep(3 * _SHORT.total_seconds())
        c.announce("overdue")
        return work.wait(TIMEOUT)
    c.wait_for("overdue")
    return c.rank == 1 and dist.send(t, 0, group)


@scenario("group.monitored_barrier", "dist.monitored_barrier")
def a_monitored_barrier_that_all_reach(c):
    returned = [c.group.monitored_barrier(TIMEOUT, wait_all_ranks=all_) for all_ in (False, True)]
    if torch.__version__ >= "2.14":  # Before that it rejects every backend that is not called gloo.
        returned.append(dist.monitored_barrier(c.group, TIMEOUT))
    dist.all_reduce(c.tensor(), group=c.group)
    return returned


def _monitor(c, absent, wait_all_ranks):
    """On rank 0, the ranks that the error names. On other callers, whether they raised."""
    group, timeout = c.new_group(), _SHORT
    if c.rank in absent:
        return c.wait_for("over")
    if c.rank:
        c.announce("coming")
        return _error_of(lambda: group.monitored_barrier(TIMEOUT / 2, wait_all_ranks)) is not None
    if len(absent) == 1:
        c.wait_for("coming")
        timeout *= 8
    error = _error_of(lambda: group.monitored_barrier(timeout, wait_all_ranks))
    c.announce("over")
    lists = re.findall(r"(?i)\branks? \[?(\d+(?:(?:, | and |-)\d+)*)", error or "")
    return {int(rank) for rank in re.findall(r"\d+", " ".join(lists))} - {0}


@scenario()
def a_monitored_barrier_with_a_timeout_of_zero_fails_at_once(c):
    group = c.new_group(timeout=_LONG)
    return _alone(c, lambda: group.monitored_barrier(timedelta(0)))


@scenario()
def a_monitored_barrier_names_the_absent_rank(c):
    return _monitor(c, {2}, wait_all_ranks=False)


@scenario()
def a_monitored_barrier_names_the_first_absent_rank(c):
    named = _monitor(c, {1, 2}, wait_all_ranks=False)
    return named and 1 in named


@scenario()
def a_monitored_barrier_names_all_absent_ranks(c):
    return _monitor(c, {1, 2}, wait_all_ranks=True)


@scenario()
def a_monitored_barrier_for_all_names_no_rank_that_came(c):
    return _monitor(c, {2}, wait_all_ranks=True)
