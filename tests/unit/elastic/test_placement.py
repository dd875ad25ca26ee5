"""Where the copies of a snapshot go."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from meshcore.elastic._bundles import Size
from meshcore.elastic._placement import holders_of, plan_copies

SIZE = Size(1, 100)
hosts = st.text("abcd", min_size=1, max_size=12)


def sharded(size):
    return [{f"shard {rank}": SIZE} for rank in range(size)]


def pairs(copies):
    return [(copy.src, copy.dst) for copy in copies]


@given(hosts, st.data())
def test_every_bundle_outlives_any_one_host_or_on_one_host_any_rank(hosts, data):
    ranks = st.sets(st.integers(0, len(hosts) - 1), min_size=1)
    holders = data.draw(st.lists(ranks, max_size=6))
    staying = data.draw(ranks)
    holdings = [{str(i): SIZE for i, h in enumerate(holders) if r in h} for r in range(len(hosts))]
    before = holders_of(holdings)
    for copy in plan_copies(holdings, hosts, set(range(len(hosts))) - staying):
        assert copy.src in before[copy.bundle]
        assert copy.dst in staying
        assert copy.bundle not in holdings[copy.dst]
        holdings[copy.dst][copy.bundle] = SIZE
    domain = hosts.__getitem__ if len({hosts[rank] for rank in staying}) > 1 else int
    for after in holders_of(holdings).values():
        assert len(set(map(domain, staying.intersection(after)))) >= min(2, len(staying))


@given(hosts)
def test_no_rank_gets_two_shards_unless_one_host_has_most_ranks(hosts):
    received = Counter(copy.dst for copy in plan_copies(sharded(len(hosts)), hosts))
    largest = max(Counter(hosts).values())
    rest = len(hosts) - largest
    assert max(received.values(), default=0) <= (
        -(-largest // rest) + 1 if 0 < rest < largest else 1
    )


def test_replicas_count_only_on_another_host():
    holdings = [{"left": SIZE}, {"right": SIZE}] * 2
    assert plan_copies(holdings, "aabb") == plan_copies(holdings, "aaaa") == []
    assert pairs(plan_copies(holdings, "abab")) == [(0, 1), (1, 0)]
