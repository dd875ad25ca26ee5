"""The text of a verdict, for errors and for the watchdog."""

from meshcore._diagnosis.verdict import Activity, Cause, Departure, Evidence, Kind, Verdict
from meshcore._store.liveness import Liveness
from meshcore._util.formatting import format_ranks, printable
from meshcore.errors import CommError, CommTimeoutError

_MAX_LINES = 6
_ABSENCES = (Kind.ABSENT, Kind.UNRESPONSIVE, Kind.DIED, Kind.ENDED)

_SILENCES = {
    Liveness.NO_ANSWER: "does not answer: it has died, is frozen, or is cut off",
    Liveness.NEVER_JOINED: "has not called init_process_group, or runs without the watchdog",
    Liveness.UNWATCHED: "cannot be asked",
    Liveness.STOPPED: "does not answer: a signal or a debugger has stopped it",
    Liveness.GIL: "does not answer: one of its threads holds the GIL",
}
_ADVICE = {
    Kind.DEADLOCK: "These ranks wait for each other. Make their calls come in the same order.",
    Kind.MISMATCH: "The calls differ. Every member of a group must make the same ones, in order.",
    Kind.BACKEND: "No rank died or timed out, so the backend failed: compare the ranks' errors.",
    Kind.NAN: "torch's check stopped that call, so no other rank has received the NaN.",
}
_UNDECIDED = "The evidence does not show which rank is at fault."


def as_report(verdict: Verdict) -> str:
    """What the watchdog prints."""
    held_up = set(verdict.wait.ranks if verdict.wait else verdict.only_waiting)
    others = verdict.only_waiting if set(verdict.only_waiting) - held_up else ()
    return "\n  ".join([printable(_headline(verdict)), *_findings(verdict, others)])


def describe_stall(evidence: tuple[Evidence, ...], seconds: float) -> str:
    headline = f"no rank has made a call for {seconds:.0f} s, and their stacks stand still."
    return "\n  ".join([headline, *_findings(Verdict(Kind.ABSENT, evidence=evidence), ())])


def explanation(verdict: Verdict, caller: int) -> list[str]:
    """The lines that follow the headline of an error on the rank `caller`."""
    others = tuple(rank for rank in verdict.only_waiting if rank != caller)
    lines = [f"  {line}" for line in _findings(verdict, others)]
    if verdict.kind in _ABSENCES:
        lines.append(
            f"The cause lies with {format_ranks(verdict.ranks)}: look in the log there first."
        )
    if verdict.kind in (Kind.MISMATCH, Kind.ALL_PRESENT):
        lines.append("Run with MESHCORE_CHECK=1 to compare the calls across ranks.")
    return lines


def as_error(verdict: Verdict, caller: int, headline: str, *, timed_out: bool = False) -> CommError:
    kind = CommTimeoutError if timed_out or verdict.timed_out else CommError
    return kind("\n".join([headline, *explanation(verdict, caller)]), ranks=verdict.ranks)


def describe_departure(departure: Departure) -> str:
    """The text that follows a rank's name."""
    cause, detail = departure.cause, departure.detail
    if cause == Cause.DIED and departure.out_of_memory:
        return "has died: the kernel's out-of-memory killer is the likely cause"
    if cause == Cause.DIED:
        return f"has died of {detail}" if detail else "has died: it was killed, or it crashed"
    if cause == Cause.EXIT_CODE:
        return f"ended with exit code {detail}"
    if detail:
        return f"ended with {detail}"
    return "aborted its world" if cause == Cause.ABORTED else "closed its world, or ended"


