"""Follows who waits for whom, until it reaches ranks that wait for nobody.

A rank's state has:
- `silent` if it did not answer, and `left`, with the reason, if it closed its world;
- `groups`: how many operations it has issued in each group;
- `waits`: the calls that it is in or failed in, live ones first. A wait has either `group` and
  `number` (0 for a message, with `dst` and `src`), or the `members` and the `absent` of a meeting;
- `where` its main thread is, and whether that is `in_torch`;
- `finding`: the result of an earlier inquiry of its own.
"""

from collections.abc import Callable, Iterable
from typing import Any

from meshcore._wording import name_ranks
from meshcore._world.activity import unpack
from meshcore._world.identity import name_process
from meshcore._world.presence import State
from meshcore.errors import CommError, CommTimeoutError, MismatchError

#: `ranks` at fault, those of them that are `silent`, `lines` that explain, and `timed_out`.
Finding = dict[str, Any]

_MOST_DESCRIBED = 6


def find_fault(own: State, survey: Callable[[Iterable[int]], dict[int, State]]) -> Finding:
    """Who is to blame for the first of `own`'s waits."""
    start = own["rank"]
    states: dict[int, State] = {start: {**own, "finding": None}}
    awaited: dict[int, list[int]] = {}
    frontier = {start}
    while frontier:
        wanted = {peer for rank in frontier for peer in _partners(states[rank])}
        states |= survey(wanted - states.keys())
        awaited |= {rank: _awaited(states[rank], states) for rank in frontier}
        frontier = {peer for rank in frontier for peer in awaited[rank]} - awaited.keys()

    timed_out = any(
        wait.get("timed_out")
        for state in states.values()
        for wait in state.get("waits", [])
        if state["rank"] in awaited or wait.get("group") == own["waits"][0].get("group")
    )
    ends = [states[rank] for rank in sorted(awaited) if rank != start and not awaited[rank]]
    gone = [state for state in ends if _is_gone(state)]
    if gone and not timed_out:
        ends = gone  # A connection broke. Ranks that are merely late had no part in that.
    if ends:
        passed = [rank for rank in awaited if rank != start and awaited[rank]]
        return _finding(ends, passed, timed_out or not gone)
    if awaited[start] and own["waits"][0].get("over") and not timed_out:
        hint = "No rank has died or timed out, so the backend failed: compare the ranks' errors."
        return _as_finding([], [], [hint], timed_out=False)
    if awaited[start]:
        return _deadlock([states[rank] for rank in sorted(awaited)])
    return _all_present(own, states, timed_out)


def as_error(headline: str, finding: Finding, *, timed_out: bool) -> CommError:
    kind = CommTimeoutError if timed_out or finding["timed_out"] else CommError
    return kind("\n".join([headline, *finding["lines"]]), ranks=finding["ranks"])


def from_error(error: CommError | MismatchError, *, dead: bool = False) -> Finding:
    """A finding that some other rank, or the backend, has made."""
    headline, *lines = str(error).splitlines()
    culprits = [line for line in lines if line.startswith("  rank")] or [f"  {headline}"]
    timed_out = isinstance(error, TimeoutError)
    closing = [_where_to_look(error.ranks)]
    return _as_finding(error.ranks, culprits, closing, timed_out, error.ranks if dead else ())


def _where_to_look(ranks: Iterable[int]) -> str:
    return f"The cause lies with {name_ranks(ranks)}: look in the log there first."


def _wait(state: State) -> dict[str, Any] | None:
    """The wait that explains where a rank is, if it is not its own doing."""
    if state.get("silent") or not state["waits"]:
        return None
    wait: dict[str, Any] = state["waits"][0]
    settled = wait.get("over") and state["finding"]
    return None if wait.get("interrupted") or settled else wait


def _is_gone(state: State) -> bool:
    return bool(state.get("silent") or state.get("left")) or any(
        wait.get("over") for wait in state["waits"][:1]
    )


def _partners(state: State) -> set[int]:
    """The ranks whose states decide whom this one waits for."""
    if wait := _wait(state):
        if "members" in wait:
            return set(unpack(wait["members"] if wait["absent"] is None else wait["absent"]))
        if wait["number"]:
            return set(unpack(state["groups"][wait["group"]]["members"]))
        return {peer for peer in (wait["dst"], wait["src"]) if peer is not None}
    if state.get("in_torch") and not state.get("silent") and not state["finding"]:
        return {peer for group in state["groups"].values() for peer in unpack(group["members"])}
    return set()


def _awaited(state: State, states: dict[int, State]) -> list[int]:
    others = [states[peer] for peer in sorted(_partners(state) - {state["rank"]})]
    wait = _wait(state)
    if wait is None:
        found = [other for other in others if _behind_in_torch(other, state)]
    elif "members" in wait:
        connecting = wait["absent"] is None
        found = [o for o in others if not connecting or o.get("silent") or o.get("left")]
    else:
        found = [other for other in others if _holds_up(other, state, wait)]
        found = found or [other for other in others if _walked_out(other, wait)]
    return [other["rank"] for other in found]


