"""Who goes on after a shrink, given the votes and the replies to probes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshcore import CommError
from meshcore._shrink.messages import Vote
from meshcore._shrink.outcome import Outcome, Reason
from meshcore._shrink.roster import Contact, Roster
from meshcore._shrink.tally import Tally
from meshcore._store.codec import decode, encode
from meshcore._store.identity import Process, RankSet


def contacts(size, on_a_host=8):
    hosts = (f"node-{rank // on_a_host}" for rank in range(size))
    return [Contact(Process(r, host, 1, host), "10.0.0.1", 1) for r, host in enumerate(hosts)]


def tally(size, voters, dead=(), exclude=(), outsiders=0, refused=(), min_size=None):
    counted = Tally(contacts(size), outsiders, longest_call=100)
    for rank in voters:
        counted.add_vote(Vote(rank, RankSet.of(exclude), min_size, seconds=10), now=0)
    counted.dead.update(dead)
    counted.refused.update(refused)
    return counted


def outcome_of(counted):
    try:
        return counted.outcome()
    except CommError:
        return None


@given(st.lists(st.sampled_from(["here", "there", "dead", "silent"]), min_size=2), st.data())
def test_two_sides_of_a_split_never_both_go_on(places, data):
    """Each side may know of other deaths, a voter may die, and any port may refuse."""
    at = {p: [r for r, own in enumerate(places) if own == p] for p in ("here", "there", "dead")}
    found = []
    for side in ("here", "there"):
        known = [rank for rank in at["dead"] if data.draw(st.booleans())]
        voters = at[side] + [rank for rank in known if data.draw(st.booleans())]
        others = [rank for rank, place in enumerate(places) if place not in (side, "dead")]
        refused = [rank for rank in others if data.draw(st.booleans())]
        counted = tally(len(places), voters, known, refused=refused)
        found.append(outcome_of(counted) if voters else None)
    assert not all(found)
    for side, outcome in zip(("here", "there"), found, strict=True):
        assert not outcome or decode(encode(outcome), Outcome).previous_ranks() == at[side]


def test_a_world_that_was_never_confirmed_needs_the_majority_of_the_one_before():
    first = tally(7, voters=[0, 1, 2, 3]).outcome()
    assert first.outsiders == 3
    assert outcome_of(tally(4, voters=[1, 2], dead=[0]))
    assert not outcome_of(tally(4, voters=[1, 2], dead=[0], outsiders=first.outsiders))


def test_each_rank_has_its_reason():
    counted = tally(9, voters=[0, 1, 2, 3, 4], dead=[5], exclude=[4, 8])
    counted.add_answer(6, now=0, is_waiting=False)
    counted.add_silence(7)
    outcome = counted.outcome()
    reasons = [Reason.EXCLUDED, Reason.DEAD, Reason.LATE, Reason.SILENT, Reason.EXCLUDED]
    assert list(map(outcome.reason, range(9))) == [None] * 4 + reasons
    assert (outcome.confirmations, outcome.hosts) == (5, ("node-0",))


def test_how_long_each_rank_is_awaited():
    counted = tally(6, voters=[0], dead=[1])
    counted.add_silence(2)
    counted.add_answer(3, now=1, is_waiting=False)
    counted.add_answer(4, now=8, is_waiting=True)
    assert counted.awaited(now=9.9) == [2, 3, 4, 5]
    assert counted.awaited(now=10) == [4, 5]  # Rank 5 has yet to be told.
    assert counted.awaited(now=18) == [5]
    counted.add_answer(4, now=500, is_waiting=True)
    counted.add_answer(5, now=500, is_waiting=False)
    assert (counted.awaited(now=500), counted.awaited(now=501)) == ([5], [])


def test_the_default_timeout_also_covers_an_unseen_call_of_a_live_rank():
    counted = Tally(contacts(5), 0, longest_call=100)
    counted.add_vote(Vote(0, RankSet(), None, seconds=100, waits_for_live_ranks=True), now=0)
    counted.add_silence(1)
    for rank in (2, 3, 4):
        counted.add_answer(rank, now=1, is_waiting=False)
    assert (counted.awaited(now=199), counted.awaited(now=200)) == ([2, 3, 4], [])
    counted.add_vote(Vote(4, RankSet(), None, seconds=10), now=50)
    assert counted.awaited(now=60) == []


def test_a_refused_rank_is_not_awaited_and_counts_as_dead_only_with_min_size():
    assert tally(3, voters=[0, 1], refused=[2]).awaited(now=0) == []
    assert tally(3, voters=[0, 1], refused=[2]).outcome().reason(2) == Reason.REFUSED
    assert not outcome_of(tally(4, voters=[0, 1], refused=[2, 3]))
    assert outcome_of(tally(4, voters=[0, 1], refused=[2, 3], min_size=2))
    assert not outcome_of(tally(4, voters=[0, 1], refused=[2, 3], min_size=3))
    assert not outcome_of(tally(4, voters=[0, 1], min_size=1))


def test_a_coordinator_that_was_warned_needs_a_majority_of_all_ranks():
    minority, majority = tally(3, voters=[0], dead=[1, 2]), tally(3, voters=[0, 1], dead=[2])
    assert outcome_of(minority)
    minority.can_discount_dead = majority.can_discount_dead = False
    assert not outcome_of(minority)
    assert outcome_of(majority)


def test_excluded_ranks_are_awaited_only_for_the_majority():
    assert tally(4, voters=[0, 1], exclude=[2, 3]).awaited(now=0) == [2, 3]
    assert tally(4, voters=[0, 1, 2], exclude=[2, 3]).awaited(now=0) == []


@pytest.mark.parametrize(
    ("size", "first"), [(3, [0, 1, 2]), (24, [0, 8, 16, 1]), (4096, [0, 8, 16, 24])]
)
def test_candidates_are_few_and_spread_over_the_hosts(size, first):
    ranks = [candidate.rank for candidate in Roster.of(contacts(size)).candidates]
    assert (ranks[:4], len(ranks)) == (first, min(size, 16))


def test_what_every_rank_reads_does_not_grow_with_the_world():
    sizes = (1000, 64_000)
    short, long = (len(encode(tally(n, range(n - 1), dead=[n - 1]).outcome())) for n in sizes)
    assert long < short + 10


def growing(hosts, newcomers, *, shrinking=()):
    def contacts(names, port):
        processes = (Process(rank, host_id=name) for rank, name in enumerate(names))
        return [Contact(process, "", port + process.rank) for process in processes]

    counted = Tally(contacts(hosts, 100), 0, 10)
    for rank in range(len(hosts)):
        named = None if rank in shrinking else tuple(contacts(newcomers, 200) if rank == 0 else ())
        counted.add_vote(Vote(rank, RankSet(), None, 10, newcomers=named), now=0)
    outcome = counted.outcome()
    ports = [contact.port for contact in outcome.contacts(contacts(hosts, 100))]
    return outcome.previous_ranks(), ports, outcome.confirmations


def test_a_newcomer_comes_after_the_last_rank_of_its_host():
    previous, ports = [0, None, 1, 2, None, None], [100, 201, 101, 102, 202, 200]
    assert growing("abb", "cab") == (previous, ports, 3)


def test_a_rank_that_calls_shrink_gets_no_newcomers():
    assert growing("aa", "a", shrinking=[1]) == ([0, 1], [100, 101], 2)


@pytest.mark.parametrize(("voters", "goes_on"), [(3, True), (2, False)])
def test_below_min_size_only_a_real_majority_may_wait_for_newcomers(voters, goes_on):
    counted = Tally([Contact(Process(rank), "", rank) for rank in range(4)], 0, 10)
    counted.refused.update(range(voters, 4))
    for rank in range(voters):
        counted.add_vote(Vote(rank, RankSet(), 4, 10, accepts_fewer=True), now=0)
    if goes_on:
        assert counted.outcome().successor.size == voters
    else:
        with pytest.raises(CommError, match="without a majority"):
            counted.outcome()