def describe_activity(activity: Activity, *, made: bool = False) -> str:
    """The text that follows a rank's name. With `made`, its call may have returned."""
    at = f", at {activity.where}" if activity.where else ""
    if activity.nan_step is not None:
        text = f"gave a call an input with NaN, after step {activity.nan_step:,}{at}"
    elif activity.departure and activity.call:
        text = f"{describe_departure(activity.departure)}. Its last call was {activity.call}{at}"
    elif activity.departure:
        text = describe_departure(activity.departure) + (at if activity.departure.detail else "")
    elif activity.silence:
        text = _SILENCES[activity.silence] + at
    elif activity.call:
        verb = "broke off" if activity.abandoned else "is in"
        text = f"{'called' if made else verb} {activity.call}{at}"
    else:
        text = f"is at {activity.where}" if activity.where else "is outside the user's code"
    if activity.worker:
        text += f", and waits for a loader's worker, which is at {activity.worker}"
    if activity.handling:
        text += f", while it handles {activity.handling}"
    if activity.expected:
        text += f", inside expected_wait({activity.expected!r})"
    if activity.waits_for:
        text += f", and waits for {format_ranks(activity.waits_for)}"
    if activity.unreadable:
        text += f" (its stack could not be read: {activity.unreadable})"
    return text


def _headline(verdict: Verdict) -> str:
    wait = verdict.wait
    if wait is None and verdict.ranks:
        return f"the job has failed, and the cause lies with {format_ranks(verdict.ranks)}."
    if wait is None:
        return "the job has failed."
    ranks = list(wait.ranks)
    call = f"{wait.call}, at {wait.where}" if wait.where else wait.call
    if wait.failed:
        return f"{format_ranks(ranks)} gave up waiting in {call}."
    have = "has" if len(ranks) == 1 else "have"
    timeout = f" The timeout is {wait.timeout:g} s." if wait.timeout else ""
    return f"{format_ranks(ranks)} {have} waited {wait.seconds:.0f} s in {call}.{timeout}"


def _findings(verdict: Verdict, only_waiting: tuple[int, ...]) -> list[str]:
    if verdict.kind == Kind.ALL_PRESENT:
        lines = [_all_present(verdict)]
    else:
        lines = [_line(evidence, verdict) for evidence in verdict.evidence[:_MAX_LINES]]
        if len(verdict.evidence) > _MAX_LINES:
            lines.append(f"And {len(verdict.evidence) - _MAX_LINES} more such lines.")
    if only_waiting:
        lines.append(f"Only waiting: {format_ranks(only_waiting)}.")
    if verdict.kind == Kind.NAN and not verdict.ranks:
        lines.append("All ranks had NaN in the same step: suspect the model or its optimizer.")
    elif verdict.kind in _ADVICE and not _is_from_an_error(verdict):
        lines.append(_ADVICE[verdict.kind])
    if verdict.kind in (Kind.MISMATCH, Kind.UNDECIDED) and not verdict.ranks:
        lines.append(_UNDECIDED)
    return list(map(printable, lines))


def _is_from_an_error(verdict: Verdict) -> bool:
    """A `MismatchError` says itself what differs, which need not be a call."""
    departures = (evidence.activity.departure for evidence in verdict.evidence[:1])
    return verdict.kind == Kind.MISMATCH and any(departures)


def _all_present(verdict: Verdict) -> str:
    hosts = verdict.evidence[0].hosts
    text = f"Every rank made the call. Suspect the network, or a device, of {hosts}."
    is_message = verdict.wait is not None and verdict.wait.call.startswith(("send", "recv"))
    return f"{text} Or the messages differ in tag or size." if is_message else text


def _line(evidence: Evidence, verdict: Verdict) -> str:
    activity, ranks = evidence.activity, list(evidence.ranks)
    compared = verdict.kind in (Kind.MISMATCH, Kind.ENDED) and not activity.abandoned
    text = describe_activity(activity, made=compared)
    busy = not (activity.departure or activity.silence or activity.call)
    if busy and verdict.ranks and verdict.kind != Kind.NAN:
        text = f"has not made the call: it {text}"
    if len(ranks) == 1:
        return f"{evidence.first} {text}."
    hosts = f" ({evidence.hosts})" if evidence.hosts else ""
    return f"{format_ranks(ranks)}{hosts}: each {text}."
