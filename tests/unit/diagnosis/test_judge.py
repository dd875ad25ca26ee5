"""Verdicts from made-up call logs, for what real jobs cannot be made to do on cue."""

from dataclasses import replace

from meshcore._diagnosis.call_log import ASSUMED, FINISHED, ISSUED, SUPPOSED, Record
from meshcore._diagnosis.job_end import judge_end
from meshcore._diagnosis.judge import judge_hang, without_unproved_waits
from meshcore._diagnosis.status import Status
from meshcore._diagnosis.verdict import Cause, Departure
from meshcore._diagnosis.wording import as_report
from meshcore._store.identity import Process, RankSet
from meshcore._store.liveness import Liveness
from meshcore._watchdog.messages import ChannelOpened
from meshcore._watchdog.monitor.fault_tracker import FaultTracker
from meshcore._watchdog.monitor.progress import read_progress
from meshcore._watchdog.settings import Settings

GROUPS = {"a": (0, 1), "b": (1, 2), "all": (0, 1, 2)}


def on_stream(rank, *calls, groups=GROUPS, where="train.py:1 in main", awaited=None):
    """A call is its group, its operation, and whether the device has finished it."""
    ids = {name: index for index, name in enumerate(groups)}
    channels = {
        index: ChannelOpened(index, 0, name, name, RankSet.of(groups[name]), on_stream=True)
        for name, index in ids.items()
    }
    counts, records = dict.fromkeys(channels, 0), []
    for serial, (name, operation, finished) in enumerate(calls, 1):
        counts[ids[name]] += 1
        state = FINISHED if finished else ISSUED
        numbers = serial, state, awaited or serial, serial, 600_000, serial, 0, serial
        texts = operation.encode(), b"float32", where.encode(), b""
        records.append(Record(*numbers, ids[name], counts[ids[name]], 8, 32, 0, 0, *texts))
    progress = read_progress(records, channels, counts)
    return Status(
        Process(rank, f"node-{rank // 8}", 7),
        groups=progress.groups,
        waits_in=progress.waits_in,
        last_call=progress.last_call,
        waited=40,
        where=where,
    )


def judged(*statuses):
    verdict = judge_hang(without_unproved_waits(dict(enumerate(statuses))), 30)
    return verdict and (verdict.kind, verdict.ranks)


def ended(*statuses):
    verdict = judge_end(dict(enumerate(statuses)))
    return verdict and (verdict.kind, verdict.ranks)


def gone(status, cause, detail, time):
    return replace(status, departure=Departure(cause, detail, time=time))


WAITING = [on_stream(rank, ("all", "all_reduce", False)) for rank in range(3)]
BUSY = [on_stream(rank) for rank in range(3)]


def test_a_call_that_is_queued_behind_another_has_not_been_made():
    first = on_stream(0, ("a", "all_reduce", False))
    second = on_stream(1, ("b", "all_reduce", False), ("a", "all_reduce", False))
    assert judged(first, second, BUSY[2]) == ("absent", (2,))


def test_a_host_that_has_run_ahead_waits_in_its_oldest_call():
    calls = [("all", "all_reduce", number < 3) for number in range(1, 60)]
    statuses = [on_stream(0, *calls), on_stream(1, *calls), on_stream(2, *calls[:2])]
    said = as_report(judge_hang(dict(enumerate(statuses)), 30))
    assert said.startswith("ranks 0-1 have waited 40 s in all_reduce 3 on all, at train.py:1")


def test_a_call_behind_another_streams_event_is_no_sign_of_the_network():
    """As when a rank skips FSDP2's backward pass, and goes on to a barrier."""
    in_backward = on_stream(0, ("a", "reduce_scatter", False), where="train.py:2 in main")
    queued = replace(WAITING[0].groups["all"], call=None)
    first = replace(in_backward, groups={**in_backward.groups, "all": queued})
    third = replace(WAITING[2], where=first.where)
    assert judged(first, WAITING[1], third) == ("mismatch", (1,))


def test_all_present_is_said_only_when_the_last_has_waited_too():
    assert judged(*WAITING) == ("all present", ())
    assert judged(*WAITING[:2], replace(WAITING[2], waited=5)) is None
    assert judged(*WAITING[:2], replace(WAITING[2], waited=0.1, waits_in=None)) is None