def _holds_up(other: State, state: State, wait: dict[str, Any]) -> bool:
    if other.get("silent"):
        return True
    ours, theirs = state["groups"][wait["group"]], other["groups"].get(wait["group"])
    if theirs is None:
        return True
    if wait["number"]:
        return bool(theirs["collectives"] < wait["number"])
    us, them = str(state["rank"]), str(other["rank"])
    return any(
        peer == other["rank"] and theirs[reply].get(us, 0) < ours[act][them]
        for peer, act, reply in (
            (wait["dst"], "sent", "received"),
            (wait["src"], "received", "sent"),
        )
    )


def _walked_out(other: State, wait: dict[str, Any]) -> bool:
    """Whether a rank that did issue the operation then broke it off."""
    same = [own for own in other["waits"] if own.get("group") == wait["group"]]
    if same and wait["number"] and same[0]["number"] == wait["number"]:
        return bool(same[0]["interrupted"])
    return _is_gone(other)


def _behind_in_torch(other: State, state: State) -> bool:
    """For a rank inside torch, which may be in a collective that torch issued on our groups."""
    if other.get("silent"):
        return True
    for group_id, ours in state["groups"].items():
        theirs = other["groups"].get(group_id, {}).get("issued")
        if None not in (theirs, ours["issued"]) and theirs < ours["issued"]:
            return True
    return False


def _describe(state: State) -> str:
    who = f"  rank {state['rank']} ({name_process(state)})"
    if state.get("silent"):
        return f"{who} does not answer: it has died, is frozen, or is cut off."
    if state["left"]:
        return f"{who} {state['left']}."
    for wait in state["waits"][:1]:
        return f"{who} {'broke off' if wait.get('over') else 'is in'} {wait['what']}."
    return f"{who} has not made the call" + (
        f": it is at {state['where']}." if state["where"] else "."
    )


def _finding(ends: list[State], passed: list[int], timed_out: bool) -> Finding:
    ranks, silent, lines = set(), set(), []
    for state in ends:
        earlier = None if state.get("silent") else state["finding"]
        if earlier and earlier["ranks"] and _is_gone(state):
            passed.append(state["rank"])
            ranks.update(earlier["ranks"])
            silent.update(earlier["silent"])
            lines += earlier["culprits"]
            timed_out |= earlier["timed_out"]
        else:
            ranks.add(state["rank"])
            silent.update([state["rank"]] if state.get("silent") else [])
            lines.append(_describe(state))
    culprits = list({line.partition("(")[0]: line for line in lines}.values())[:_MOST_DESCRIBED]
    closing = (
        [f"  Only waiting: {name_ranks(bystanders)}."]
        if (bystanders := set(passed) - ranks)
        else []
    )
    closing.append(_where_to_look(ranks))
    return _as_finding(ranks, culprits, closing, timed_out, silent)


def _deadlock(cycle: list[State]) -> Finding:
    cure = "These ranks wait for each other. Make their calls come in the same order."
    # The cure goes with the culprits, so that a rank that takes this finding over says it too.
    lines = [*(_describe(state) for state in cycle[: _MOST_DESCRIBED - 1]), cure]
    return _as_finding([state["rank"] for state in cycle], lines, [], timed_out=True)


def _all_present(own: State, states: dict[int, State], timed_out: bool) -> Finding:
    wait = own["waits"][0]
    camps: dict[str, list[int]] = {}
    for rank, state in sorted(states.items()):
        for other in state["waits"][:1]:
            if wait.get("number") and all(other.get(k) == wait[k] for k in ("group", "number")):
                camps.setdefault(other["operation"], []).append(rank)
    hint = "Run with MESHCORE_CHECK=1 to compare the calls across ranks."
    if len(camps) < 2:
        lines = ["  Every rank made the call, so their tensors differ or the network failed."]
        return _as_finding([], lines, [hint], timed_out)
    ordered = sorted(camps.items(), key=lambda camp: -len(camp[1]))
    lines = [f"  {name_ranks(ranks)} called {operation}." for operation, ranks in ordered]
    return _as_finding([r for _, ranks in ordered[1:] for r in ranks], lines, [hint], timed_out)


def _as_finding(
    ranks: Iterable[int],
    culprits: list[str],
    closing: list[str],
    timed_out: bool,
    silent: Iterable[int] = (),
) -> Finding:
    return {
        "ranks": sorted(ranks),
        "silent": sorted(silent),
        "culprits": culprits,
        "lines": culprits + closing,
        "timed_out": timed_out,
    }
