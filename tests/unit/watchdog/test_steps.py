"""Counting steps from optimizers' hooks. A letter is the end of that optimizer's step."""

import pytest

from meshcore._watchdog.recorder.steps import StepCounter


@pytest.mark.parametrize(
    "step",
    ["(a", "(a(b", "((aa", "((ba", "((b(ca", "((a"],
    ids=["one", "two", "a subclass", "a wrapper", "a wrapper of two", "a first try that raises"],
)
def test_each_step_of_training_counts_once(step):
    counter = StepCounter()
    for event in step * 5:
        if event == "(":
            counter.begin()
        else:
            counter.end(ord(event))
    assert counter.count == 5