def test_a_backend_that_may_never_report_an_end_needs_a_rank_that_is_behind():
    def waiting(awaited):
        return [on_stream(rank, ("all", "all_reduce", False), awaited=awaited) for rank in range(3)]

    assert judged(*waiting(ASSUMED)) == ("all present", ())
    assert judged(*waiting(SUPPOSED)) is None
    assert judged(*waiting(SUPPOSED)[:2], Status(Process(2), silence=Liveness.UNWATCHED)) is None
    assert judged(*waiting(SUPPOSED)[:2], BUSY[2]) == ("absent", (2,))


def test_of_two_that_differ_only_one_on_another_line_is_named():
    pair = [on_stream(0, ("a", "all_reduce", False)), on_stream(1, ("a", "broadcast", False))]
    third = on_stream(2, ("b", "all_reduce", False))
    assert judged(*pair, third) == ("mismatch", ())
    astray = replace(pair[1], where="train.py:9 in main")
    assert judged(pair[0], astray, third) == ("mismatch", (1,))


def test_a_rank_that_cannot_be_asked_is_not_named():
    unwatched = Status(Process(2), silence=Liveness.UNWATCHED)
    assert judged(*WAITING[:2], unwatched) == ("undecided", ())
    assert judged(WAITING[0], BUSY[1], unwatched) == ("absent", (1,))


def test_the_first_rank_to_fail_is_named():
    killed = gone(BUSY[1], Cause.DIED, "SIGKILL", 1)
    assert ended(gone(WAITING[0], Cause.DIED, "SIGABRT", 61), killed, WAITING[2]) == ("died", (1,))
    assert ended(gone(BUSY[0], Cause.EXCEPTION, "OSError", 2), killed, BUSY[2]) == ("died", (1,))
    terminated = [gone(status, Cause.TERMINATED, "SIGTERM", 2) for status in BUSY]
    assert ended(*terminated[:2], gone(BUSY[2], Cause.EXIT_CODE, "3", 1)) == ("ended", (2,))
    assert ended(*terminated[:2], gone(BUSY[2], Cause.DIED, "SIGKILL", 32)) is None


def test_a_job_that_is_ended_as_a_whole_has_no_culprit():
    for cause, detail in (Cause.DIED, "SIGKILL"), (Cause.DIED, None), (Cause.EXIT_CODE, "1"):
        assert ended(*(gone(s, cause, detail, s.rank / 100) for s in WAITING)) is None


def test_a_rank_that_was_only_passing_is_not_announced():
    """Rank 1 had waited for rank 2, and has just been let go."""
    entries, settings = [], Settings()
    cases = FaultTracker(entries.append)
    passing = dict(enumerate([WAITING[0], replace(BUSY[1], waited=0.01), WAITING[2]]))
    assert cases.examine_hang(passing, settings, 0).again_in == 1
    assert cases.examine_hang(dict(enumerate(BUSY)), settings, 1).again_in is None
    assert entries == []
    for now in (5, 6):
        cases.examine_hang(passing, settings, now)
    assert [entry.ranks for entry in entries] == [(1,)]


def test_the_death_of_a_rank_that_was_only_waiting_is_no_news():
    for dead, faults in ((0, [(2,)]), (2, [(2,), (2,)])):
        entries, statuses = [], dict(enumerate([*WAITING[:2], BUSY[2]]))
        cases = FaultTracker(entries.append)
        cases.examine_hang(statuses, Settings(), 0)
        statuses[dead] = gone(statuses[dead], Cause.DIED, "SIGKILL", 1)
        cases.examine_end(statuses, Settings(), last_chance=True)
        assert [entry.ranks for entry in entries] == faults


def test_a_verdict_for_4000_ranks_fits_a_screen_and_keeps_text_as_text():
    groups = {"all": range(4000)}
    waiter = on_stream(0, ("all", "all_reduce", False), groups=groups)
    statuses = {
        rank: replace(waiter, process=Process(rank, f"node-{rank // 8}", 7))
        if rank % 50
        else on_stream(rank, groups=groups, where=f"\x1b[2J\n.py:{rank} in load")
        for rank in range(4000)
    }
    verdict = judge_hang(statuses, 30)
    assert verdict.ranks == tuple(range(0, 4000, 50))
    said = as_report(verdict)
    assert len(said.splitlines()) <= 10
    assert r"\x1b[2J\n.py:0 in load" in said


