"""The conformance kit catches what can go wrong on a stream."""

import re

import pytest

from meshcore.testing import check_backend


@pytest.mark.parametrize(
    ("backend", "check", "message"),
    [
        ("takesthedefaultstream", "all_gather", "elements are wrong"),
        ("startsearly", "all_reduce", "elements are wrong"),
        ("endslate", "all_reduce", "elements are wrong"),
        ("blocksthehost", "calls do not block", "blocked the host"),
        ("doesnotgroup", "sendrecv", "timed out"),
        ("pollraiseswhilebusy", "calls do not block", "in progress"),
        ("doesnotabort", "timeouts", "did not free the device"),
    ],
)
def test_a_faulty_stream_transport_is_caught(backend, check, message):
    (result,) = check_backend(backend, 2, only=[check], plugins=["faulty_streams"])
    assert re.search(message, result.failure or "it passed", re.DOTALL), result.failure
