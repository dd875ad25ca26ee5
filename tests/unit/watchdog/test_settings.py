"""The watchdog's settings."""

import pytest

import meshcore


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"warn_after": -1}, "warn_after must be a number of seconds"),
        ({"abort_after": "soon"}, "abort_after must be a number of seconds"),
        ({"warn_after": float("nan")}, "got nan"),
        ({"report": "/no/such/faults.jsonl"}, "report must name a file in a writable folder"),
        ({"metrics": "/no/such/job.prom"}, "metrics must name a file in a writable folder"),
        ({"abort_grace": float("inf")}, "abort_grace must be finite"),
        ({"on_fault": "save"}, "on_fault must be a function"),
    ],
)
def test_bad_settings(given, message):
    with pytest.raises(meshcore.MeshError, match=message):
        meshcore.watch(**given)


@pytest.mark.parametrize(
    ("given", "message"),
    [((600,), "takes a reason first"), (("saving", "soon"), "timeout must be a number of seconds")],
)
def test_bad_arguments_of_expected_wait(given, message):
    with pytest.raises(meshcore.MeshError, match=message):
        meshcore.expected_wait(*given)
