"""Judging what ranks claim, and passing an error through the store to all of them."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from meshcore import errors
from meshcore._wording import listed, name_ranks

#: What one rank posts: its introduction, what must be the `same` on all, and anything else.
Entry = dict[str, Any]

_CURES = {
    "call": "Every rank must make the same collective calls in the same order.",
    "world size": "Every rank must be given the same world size.",
    "mesh": "Every rank must pass the same mesh_shape, ranks and names.",
    "device type": "Every rank must ask for the same device type, and have such a device.",
    "backend": "Every rank must ask for the same backend, with the same plugins usable.",
    "options": "Every rank must pass the same options and timeout.",
}
_MOST_CAMPS = 8


def disagreement(entries: Sequence[Entry], context: str = "") -> errors.MismatchError | None:
    """The first topic on which the entries differ, as an error."""
    ordered = sorted(entries, key=lambda entry: entry["rank"])
    if all(entry["same"] == ordered[0]["same"] for entry in ordered):
        return None
    for topic in dict.fromkeys(topic for entry in ordered for topic in entry["same"]):
        by_value = who_says((entry["same"].get(topic, "nothing"), entry) for entry in ordered)
        if len(by_value) > 1:
            break
    camps = sorted(by_value.items(), key=lambda camp: -len(camp[1]))
    odd = [entry for _, members in camps[1:] for entry in members]
    heads = [f"{name_with_hosts(members)}:" for _, members in camps[:_MOST_CAMPS]]
    width = max(map(len, heads))
    rows = [f"  {head:<{width}} {value}" for head, (value, _) in zip(heads, camps, strict=False)]
    cure = _CURES.get(topic.partition(" of ")[0], f"Every rank must give the same {topic}.")
    return errors.MismatchError(
        "\n".join(
            [
                f"ranks disagree on the {topic}{context}.",
                *rows,
                f"{cure} Check the code and configuration on {name_hosts(odd)}.",
            ]
        ),
        ranks=[entry["rank"] for entry in odd],
    )


def who_says(claims: Iterable[tuple[str, Entry]]) -> dict[str, list[Entry]]:
    sayers: dict[str, list[Entry]] = {}
    for claim, entry in claims:
        sayers.setdefault(claim, []).append(entry)
    return sayers


def name_hosts(entries: Sequence[Entry]) -> str:
    return listed(dict.fromkeys(entry["host"] for entry in entries))


def name_with_hosts(entries: Sequence[Entry]) -> str:
    return f"{name_ranks(entry['rank'] for entry in entries)} ({name_hosts(entries)})"


def success(value: object = None) -> str:
    return json.dumps({"value": value})


def failure(error: errors.MeshcoreError) -> str:
    ranks = getattr(error, "ranks", None)
    return json.dumps({"error": type(error).__name__, "message": str(error), "ranks": ranks})


def error_in(verdict: bytes | str) -> errors.MeshcoreError | None:
    found = json.loads(verdict)
    if "error" not in found:
        return None
    kind = getattr(errors, found["error"], errors.CommError)
    extra = {} if found["ranks"] is None else {"ranks": found["ranks"]}
    return kind(found["message"], **extra)


def value_of(verdict: bytes | str) -> Any:
    """The verdict's value. If it is a failure, that is raised."""
    if error := error_in(verdict):
        raise error
    return json.loads(verdict)["value"]
