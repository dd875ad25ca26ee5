"""What the ranks decide from their reports."""

from dataclasses import replace

from meshcore._store.identity import Process
from meshcore.elastic._bundles import Size
from meshcore.elastic._plan import Fail, Fault, Refuse, Report, Resize, Start, Tries, decide
from meshcore.elastic._settings import Settings
from meshcore.elastic._snapshots import Version

OLD, NEW = Version(1, 0, 2, is_initial=True), Version(2, 5, 2, is_initial=False)
BUG = Fault("RuntimeError: a bug", may_be_bug=True, is_runtime_error=True, is_first=True)
RESET = replace(BUG, text="RuntimeError: connection reset", may_be_bug=False, is_first=False)


def reports(*changes, hosts="aaaaaaaa"):
    return [
        Report(Process(rank, host_id=hosts[rank]), "train", **{"slot": rank} | change)
        for rank, change in enumerate(changes)
    ]


def holding(*parts):
    return {"held": {version: dict.fromkeys(names, Size(1, 1)) for version, names in parts}}


def test_the_latest_whole_snapshot_counts():
    first, second = holding((OLD, "xy"), (NEW, "x")), holding((OLD, "x"))
    assert decide(reports(first, second), Settings()).version == OLD
    assert decide(reports(first, holding((NEW, "y"))), Settings()).version == NEW


def test_only_a_job_that_has_made_no_step_may_start_afresh():
    assert decide(reports(holding((OLD, "x"))), Settings()) == Start(None, [{}], [0])
    for lost in (holding((OLD, "x"), (NEW, "x")), {"is_new": True}):
        assert "every copy of a shard" in str(decide(reports(lost), Settings()).error)


def test_own_state_stays_with_its_process_until_no_rank_is_missing():
    held = holding((replace(NEW, bundles=3), ["own/0", "own/1", "own/2"])) | {"slot": 2}
    new = {"slot": None}
    slots = [decide(reports(held, *[new] * count), Settings()).slots for count in range(4)]
    assert slots == [[2], [2, 0], [0, 1, 2], [0, 1, 2, 3]]


def test_a_bug_ends_the_job_unless_a_loss_or_a_newcomer_explains_it():
    bug, reset = {"fault": BUG}, {"fault": RESET}
    assert decide(reports(reset, bug), Settings()).origins == [1]
    lost = {"fault": replace(RESET, has_lost_ranks=True)}
    assert isinstance(decide(reports(lost, bug), Settings()), Start)
    timeout = {"fault": replace(RESET, text="CommTimeoutError", is_first=True)}
    assert isinstance(decide(reports(bug, timeout), Settings()), Start)
    plan = decide(reports(reset, reset | {"is_new": True}, bug | {"is_new": True}), Settings())
    assert isinstance(plan, Refuse)
    assert plan.ranks == [2]


def test_tries_count_until_the_job_gets_further():
    tries = Tries().after_fault(7).after_fault(6).after_fault(7)
    assert (tries, tries.after_fault(8)) == (Tries(7, 3), Tries(8, 1))
    fault = {"fault": replace(RESET, has_lost_ranks=True), "tries": tries}
    assert isinstance(decide(reports(fault), Settings(max_tries=3)), Fail)
    assert isinstance(decide(reports(fault), Settings(max_tries=4)), Start)


def test_the_size_stays_a_multiple_and_whole_hosts_go_on():
    def resize(waiting, **settings):
        found = reports({"waiting": waiting}, *[{}] * 6, hosts="aaabbbb")
        plan = decide(found, Settings(multiple_of=4, **settings))
        assert isinstance(plan, Resize)
        return plan.admit, sorted(plan.spares)

    assert resize(0) == (0, [0, 1, 2])
    assert resize(3) == (1, [])
    assert resize(0, min_size=5) == (0, [])
