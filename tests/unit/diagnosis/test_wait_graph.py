"""The wait graph, on statuses made up from a model of who has made which call."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshcore._diagnosis.judge import judge as judge_graph
from meshcore._diagnosis.status import AgreementStatus, GroupStatus, Health, Status
from meshcore._diagnosis.verdict import Cause, Departure, Kind, Verdict
from meshcore._diagnosis.wait_graph import WaitGraph
from meshcore._diagnosis.wording import explanation
from meshcore._store.codec import decode, encode
from meshcore._store.identity import Process, RankSet
from meshcore._store.liveness import Liveness

SILENCES = {"silent": Liveness.NO_ANSWER}


@st.composite
def jobs(draw):
    """Each rank is busy, silent, or waits for some others, in a way that is drawn too.

    Returns the statuses, and whom each rank waits for. Rank 0 has timed out.
    """
    ranks = range(draw(st.integers(2, 7)))
    ways = ["collective", "recv", "send"]
    doing = [draw(st.sampled_from(ways))]
    doing += [draw(st.sampled_from([*ways, "agreement", "busy", "silent"])) for _ in ranks[1:]]
    statuses = {
        rank: Status(Process(rank, "host", rank), silence=SILENCES.get(doing[rank]))
        for rank in ranks
    }
    edges = {rank: set() for rank in ranks}
    for rank in (rank for rank in ranks if doing[rank] not in ("busy", "silent")):
        others = st.sampled_from([other for other in ranks if other != rank])
        most = 1 if doing[rank] in ("send", "recv") else None
        edges[rank] = late = draw(st.sets(others, min_size=1, max_size=most))
        on_time = {r for r in draw(st.sets(others)) - late if doing[r] != "silent"} | {rank}
        members, name, peer = RankSet.of(late | on_time), f"group of {rank}", min(late)
        if doing[rank] == "agreement":
            agreement = AgreementStatus("making a mesh", members, RankSet.of(late))
            statuses[rank] = replace(statuses[rank], agreement=agreement)
            continue
        for member in (member for member in members if doing[member] != "silent"):
            statuses[member].groups[name] = GroupStatus(name, members, 4 + (member in on_time))
        own = {
            "collective": {"call": ("barrier", 5, None, None)},
            "send": {"call": ("send", 0, peer, None), "sent": {peer: 1}},
            "recv": {"call": ("recv", 0, None, peer), "received": {peer: 1}},
        }[doing[rank]]
        health = Health.HEALTHY if rank else Health.TIMED_OUT
        statuses[rank].groups[name] = replace(statuses[rank].groups[name], health=health, **own)
        statuses[rank] = replace(statuses[rank], waits_in=name)
    return statuses, edges


def closure(edges):
    reach = {rank: set(awaited) for rank, awaited in edges.items()}
    for _ in edges:
        reach = {rank: found.union(*(edges[r] for r in found)) for rank, found in reach.items()}
    return reach


def judge(statuses, start=0):
    known = {start: statuses[start]}
    while (graph := WaitGraph([start], known)).unknown:
        known |= {rank: decode(encode(statuses[rank]).encode(), Status) for rank in graph.unknown}
    return judge_graph(graph)


@pytest.mark.slow
@settings(max_examples=250)
@given(jobs())
def test_against_brute_force(job):
    statuses, edges = job
    reach, verdict = closure(edges), judge(statuses)
    ends = {rank for rank in reach[0] if not edges[rank]}
    after_cycles = set().union(*(reach[rank] for rank in reach[0] if rank in reach[rank]))
    silent = {rank for rank in ends if statuses[rank].silence}
    assert verdict.kind == (Kind.UNRESPONSIVE if silent else Kind.ABSENT if ends else Kind.DEADLOCK)
    assert verdict.ranks == tuple(sorted(ends or after_cycles))
    assert set(verdict.only_waiting) == (reach[0] | {0}) - set(verdict.ranks)
    shown = {rank: found.activity.silence for found in verdict.evidence for rank in found.ranks}
    assert shown == {rank: statuses[rank].silence for rank in verdict.ranks}
    assert decode(encode(verdict).encode(), Verdict) == verdict


def in_group(rank, count, operation=None, health=Health.HEALTHY, **more):
    call = operation and (operation, count, None, None)
    group = GroupStatus("the group", RankSet.of(range(3)), count, call=call, health=health)
    return Status(Process(rank, "host", 7), groups={"g": group}, waits_in=call and "g", **more)


def test_ranks_that_made_different_calls():
    calls = ["all_reduce", "barrier", "all_reduce"]
    verdict = judge([in_group(rank, 5, call) for rank, call in enumerate(calls)])
    assert (verdict.kind, verdict.ranks) == (Kind.MISMATCH, (1,))
    assert explanation(verdict, 0)[:2] == [
        "  rank 1 (host, pid 7) called barrier 5 on the group.",
        "  ranks 0, 2 (host): each called all_reduce 5 on the group.",
    ]
    assert judge([in_group(rank, 5, "barrier") for rank in range(3)]).kind == Kind.ALL_PRESENT


def test_a_broken_connection_is_not_blamed_on_the_late():
    rest = [in_group(1, 4), in_group(2, 4, departure=Departure(Cause.EXCEPTION, "ValueError"))]
    assert judge([in_group(0, 5, "barrier", Health.BROKEN), *rest]).ranks == (2,)
    assert judge([in_group(0, 5, "barrier", Health.TIMED_OUT), *rest]).ranks == (1, 2)


def test_a_rank_that_broke_the_call_off():
    statuses = [in_group(rank, 5, "barrier", Health.BROKEN) for rank in (0, 1)]
    verdict = judge([*statuses, in_group(2, 5, "barrier", Health.INTERRUPTED)])
    assert explanation(verdict, 0)[0] == "  rank 2 (host, pid 7) broke off barrier 5 on the group."


def test_blame_is_passed_on_until_the_culprit_is_back():
    first, blaming = in_group(0, 5, "barrier", Health.TIMED_OUT), Verdict(Kind.ABSENT, (2,))
    failed, back = in_group(1, 4, verdict=blaming), in_group(2, 5, "barrier")
    assert judge([first, failed, in_group(2, 5)]).ranks == (2,)
    assert judge([first, failed, back]).ranks == (1,)
    assert judge([first, replace(failed, departure=Departure(Cause.ABORTED)), back]).ranks == (2,)


@given(
    st.sets(st.integers(0, 12))
    | st.builds(range, st.integers(0, 5), st.integers(0, 30), st.integers(1, 4))
)
def test_a_set_of_ranks_has_one_form(ranks):
    assert list(RankSet.of(ranks)) == sorted(ranks)
    assert RankSet.of(ranks) == RankSet.of(list(ranks)[::-1])