def in_block(status, since=0):
    return replace(status, since_expected=since, expected=None if since else "evaluation")


def announced(*surveys):
    """Each survey is its time and its statuses."""
    entries = []
    tracker = FaultTracker(entries.append)
    for now, statuses in surveys:
        step = tracker.examine_hang(dict(enumerate(statuses)), Settings(abort_after=35), now)
        entries += [step.abort] if step.abort else []
    return [(entry.kind, entry.ranks) for entry in entries]


def test_an_expected_wait_covers_a_chain_and_no_other_rank():
    chain = [on_stream(0, ("a", "all_reduce", False)), on_stream(1, ("b", "all_reduce", False))]
    assert announced((0, [*chain, in_block(BUSY[2])])) == []
    assert announced((0, [chain[0], in_block(chain[1]), BUSY[2]])) == []
    both = [("absent", (2,)), ("aborted", (2,))]
    assert announced((0, [in_block(chain[0]), chain[1], BUSY[2]])) == both
    assert announced((0, [WAITING[0], in_block(BUSY[1]), BUSY[2]])) == both
    assert announced((0, [in_block(WAITING[0]), *WAITING[1:]])) == []


def test_a_wait_counts_from_the_end_of_the_block():
    def after(seconds):
        return announced((0, [*WAITING[:2], in_block(BUSY[2], seconds)]))

    assert (after(29), after(31)) == ([], [("absent", (2,))])
    assert after(36) == [("absent", (2,)), ("aborted", (2,))]


def test_a_rank_that_an_expected_wait_has_let_go_gets_time_to_arrive():
    first = replace(on_stream(0, ("a", "all_reduce", False)), waited=900)
    during = [first, on_stream(1, ("b", "all_reduce", False)), in_block(BUSY[2])]
    later = [first, replace(BUSY[1], waited=5), in_block(BUSY[2], 5)]
    assert announced((0, during), (15, later), (44, later)) == []
    assert announced((0, during), (46, later)) == [("absent", (1,))]


def test_a_new_waiter_shares_the_excuse_that_is_remembered():
    groups = {"a": (0, 1), "b": (1, 2), "c": (2, 3)}
    chain = [on_stream(r, (n, "all_reduce", False), groups=groups) for r, n in enumerate("abc")]
    busy = [on_stream(rank, groups=groups) for rank in range(4)]
    during = [busy[0], *chain[1:], in_block(busy[3])]
    later = [*chain[:2], busy[2], in_block(busy[3], 31)]
    assert announced((0, during), (32, later)) == []


def test_a_monitor_that_takes_over_counts_an_expected_wait_from_then():
    first, second, settings = FaultTracker(print), FaultTracker(print), Settings(abort_after=600)
    idle = {rank: replace(status, waited=7200) for rank, status in enumerate(WAITING[:2])}
    first.examine_hang({**idle, 2: in_block(BUSY[2])}, settings, 0)
    second.adopt(first.known)
    cut_off = {**idle, 2: Status(Process(2), silence=Liveness.NO_ANSWER)}
    aborts = [second.examine_hang(cut_off, settings, now).abort for now in (10, 609, 611)]
    assert [entry and entry.ranks for entry in aborts] == [None, None, (2,)]


def test_a_wait_for_a_rank_that_is_gone_is_never_expected():
    waiters = [in_block(status) for status in WAITING[:2]]
    finished = gone(in_block(BUSY[2]), Cause.CLOSED, None, 1)
    assert announced((0, [*waiters, finished])) == [("ended", (2,)), ("aborted", (2,))]


def test_the_first_nan_is_named_and_not_the_ranks_that_failed_after_it():
    crashed = [gone(status, Cause.EXCEPTION, "RuntimeError", 0) for status in WAITING]
    first, later = replace(BUSY[2], nan=(7, "")), replace(crashed[1], nan=(8, ""))
    assert ended(crashed[0], later, first) == judged(*WAITING[:2], first) == ("nan", (2,))
